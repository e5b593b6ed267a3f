"""The kernels on small vectors: a step's scalars, the blocks' sums, the shared v and its roots.

No value is read by one program and written by another in the same launch. Where threads of one
program may hold copies of a value, a barrier stands between its load and its store.
"""

import triton
import triton.language as tl

from minimoment.kernels import noise, second_moment
from minimoment.kernels.gpu import records
from minimoment.kernels.gpu.common import (
    VECTORS,
    add_across,
    advance,
    assignment,
    block_roots,
    floats,
    real,
    report,
    words,
)
from minimoment.kernels.gpu.tracing import traced, traced_coefficients

_store_coefficients, _step_key = traced_coefficients(), traced(noise.step_key)
_gradient_rms, _usual_rms = traced(second_moment.gradient_rms), traced(second_moment.usual_rms)
_tensor_clip, _column_root = traced(second_moment.tensor_clip), traced(second_moment.column_root)


@triton.jit
def _scalar(address: tl.tensor, default: tl.constexpr) -> tl.tensor:
    return tl.load(floats(address), address != 0, default)


@triton.jit
def _option(group: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(group + field).to(tl.float64, bitcast=True)


@triton.jit
def prepare(
    tensors: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,
    gradients: tl.tensor,
    options: tl.tensor,
    loss_scale: tl.tensor,
    skip: tl.tensor,
    clip: tl.tensor,
    nonfinite: tl.tensor,
    skip_nonfinite: tl.tensor,
    shared: tl.tensor,
) -> None:
    """Work out each tensor's scalars; once the sums are `shared`, also count the step.

    The other kernels read these copies, never a step count or a history of the state.
    """
    index = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    live = index < count
    index = tl.minimum(index, count - 1)
    tensor = words(tensors) + index.to(tl.int64) * records.TENSOR.words
    source = words(gradients) + 2 * tl.load(tensor + records.TENSOR.source)
    gradient, strides = tl.load(source), tl.load(source + 1)
    if shared != 0:
        guarded = tl.load(floats(sums) + count + index, index < count * skip_nonfinite, 0.0)
        active = (tl.load(floats(sums) + index) > 0) & (guarded < second_moment.OVERFLOW)
    else:
        active = gradient != records.MISSING
        tl.store(floats(sums) + index, active.to(tl.float32), live)
        tl.store(floats(sums) + count + index, 0.0, live)
    active = active & (tl.full(index.shape, _scalar(skip, 0.0), tl.float32) == 0)
    tl.store(tensor + records.TENSOR.active, active.to(tl.int64), live)
    tl.store(tensor + records.TENSOR.gradient, gradient, live)
    tl.store(tensor + records.TENSOR.nonfinite, nonfinite, live)
    # The host gives strides by their distance from `gradients`, before it knows that address.
    strides = tl.where(strides == 0, 0, gradients.to(tl.int64) + strides)
    tl.store(tensor + records.TENSOR.gradient_strides, strides, live)

    step_at = words(tl.load(tensor + records.TENSOR.step))
    history = floats(tl.load(tensor + records.TENSOR.history))
    step, last_correction = tl.load(step_at) + 1, tl.load(history)
    last_rms, earlier_rms = tl.load(history + 1), tl.load(history + 2)
    stream = tl.load(tensor + records.TENSOR.stream).to(tl.int32)
    tl.store(tensor + records.TENSOR.key, _step_key(stream, step.to(tl.int32)), live)

    group = words(options) + tl.load(tensor + records.TENSOR.group) * records.OPTIONS.words
    lr = _option(group, records.OPTIONS.lr)
    lr += _scalar(tl.load(group + records.OPTIONS.lr_at), 0.0).to(tl.float64)
    decays = tl.load(tensor + records.TENSOR.decays).to(tl.float64)
    factor = tl.full(index.shape, _scalar(clip, 1.0), tl.float32)
    total, rms = tl.full(index.shape, 0, tl.float32), tl.full(index.shape, 0, tl.float32)
    if shared != 0:
        ratio = _option(group, records.OPTIONS.max_grad_ratio).to(tl.float32)
        mean_at = tl.load(tensor + records.TENSOR.mean_v)
        limited = (ratio < float("inf")) | (tl.load(tensor + records.TENSOR.factored) != 0)
        limited = limited & (mean_at != 0)
        total = tl.load(floats(sums) + count + index)
        size = tl.load(tensor + records.TENSOR.size).to(tl.float32)
        mean_v = tl.load(floats(mean_at), limited, 0.0)
        rms = tl.where(limited, _gradient_rms(total, size, factor), 0.0)
        usual = _usual_rms(mean_v, last_correction, last_rms, earlier_rms)
        factor = tl.where(limited, _tensor_clip(total, rms, usual, factor, ratio), factor)
    correction = _store_coefficients(
        tensor.to(tl.pointer_type(tl.float32)),
        live,
        lr,
        _option(group, records.OPTIONS.beta1),
        _option(group, records.OPTIONS.beta2),
        _option(group, records.OPTIONS.eps),
        _option(group, records.OPTIONS.weight_decay) * decays,
        step.to(tl.float64),
        last_correction,
        tl.div_rn(1.0, _scalar(loss_scale, 1.0)),
        factor,
    )
    tl.debug_barrier()
    if shared != 0:
        tl.store(step_at, step, live & active)
        tl.store(history, correction, live & active)
        tl.store(history + 1, rms, live & active & (rms > 0))
        tl.store(history + 2, last_rms, live & active & (rms > 0))
        report(tensor, total)


@triton.jit
def _lanes(segment: tl.tensor, piece: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each lane's block, whether there is one, and the lane's first line in it; then the shift."""
    shift = tl.load(segment + records.SEGMENT.shift).to(tl.int32)
    lane = tl.arange(0, VECTORS)
    block = (piece.to(tl.int64) * VECTORS + lane) >> shift
    live = block < tl.load(segment + records.SEGMENT.blocks)
    return block, live, lane & ((1 << shift) - 1), shift


@triton.jit
def collect(programs: tl.tensor, tensors: tl.tensor, segments: tl.tensor) -> None:
    """Add up the tiles' partial sums in a fixed order. What this rank does not hold counts 0."""
    tensor, segment, piece = assignment(programs, tensors, segments, records.SEGMENT.words)
    block, live, inner, shift = _lanes(segment, piece)
    width = tl.load(segment + records.SEGMENT.width)
    first = tl.load(segment + records.SEGMENT.first) + block * width + inner
    parts = words(tl.load(segment + records.SEGMENT.parts))
    total = tl.full((VECTORS,), 0, tl.float32)
    present = tl.load(tensor + records.TENSOR.gradient) != records.MISSING
    if present | (tl.load(segment + records.SEGMENT.of_state) != 0):
        for index in range(tl.load(segment + records.SEGMENT.part_count)):
            part = parts + index * records.PART.words
            values = floats(tl.load(part + records.PART.address))
            lines = tl.load(part + records.PART.lines)
            share = real(part, records.PART.share)
            for done in range(0, width, 1 << shift):
                line = first + done - tl.load(part + records.PART.first)
                mask = live & (inner + done < width) & (line >= 0) & (line < lines)
                for layer in range(tl.load(part + records.PART.layers)):
                    total += share * tl.load(values + layer * lines + line, mask, 0.0)
    sums = floats(tl.load(segment + records.SEGMENT.sums))
    tl.store(sums + block, add_across(total, shift), live & (inner == 0))


@triton.jit
def _advanced(
    tensor: tl.tensor, segment: tl.tensor, block: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Some blocks' v before and after this step, and their sums."""
    old = tl.load(floats(tl.load(segment + records.SEGMENT.shared)) + block, live, 0.0)
    total = tl.load(floats(tl.load(segment + records.SEGMENT.sums)) + block, live, 0.0)
    return old, advance(tensor, old, total, tl.load(segment + records.SEGMENT.size)), total


@triton.jit
def _store_roots(
    segment: tl.tensor, line: tl.tensor, mask: tl.tensor, now: tl.tensor, last: tl.tensor
) -> None:
    last_roots = tl.load(segment + records.SEGMENT.last_roots)
    tl.store(floats(tl.load(segment + records.SEGMENT.roots)) + line, now, mask)
    if last_roots != 0:
        tl.store(floats(last_roots) + line, last, mask)


@triton.jit
def _scale_blocks(tensor: tl.tensor, segment: tl.tensor, piece: tl.tensor) -> None:
    block, live, inner, shift = _lanes(segment, piece)
    old, new, total = _advanced(tensor, segment, block, live)
    report(tensor, total)
    # A factored matrix overflows as a whole, through its clip factor.
    total = tl.where(tl.load(tensor + records.TENSOR.factored) != 0, 0.0, total)
    now, last = block_roots(tensor, old, new, total)
    tl.debug_barrier()
    tl.store(floats(tl.load(segment + records.SEGMENT.shared)) + block, new, live & (inner == 0))
    width = tl.load(segment + records.SEGMENT.width)
    for done in range(0, width, 1 << shift):
        line = inner + done
        _store_roots(segment, block * width + line, live & (line < width), now, last)


@triton.jit
def _scale_relative(tensor: tl.tensor, segment: tl.tensor) -> None:
    """All the columns of a factored matrix: one program, because each root needs their mean."""
    count = tl.load(segment + records.SEGMENT.blocks)
    lane = tl.arange(0, 4 * VECTORS)
    old_shares = tl.full(lane.shape, 0, tl.float32)
    new_shares = tl.full(lane.shape, 0, tl.float32)
    for done in range(0, count, 4 * VECTORS):
        old, new, _total = _advanced(tensor, segment, done + lane, done + lane < count)
        old_shares += tl.div_rn(old, count.to(tl.float32))
        new_shares += tl.div_rn(new, count.to(tl.float32))
    old_mean, new_mean = tl.sum(old_shares, 0), tl.sum(new_shares, 0)
    for done in range(0, count, 4 * VECTORS):
        column = done + lane
        old, new, _total = _advanced(tensor, segment, column, column < count)
        now, last = _column_root(new, new_mean), _column_root(old, old_mean)
        tl.debug_barrier()
        tl.store(floats(tl.load(segment + records.SEGMENT.shared)) + column, new, column < count)
        _store_roots(segment, column, column < count, now, last)


@triton.jit
def scale(programs: tl.tensor, tensors: tl.tensor, segments: tl.tensor) -> None:
    """Advance the shared v, and leave a root for each row and column."""
    tensor, segment, piece = assignment(programs, tensors, segments, records.SEGMENT.words)
    if tl.load(tensor + records.TENSOR.active) != 0:
        if tl.load(segment + records.SEGMENT.relative) == 0:
            _scale_blocks(tensor, segment, piece)
        else:
            _scale_relative(tensor, segment)
