"""Before a kernel variant touches a model, hold it against the portable back end."""

import warnings
from collections.abc import Iterable, Iterator
from math import prod

import numpy as np

from minimoment.core import roles
from minimoment.core.blocks import Sharing, blocks_for
from minimoment.core.errors import InputError
from minimoment.core.shards import FlatShard, Slab
from minimoment.kernels.arrays import Array, Arrays
from minimoment.kernels.chunks import Chunk
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.gpu import compiler, failures
from minimoment.kernels.gpu.kernel import Case, TritonKernel
from minimoment.kernels.gpu.records import ACCESSES, STRIDED, WIDE
from minimoment.kernels.portable import PortableKernel
from minimoment.kernels.stepping import KernelCall, take_step
from minimoment.kernels.table import Entry, Step

_ALGORITHMS: dict[Sharing, str] = {"element": "adamw", "factored": "factored"}
#: Sums in another order flip the last place of a rare element, and may flip this share of them.
_FLIPS = 0.02
#: The first step can fuse. The second is clipped as a whole and then by its ratio.
_STEPS = (
    (Hyperparameters(0.25, 0.8, 0.9, 1e-3, 0.1), None),
    (Hyperparameters(0.25, 0.8, 0.9, 1e-3, 0.1, max_grad_ratio=0.5), 150.0),
)

_passed: set[tuple[int, Case]] = set()


def check(cases: Iterable[Case], arrays: Arrays) -> None:
    """Try each kind of tensor, once on each GPU. The host waits."""
    for case in cases if arrays.kind == "cuda" else ():
        if (arrays.device_index, case) not in _passed:
            _compare_either_way(case, arrays)
            _passed.add((arrays.device_index, case))


def _compare_either_way(case: Case, arrays: Arrays) -> None:
    """Plain Triton takes more instructions than our inline PTX, and far fewer than `portable`."""
    try:
        _compare(case, arrays)
    except Exception as error:
        hopeless = failures.lacks_memory(error) or failures.is_device_fault(error)
        if hopeless or not compiler.give_up_inline_ptx(case.formula, arrays):
            raise
        _passed.difference_update({each for each in _passed if each[0] == arrays.device_index})
        _compare(case, arrays)
        warnings.warn(
            f"minimoment steps with plain Triton on GPU {arrays.device_index}, which may be "
            f"slower, because its inline PTX failed: {failures.cause(error)}.",
            stacklevel=2,
        )


def _compare(case: Case, arrays: Arrays) -> None:
    # Several tiles down and across, whose rows span several warps and end within a chunk.
    shape = (70, 520 if case.access == WIDE else 514)
    values = np.random.default_rng(0).standard_normal((3, prod(shape)), np.float32)
    results = []
    for build, strided in ((TritonKernel, case.access == STRIDED), (PortableKernel, False)):
        weight = _upload(arrays, values[0], case.formula.form.weight, strided)
        entry = _entry(case, shape, weight, arrays)
        kernel = build([entry], arrays)
        for gradient, (group, max_grad_norm) in zip(values[1:], _STEPS, strict=True):
            step = Step([group], [_upload(arrays, gradient, case.gradient, strided)])
            take_step([KernelCall(kernel, arrays, 1, step)], lambda: None, max_grad_norm)
        results.append(dict(_decoded(entry, arrays)))
    for name, expected in results[1].items():
        error = results[0][name] - expected
        close = error * error <= 1e-8 * expected * expected + 1e-12
        wrong = 1.0 - float(arrays.cast(close, "float32").sum(0)) / expected.shape[0]
        if wrong > (0 if name == "shared v" else _FLIPS):
            raise InputError(
                f"{wrong:.0%} of the {name} differs from the portable back end's, for "
                f"{case.formula.form} with {ACCESSES[case.access]} accesses. Another release of "
                "Triton may mend that"
            )


def _upload(arrays: Arrays, values: np.ndarray, dtype: str, strided: bool) -> Array:
    if not strided:
        return arrays.cast(arrays.upload(values), dtype)
    return arrays.cast(arrays.upload(np.stack([values, values], 1)), dtype)[:, 0]


def _entry(case: Case, shape: tuple[int, int], weight: Array, arrays: Arrays) -> Entry:
    form, sharing, rule = case.formula
    role = roles.matrix("linear", shape, "columns" if sharing == "columns" else "rows")
    blocks = blocks_for(_ALGORITHMS.get(sharing, "mini"), role)
    return Entry(
        blocks=blocks,
        slabs=FlatShard(0, role.numel).slabs(blocks.view),
        format=form,
        gradient_dtype=case.gradient,
        decays=True,
        stream=1,
        offset=0,
        variance_offset=0,
        weight=weight,
        remainder=arrays.zeros(role.numel >> form.packed, form.remainder.dtype)
        if form.remainder
        else None,
        momentum=arrays.zeros(role.numel, form.momentum.dtype) if form.momentum else None,
        variance=None if blocks.shared else arrays.zeros(role.numel, form.variance.dtype),
        shared=arrays.zeros(blocks.shared, "float32") if blocks.shared else None,
        step=arrays.zeros(1, "int64"),
        history=arrays.zeros(3, "float32"),
        update_rule=rule,
    )


def _decoded(entry: Entry, arrays: Arrays) -> Iterator[tuple[str, Array]]:
    form = entry.format
    whole = Chunk(arrays, entry, Slab(0, 0, 0, 1, 0, entry.weight.shape[0]))
    remainder = whole.read(entry.remainder, 0, form.packed)
    yield "weight", form.decode_weight(arrays, whole.read(entry.weight, 0), remainder)[0]
    if form.momentum:
        yield "momentum", form.decode_momentum(arrays, whole.read(entry.momentum, 0), 1.0, 1.0)[0]
    if entry.variance is None:
        yield "shared v", entry.shared
    else:
        yield "v", whole.values(entry.variance, 0, form.variance)[0]
