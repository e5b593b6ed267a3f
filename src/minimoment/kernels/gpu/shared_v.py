"""The kernels that work on segments: `collect` adds up the sums of g², and `advance_v` uses them.

No value is read by one program and written by another in the same launch. Where several threads of
one program may hold copies of a value, a barrier stands between its load and its store.
"""

import triton
import triton.language as tl

from minimoment.kernels import second_moment
from minimoment.kernels.gpu import records
from minimoment.kernels.gpu.common import (
    VECTORS,
    block_roots,
    float32s,
    int64s,
    load_float,
    look_up_work,
    next_v,
    report_nonfinite,
    sum_across,
)
from minimoment.kernels.gpu.tracing import traced

_column_root = traced(second_moment.column_root)


@triton.jit
def _workers(segment: tl.tensor, piece: tl.tensor) -> tuple[tl.tensor, ...]:
    """Divide one piece of a segment among this program's `VECTORS` workers, 2 ** shift to a block.

    Returns each worker's block, whether that block exists, the worker's first line in the block,
    and the shift.
    """
    shift = tl.load(segment + records.SEGMENT.shift).to(tl.int32)
    worker = tl.arange(0, VECTORS)
    block = (piece.to(tl.int64) * VECTORS + worker) >> shift
    in_bounds = block < tl.load(segment + records.SEGMENT.blocks)
    return block, in_bounds, worker & ((1 << shift) - 1), shift


@triton.jit
def collect(programs: tl.tensor, tensors: tl.tensor, segments: tl.tensor) -> None:
    """Add up the tiles' partial sums in a fixed order. Lines on other ranks count as 0."""
    tensor, segment, piece = look_up_work(programs, tensors, segments, records.SEGMENT.words)
    block, in_bounds, line_in_block, shift = _workers(segment, piece)
    width = tl.load(segment + records.SEGMENT.block_width)
    first_line = tl.load(segment + records.SEGMENT.first_line) + block * width + line_in_block
    parts = int64s(tl.load(segment + records.SEGMENT.parts))
    total = tl.full((VECTORS,), 0, tl.float32)
    has_gradient = tl.load(tensor + records.TENSOR.gradient) != records.MISSING
    if has_gradient | (tl.load(segment + records.SEGMENT.sums_state) != 0):
        for index in range(tl.load(segment + records.SEGMENT.part_count)):
            part = parts + index * records.PART.words
            values = float32s(tl.load(part + records.PART.address))
            lines = tl.load(part + records.PART.lines)
            share = load_float(part, records.PART.share)
            for done in range(0, width, 1 << shift):
                line = first_line + done - tl.load(part + records.PART.first_line)
                mask = in_bounds & (line_in_block + done < width) & (line >= 0) & (line < lines)
                for layer in range(tl.load(part + records.PART.layers)):
                    total += share * tl.load(values + layer * lines + line, mask, 0.0)
    sums = float32s(tl.load(segment + records.SEGMENT.sums))
    tl.store(sums + block, sum_across(total, shift), in_bounds & (line_in_block == 0))


@triton.jit
def _load_and_advance(
    tensor: tl.tensor, segment: tl.tensor, block: tl.tensor, in_bounds: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Some blocks' v before this step, their v after it, and their sums of g²."""
    old_v = tl.load(float32s(tl.load(segment + records.SEGMENT.shared_v)) + block, in_bounds, 0.0)
    total = tl.load(float32s(tl.load(segment + records.SEGMENT.sums)) + block, in_bounds, 0.0)
    new_v = next_v(tensor, old_v, total, tl.load(segment + records.SEGMENT.block_numel))
    return old_v, new_v, total


@triton.jit
def _store_roots(
    segment: tl.tensor, line: tl.tensor, mask: tl.tensor, roots: tl.tensor, prev_roots: tl.tensor
) -> None:
    prev_roots_address = tl.load(segment + records.SEGMENT.prev_roots)
    tl.store(float32s(tl.load(segment + records.SEGMENT.roots)) + line, roots, mask)
    if prev_roots_address != 0:
        tl.store(float32s(prev_roots_address) + line, prev_roots, mask)


@triton.jit
def _advance_blocks(tensor: tl.tensor, segment: tl.tensor, piece: tl.tensor) -> None:
    block, in_bounds, line_in_block, shift = _workers(segment, piece)
    old_v, new_v, total = _load_and_advance(tensor, segment, block, in_bounds)
    report_nonfinite(tensor, total)
    # A factored matrix overflows as a whole, through its clip factor, so no root is flagged.
    total = tl.where(tl.load(tensor + records.TENSOR.is_factored) != 0, 0.0, total)
    roots, prev_roots = block_roots(tensor, old_v, new_v, total)
    tl.debug_barrier()
    shared_v = float32s(tl.load(segment + records.SEGMENT.shared_v))
    tl.store(shared_v + block, new_v, in_bounds & (line_in_block == 0))
    width = tl.load(segment + records.SEGMENT.block_width)
    for done in range(0, width, 1 << shift):
        line = line_in_block + done
        _store_roots(segment, block * width + line, in_bounds & (line < width), roots, prev_roots)


@triton.jit
def _advance_v_col(tensor: tl.tensor, segment: tl.tensor) -> None:
    """Advance a factored matrix's v_col. One program does it, as each root needs the mean."""
    count = tl.load(segment + records.SEGMENT.blocks)
    worker = tl.arange(0, 4 * VECTORS)
    old_partial_means = tl.full(worker.shape, 0, tl.float32)
    new_partial_means = tl.full(worker.shape, 0, tl.float32)
    for done in range(0, count, 4 * VECTORS):
        old_v, new_v, _total = _load_and_advance(
            tensor, segment, done + worker, done + worker < count
        )
        old_partial_means += tl.div_rn(old_v, count.to(tl.float32))
        new_partial_means += tl.div_rn(new_v, count.to(tl.float32))
    old_mean, new_mean = tl.sum(old_partial_means, 0), tl.sum(new_partial_means, 0)
    for done in range(0, count, 4 * VECTORS):
        column = done + worker
        old_v, new_v, _total = _load_and_advance(tensor, segment, column, column < count)
        roots, prev_roots = _column_root(new_v, new_mean), _column_root(old_v, old_mean)
        tl.debug_barrier()
        shared_v = float32s(tl.load(segment + records.SEGMENT.shared_v))
        tl.store(shared_v + column, new_v, column < count)
        _store_roots(segment, column, column < count, roots, prev_roots)


@triton.jit
def advance_v(programs: tl.tensor, tensors: tl.tensor, segments: tl.tensor) -> None:
    """Advance the shared v in place, and write a root for each row and column."""
    tensor, segment, piece = look_up_work(programs, tensors, segments, records.SEGMENT.words)
    if tl.load(tensor + records.TENSOR.active) != 0:
        if tl.load(segment + records.SEGMENT.is_v_col) == 0:
            _advance_blocks(tensor, segment, piece)
        else:
            _advance_v_col(tensor, segment)
