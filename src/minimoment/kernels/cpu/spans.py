"""The part of the driver that fills a `SPAN` with some rows of a tile, and calls an inner loop.

The inner loops need contiguous rows. So strided tensors are copied to and from the scratch here.
"""

from typing import Any

from minimoment.kernels.cpu.intrinsics import (
    call_function,
    float32s,
    int64s,
    jitable,
    span_at,
    sum_floats,
    uint16s,
    uint32s,
)
from minimoment.kernels.cpu.records import ELEMENT, SCRATCH_GRADIENT, SCRATCH_SUMS, SCRATCH_WEIGHT
from minimoment.kernels.second_moment import OVERFLOW


@jitable
def run_inner_loop(
    tensor: Any, tile: Any, row: int, rows: int, scratch: int, update: bool, next_sums: int
) -> bool:
    """Run the update loop, or else the square loop, on `rows` rows of a tile from `row` on.

    The caller must have set the row and column values of the span in `scratch`.

    Unless `next_sums` is 0, the update loop tries to write there the sums of g² of the next `rows`
    rows. Returns whether those sums are valid.
    """
    span = span_at(scratch)
    copies_weight = update and tensor.weight_strides != 0
    # Rows that must go through the scratch go one at a time.
    in_place = tensor.gradient != 0 and tensor.gradient_strides == 0 and not copies_weight
    span.rows = rows if in_place else 1
    span.columns = tile.columns
    span.pitch, span.index_pitch = tile.pitch, tile.index_pitch
    sums_ahead = next_sums != 0 and in_place and row + 2 * rows <= tile.rows
    span.next_row_sums = next_sums if sums_ahead else scratch + SCRATCH_SUMS
    elements_ahead = rows * tile.pitch if sums_ahead else 0
    for first_row in range(row, row + rows, span.rows):
        in_shard = tile.offset + first_row * tile.pitch
        start = tensor.offset + in_shard
        span.first_index = tile.first_index + first_row * tile.index_pitch
        span.weight = tensor.weight + start * tensor.weight_bytes
        span.gradient = tensor.gradient + start * tensor.gradient_bytes
        span.remainder = tensor.remainder + ((start * tensor.remainder_width) >> 3)
        span.m = tensor.m + start * tensor.m_bytes
        span.v = tensor.v + in_shard * tensor.v_bytes
        if tensor.gradient == 0:  # Only other ranks have a gradient. This rank counts zeros.
            span.gradient = scratch + SCRATCH_GRADIENT
            for column in range(tile.columns):
                uint32s(span.gradient)[column] = 0
        elif tensor.gradient_strides:
            span.gradient = scratch + SCRATCH_GRADIENT
            strides, size = tensor.gradient_strides, tensor.gradient_bytes
            _copy(tensor.gradient, strides, size, start, tile.columns, span.gradient, scatter=False)
        span.next_gradient = span.gradient + elements_ahead * tensor.gradient_bytes
        strides, size = tensor.weight_strides, tensor.weight_bytes
        if copies_weight:
            span.weight = scratch + SCRATCH_WEIGHT
            _copy(tensor.weight, strides, size, start, tile.columns, span.weight, scatter=False)
        call_function(tensor.update_loop if update else tensor.square_loop, scratch)
        if update and tensor.sharing == ELEMENT:
            # Here the loop has summed the span's own rows, which REDUCE may not have read.
            report_nonfinite(tensor, sum_floats(span.next_row_sums, span.rows))
        if copies_weight:
            _copy(tensor.weight, strides, size, start, tile.columns, span.weight, scatter=True)
        span.row_values += 4
        span.prev_row_roots += 4
    # The update loop does not divide those sums by the loss scale.
    return sums_ahead and tensor.unscale == 1


@jitable
def report_nonfinite(tensor: Any, total: float) -> None:
    """Write the tensor's label to `KernelArgs.nonfinite` if this sum of its g² is not finite."""
    if tensor.nonfinite and not total < OVERFLOW:
        float32s(tensor.nonfinite)[0] = tensor.label


@jitable
def _copy(
    strided: int, strides: int, size: int, start: int, count: int, contiguous: int, scatter: bool
) -> None:
    """Gather `count` elements of a strided tensor into a contiguous buffer, or scatter them back.

    `strides` is the address of the tensor's `pack_strides`, `size` is the bytes of one element, and
    `start` is the row-major index of the first.
    """
    layout = int64s(strides)
    dimensions, inner_size, inner_stride = layout[0], layout[1], layout[2]
    done = 0
    while done < count:
        index, offset = start + done, 0
        for dimension in range(dimensions):
            length, stride = layout[1 + 2 * dimension], layout[2 + 2 * dimension]
            offset += index % length * stride
            index //= length
        along_inner = min(count - done, inner_size - (start + done) % inner_size)
        for i in range(along_inner):
            source = strided + size * (offset + i * inner_stride)
            target = contiguous + size * (done + i)
            if scatter:
                source, target = target, source
            if size == 4:
                uint32s(target)[0] = uint32s(source)[0]
            else:
                uint16s(target)[0] = uint16s(source)[0]
        done += along_inner
