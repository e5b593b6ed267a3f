"""Triton functions that several kernels call.

Here and in the kernels, `tensor`, `region` and `segment` are int64 pointers to the records of
`records.py`.
"""

import triton
import triton.language as tl

from minimoment.kernels import second_moment
from minimoment.kernels.gpu import records
from minimoment.kernels.gpu.tracing import traced

MAX_SHIFT = tl.constexpr(records.MAX_SHIFT)
VECTORS = tl.constexpr(records.VECTORS)
LANES = tl.constexpr(records.LANES)

_advance_v = traced(second_moment.advance_v)
_corrected_root = traced(second_moment.corrected_root)
_flag_overflow = traced(second_moment.flag_overflow)


@triton.jit
def int64s(address: tl.tensor) -> tl.tensor:
    """An address as a pointer to int64."""
    return address.to(tl.int64).to(tl.pointer_type(tl.int64))


@triton.jit
def float32s(address: tl.tensor) -> tl.tensor:
    """An address as a pointer to float32."""
    return address.to(tl.int64).to(tl.pointer_type(tl.float32))


@triton.jit
def load_float(record: tl.tensor, field: tl.constexpr) -> tl.tensor:
    """Load a float32 field of a record."""
    return tl.load((record + field).to(tl.pointer_type(tl.float32)))


@triton.jit
def report_nonfinite(tensor: tl.tensor, totals: tl.tensor) -> None:
    """Write the tensor's label to `KernelArgs.nonfinite` if any of these sums is not finite."""
    address = tl.load(tensor + records.TENSOR.nonfinite) + tl.full(totals.shape, 0, tl.int64)
    label = tl.load(tensor + records.TENSOR.label).to(tl.float32)
    is_finite = totals < second_moment.OVERFLOW
    tl.store(float32s(address), label, ~is_finite & (address != 0))


@triton.jit
def look_up_work(
    programs: tl.tensor, tensors: tl.tensor, items: tl.tensor, item_words: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tensor, its region or segment, and the number of its tile or piece in that.

    `programs` has a row of three int32 for each program: see `kernel._program_table`.
    """
    row = programs.to(tl.int64).to(tl.pointer_type(tl.int32)) + tl.program_id(0).to(tl.int64) * 3
    tensor = int64s(tensors) + tl.load(row).to(tl.int64) * records.TENSOR.words
    item = int64s(items) + tl.load(row + 1).to(tl.int64) * item_words
    return tensor, item, tl.load(row + 2)


# The sums below add only two values at a time. The order of a longer `tl.sum` depends on how the
# compiler spreads the values over threads, which depends on their alignment. A sum of pairs has one
# order, and so gives the same bits in every kernel variant.


@triton.jit
def sum_lanes(x: tl.tensor) -> tl.tensor:
    """The sum of each vector of a subtile."""
    x = tl.sum(tl.reshape(x, (VECTORS, 4, 2)), 2)
    x = tl.sum(tl.reshape(x, (VECTORS, 2, 2)), 2)
    return tl.sum(x, 1)


@triton.jit
def _add_pairs(x: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """Pair up the values that are `distance` apart, and replace both by their sum."""
    pairs = tl.reshape(x, (x.numel // (2 * distance), 2, distance))
    return tl.reshape(tl.broadcast_to(tl.sum(pairs, 1)[:, None, :], pairs.shape), x.shape)


@triton.jit
def sum_across(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Replace each of `VECTORS` values by the sum of its group of 2 ** shift neighbours."""
    for level in tl.static_range(MAX_SHIFT):
        if level < shift:
            x = _add_pairs(x, 1 << level)
    return x


@triton.jit
def sum_down(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Replace each element of a subtile by the sum of its column."""
    for level in tl.static_range(MAX_SHIFT):
        if level >= shift:
            x = _add_pairs(x, LANES << level)
    return x


@triton.jit
def next_v(tensor: tl.tensor, v: tl.tensor, total: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A shared v after this step. `fuse` and `advance_v` both call this, and get the same bits."""
    clip = load_float(tensor, records.TENSOR.clip)
    beta2 = load_float(tensor, records.TENSOR.beta2)
    one_minus_beta2 = load_float(tensor, records.TENSOR.one_minus_beta2)
    return _advance_v(v, total, size.to(tl.float32), clip, beta2, one_minus_beta2)


@triton.jit
def block_roots(
    tensor: tl.tensor, old_v: tl.tensor, new_v: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Some blocks' roots at this step, flagged if `total` overflowed, and at the previous step."""
    roots = _corrected_root(new_v, load_float(tensor, records.TENSOR.bias_correction))
    roots = _flag_overflow(roots, total)
    return roots, _corrected_root(old_v, load_float(tensor, records.TENSOR.prev_bias_correction))
