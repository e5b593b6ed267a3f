"""Device functions that the kernels share."""

import triton
import triton.language as tl

from minimoment.kernels import second_moment
from minimoment.kernels.gpu import records
from minimoment.kernels.gpu.tracing import traced

LEVELS = tl.constexpr(records.LEVELS)
VECTORS = tl.constexpr(records.VECTORS)
LANES = tl.constexpr(records.LANES)

_advance, _root = traced(second_moment.advance), traced(second_moment.root)
_flag_overflow = traced(second_moment.flag_overflow)


@triton.jit
def words(address: tl.tensor) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(tl.int64))


@triton.jit
def floats(address: tl.tensor) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(tl.float32))


@triton.jit
def real(record: tl.tensor, field: tl.constexpr) -> tl.tensor:
    """A float field of a record."""
    return tl.load((record + field).to(tl.pointer_type(tl.float32)))


@triton.jit
def report(tensor: tl.tensor, totals: tl.tensor) -> None:
    """Name the tensor in `KernelArgs.nonfinite` if any of these sums of its g² is not finite."""
    address = tl.load(tensor + records.TENSOR.nonfinite) + tl.full(totals.shape, 0, tl.int64)
    label = tl.load(tensor + records.TENSOR.label).to(tl.float32)
    finite = totals < second_moment.OVERFLOW
    tl.store(floats(address), label, ~finite & (address != 0))


@triton.jit
def assignment(
    programs: tl.tensor, tensors: tl.tensor, items: tl.tensor, item_words: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tensor, its region or segment, and which piece of that it works on."""
    own = programs.to(tl.int64).to(tl.pointer_type(tl.int32)) + tl.program_id(0).to(tl.int64) * 3
    tensor = words(tensors) + tl.load(own).to(tl.int64) * records.TENSOR.words
    return tensor, words(items) + tl.load(own + 1).to(tl.int64) * item_words, tl.load(own + 2)


# The order of a longer `tl.sum` depends on how the compiler spreads a tensor over threads, and so
# on its alignment. Sums of pairs have one order, and give the same bits in every kernel variant.


@triton.jit
def add_lanes(x: tl.tensor) -> tl.tensor:
    """The sum of each vector of a chunk."""
    x = tl.sum(tl.reshape(x, (VECTORS, 4, 2)), 2)
    x = tl.sum(tl.reshape(x, (VECTORS, 2, 2)), 2)
    return tl.sum(x, 1)


@triton.jit
def _add_pairs(x: tl.tensor, apart: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(x, (x.numel // (2 * apart), 2, apart))
    return tl.reshape(tl.broadcast_to(tl.sum(pairs, 1)[:, None, :], pairs.shape), x.shape)


@triton.jit
def add_across(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Give each of `VECTORS` values the sum of its run of 2 ** shift."""
    for level in tl.static_range(LEVELS):
        if level < shift:
            x = _add_pairs(x, 1 << level)
    return x


@triton.jit
def add_down(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Give each element of a chunk the sum of its column."""
    for level in tl.static_range(LEVELS):
        if level >= shift:
            x = _add_pairs(x, LANES << level)
    return x


@triton.jit
def advance(tensor: tl.tensor, v: tl.tensor, total: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A shared v after this step. The fused update and `scale` must agree on it to the bit."""
    clip, beta2 = real(tensor, records.TENSOR.clip), real(tensor, records.TENSOR.beta2)
    gain = real(tensor, records.TENSOR.one_minus_beta2)
    return _advance(v, total, size.to(tl.float32), clip, beta2, gain)


@triton.jit
def block_roots(
    tensor: tl.tensor, old: tl.tensor, new: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The roots of some blocks' v after and before this step."""
    now = _flag_overflow(_root(new, real(tensor, records.TENSOR.correction)), total)
    return now, _root(old, real(tensor, records.TENSOR.last_correction))
