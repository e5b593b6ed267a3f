"""The part of the driver that advances a shared v and writes its roots.

The arithmetic is traced from `second_moment.py`. Arrays are passed as addresses, as in `driver.py`.
"""

import math
from typing import Any

import numpy as np

from minimoment.kernels import second_moment
from minimoment.kernels.cpu.intrinsics import (
    float32s,
    int64s,
    jitable,
    sum_floats,
    traced,
    traced_over_arrays,
)
from minimoment.kernels.cpu.records import COLUMNS, FACTORED

_advance_v = traced_over_arrays(second_moment.advance_v)
_corrected_root = traced_over_arrays(second_moment.corrected_root)
_column_root = traced_over_arrays(second_moment.column_root)
_flag_overflow = traced_over_arrays(second_moment.flag_overflow)
_gradient_rms = traced(second_moment.gradient_rms)
_reference_rms = traced(second_moment.reference_rms)
_tensor_clip = traced(second_moment.tensor_clip)


@jitable
def advance_tensor(tensor: Any) -> None:
    """Advance a tensor's shared v in place, and write its roots if APPLY will need them."""
    if tensor.max_grad_ratio < math.inf or tensor.sharing == FACTORED:
        _clip_tensor(tensor)
    needs_roots = not (tensor.fused and tensor.all_tiles_have_whole_blocks)
    for stack in range(tensor.stacks):
        if needs_roots and tensor.prev_roots:
            _write_matrix_roots(tensor, stack, 0, tensor.prev_roots, tensor.prev_bias_correction)
        start = 4 * stack * tensor.v_per_matrix
        v, sums = tensor.shared_v + start, tensor.sums + start
        if tensor.sharing == FACTORED:
            v_row, row_sums = v, sums
            v_col, column_sums = v + 4 * tensor.rows, sums + 4 * tensor.rows
            _advance_equal_blocks(tensor, v_row, row_sums, v_row, tensor.rows, tensor.columns)
            _advance_equal_blocks(tensor, v_col, column_sums, v_col, tensor.columns, tensor.rows)
        else:
            advance_blocks(tensor, stack, 0, tensor.v_per_matrix, v)
        if needs_roots:
            _write_matrix_roots(tensor, stack, sums, tensor.roots, tensor.bias_correction)


@jitable
def _clip_tensor(tensor: Any) -> None:
    """Apply `max_grad_ratio`: set `tensor.clip` from its sums and from its v before this step."""
    first, count, lines = 0, tensor.v_per_matrix, roots_per_matrix(tensor)
    if tensor.sharing == FACTORED:
        # The rows cover the matrix, and so do the columns. Use whichever are fewer.
        first = 0 if tensor.rows < tensor.columns else tensor.rows
        count = lines = min(tensor.rows, tensor.columns)
    total, v_over_lines = 0.0, 0.0
    for stack in range(tensor.stacks):
        start = stack * tensor.v_per_matrix + first
        for i in range(count):
            total += float32s(tensor.sums)[start + i]
            block_width = first_line(tensor, i + 1) - first_line(tensor, i)
            v_over_lines += float32s(tensor.shared_v)[start + i] * block_width
    history = float32s(tensor.history)
    prev_rms, earlier_rms = history[1], history[2]
    numel = tensor.stacks * tensor.rows * tensor.columns
    rms = _gradient_rms(np.float32(total), np.float32(numel), tensor.clip)
    mean_v = np.float32(v_over_lines / (tensor.stacks * lines))
    reference = _reference_rms(mean_v, tensor.prev_bias_correction, prev_rms, earlier_rms)
    tensor.clip = _tensor_clip(
        np.float32(total), rms, reference, tensor.clip, tensor.max_grad_ratio
    )
    if rms > 0:
        history[1], history[2] = rms, prev_rms


@jitable
def advance_blocks(tensor: Any, stack: int, first: int, stop: int, new_v: int) -> None:
    """Write to `new_v` the v that the blocks `first:stop` of one matrix have after this step."""
    start = 4 * (stack * tensor.v_per_matrix + first)
    old_v, sums = tensor.shared_v + start, tensor.sums + start
    line_length = tensor.rows if tensor.sharing == COLUMNS else tensor.columns
    if tensor.block_width:
        size = tensor.block_width * line_length
        _advance_equal_blocks(tensor, old_v, sums, new_v, stop - first, size)
        return
    for i in range(stop - first):
        size = (first_line(tensor, first + i + 1) - first_line(tensor, first + i)) * line_length
        _advance_equal_blocks(tensor, old_v + 4 * i, sums + 4 * i, new_v + 4 * i, 1, size)


@jitable
def _advance_equal_blocks(
    tensor: Any, old_v: int, sums: int, new_v: int, count: int, size: int
) -> None:
    """Advance the v of `count` blocks that have `size` elements each."""
    clip, beta2, one_minus_beta2 = tensor.clip, tensor.beta2, tensor.one_minus_beta2
    _advance_v(new_v, count, old_v, sums, np.float32(size), clip, beta2, one_minus_beta2)


@jitable
def _write_matrix_roots(
    tensor: Any, stack: int, sums: int, roots: int, bias_correction: Any
) -> None:
    """Write the roots of one matrix's present v to that matrix's part of `roots`."""
    v = tensor.shared_v + 4 * stack * tensor.v_per_matrix
    roots += 4 * stack * roots_per_matrix(tensor)
    factored = tensor.sharing == FACTORED
    count = tensor.rows if factored else tensor.v_per_matrix
    # A factored matrix overflows as a whole, through its clip factor, so no root is flagged.
    write_block_roots(tensor, v, 0 if factored else sums, roots, 0, count, bias_correction)
    if factored:
        v_col = v + 4 * count
        mean_v_col = np.float32(sum_floats(v_col, tensor.columns) / tensor.columns)
        _column_root(roots + 4 * count, tensor.columns, v_col, mean_v_col)


@jitable
def write_block_roots(
    tensor: Any, v: int, sums: int, roots: int, first: int, stop: int, bias_correction: Any
) -> None:
    """Write to `roots` one root for each line of the blocks `first:stop`.

    `v` and `sums` begin at block `first`. Unless `sums` is 0, blocks that overflowed are flagged.
    """
    _corrected_root(roots, stop - first, v, bias_correction)
    if sums:
        _flag_overflow(roots, stop - first, roots, sums)
    if tensor.block_width != 1:
        top = first_line(tensor, first)
        # Repeat each root for its lines. Going backwards overwrites no root before it is read.
        for block in range(stop - 1, first - 1, -1):
            root = float32s(roots)[block - first]
            for line in range(first_line(tensor, block), first_line(tensor, block + 1)):
                float32s(roots)[line - top] = root


@jitable
def first_line(tensor: Any, block: int) -> int:
    """The row or column at which a block begins."""
    return block * tensor.block_width if tensor.block_width else int64s(tensor.block_edges)[block]


@jitable
def roots_per_matrix(tensor: Any) -> int:
    if tensor.sharing == FACTORED:
        return tensor.rows + tensor.columns
    return tensor.columns if tensor.sharing == COLUMNS else tensor.rows
