"""The compiled driver: the phases of a step, over all tensors of a table.

It knows no format, so it is compiled once. Each thread claims tiles or tensors until none is left.
"""

from functools import cache
from typing import Any

from minimoment.kernels.cpu import factors
from minimoment.kernels.cpu.compiler import compile_function
from minimoment.kernels.cpu.factors import edge
from minimoment.kernels.cpu.pointers import (
    add_up,
    call_at,
    claim,
    floats,
    internal,
    longs,
    mapped,
    span_at,
    tensor_at,
    tile_at,
)
from minimoment.kernels.cpu.records import (
    APPLY,
    BEGIN,
    COLLECT,
    ELEMENT,
    FACTORED,
    MAX_LINES,
    MAX_ROWS,
    REDUCE,
    ROWS,
    SCRATCH_LAST_ROOTS,
    SCRATCH_LINES,
    SCRATCH_ROOTS,
    SCRATCH_SUMS,
    TENSOR,
    TILE,
)
from minimoment.kernels.cpu.spans import report, run_rows
from minimoment.kernels.second_moment import OVERFLOW

TENSOR_BYTES, TILE_BYTES = TENSOR.itemsize, TILE.itemsize
CLAIMED, JOINED = 8, 16  # the offsets of those fields in a `CALL`

#: A fused step updates about this many elements at a time, and sums the next ones meanwhile.
BATCH = 8192

_add = mapped(lambda ops, x, y: x + y)


@internal
def _skipped(call: Any) -> bool:
    return call.skip != 0 and floats(call.skip)[0] != 0


@internal
def _fill(address: int, count: int) -> None:
    for i in range(count):
        floats(address)[i] = 0


@internal
def _begin(call: Any, tensor: Any, index: int) -> None:
    gradient = longs(call.gradients + 16 * tensor.source)
    present = gradient[0] >= 0
    tensor.gradient, tensor.gradient_strides = max(gradient[0], 0), gradient[1]
    tensor.active = present
    at_once = present and not (call.clipping or _skipped(call))
    tensor.fused = at_once and call.fuses != 0 and tensor.sharing == ROWS
    tensor.early = at_once and tensor.small != 0 and (tensor.tile_count == 1 or not tensor.fused)
    floats(call.sums)[index] = present
    if not tensor.early:
        _fill(tensor.sums, tensor.stacks * tensor.per_matrix)
    factors.set_coefficients(call, tensor)


@internal
def _reduce(call: Any, tensor: Any, tile: Any, scratch: int) -> None:
    """Sum a tile's g², and update its rows at once if they are whole blocks of a fused tensor."""
    span, lines = span_at(scratch), scratch + SCRATCH_SUMS
    if tile.column_sums:
        _fill(tile.column_sums, tile.columns)
    span.column_values = tile.column_sums
    sums = tensor.sums + 4 * tile.stack * tensor.per_matrix
    fused = tile.whole != 0 and tensor.fused != 0
    wanted = max(1, min(BATCH // tile.columns, MAX_ROWS // 2)) if fused else MAX_ROWS // 2
    row, block, total, summed = 0, tile.block, 0.0, 0
    while row < tile.rows:
        rows, last = min(wanted, tile.rows - row), block
        if tile.whole:
            last = block + (-(-rows // tensor.width) if tensor.width else 1)
            while edge(tensor, last) - edge(tensor, block) < rows:
                last += 1
            rows = edge(tensor, last) - edge(tensor, block)
        if tile.row_sums:
            lines = tile.row_sums + 4 * row
        elif tile.whole and tensor.width == 1:
            lines = sums + 4 * block
        if rows > summed:
            span.row_values = lines
            run_rows(tensor, tile, row, rows, scratch, False, 0)
        if call.totals:
            total += add_up(lines, rows)
        if tile.whole and tensor.width != 1:
            _add_lines(tensor, lines, tile.row + row, rows, sums, block)
        if fused:
            _set_fused_roots(tensor, tile.stack, block, last, scratch)
            following = sums + 4 * last if tensor.width == 1 else lines
            summed = rows * run_rows(tensor, tile, row, rows, scratch, True, following)
        row, block = row + rows, last
    tile.total = total


@internal
def _set_fused_roots(tensor: Any, stack: int, first: int, last: int, scratch: int) -> None:
    """The roots that these blocks will have. Their v is left to `_scale`, as on other ranks."""
    span, values = span_at(scratch), scratch + SCRATCH_SUMS
    span.row_values, span.last_row_values = scratch + SCRATCH_ROOTS, scratch + SCRATCH_LAST_ROOTS
    factors.advance_blocks(tensor, stack, first, last, values)
    start = 4 * (stack * tensor.per_matrix + first)
    sums, old = tensor.sums + start, tensor.shared + start
    factors.spread_roots(tensor, values, sums, span.row_values, first, last, tensor.correction)
    if tensor.last_roots:
        roots = span.last_row_values
        factors.spread_roots(tensor, old, 0, roots, first, last, tensor.last_correction)


@internal
def _add_lines(tensor: Any, lines: int, first: int, count: int, sums: int, block: int) -> None:
    """Add the sums of `count` lines, of which the first lies in `block`, to their blocks' sums."""
    if tensor.width == 1:
        _add(sums + 4 * first, count, sums + 4 * first, lines)
        return
    done = 0
    while done < count:
        stop, total = min(edge(tensor, block + 1) - first, count), 0.0
        for line in range(done, stop):
            total += floats(lines)[line]
        floats(sums)[block] += total
        done, block = stop, block + 1


@internal
def _collect(call: Any, tensor: Any, index: int) -> None:
    total = 0.0
    for i in range(tensor.tile_count if tensor.active else 0):
        tile = tile_at(call.tiles + TILE_BYTES * (tensor.first_tile + i))
        total += tile.total
        sums = tensor.sums + 4 * tile.stack * tensor.per_matrix
        if tile.row_sums:
            _add_lines(tensor, tile.row_sums, tile.row, tile.rows, sums, tile.block)
        if tile.column_sums:
            sums += 4 * tensor.rows if tensor.sharing == FACTORED else 0
            _add_lines(tensor, tile.column_sums, tile.column, tile.columns, sums, tile.block)
    floats(call.sums)[call.tensor_count + index] = total if call.totals else 0.0


@internal
def _scale(call: Any, tensor: Any, index: int) -> None:
    present, total = floats(call.sums)[index] > 0, floats(call.sums)[call.tensor_count + index]
    tensor.active = present and not _skipped(call) and (total < OVERFLOW or not call.skip_nonfinite)
    tensor.nonfinite = call.nonfinite
    if present:
        report(tensor, total + add_up(tensor.sums, tensor.stacks * tensor.per_matrix))
    if tensor.active:
        factors.set_coefficients(call, tensor)
        if tensor.sharing != ELEMENT:
            factors.update_shared(tensor)
        longs(tensor.step)[0] += 1
        floats(tensor.history)[0] = tensor.correction


@internal
def _apply(tensor: Any, tile: Any, scratch: int) -> None:
    if tensor.fused and tile.whole:
        return
    span, matrix = span_at(scratch), tile.stack * factors.lines_of(tensor)
    row = 4 * (matrix + tile.row)
    column = 4 * (matrix + tile.column + (tensor.rows if tensor.sharing == FACTORED else 0))
    span.column_values, span.last_column_values = tensor.roots + column, tensor.last_roots + column
    for first in range(0, tile.rows, MAX_ROWS):
        at = row + 4 * first
        span.row_values, span.last_row_values = tensor.roots + at, tensor.last_roots + at
        run_rows(tensor, tile, first, min(MAX_ROWS, tile.rows - first), scratch, True, 0)


@internal
def _step_early(call: Any, tensor: Any, index: int, scratch: int) -> None:
    """All phases of one tensor, while its gradient is in the cache. Other ranks add only zeros."""
    first = call.tiles + TILE_BYTES * tensor.first_tile
    tile, lines = tile_at(first), factors.lines_of(tensor)
    own = tensor.roots, tensor.last_roots, tile.column_sums
    if tensor.tile_count == 1 and lines <= MAX_LINES:
        # The thread's memory is in the cache, and the tensor's own is not.
        size = (4 * lines + 63) & -64
        tensor.roots = scratch + SCRATCH_LINES
        tensor.last_roots = tensor.roots + size if tensor.last_roots else 0
        tile.column_sums = tensor.roots + 2 * size if tile.column_sums else 0
    _fill(tensor.sums, tensor.stacks * tensor.per_matrix)
    for i in range(tensor.tile_count):
        _reduce(call, tensor, tile_at(first + TILE_BYTES * i), scratch)
    _collect(call, tensor, index)
    _scale(call, tensor, index)
    for i in range(tensor.tile_count if tensor.active else 0):
        _apply(tensor, tile_at(first + TILE_BYTES * i), scratch)
    tensor.roots, tensor.last_roots, tile.column_sums = own


@internal
def _work_on_tile(call: Any, index: int, scratch: int) -> None:
    span, tile = span_at(scratch), tile_at(call.tiles + TILE_BYTES * index)
    span.tensor = call.tensors + TENSOR_BYTES * tile.tensor
    tensor = tensor_at(span.tensor)
    if tensor.early:
        if call.phase == REDUCE and index == tensor.first_tile:
            _step_early(call, tensor, tile.tensor, scratch)
    elif call.phase == REDUCE:
        if tensor.active and (tensor.sharing != ELEMENT or call.totals):
            _reduce(call, tensor, tile, scratch)
    elif tensor.active:
        _apply(tensor, tile, scratch)


@internal
def _work_on_tensor(call: Any, index: int) -> None:
    tensor = tensor_at(call.tensors + TENSOR_BYTES * index)
    if call.phase == BEGIN:
        _begin(call, tensor, index)
    elif tensor.early:
        return
    elif call.phase == COLLECT:
        _collect(call, tensor, index)
    else:
        _scale(call, tensor, index)


def _work(address: int) -> None:
    call = call_at(address)
    scratch = longs(call.scratches)[claim(address + JOINED)]
    on_tiles = call.phase in (REDUCE, APPLY)
    while True:
        index = claim(address + CLAIMED)
        if index >= (call.tile_count if on_tiles else call.tensor_count):
            return
        if on_tiles:
            _work_on_tile(call, index, scratch)
        else:
            _work_on_tensor(call, index)


@cache
def driver() -> Any:
    """The compiled function of a `CALL`'s address, which each thread runs without the GIL."""
    return compile_function("driver", _work)
