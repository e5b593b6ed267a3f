"""The compiled arithmetic on small vectors: a step's scalars, the shared v, and its roots."""

import math
from typing import Any

import numpy as np

from minimoment.kernels.cpu.pointers import doubles, floats, internal, longs, step_key
from minimoment.kernels.cpu.records import COLUMNS, FACTORED
from minimoment.kernels.formula import FACTORED_LIMIT


@internal
def set_coefficients(call: Any, tensor: Any) -> None:
    """Work out a tensor's scalars for its next step."""
    options = doubles(call.groups + 40 * tensor.group)
    lr, beta1, beta2 = options[0], options[1], options[2]
    t = longs(tensor.step)[0] + 1
    tensor.unscale = 1.0 / floats(call.loss_scale)[0] if call.loss_scale else 1.0
    tensor.clip = floats(call.clip)[0] if call.clip else 1.0
    tensor.keep = 1.0 - lr * options[4] * tensor.decays
    tensor.rate = lr / (1.0 - beta1 ** float(t))
    tensor.limit = lr * FACTORED_LIMIT
    tensor.beta1, tensor.gain1 = beta1, 1.0 - beta1
    tensor.beta2, tensor.gain2 = beta2, 1.0 - beta2
    tensor.eps = options[3]
    tensor.scale = tensor.unscale * tensor.clip
    tensor.correction = 1.0 / math.sqrt(1.0 - beta2 ** float(t))
    tensor.last_correction = floats(tensor.correction_at)[0]
    tensor.key = step_key(tensor.stream, t)


@internal
def edge(tensor: Any, block: int) -> int:
    """The first line of a block."""
    return block * tensor.width if tensor.width else longs(tensor.edges)[block]


@internal
def advanced(v: Any, total: Any, size: Any, clip: Any, beta2: Any, gain2: Any) -> Any:
    """A shared v after one step, from its block's sum of g². All are float32."""
    return v * beta2 + total / size * clip * clip * gain2


@internal
def advance(tensor: Any, old: int, sums: int, new: int, count: int, size: int) -> None:
    """`advanced` for `count` blocks of one size, at these addresses."""
    clip, beta2, gain2, each = tensor.clip, tensor.beta2, tensor.gain2, np.float32(size)
    for i in range(count):
        floats(new)[i] = advanced(floats(old)[i], floats(sums)[i], each, clip, beta2, gain2)


@internal
def take_roots(values: int, roots: int, count: int, correction: Any) -> None:
    for i in range(count):
        floats(roots)[i] = np.sqrt(floats(values)[i]) * correction


@internal
def spread_roots(tensor: Any, values: int, roots: int, first: int, last: int, scale: Any) -> None:
    """The roots of the blocks `first:last`, whose v are at `values`, once for each line."""
    if tensor.width == 1:
        take_roots(values, roots, last - first, scale)
        return
    top = edge(tensor, first)
    for block in range(first, last):
        root = np.sqrt(floats(values)[block - first]) * scale
        for line in range(edge(tensor, block), edge(tensor, block + 1)):
            floats(roots)[line - top] = root


@internal
def advance_blocks(tensor: Any, stack: int, first: int, last: int, new: int) -> None:
    """Write to `new` what the blocks `first:last` of one matrix will have as their v."""
    start = 4 * (stack * tensor.per_matrix + first)
    old, sums = tensor.shared + start, tensor.sums + start
    across = tensor.rows if tensor.rule == COLUMNS else tensor.columns
    if tensor.width:
        advance(tensor, old, sums, new, last - first, tensor.width * across)
        return
    for i in range(last - first):
        size = (edge(tensor, first + i + 1) - edge(tensor, first + i)) * across
        advance(tensor, old + 4 * i, sums + 4 * i, new + 4 * i, 1, size)


@internal
def lines_of(tensor: Any) -> int:
    """The roots that a tensor has for each matrix."""
    if tensor.rule == FACTORED:
        return tensor.rows + tensor.columns
    return tensor.columns if tensor.rule == COLUMNS else tensor.rows


@internal
def _write_roots(tensor: Any, stack: int, roots: int, correction: Any) -> None:
    values = tensor.shared + 4 * stack * tensor.per_matrix
    roots += 4 * stack * lines_of(tensor)
    if tensor.rule != FACTORED:
        spread_roots(tensor, values, roots, 0, tensor.per_matrix, correction)
        return
    take_roots(values, roots, tensor.rows, correction)
    by_column, total = floats(values + 4 * tensor.rows), 0.0
    for column in range(tensor.columns):
        total += by_column[column]
    mean = np.float32(total / tensor.columns)
    divisor, shares = mean if mean > 0 else np.float32(1), floats(roots + 4 * tensor.rows)
    for column in range(tensor.columns):
        shares[column] = np.sqrt(by_column[column] / divisor)


@internal
def update_shared(tensor: Any) -> None:
    """Advance a tensor's shared v, and leave the roots for the rows that have yet to step."""
    needed = not (tensor.fused and tensor.all_whole)
    for stack in range(tensor.stacks):
        if needed and tensor.last_roots:
            _write_roots(tensor, stack, tensor.last_roots, tensor.last_correction)
        start = 4 * stack * tensor.per_matrix
        values, sums = tensor.shared + start, tensor.sums + start
        if tensor.rule == FACTORED:
            skip = 4 * tensor.rows
            advance(tensor, values, sums, values, tensor.rows, tensor.columns)
            advance(tensor, values + skip, sums + skip, values + skip, tensor.columns, tensor.rows)
        else:
            advance_blocks(tensor, stack, 0, tensor.per_matrix, values)
        if needed:
            _write_roots(tensor, stack, tensor.roots, tensor.correction)
