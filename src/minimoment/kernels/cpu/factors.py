"""The compiled loops over small vectors: a step's scalars, the shared v, and its roots."""

import math
from typing import Any

import numpy as np
from numba import types

from minimoment.kernels import noise, second_moment
from minimoment.kernels.coefficients import Coefficients, Hyperparameters, coefficients
from minimoment.kernels.cpu.pointers import add_up, doubles, floats, internal, longs, mapped, traced
from minimoment.kernels.cpu.records import COLUMNS, FACTORED

GROUP_BYTES = 8 * len(Hyperparameters._fields)

_coefficients = traced(coefficients, types.UniTuple(types.float32, len(Coefficients._fields)))
_step_key = traced(lambda ops, stream, step: noise.step_key(stream, step), types.int32)
_advance, _root = mapped(second_moment.advance), mapped(second_moment.root)
_column_root, _flag = mapped(second_moment.column_root), mapped(second_moment.flag_overflow)
_gradient_rms, _usual_rms = traced(second_moment.gradient_rms), traced(second_moment.usual_rms)
_tensor_clip = traced(second_moment.tensor_clip)


@internal
def set_coefficients(call: Any, tensor: Any) -> None:
    """Work out a tensor's scalars for its next step."""
    group, t = doubles(call.groups + GROUP_BYTES * tensor.group), longs(tensor.step)[0] + 1
    values = _coefficients(
        group[0], group[1], group[2], group[3], group[4] * tensor.decays, float(t),
        floats(tensor.history)[0],
        1.0 / floats(call.loss_scale)[0] if call.loss_scale else 1.0,
        floats(call.clip)[0] if call.clip else np.float32(1),
    )  # fmt: skip
    for index, value in enumerate(values):
        floats(tensor.coefficients)[index] = value
    tensor.max_grad_ratio = group[5]
    tensor.key = _step_key(np.int32(tensor.stream), np.int32(t))


@internal
def edge(tensor: Any, block: int) -> int:
    """The first line of a block."""
    return block * tensor.width if tensor.width else longs(tensor.edges)[block]


@internal
def _clip_tensor(tensor: Any) -> None:
    """Lower the tensor's clip factor as its sums and its v before this step demand."""
    first, count, lines = 0, tensor.per_matrix, lines_of(tensor)
    if tensor.sharing == FACTORED:
        # The rows cover the matrix, and so do the columns: the fewer will do.
        first = 0 if tensor.rows < tensor.columns else tensor.rows
        count = lines = min(tensor.rows, tensor.columns)
    total, v = 0.0, 0.0
    for stack in range(tensor.stacks):
        start = stack * tensor.per_matrix + first
        for i in range(count):
            total += floats(tensor.sums)[start + i]
            v += floats(tensor.shared)[start + i] * (edge(tensor, i + 1) - edge(tensor, i))
    history, size = floats(tensor.history), tensor.stacks * tensor.rows * tensor.columns
    rms = _gradient_rms(np.float32(total), np.float32(size), tensor.clip)
    mean_v = np.float32(v / (tensor.stacks * lines))
    usual = _usual_rms(mean_v, tensor.last_correction, history[1], history[2])
    tensor.clip = _tensor_clip(np.float32(total), rms, usual, tensor.clip, tensor.max_grad_ratio)
    if rms > 0:
        history[1], history[2] = rms, history[1]


@internal
def advance(tensor: Any, old: int, sums: int, new: int, count: int, size: int) -> None:
    """Advance `count` blocks of one size, at these addresses."""
    clip, beta2, gain, each = tensor.clip, tensor.beta2, tensor.one_minus_beta2, np.float32(size)
    _advance(new, count, old, sums, each, clip, beta2, gain)


@internal
def spread_roots(
    tensor: Any, values: int, sums: int, roots: int, first: int, last: int, correction: Any
) -> None:
    """The roots of the blocks `first:last`, whose v are at `values`, once for each line.

    Given their `sums`, those that overflowed are flagged.
    """
    _root(roots, last - first, values, correction)
    if sums:
        _flag(roots, last - first, roots, sums)
    if tensor.width != 1:
        top = edge(tensor, first)
        # From the end, so that no block's root is overwritten before it is spread.
        for block in range(last - 1, first - 1, -1):
            root = floats(roots)[block - first]
            for line in range(edge(tensor, block), edge(tensor, block + 1)):
                floats(roots)[line - top] = root


@internal
def advance_blocks(tensor: Any, stack: int, first: int, last: int, new: int) -> None:
    """Write to `new` what the blocks `first:last` of one matrix will have as their v."""
    start = 4 * (stack * tensor.per_matrix + first)
    old, sums = tensor.shared + start, tensor.sums + start
    across = tensor.rows if tensor.sharing == COLUMNS else tensor.columns
    if tensor.width:
        advance(tensor, old, sums, new, last - first, tensor.width * across)
        return
    for i in range(last - first):
        size = (edge(tensor, first + i + 1) - edge(tensor, first + i)) * across
        advance(tensor, old + 4 * i, sums + 4 * i, new + 4 * i, 1, size)


@internal
def lines_of(tensor: Any) -> int:
    """The roots that a tensor has for each matrix."""
    if tensor.sharing == FACTORED:
        return tensor.rows + tensor.columns
    return tensor.columns if tensor.sharing == COLUMNS else tensor.rows


@internal
def _write_roots(tensor: Any, stack: int, sums: int, roots: int, correction: Any) -> None:
    values = tensor.shared + 4 * stack * tensor.per_matrix
    roots += 4 * stack * lines_of(tensor)
    factored = tensor.sharing == FACTORED
    count = tensor.rows if factored else tensor.per_matrix
    spread_roots(tensor, values, 0 if factored else sums, roots, 0, count, correction)
    if factored:
        mean = np.float32(add_up(values + 4 * count, tensor.columns) / tensor.columns)
        _column_root(roots + 4 * count, tensor.columns, values + 4 * count, mean)


@internal
def update_shared(tensor: Any) -> None:
    """Advance a tensor's shared v, and leave the roots for the rows that have yet to step."""
    if tensor.max_grad_ratio < math.inf or tensor.sharing == FACTORED:
        _clip_tensor(tensor)
    needed = not (tensor.fused and tensor.all_whole)
    for stack in range(tensor.stacks):
        if needed and tensor.last_roots:
            _write_roots(tensor, stack, 0, tensor.last_roots, tensor.last_correction)
        start = 4 * stack * tensor.per_matrix
        values, sums = tensor.shared + start, tensor.sums + start
        if tensor.sharing == FACTORED:
            skip = 4 * tensor.rows
            advance(tensor, values, sums, values, tensor.rows, tensor.columns)
            advance(tensor, values + skip, sums + skip, values + skip, tensor.columns, tensor.rows)
        else:
            advance_blocks(tensor, stack, 0, tensor.per_matrix, values)
        if needed:
            _write_roots(tensor, stack, sums, tensor.roots, tensor.correction)
