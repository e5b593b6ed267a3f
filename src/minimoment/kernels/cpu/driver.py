"""The driver: the Numba function that runs one phase of a step over all tensors or all tiles.

It knows no storage format, so it is compiled only once. Every thread runs `_run_phase`, and takes
tiles or tensors from a shared counter until none is left. `cpu/__init__.py` lists the phases.

`call`, `tensor`, `tile` and `span` are the records of `records.py`. An array is passed as the
address of its first float32, which is why indices are multiplied by 4.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from minimoment.kernels import noise
from minimoment.kernels.coefficients import Coefficients, Hyperparameters, coefficients
from minimoment.kernels.cpu import shared_v
from minimoment.kernels.cpu.compiler import compile_function
from minimoment.kernels.cpu.intrinsics import (
    call_at,
    fetch_and_increment,
    float32s,
    float64s,
    int64s,
    jitable,
    span_at,
    sum_floats,
    tensor_at,
    tile_at,
    traced,
    traced_over_arrays,
)
from minimoment.kernels.cpu.records import (
    APPLY,
    BEGIN,
    CALL,
    COLLECT,
    ELEMENT,
    FACTORED,
    MAX_LINES,
    MAX_ROWS,
    MISSING,
    REDUCE,
    ROWS,
    SCRATCH_LINES,
    SCRATCH_PREV_ROOTS,
    SCRATCH_ROOTS,
    SCRATCH_SUMS,
    TENSOR,
    TILE,
)
from minimoment.kernels.cpu.shared_v import first_line
from minimoment.kernels.cpu.spans import report_nonfinite, run_inner_loop
from minimoment.kernels.second_moment import OVERFLOW

TENSOR_BYTES, TILE_BYTES = TENSOR.itemsize, TILE.itemsize
GROUP_BYTES = 8 * len(Hyperparameters._fields)
_CALL_OFFSETS = {name: offset for name, (_, offset, *_) in (CALL.fields or {}).items()}
NEXT_ITEM_OFFSET = _CALL_OFFSETS["next_item"]
THREADS_JOINED_OFFSET = _CALL_OFFSETS["threads_joined"]

#: A fused tile is updated about this many elements at a time, while the next ones are summed.
FUSED_BATCH_ELEMENTS = 8192

_add = traced_over_arrays(lambda ops, x, y: x + y)
_coefficients = traced(coefficients, types.UniTuple(types.float32, len(Coefficients._fields)))
_step_key = traced(lambda ops, stream, step: noise.step_key(stream, step), types.int32)


@cache
def driver() -> Any:
    """The compiled `_run_phase`. It runs without the GIL."""
    return compile_function("driver", _run_phase)


def _run_phase(call_address: int) -> None:
    call = call_at(call_address)
    scratch = int64s(call.scratches)[fetch_and_increment(call_address + THREADS_JOINED_OFFSET)]
    works_on_tiles = call.phase in (REDUCE, APPLY)
    while True:
        index = fetch_and_increment(call_address + NEXT_ITEM_OFFSET)
        if index >= (call.tile_count if works_on_tiles else call.tensor_count):
            return
        if works_on_tiles:
            _work_on_tile(call, index, scratch)
        else:
            _work_on_tensor(call, index)


@jitable
def _work_on_tensor(call: Any, index: int) -> None:
    tensor = tensor_at(call.tensors + TENSOR_BYTES * index)
    if call.phase == BEGIN:
        _begin(call, tensor, index)
    elif tensor.steps_at_once:
        return
    elif call.phase == COLLECT:
        _collect(call, tensor, index)
    else:  # ADVANCE_V
        _advance_v_and_step_count(call, tensor, index)


@jitable
def _work_on_tile(call: Any, index: int, scratch: int) -> None:
    span, tile = span_at(scratch), tile_at(call.tiles + TILE_BYTES * index)
    span.tensor = call.tensors + TENSOR_BYTES * tile.tensor
    tensor = tensor_at(span.tensor)
    if tensor.steps_at_once:
        if call.phase == REDUCE and index == tensor.first_tile:
            _step_at_once(call, tensor, tile.tensor, scratch)
    elif call.phase == REDUCE:
        if tensor.active and (tensor.sharing != ELEMENT or call.need_totals):
            _reduce(call, tensor, tile, scratch)
    elif tensor.active:  # APPLY
        _apply(tensor, tile, scratch)


@jitable
def _begin(call: Any, tensor: Any, index: int) -> None:
    """BEGIN: note a tensor's gradient, choose its shortcuts, and compute its coefficients."""
    words = int64s(call.gradients + 16 * tensor.gradient_index)
    gradient, strides = words[0], words[1]
    has_gradient = gradient != MISSING
    tensor.gradient, tensor.gradient_strides = gradient if has_gradient else 0, strides
    tensor.active = has_gradient
    may_update_early = has_gradient and not (call.clipping or _is_skipped(call))
    tensor.fused = may_update_early and call.can_fuse != 0 and tensor.sharing == ROWS
    # A fused tensor with several tiles is faster on several threads.
    suits_one_thread = tensor.is_small != 0 and (tensor.tile_count == 1 or not tensor.fused)
    tensor.steps_at_once = may_update_early and suits_one_thread
    float32s(call.sums)[index] = has_gradient
    if not tensor.steps_at_once:
        _fill_with_zeros(tensor.sums, tensor.stacks * tensor.v_per_matrix)
    _set_coefficients(call, tensor)


@jitable
def _reduce(call: Any, tensor: Any, tile: Any, scratch: int) -> None:
    """REDUCE: sum a tile's g², a batch of rows at a time. If it is fused, update each batch too."""
    span = span_at(scratch)
    if tile.column_sums:
        _fill_with_zeros(tile.column_sums, tile.columns)
    span.column_values = tile.column_sums
    row_sums = scratch + SCRATCH_SUMS
    block_sums = tensor.sums + 4 * tile.stack * tensor.v_per_matrix
    fused = tile.has_whole_blocks != 0 and tensor.fused != 0
    batch_rows = MAX_ROWS // 2
    if fused:
        batch_rows = max(1, min(FUSED_BATCH_ELEMENTS // tile.columns, batch_rows))
    row, block = 0, tile.first_block
    total = 0.0
    rows_summed_ahead = 0  # by the update of the previous batch
    while row < tile.rows:
        rows, stop_block = min(batch_rows, tile.rows - row), block
        if tile.has_whole_blocks:  # Round the batch up to whole blocks.
            stop_block = block + (-(-rows // tensor.block_width) if tensor.block_width else 1)
            while first_line(tensor, stop_block) - first_line(tensor, block) < rows:
                stop_block += 1
            rows = first_line(tensor, stop_block) - first_line(tensor, block)
        if tile.row_sums:
            row_sums = tile.row_sums + 4 * row
        elif tile.has_whole_blocks and tensor.block_width == 1:
            row_sums = block_sums + 4 * block
        if rows > rows_summed_ahead:
            span.row_values = row_sums
            run_inner_loop(tensor, tile, row, rows, scratch, update=False, next_sums=0)
        if call.need_totals:
            total += sum_floats(row_sums, rows)
        if tile.has_whole_blocks and tensor.block_width != 1:
            _add_lines_to_blocks(tensor, row_sums, tile.row + row, rows, block_sums, block)
        if fused:
            _set_fused_roots(tensor, tile.stack, block, stop_block, scratch)
            next_sums = block_sums + 4 * stop_block if tensor.block_width == 1 else row_sums
            summed_ahead = run_inner_loop(
                tensor, tile, row, rows, scratch, update=True, next_sums=next_sums
            )
            rows_summed_ahead = rows if summed_ahead else 0
        row, block = row + rows, stop_block
    tile.total = total


@jitable
def _set_fused_roots(tensor: Any, stack: int, first: int, stop: int, scratch: int) -> None:
    """Give the span the roots that the blocks `first:stop` will have after this step.

    Their v is not stored here. ADVANCE_V stores it, from the same sums on every rank.
    """
    span = span_at(scratch)
    span.row_values, span.prev_row_roots = scratch + SCRATCH_ROOTS, scratch + SCRATCH_PREV_ROOTS
    new_v = scratch + SCRATCH_SUMS
    shared_v.advance_blocks(tensor, stack, first, stop, new_v)
    start = 4 * (stack * tensor.v_per_matrix + first)
    sums, old_v = tensor.sums + start, tensor.shared_v + start
    shared_v.write_block_roots(
        tensor, new_v, sums, span.row_values, first, stop, tensor.bias_correction
    )
    if tensor.prev_roots:
        shared_v.write_block_roots(
            tensor, old_v, 0, span.prev_row_roots, first, stop, tensor.prev_bias_correction
        )


@jitable
def _collect(call: Any, tensor: Any, index: int) -> None:
    """COLLECT: add the sums of a tensor's tiles into `Kernel.sums`, in the tiles' order."""
    total = 0.0
    for i in range(tensor.tile_count if tensor.active else 0):
        tile = tile_at(call.tiles + TILE_BYTES * (tensor.first_tile + i))
        total += tile.total
        sums = tensor.sums + 4 * tile.stack * tensor.v_per_matrix
        if tile.row_sums:
            _add_lines_to_blocks(tensor, tile.row_sums, tile.row, tile.rows, sums, tile.first_block)
        if tile.column_sums:
            if tensor.sharing == FACTORED:  # v_col follows v_row.
                sums += 4 * tensor.rows
            _add_lines_to_blocks(
                tensor, tile.column_sums, tile.column, tile.columns, sums, tile.first_block
            )
    float32s(call.sums)[call.tensor_count + index] = total if call.need_totals else 0.0


@jitable
def _advance_v_and_step_count(call: Any, tensor: Any, index: int) -> None:
    """ADVANCE_V: decide whether a tensor steps. If so, advance its shared v and its step count."""
    some_rank_has_gradient = float32s(call.sums)[index] > 0
    total = float32s(call.sums)[call.tensor_count + index]
    is_allowed = total < OVERFLOW or not call.skip_nonfinite
    tensor.active = some_rank_has_gradient and not _is_skipped(call) and is_allowed
    tensor.nonfinite = call.nonfinite
    if some_rank_has_gradient:
        # `total` is 0 unless the step needs totals, so the blocks' sums are checked too.
        block_total = sum_floats(tensor.sums, tensor.stacks * tensor.v_per_matrix)
        report_nonfinite(tensor, total + block_total)
    if tensor.active:
        _set_coefficients(call, tensor)  # again, because the clip factor is known only now
        if tensor.sharing != ELEMENT:
            shared_v.advance_tensor(tensor)
        int64s(tensor.step)[0] += 1
        float32s(tensor.history)[0] = tensor.bias_correction


@jitable
def _apply(tensor: Any, tile: Any, scratch: int) -> None:
    """APPLY: update a tile with the roots that ADVANCE_V wrote, unless REDUCE has updated it."""
    if tensor.fused and tile.has_whole_blocks:
        return
    span = span_at(scratch)
    matrix_start = tile.stack * shared_v.roots_per_matrix(tensor)
    columns_start = matrix_start + (tensor.rows if tensor.sharing == FACTORED else 0)
    column_offset = 4 * (columns_start + tile.column)
    span.column_values = tensor.roots + column_offset
    span.prev_column_roots = tensor.prev_roots + column_offset
    for row in range(0, tile.rows, MAX_ROWS):
        row_offset = 4 * (matrix_start + tile.row + row)
        span.row_values = tensor.roots + row_offset
        span.prev_row_roots = tensor.prev_roots + row_offset
        rows = min(MAX_ROWS, tile.rows - row)
        # The loop is `Formula.step`, which `loops.update_loop` compiled when the kernel was built.
        run_inner_loop(tensor, tile, row, rows, scratch, update=True, next_sums=0)


@jitable
def _step_at_once(call: Any, tensor: Any, index: int, scratch: int) -> None:
    """Run REDUCE to APPLY for one small tensor, while its gradient is in the cache.

    This need not wait for the all-reduce: the tensor is wholly on this rank, so others add zeros.
    """
    tiles = call.tiles + TILE_BYTES * tensor.first_tile
    tile, root_count = tile_at(tiles), shared_v.roots_per_matrix(tensor)
    own_buffers = tensor.roots, tensor.prev_roots, tile.column_sums
    if tensor.tile_count == 1 and root_count <= MAX_LINES:
        # Borrow the scratch, which is in the cache. The tensor's own buffers are not.
        buffer_bytes = (4 * root_count + 63) & -64
        tensor.roots = scratch + SCRATCH_LINES
        tensor.prev_roots = tensor.roots + buffer_bytes if tensor.prev_roots else 0
        tile.column_sums = tensor.roots + 2 * buffer_bytes if tile.column_sums else 0
    _fill_with_zeros(tensor.sums, tensor.stacks * tensor.v_per_matrix)
    for i in range(tensor.tile_count):
        _reduce(call, tensor, tile_at(tiles + TILE_BYTES * i), scratch)
    _collect(call, tensor, index)
    _advance_v_and_step_count(call, tensor, index)
    for i in range(tensor.tile_count if tensor.active else 0):
        _apply(tensor, tile_at(tiles + TILE_BYTES * i), scratch)
    tensor.roots, tensor.prev_roots, tile.column_sums = own_buffers


@jitable
def _set_coefficients(call: Any, tensor: Any) -> None:
    """Write the scalars of a tensor's next step to its record."""
    group = float64s(call.groups + GROUP_BYTES * tensor.group)  # a `Hyperparameters`
    lr, beta1, beta2, eps = group[0], group[1], group[2], group[3]
    weight_decay, max_grad_ratio = group[4] * tensor.has_weight_decay, group[5]
    t = int64s(tensor.step)[0] + 1
    prev_bias_correction = float32s(tensor.history)[0]
    unscale = 1.0 / float32s(call.loss_scale)[0] if call.loss_scale else 1.0
    clip = float32s(call.clip)[0] if call.clip else np.float32(1)
    values = _coefficients(
        lr, beta1, beta2, eps, weight_decay, float(t), prev_bias_correction, unscale, clip
    )
    for index, value in enumerate(values):
        float32s(tensor.coefficients)[index] = value
    tensor.max_grad_ratio = max_grad_ratio
    tensor.key = _step_key(np.int32(tensor.stream), np.int32(t))


@jitable
def _add_lines_to_blocks(
    tensor: Any, line_sums: int, line: int, count: int, block_sums: int, block: int
) -> None:
    """Add the sums of `count` lines, from `line` on, to their blocks. `line` lies in `block`."""
    if tensor.block_width == 1:
        _add(block_sums + 4 * line, count, block_sums + 4 * line, line_sums)
        return
    done = 0
    while done < count:
        stop = min(first_line(tensor, block + 1) - line, count)
        total = 0.0
        for i in range(done, stop):
            total += float32s(line_sums)[i]
        float32s(block_sums)[block] += total
        done, block = stop, block + 1


@jitable
def _is_skipped(call: Any) -> bool:
    return call.skip != 0 and float32s(call.skip)[0] != 0


@jitable
def _fill_with_zeros(address: int, count: int) -> None:
    for i in range(count):
        float32s(address)[i] = 0
