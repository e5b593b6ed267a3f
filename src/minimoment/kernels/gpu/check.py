"""Before a kernel variant touches a model, hold it against the portable back end."""

import warnings
from collections.abc import Iterable, Iterator
from math import prod

import numpy as np

from minimoment.core import roles
from minimoment.core.blocks import Sharing, blocks_for
from minimoment.core.errors import InputError
from minimoment.core.shards import FlatShard, Slab
from minimoment.kernels.chunks import Chunk
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.gpu import compiler, failures
from minimoment.kernels.gpu.kernel import Case, TritonKernel
from minimoment.kernels.gpu.records import ACCESSES, STRIDED, WIDE
from minimoment.kernels.portable import PortableKernel
from minimoment.kernels.table import Entry, KernelArgs

_ALGORITHMS: dict[Sharing, str] = {"element": "adamw", "factored": "factored"}
#: Sums in another order flip the last place of a rare element, and may flip this share of them.
_FLIPS = 0.02
#: The first step can fuse. The second is clipped as a whole and then by its ratio.
_STEPS = (
    (Hyperparameters(0.25, 0.8, 0.9, 1e-3, 0.1), None),
    (Hyperparameters(0.25, 0.8, 0.9, 1e-3, 0.1, max_grad_ratio=0.5), 150.0),
)

_passed: set[tuple[int, Case]] = set()


def check(cases: Iterable[Case], ops: DeviceOps) -> None:
    """Try each kind of tensor, once on each GPU. The host waits."""
    for case in cases if ops.kind == "cuda" else ():
        if (ops.device_index, case) not in _passed:
            _compare_either_way(case, ops)
            _passed.add((ops.device_index, case))


def _compare_either_way(case: Case, ops: DeviceOps) -> None:
    """Plain Triton takes more instructions than our inline PTX, and far fewer than `portable`."""
    try:
        _compare(case, ops)
    except Exception as error:
        hopeless = failures.lacks_memory(error) or failures.is_device_fault(error)
        if hopeless or not compiler.give_up_inline_ptx(case.formula, ops):
            raise
        _passed.difference_update({each for each in _passed if each[0] == ops.device_index})
        _compare(case, ops)
        warnings.warn(
            f"minimoment steps with plain Triton on GPU {ops.device_index}, which may be "
            f"slower, because its inline PTX failed: {failures.cause(error)}.",
            stacklevel=2,
        )


def _compare(case: Case, ops: DeviceOps) -> None:
    # Several tiles down and across, whose rows span several warps and end within a chunk.
    shape = (70, 520 if case.access == WIDE else 514)
    values = np.random.default_rng(0).standard_normal((3, prod(shape)), np.float32)
    results = []
    for build, strided in ((TritonKernel, case.access == STRIDED), (PortableKernel, False)):
        weight = _upload(ops, values[0], case.formula.form.weight, strided)
        entry = _entry(case, shape, weight, ops)
        kernel = build([entry], ops)
        for gradient, (group, max_grad_norm) in zip(values[1:], _STEPS, strict=True):
            step = KernelArgs([group], [_upload(ops, gradient, case.gradient, strided)])
            step = step._replace(clipping=max_grad_norm is not None)
            kernel.reduce(step)
            if max_grad_norm is not None:
                # Through the kernel's own total of g², so that a wrong total shows as well.
                clip = max_grad_norm / ops.sqrt(kernel.sums[1])
                step = step._replace(clip=clip, skip=ops.zeros((), "float32"))
            kernel.apply(step)
        results.append(dict(_decoded(entry, ops)))
    for name, expected in results[1].items():
        error = results[0][name] - expected
        close = error * error <= 1e-8 * expected * expected + 1e-12
        wrong = 1.0 - float(ops.cast(close, "float32").sum(0)) / expected.shape[0]
        if wrong > (0 if name == "shared v" else _FLIPS):
            raise InputError(
                f"{wrong:.0%} of the {name} differs from the portable back end's, for "
                f"{case.formula.form} with {ACCESSES[case.access]} accesses. Another release of "
                "Triton may mend that"
            )


def _upload(ops: DeviceOps, values: np.ndarray, dtype: str, strided: bool) -> Array:
    if not strided:
        return ops.cast(ops.upload(values), dtype)
    return ops.cast(ops.upload(np.stack([values, values], 1)), dtype)[:, 0]


def _entry(case: Case, shape: tuple[int, int], weight: Array, ops: DeviceOps) -> Entry:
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
        remainder=ops.zeros(role.numel >> form.packed, form.remainder.dtype)
        if form.remainder
        else None,
        momentum=ops.zeros(role.numel, form.momentum.dtype) if form.momentum else None,
        variance=None if blocks.shared else ops.zeros(role.numel, form.variance.dtype),
        shared=ops.zeros(blocks.shared, "float32") if blocks.shared else None,
        step=ops.zeros(1, "int64"),
        history=ops.zeros(3, "float32"),
        update_rule=rule,
    )


def _decoded(entry: Entry, ops: DeviceOps) -> Iterator[tuple[str, Array]]:
    form = entry.format
    whole = Chunk(ops, entry, Slab(0, 0, 0, 1, 0, entry.weight.shape[0]))
    remainder = whole.read(entry.remainder, 0, form.packed)
    yield "weight", form.decode_weight(ops, whole.read(entry.weight, 0), remainder)[0]
    if form.momentum:
        yield "momentum", form.decode_momentum(ops, whole.read(entry.momentum, 0), 1.0, 1.0)[0]
    if entry.variance is None:
        yield "shared v", entry.shared
    else:
        yield "v", whole.values(entry.variance, 0, form.variance)[0]
