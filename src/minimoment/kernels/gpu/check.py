"""Before the kernels touch a model, hold them against the portable back end on a tiny input."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minimoment.core import roles
from minimoment.core.blocks import Algorithm, Rule, blocks_for
from minimoment.core.formats import Format
from minimoment.core.shards import FlatShard
from minimoment.kernels import codecs
from minimoment.kernels.arrays import Array, Arrays
from minimoment.kernels.gpu.kernel import TritonKernel
from minimoment.kernels.gpu.records import WIDE
from minimoment.kernels.portable import PortableKernel
from minimoment.kernels.stepping import Job, take_step
from minimoment.kernels.table import Entry, Options, Step

_ALGORITHMS: dict[Rule, Algorithm] = {"element": "adamw", "factored": "factored"}
#: Sums in another order flip the last place of a rare element, and may flip this share of them.
_FLIPS = 0.02


class Case(NamedTuple):
    """One kind of tensor."""

    rule: Rule
    wide: bool
    gradient: str
    form: Format


class DisagreementError(ArithmeticError):
    """The kernels ran, and gave another result than the portable back end."""


_passed: set[tuple[int, Case]] = set()


def check(kernel: TritonKernel, arrays: Arrays) -> None:
    """Try each kind of tensor in this kernel's table, once on each device. The host waits."""
    passes = kernel.tables.passes
    for case in dict.fromkeys(Case(p.rule, p.access == WIDE, p.gradient, p.form) for p in passes):
        if (arrays.device_index, case) not in _passed:
            _compare(case, arrays)
            _passed.add((arrays.device_index, case))


def _compare(case: Case, arrays: Arrays) -> None:
    # Rows and columns span several warps, and end within a chunk.
    shape = (5, 520) if case.wide else (5, 515)
    values = np.random.default_rng(0).standard_normal((3, shape[0] * shape[1]), np.float32)
    results = []
    for build in (TritonKernel, PortableKernel):
        entry = _entry(case, shape, arrays.upload(values[0]), arrays)
        kernel = build([entry], arrays)
        for gradient, limit in zip(values[1:], (None, 10.0), strict=True):
            gradients = [arrays.cast(arrays.upload(gradient), case.gradient)]
            step = Step([Options(0.25, 0.8, 0.9, 1e-3, 0.1)], gradients)
            take_step([Job(kernel, arrays, 1, step)], lambda: None, limit)
        results.append(dict(_decoded(entry, arrays)))
    for name, expected in results[1].items():
        error = results[0][name] - expected
        close = error * error <= 1e-8 * expected * expected + 1e-14
        wrong = 1.0 - float(arrays.cast(close, "float32").sum(0)) / expected.shape[0]
        if wrong > (0 if name == "shared v" else _FLIPS):
            raise DisagreementError(
                f"{wrong:.0%} of the {name} differs from the portable back end's, for "
                f"{case.form.weight} weights with moments={case.form.moments!r}"
            )


def _entry(case: Case, shape: tuple[int, int], weight: Array, arrays: Arrays) -> Entry:
    role = roles.matrix("linear", shape, "columns" if case.rule == "columns" else "rows")
    blocks, form = blocks_for(_ALGORITHMS.get(case.rule, "mini"), role), case.form
    return Entry(
        blocks=blocks,
        slabs=FlatShard(0, role.numel).slabs(blocks.view),
        format=form,
        gradient_dtype=case.gradient,
        group=0,
        source=0,
        decays=True,
        stream=1,
        offset=0,
        variance_offset=0,
        weight=arrays.cast(weight, form.weight),
        remainder=arrays.zeros(role.numel, form.remainder) if form.remainder else None,
        momentum=arrays.zeros(role.numel, form.momentum),
        variance=None if blocks.shared else arrays.zeros(role.numel, form.variance),
        shared=arrays.zeros(blocks.shared, "float32") if blocks.shared else None,
        step=arrays.zeros(1, "int64"),
        correction=arrays.zeros(1, "float32"),
    )


def _decoded(entry: Entry, arrays: Arrays) -> Iterator[tuple[str, Array]]:
    form, count = entry.format, entry.weight.shape[0]
    weight, remainder, momentum, variance = (
        None if buffer is None else arrays.read(buffer, 0, count)
        for buffer in (entry.weight, entry.remainder, entry.momentum, entry.variance)
    )
    yield "weight", codecs.decode_weight(arrays, form, weight, remainder)
    yield "momentum", codecs.decode_momentum(arrays, form, momentum, 1.0, 1.0)
    if variance is None:
        yield "shared v", entry.shared
    else:
        yield "v", codecs.decode(arrays, form.variance, variance)
