"""The kernels that pass over the elements. Each program takes one tile of one region.

`sharing` is that of the blocks, `access` is `records.WIDE`, `PLAIN` or `STRIDED`, `update` is the
traced formula, `relative` is that of the momentum's codec, and the types are those of the stored
words, None for a buffer that is not kept. uint8 stands for two 4-bit words in a byte.
"""

import triton
import triton.language as tl

from minimoment.kernels import noise
from minimoment.kernels.gpu import records
from minimoment.kernels.gpu.common import (
    LANES,
    LEVELS,
    VECTORS,
    add_across,
    add_down,
    add_lanes,
    advance,
    assignment,
    block_roots,
    floats,
    real,
    report,
    words,
)
from minimoment.kernels.gpu.tracing import traced

_counter = traced(noise.counter)


@triton.jit
def _field(record: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(record + field).to(tl.int32)


@triton.jit
def _bounds(region: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's place among its region's tiles, then its first and last rows and columns."""
    height = _field(region, records.REGION.tile_rows)
    width = _field(region, records.REGION.tile_columns)
    columns = _field(region, records.REGION.columns)
    strips = (columns + (width - 1)) // width
    band, strip = tile // strips, tile % strips
    top, left = band * height, strip * width
    bottom = tl.minimum(top + height, _field(region, records.REGION.rows))
    return band, strip, top, bottom, left, tl.minimum(left + width, columns)


@triton.jit
def _chunk(shift: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each vector's row and first column in a chunk, then the chunk's height and width."""
    vector = tl.arange(0, VECTORS)
    row = vector >> shift
    return row, (vector - (row << shift)) * LANES, records.VECTORS >> shift, records.LANES << shift


@triton.jit
def _offsets(
    rows: tl.tensor, pitch: tl.tensor, columns: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    """How far each element is from its chunk's first. `tiling` keeps this within an int32."""
    first = rows * pitch + columns
    if access == records.WIDE:
        first = tl.multiple_of(first, LANES)
    return first[:, None] + tl.arange(0, LANES)[None, :]


@triton.jit
def _mask(live: tl.tensor, columns: tl.tensor, room: tl.tensor, access: tl.constexpr) -> tl.tensor:
    """A chunk's elements that are in `live` rows and in its first `room` columns."""
    if access == records.WIDE:
        mask = tl.broadcast_to((live & (columns < room))[:, None], (VECTORS, LANES))
    else:
        mask = live[:, None] & (columns[:, None] + tl.arange(0, LANES)[None, :] < room)
    return mask


@triton.jit
def _pointers(
    address: tl.tensor,
    dtype: tl.constexpr,
    start: tl.tensor,
    offsets: tl.tensor,
    access: tl.constexpr,
) -> tl.tensor:
    first = address.to(tl.pointer_type(dtype)) + start
    if access == records.WIDE:
        first = tl.multiple_of(first, LANES if dtype == tl.int8 else 16)
    return first + offsets


@triton.jit
def _strided_pointers(
    address: tl.tensor,
    dtype: tl.constexpr,
    strides_at: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    access: tl.constexpr,
) -> tl.tensor:
    """`_pointers` for a weight or a gradient, whose elements need not lie in row-major order."""
    if access == records.STRIDED:
        at, strides = start + offsets, tl.load(strides_at)
        if strides != 0:
            rest, at = at, at * 0
            for dimension in range(_field(words(strides), 0)):
                size = tl.load(words(strides) + 2 * dimension + 1)
                outer = rest // size
                at += (rest - outer * size) * tl.load(words(strides) + 2 * dimension + 2)
                rest = outer
        pointers = address.to(tl.pointer_type(dtype)) + at
    else:
        pointers = _pointers(address, dtype, start, offsets, access)
    return pointers


@triton.jit
def _pairs(
    address: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    room: tl.tensor,
    access: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`_pointers` and `_mask` for a buffer with a byte for every two elements."""
    first, pair = address.to(tl.pointer_type(tl.int8)) + (start >> 1), tl.arange(0, LANES // 2)
    offsets = (rows + columns) >> 1
    if access == records.WIDE:
        first, offsets = tl.multiple_of(first, LANES // 2), tl.multiple_of(offsets, LANES // 2)
        mask = tl.broadcast_to((live & (columns < room))[:, None], (VECTORS, LANES // 2))
    else:
        mask = live[:, None] & (columns[:, None] + 2 * pair[None, :] < room)
    return first + offsets[:, None] + pair[None, :], mask


@triton.jit
def _gradient(
    tensor: tl.tensor,
    address: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
    access: tl.constexpr,
    eviction: tl.constexpr,
) -> tl.tensor:
    strides_at = tensor + records.TENSOR.gradient_strides
    pointers = _strided_pointers(address, dtype, strides_at, start, offsets, access)
    return tl.load(pointers, mask, 0, eviction_policy=eviction)


@triton.jit
def _row_roots(field: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The roots of a chunk's rows, as `scale` left them."""
    return tl.load(floats(tl.load(field)) + rows, live, 1.0)[:, None]


@triton.jit
def _column_roots(
    field: tl.tensor, left: tl.tensor, right: tl.tensor, columns: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    """The same for its columns."""
    offsets = _offsets(columns, 0, columns, access)
    mask = _mask(columns >= 0, columns, right - left, access)
    return tl.load(_pointers(tl.load(field), tl.float32, left, offsets, access), mask, 1.0)


@triton.jit
def _update_rows(
    tensor: tl.tensor,
    region: tl.tensor,
    top: tl.tensor,
    bottom: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    fused_roots: tl.tensor,
    fused_last_roots: tl.tensor,
    fused: tl.constexpr,
    sharing: tl.constexpr,
    access: tl.constexpr,
    gradient_type: tl.constexpr,
    weight_type: tl.constexpr,
    remainder_type: tl.constexpr,
    momentum_type: tl.constexpr,
    variance_type: tl.constexpr,
    update: tl.constexpr,
    relative: tl.constexpr,
) -> None:
    """Decode, update and encode a rectangle in place. A missing gradient counts as zeros.

    One whose columns have roots is a single chunk wide.
    """
    rows, columns, height, width = _chunk(_field(region, records.REGION.shift))
    gradients = tl.load(tensor + records.TENSOR.gradient)
    weights = tl.load(tensor + records.TENSOR.weight)
    remainders = tl.load(tensor + records.TENSOR.remainder)
    momenta = tl.load(tensor + records.TENSOR.momentum)
    variances = tl.load(tensor + records.TENSOR.variance)
    position = tl.load(region + records.REGION.position)
    pitch = tl.load(region + records.REGION.pitch)
    index_pitch = _field(region, records.REGION.index_pitch)
    key = _field(tensor, records.TENSOR.key)
    at = _offsets(rows, pitch.to(tl.int32), columns, access)
    # The random bits count elements modulo 2 ** 32.
    indices = _offsets(rows, index_pitch, columns, records.PLAIN)
    first_counters = _counter(key, _field(region, records.REGION.index) + indices)
    # `key` stands in for what this variant does not have, and `update` does not read.
    column_now, column_last = key, key
    by_column: tl.constexpr = sharing == "columns" or sharing == "factored"
    if by_column:
        column_now = _column_roots(
            region + records.REGION.column_roots, left, right, columns, access
        )
        if relative:
            field = region + records.REGION.last_column_roots
            column_last = _column_roots(field, left, right, columns, access)
    squares = tl.full((VECTORS, LANES), 0, tl.float32)
    for first_row in range(top, bottom, height):
        live = rows < bottom - first_row
        row_now, row_last = key, key
        if fused:
            row_now, row_last = fused_roots[:, None], fused_last_roots[:, None]
        elif sharing == "rows" or sharing == "factored":
            row_now = _row_roots(region + records.REGION.row_roots, first_row + rows, live)
            if relative:
                row_last = _row_roots(
                    region + records.REGION.last_row_roots, first_row + rows, live
                )
        for turn in range(1 if by_column else tl.cdiv(right - left, width)):
            first_column = left + turn * width
            start = position + first_row * pitch + first_column
            mask = _mask(live, columns, right - first_column, access)
            room = tl.where(gradients == records.MISSING, 0, right - first_column)
            held = _mask(live, columns, room, access)
            gradient = _gradient(
                tensor, gradients, start, at, held, gradient_type, access, "evict_first"
            )
            strides_at = tensor + records.TENSOR.weight_strides
            weight_at = _strided_pointers(weights, weight_type, strides_at, start, at, access)
            weight = tl.load(weight_at, mask, eviction_policy="evict_first")
            momentum, remainder, variance = key, key, key
            if momentum_type is not None:
                momentum_at = _pointers(momenta, momentum_type, start, at, access)
                momentum = tl.load(momentum_at, mask, eviction_policy="evict_first")
            if remainder_type is not None and remainder_type == tl.uint8:
                pairs_at, paired = _pairs(
                    remainders, start, rows * pitch.to(tl.int32), live, columns,
                    right - first_column, access,
                )  # fmt: skip
                pairs = tl.load(pairs_at, paired, eviction_policy="evict_first").to(tl.int32)
                remainder = tl.reshape(tl.join((pairs << 28) >> 28, pairs >> 4), (VECTORS, LANES))
            elif remainder_type is not None:
                remainder_at = _pointers(remainders, remainder_type, start, at, access)
                remainder = tl.load(remainder_at, mask, eviction_policy="evict_first")
            if sharing == "element":
                variance_at = _pointers(variances, variance_type, start, at, access)
                variance = tl.load(variance_at, mask, eviction_policy="evict_first")
            counters = _counter(first_counters, first_row * index_pitch + first_column)
            weight, remainder, momentum, variance, gradient = update(
                tensor.to(tl.pointer_type(tl.float32)), gradient, counters,
                weight, remainder, momentum, variance, row_now, row_last, column_now, column_last,
            )  # fmt: skip
            tl.store(weight_at, weight, mask)
            if momentum_type is not None:
                tl.store(momentum_at, momentum, mask)
            if remainder_type is not None and remainder_type == tl.uint8:
                low, high = tl.split(tl.reshape(remainder, (VECTORS, LANES // 2, 2)))
                tl.store(pairs_at, (low & 15) | (high << 4), paired)
            elif remainder_type is not None:
                tl.store(remainder_at, remainder, mask)
            if sharing == "element":
                tl.store(variance_at, variance, mask)
                squares = tl.fma(gradient, gradient, squares)
    if sharing == "element":  # No other kernel need have read this gradient.
        report(tensor, tl.sum(squares, 1))


@triton.jit
def _squares(
    tensor: tl.tensor,
    gradients: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    width: tl.tensor,
    dtype: tl.constexpr,
    access: tl.constexpr,
    eviction: tl.constexpr,
) -> tl.tensor:
    """g², added up over the chunks that lie side by side in the rows from position `start` on."""
    unscale = real(tensor, records.TENSOR.unscale)
    squares = tl.full((VECTORS, LANES), 0, tl.float32)
    for first_column in range(left, right, width):
        mask = _mask(live, columns, right - first_column, access)
        stored = _gradient(
            tensor, gradients, start + first_column, offsets, mask, dtype, access, eviction
        )
        if dtype == tl.int16:
            stored = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        gradient = unscale * stored.to(tl.float32)
        squares = tl.fma(gradient, gradient, squares)
    return squares


@triton.jit
def reduce(
    programs: tl.tensor,
    tensors: tl.tensor,
    regions: tl.tensor,
    sharing: tl.constexpr,
    access: tl.constexpr,
    gradient_type: tl.constexpr,
) -> None:
    """Write a tile's sums of g². One that has column sums is a single chunk wide."""
    tensor, region, tile = assignment(programs, tensors, regions, records.REGION.words)
    band, strip, top, bottom, left, right = _bounds(region, tile)
    shift = _field(region, records.REGION.shift)
    rows, columns, height, width = _chunk(shift)
    gradients = tl.load(tensor + records.TENSOR.gradient)
    bottom = tl.where(gradients == records.MISSING, top, bottom)
    position = tl.load(region + records.REGION.position)
    pitch = tl.load(region + records.REGION.pitch)
    row_sums = floats(tl.load(region + records.REGION.row_sums))
    row_sums += strip * tl.load(region + records.REGION.rows)
    at = _offsets(rows, pitch.to(tl.int32), columns, access)
    total = tl.full((VECTORS,), 0, tl.float32)
    down = tl.full((VECTORS, LANES), 0, tl.float32)
    for first_row in range(top, bottom, height):
        live = rows < bottom - first_row
        squares = _squares(
            tensor, gradients, position + first_row * pitch, at, live, columns, left, right, width,
            gradient_type, access, "",
        )  # fmt: skip
        if sharing == "columns" or sharing == "factored":
            down += squares
        else:
            total += add_lanes(squares)
        if sharing == "rows" or sharing == "factored":
            sums = add_across(add_lanes(squares), shift)
            tl.store(row_sums + first_row + rows, sums, live & (columns == 0))
    if sharing == "columns" or sharing == "factored":
        column_sums = floats(tl.load(region + records.REGION.column_sums))
        column_sums += band * tl.load(region + records.REGION.columns) + left
        mask = _mask(rows == 0, columns, right - left, records.PLAIN)
        tl.store(
            column_sums + _offsets(rows, 0, columns, records.PLAIN), add_down(down, shift), mask
        )
        total = add_lanes(down)
    totals = floats(tl.load(region + records.REGION.totals)) + tile
    vector = tl.arange(0, VECTORS)
    tl.store(totals + vector, add_across(total, LEVELS), vector == 0)


@triton.jit
def fuse(
    programs: tl.tensor,
    tensors: tl.tensor,
    regions: tl.tensor,
    sharing: tl.constexpr,
    access: tl.constexpr,
    gradient_type: tl.constexpr,
    weight_type: tl.constexpr,
    remainder_type: tl.constexpr,
    momentum_type: tl.constexpr,
    variance_type: tl.constexpr,
    update: tl.constexpr,
    relative: tl.constexpr,
) -> None:
    """Sum rows that are whole blocks, and update them while their gradient is in the cache.

    Their v is left to `scale`, which advances it from the same sums here and on other ranks.
    """
    tensor, region, tile = assignment(programs, tensors, regions, records.REGION.words)
    _band, _strip, top, bottom, left, right = _bounds(region, tile)
    height = records.VECTORS >> _field(region, records.REGION.shift)
    bottom = tl.where(tl.load(tensor + records.TENSOR.gradient) == records.MISSING, top, bottom)
    for first_row in range(top, bottom, height):
        # Loaded again on each turn: what they lead to would otherwise hold registers, and spill.
        shift = _field(region, records.REGION.shift)
        rows, columns, _height, width = _chunk(shift)
        row = first_row + rows
        live = row < bottom
        pitch = tl.load(region + records.REGION.pitch)
        start = tl.load(region + records.REGION.position) + first_row * pitch
        at = _offsets(rows, pitch.to(tl.int32), columns, access)
        gradients = tl.load(tensor + records.TENSOR.gradient)
        old = tl.load(floats(tl.load(region + records.REGION.shared)) + row, live, 1.0)
        squares = _squares(
            tensor, gradients, start, at, live, columns, left, right, width,
            gradient_type, access, "evict_last",
        )  # fmt: skip
        sums = add_across(add_lanes(squares), shift)
        row_sums = floats(tl.load(region + records.REGION.row_sums))
        tl.store(row_sums + row, sums, live & (columns == 0))
        if tl.load(tensor + records.TENSOR.active) != 0:
            now, last = block_roots(tensor, old, advance(tensor, old, sums, right), sums)
            _update_rows(
                tensor, region, first_row, tl.minimum(first_row + height, bottom), left, right,
                now, last, True, sharing, access,
                gradient_type, weight_type, remainder_type, momentum_type, variance_type,
                update, relative,
            )  # fmt: skip


@triton.jit
def apply(
    programs: tl.tensor,
    tensors: tl.tensor,
    regions: tl.tensor,
    sharing: tl.constexpr,
    access: tl.constexpr,
    gradient_type: tl.constexpr,
    weight_type: tl.constexpr,
    remainder_type: tl.constexpr,
    momentum_type: tl.constexpr,
    variance_type: tl.constexpr,
    update: tl.constexpr,
    relative: tl.constexpr,
) -> None:
    """Update a tile from its own v, or from the roots that `scale` left."""
    tensor, region, tile = assignment(programs, tensors, regions, records.REGION.words)
    _band, _strip, top, bottom, left, right = _bounds(region, tile)
    if tl.load(tensor + records.TENSOR.active) != 0:
        _update_rows(
            tensor, region, top, bottom, left, right, tile, tile, False, sharing, access,
            gradient_type, weight_type, remainder_type, momentum_type, variance_type,
            update, relative,
        )  # fmt: skip
