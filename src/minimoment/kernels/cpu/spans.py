"""The compiled hand-over of a tile's rows to an inner loop, whatever their memory layout."""

from typing import Any

from minimoment.kernels.cpu.pointers import (
    add_up,
    floats,
    internal,
    invoke,
    longs,
    shorts,
    span_at,
    words,
)
from minimoment.kernels.cpu.records import ELEMENT, SCRATCH_GRADIENT, SCRATCH_SUMS, SCRATCH_WEIGHT
from minimoment.kernels.second_moment import OVERFLOW


@internal
def report(tensor: Any, total: float) -> None:
    """Name the tensor in `KernelArgs.nonfinite` if a sum of its g² is not finite."""
    if tensor.nonfinite and not total < OVERFLOW:
        floats(tensor.nonfinite)[0] = tensor.label


@internal
def _copy(
    address: int, strides: int, size: int, start: int, count: int, packed: int, back: bool
) -> None:
    """Gather elements of a strided tensor by row-major index, or scatter them back.

    `strides` points to the number of dimensions, then each size and stride, innermost first.
    """
    layout, done = longs(strides), 0
    while done < count:
        rest, at = start + done, 0
        for dimension in range(layout[0]):
            at += rest % layout[1 + 2 * dimension] * layout[2 + 2 * dimension]
            rest //= layout[1 + 2 * dimension]
        run = min(count - done, layout[1] - (start + done) % layout[1])
        for i in range(run):
            here, there = packed + size * (done + i), address + size * (at + i * layout[2])
            source, target = (here, there) if back else (there, here)
            if size == 4:
                words(target)[0] = words(source)[0]
            else:
                shorts(target)[0] = shorts(source)[0]
        done += run


@internal
def run_rows(
    tensor: Any, tile: Any, row: int, rows: int, scratch: int, update: bool, next_sums: int
) -> bool:
    """Run the update loop, or else the square loop, on some rows of a tile.

    Given `next_sums`, an update tries to leave there the sums of as many rows after these, and
    returns whether it did.

    The caller has set the row and column values of the span at `scratch`. Rows of a strided or
    missing gradient, or of a strided weight, go one at a time through the thread's own memory.
    """
    span = span_at(scratch)
    move_weight = update and tensor.weight_strides != 0
    direct = tensor.gradient != 0 and tensor.gradient_strides == 0 and not move_weight
    span.rows, span.columns = rows if direct else 1, tile.columns
    span.pitch, span.index_pitch = tile.pitch, tile.index_pitch
    leads = next_sums != 0 and direct and row + 2 * rows <= tile.rows
    span.ahead_sums = next_sums if leads else scratch + SCRATCH_SUMS
    for first in range(row, row + rows, span.rows):
        at = tile.offset + first * tile.pitch
        start = tensor.offset + at
        span.index = tile.index + first * tile.index_pitch
        span.weight = tensor.weight + start * tensor.weight_bytes
        span.gradient = tensor.gradient + start * tensor.gradient_bytes
        span.remainder = tensor.remainder + (start * tensor.remainder_bits >> 3)
        span.momentum = tensor.momentum + start * tensor.momentum_bytes
        span.variance = tensor.variance + at * tensor.variance_bytes
        if tensor.gradient == 0:
            span.gradient = scratch + SCRATCH_GRADIENT
            for column in range(tile.columns):
                words(span.gradient)[column] = 0
        elif tensor.gradient_strides:
            span.gradient = scratch + SCRATCH_GRADIENT
            strides, size = tensor.gradient_strides, tensor.gradient_bytes
            _copy(tensor.gradient, strides, size, start, tile.columns, span.gradient, False)
        span.ahead = span.gradient + leads * rows * tile.pitch * tensor.gradient_bytes
        strides, size = tensor.weight_strides, tensor.weight_bytes
        if move_weight:
            span.weight = scratch + SCRATCH_WEIGHT
            _copy(tensor.weight, strides, size, start, tile.columns, span.weight, False)
        invoke(tensor.update_loop if update else tensor.square_loop, scratch)
        if update and tensor.sharing == ELEMENT:
            report(tensor, add_up(span.ahead_sums, span.rows))
        if move_weight:
            _copy(tensor.weight, strides, size, start, tile.columns, span.weight, True)
        span.row_values += 4
        span.last_row_values += 4
    return leads and tensor.unscale == 1
