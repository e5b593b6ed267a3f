"""A self-test: each kernel variant is compared with the portable back end before it steps a model.

`backends.py` gives `check` to each `TritonKernel`. If Triton or the driver miscompiles a kernel,
the user then gets an error or a fallback instead of wrong weights.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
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
from minimoment.kernels.table import Entry, Kernel, KernelArgs

#: The algorithm whose blocks have each sharing. "mini" has the other two.
_ALGORITHMS: dict[Sharing, str] = {"element": "adamw", "factored": "factored"}
#: The back ends sum in different orders, which can flip the last place of a rare element.
_MAX_WRONG_FRACTION = 0.02
_GROUP = Hyperparameters(lr=0.25, beta1=0.8, beta2=0.9, eps=1e-3, weight_decay=0.1)
#: The options and the `max_grad_norm` of two steps. The first can use `fuse`. The second is
#: clipped both by its norm and by its ratio.
_STEPS = ((_GROUP, None), (_GROUP._replace(max_grad_ratio=0.5), 150.0))

#: The cases that have passed, each with the index of its GPU.
_passed: set[tuple[int, Case]] = set()


def check(cases: Iterable[Case], ops: DeviceOps) -> None:
    """Check each case that has not yet passed on this GPU. This makes the host wait."""
    if ops.kind != "cuda":
        return
    for case in cases:
        if (ops.device_index, case) not in _passed:
            _compare_or_drop_inline_ptx(case, ops)
            _passed.add((ops.device_index, case))


def _compare_or_drop_inline_ptx(case: Case, ops: DeviceOps) -> None:
    """If inline PTX fails, try plain Triton. That is slower, but far faster than `portable`."""
    try:
        _compare(case, ops)
    except Exception as error:
        retry_is_useless = failures.is_out_of_memory(error) or failures.is_device_fault(error)
        if retry_is_useless or not compiler.give_up_inline_ptx(case.formula, ops):
            raise
        # This GPU's other variants will be compiled again too, and so must be checked again.
        _passed.difference_update({(gpu, old) for gpu, old in _passed if gpu == ops.device_index})
        _compare(case, ops)
        warnings.warn(
            f"minimoment steps with plain Triton on GPU {ops.device_index}, which may be "
            f"slower, because its inline PTX failed: {failures.cause(error)}.",
            stacklevel=2,
        )


def _compare(case: Case, ops: DeviceOps) -> None:
    """Step a random matrix with both back ends, and raise an `InputError` if they disagree."""
    results = _step_random_matrix(TritonKernel, case, ops, strided=case.access == STRIDED)
    references = _step_random_matrix(PortableKernel, case, ops, strided=False)
    for name, expected in references.items():
        error = results[name] - expected
        close = error * error <= 1e-8 * expected * expected + 1e-12
        wrong_fraction = 1.0 - float(ops.cast(close, "float32").sum(0)) / expected.shape[0]
        if wrong_fraction > (0 if name == "shared v" else _MAX_WRONG_FRACTION):
            raise InputError(
                f"{wrong_fraction:.0%} of the {name} differs from the portable back end's, for "
                f"{case.formula.format} with {ACCESSES[case.access]} accesses. Another release of "
                "Triton may fix that"
            )


def _step_random_matrix(
    kernel_class: Callable[[Sequence[Entry], DeviceOps], Kernel],
    case: Case,
    ops: DeviceOps,
    strided: bool,
) -> dict[str, Array]:
    """Take `_STEPS` on a matrix that is the same at each call, and return its decoded buffers."""
    # This has several tiles down and across. Its rows span several warps, and end within a subtile.
    shape = (70, 520 if case.access == WIDE else 514)
    weight, *gradients = np.random.default_rng(0).standard_normal((3, prod(shape)), np.float32)
    entry = _test_entry(case, shape, _upload(ops, weight, case.formula.format.weight, strided), ops)
    kernel = kernel_class([entry], ops)
    for gradient, (group, max_grad_norm) in zip(gradients, _STEPS, strict=True):
        args = KernelArgs(
            groups=[group],
            gradients=[_upload(ops, gradient, case.gradient_dtype, strided)],
            clipping=max_grad_norm is not None,
        )
        kernel.reduce(args)
        if max_grad_norm is not None:
            # Use the kernel's own total of g², so that a wrong total is noticed too.
            clip = max_grad_norm / ops.sqrt(kernel.sums[1])
            args = args._replace(clip=clip, skip=ops.zeros((), "float32"))
        kernel.apply(args)
    return _decoded(entry, ops)


def _upload(ops: DeviceOps, values: np.ndarray, dtype: str, strided: bool) -> Array:
    if not strided:
        return ops.cast(ops.upload(values), dtype)
    return ops.cast(ops.upload(np.stack([values, values], 1)), dtype)[:, 0]


def _test_entry(case: Case, shape: tuple[int, int], weight: Array, ops: DeviceOps) -> Entry:
    fmt, sharing, rule = case.formula
    role = roles.matrix("linear", shape, "columns" if sharing == "columns" else "rows")
    blocks = blocks_for(_ALGORITHMS.get(sharing, "mini"), role)
    remainder_count = role.numel // 2 if fmt.packed else role.numel
    return Entry(
        blocks=blocks,
        slabs=FlatShard(0, role.numel).slabs(blocks.view),
        format=fmt,
        gradient_dtype=case.gradient_dtype,
        has_weight_decay=True,
        stream=1,
        offset=0,
        v_offset=0,
        weight=weight,
        remainder=ops.zeros(remainder_count, fmt.remainder.dtype) if fmt.remainder else None,
        m=ops.zeros(role.numel, fmt.m_codec.dtype) if fmt.m_codec else None,
        v=None if blocks.shared else ops.zeros(role.numel, fmt.v_codec.dtype),
        shared_v=ops.zeros(blocks.shared, "float32") if blocks.shared else None,
        step=ops.zeros(1, "int64"),
        history=ops.zeros(3, "float32"),
        update_rule=rule,
    )


def _decoded(entry: Entry, ops: DeviceOps) -> dict[str, Array]:
    """An entry's buffers as float32 vectors, by the names that the error message uses."""
    fmt, numel = entry.format, entry.weight.shape[0]
    one_row = Chunk(ops, entry, Slab(offset=0, stack=0, row=0, rows=1, column=0, columns=numel))
    remainder = one_row.read(entry.remainder, 0, fmt.packed)
    decoded = {"weight": fmt.decode_weight(ops, one_row.read(entry.weight, 0), remainder)[0]}
    if fmt.m_codec:
        stored_m = one_row.read(entry.m, 0)
        decoded["momentum"] = fmt.decode_momentum(ops, stored_m, root=1.0, times=1.0)[0]
    if entry.v is None:
        decoded["shared v"] = entry.shared_v
    else:
        decoded["v"] = one_row.decode(entry.v, 0, fmt.v_codec)[0]
    return decoded
