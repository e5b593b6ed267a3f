"""The kernels that pass over the elements: `reduce`, `fuse` and `apply`, at the end of this file.

Each program takes one tile of one region, and goes through it one subtile at a time.
`compiler._entry_point` fixes these arguments for each variant:

    sharing    The `Blocks.rule`.
    access     `records.WIDE`, `PLAIN` or `STRIDED`.
    *_type     The type of a buffer's words, or None if there is no such buffer. A remainder of
               uint8 has two 4-bit words in each byte.
    update     The formula, from `tracing.traced_step`.
    relative   Whether the momentum is relative.

`rows` and `columns` hold each vector's row and first column within a subtile. `in_bounds` says for
each vector whether its row is within the tile, and `start` is the offset of the subtile's first
element in the buffers.
"""

import triton
import triton.language as tl

from minimoment.kernels import noise
from minimoment.kernels.gpu import records
from minimoment.kernels.gpu.common import (
    LANES,
    MAX_SHIFT,
    VECTORS,
    block_roots,
    float32s,
    int64s,
    load_float,
    look_up_work,
    next_v,
    report_nonfinite,
    sum_across,
    sum_down,
    sum_lanes,
)
from minimoment.kernels.gpu.tracing import traced

_counter = traced(noise.counter)


@triton.jit
def _load_int32(record: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(record + field).to(tl.int32)


@triton.jit
def _tile_bounds(region: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's row and column in its region's grid, then its top, bottom, left and right edges."""
    height = _load_int32(region, records.REGION.tile_rows)
    width = _load_int32(region, records.REGION.tile_columns)
    columns = _load_int32(region, records.REGION.columns)
    tiles_across = (columns + (width - 1)) // width
    tile_row, tile_column = tile // tiles_across, tile % tiles_across
    top, left = tile_row * height, tile_column * width
    bottom = tl.minimum(top + height, _load_int32(region, records.REGION.rows))
    return tile_row, tile_column, top, bottom, left, tl.minimum(left + width, columns)


@triton.jit
def _subtile_layout(shift: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each vector's row and first column in a subtile, then the subtile's height and width."""
    vector = tl.arange(0, VECTORS)
    row = vector >> shift
    return row, (vector - (row << shift)) * LANES, records.VECTORS >> shift, records.LANES << shift


@triton.jit
def _offsets(
    rows: tl.tensor, pitch: tl.tensor, columns: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    """Each element's offset from its subtile's first. `tiling.py` keeps this within an int32."""
    first = rows * pitch + columns
    if access == records.WIDE:
        first = tl.multiple_of(first, LANES)
    return first[:, None] + tl.arange(0, LANES)[None, :]


@triton.jit
def _mask(
    in_bounds: tl.tensor, columns: tl.tensor, columns_left: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    """Which elements of a subtile are in `in_bounds` rows and the first `columns_left` columns."""
    if access == records.WIDE:
        mask = tl.broadcast_to((in_bounds & (columns < columns_left))[:, None], (VECTORS, LANES))
    else:
        mask = in_bounds[:, None] & (columns[:, None] + tl.arange(0, LANES)[None, :] < columns_left)
    return mask


@triton.jit
def _pointers(
    address: tl.tensor,
    dtype: tl.constexpr,
    start: tl.tensor,
    offsets: tl.tensor,
    access: tl.constexpr,
) -> tl.tensor:
    """Pointers to a subtile of a contiguous buffer. With `WIDE`, they are declared aligned."""
    first = address.to(tl.pointer_type(dtype)) + start
    if access == records.WIDE:
        first = tl.multiple_of(first, LANES if dtype == tl.int8 else 16)
    return first + offsets


@triton.jit
def _strided_pointers(
    address: tl.tensor,
    dtype: tl.constexpr,
    strides_field: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    access: tl.constexpr,
) -> tl.tensor:
    """`_pointers` for a weight or a gradient, whose elements need not lie in row-major order."""
    if access == records.STRIDED:
        element, strides = start + offsets, tl.load(strides_field)
        if strides != 0:
            index, element = element, element * 0
            for dimension in range(_load_int32(int64s(strides), 0)):
                size = tl.load(int64s(strides) + 2 * dimension + 1)
                outer = index // size
                element += (index - outer * size) * tl.load(int64s(strides) + 2 * dimension + 2)
                index = outer
        pointers = address.to(tl.pointer_type(dtype)) + element
    else:
        pointers = _pointers(address, dtype, start, offsets, access)
    return pointers


@triton.jit
def _packed_pointers(
    address: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    in_bounds: tl.tensor,
    columns: tl.tensor,
    columns_left: tl.tensor,
    access: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`_pointers` and `_mask` for a buffer with a byte for every two elements."""
    first, pair = address.to(tl.pointer_type(tl.int8)) + (start >> 1), tl.arange(0, LANES // 2)
    offsets = (rows + columns) >> 1
    if access == records.WIDE:
        first, offsets = tl.multiple_of(first, LANES // 2), tl.multiple_of(offsets, LANES // 2)
        mask = tl.broadcast_to(
            (in_bounds & (columns < columns_left))[:, None], (VECTORS, LANES // 2)
        )
    else:
        mask = in_bounds[:, None] & (columns[:, None] + 2 * pair[None, :] < columns_left)
    return first + offsets[:, None] + pair[None, :], mask


@triton.jit
def _load_gradient(
    tensor: tl.tensor,
    address: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
    access: tl.constexpr,
    eviction: tl.constexpr,
) -> tl.tensor:
    strides_field = tensor + records.TENSOR.gradient_strides
    pointers = _strided_pointers(address, dtype, strides_field, start, offsets, access)
    return tl.load(pointers, mask, 0, eviction_policy=eviction)


@triton.jit
def _load_row_roots(field: tl.tensor, rows: tl.tensor, in_bounds: tl.tensor) -> tl.tensor:
    """The roots of a subtile's rows, which `advance_v` wrote."""
    return tl.load(float32s(tl.load(field)) + rows, in_bounds, 1.0)[:, None]


@triton.jit
def _load_column_roots(
    field: tl.tensor, left: tl.tensor, right: tl.tensor, columns: tl.tensor, access: tl.constexpr
) -> tl.tensor:
    """The roots of a subtile's columns, which `advance_v` wrote."""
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
    fused_prev_roots: tl.tensor,
    fused: tl.constexpr,
    sharing: tl.constexpr,
    access: tl.constexpr,
    gradient_type: tl.constexpr,
    weight_type: tl.constexpr,
    remainder_type: tl.constexpr,
    m_type: tl.constexpr,
    v_type: tl.constexpr,
    update: tl.constexpr,
    relative: tl.constexpr,
) -> None:
    """Run the formula on a rectangle of a region, in place. A missing gradient counts as zeros.

    If `fused`, the rectangle is one subtile high, and the caller passes its rows' roots. If its
    columns have roots, it is one subtile wide.
    """
    rows, columns, height, width = _subtile_layout(_load_int32(region, records.REGION.shift))
    gradient_address = tl.load(tensor + records.TENSOR.gradient)
    weight_address = tl.load(tensor + records.TENSOR.weight)
    remainder_address = tl.load(tensor + records.TENSOR.remainder)
    m_address = tl.load(tensor + records.TENSOR.m)
    v_address = tl.load(tensor + records.TENSOR.v)
    region_offset = tl.load(region + records.REGION.offset)
    pitch = tl.load(region + records.REGION.pitch)
    index_pitch = _load_int32(region, records.REGION.index_pitch)
    key = _load_int32(tensor, records.TENSOR.key)
    offsets = _offsets(rows, pitch.to(tl.int32), columns, access)
    # The random bits count elements modulo 2 ** 32.
    indices = _offsets(rows, index_pitch, columns, records.PLAIN)
    first_counters = _counter(key, _load_int32(region, records.REGION.first_index) + indices)
    # `key` is the placeholder for each argument of `update` that this variant does not use.
    column_roots, prev_column_roots = key, key
    by_column: tl.constexpr = sharing == "columns" or sharing == "factored"
    if by_column:
        column_roots = _load_column_roots(
            region + records.REGION.column_roots, left, right, columns, access
        )
        if relative:
            field = region + records.REGION.prev_column_roots
            prev_column_roots = _load_column_roots(field, left, right, columns, access)
    squares = tl.full((VECTORS, LANES), 0, tl.float32)
    for first_row in range(top, bottom, height):
        in_bounds = rows < bottom - first_row
        row_roots, prev_row_roots = key, key
        if fused:
            row_roots, prev_row_roots = fused_roots[:, None], fused_prev_roots[:, None]
        elif sharing == "rows" or sharing == "factored":
            row_roots = _load_row_roots(
                region + records.REGION.row_roots, first_row + rows, in_bounds
            )
            if relative:
                prev_row_roots = _load_row_roots(
                    region + records.REGION.prev_row_roots, first_row + rows, in_bounds
                )
        for subtile in range(1 if by_column else tl.cdiv(right - left, width)):
            first_column = left + subtile * width
            start = region_offset + first_row * pitch + first_column

            # Load a subtile of each buffer.
            mask = _mask(in_bounds, columns, right - first_column, access)
            columns_left = tl.where(gradient_address == records.MISSING, 0, right - first_column)
            gradient_mask = _mask(in_bounds, columns, columns_left, access)
            gradient = _load_gradient(
                tensor,
                gradient_address,
                start,
                offsets,
                gradient_mask,
                gradient_type,
                access,
                "evict_first",
            )
            strides_field = tensor + records.TENSOR.weight_strides
            weight_pointers = _strided_pointers(
                weight_address, weight_type, strides_field, start, offsets, access
            )
            weight = tl.load(weight_pointers, mask, eviction_policy="evict_first")
            m, remainder, v = key, key, key
            if m_type is not None:
                m_pointers = _pointers(m_address, m_type, start, offsets, access)
                m = tl.load(m_pointers, mask, eviction_policy="evict_first")
            if remainder_type is not None and remainder_type == tl.uint8:
                pair_pointers, pair_mask = _packed_pointers(
                    remainder_address,
                    start,
                    rows * pitch.to(tl.int32),
                    in_bounds,
                    columns,
                    right - first_column,
                    access,
                )
                pairs = tl.load(pair_pointers, pair_mask, eviction_policy="evict_first")
                pairs = pairs.to(tl.int32)
                remainder = tl.reshape(tl.join((pairs << 28) >> 28, pairs >> 4), (VECTORS, LANES))
            elif remainder_type is not None:
                remainder_pointers = _pointers(
                    remainder_address, remainder_type, start, offsets, access
                )
                remainder = tl.load(remainder_pointers, mask, eviction_policy="evict_first")
            if sharing == "element":
                v_pointers = _pointers(v_address, v_type, start, offsets, access)
                v = tl.load(v_pointers, mask, eviction_policy="evict_first")

            # Step it, and store it.
            counters = _counter(first_counters, first_row * index_pitch + first_column)
            weight, remainder, m, v, gradient = update(
                tensor.to(tl.pointer_type(tl.float32)),
                gradient,
                counters,
                weight,
                remainder,
                m,
                v,
                row_roots,
                prev_row_roots,
                column_roots,
                prev_column_roots,
            )
            tl.store(weight_pointers, weight, mask)
            if m_type is not None:
                tl.store(m_pointers, m, mask)
            if remainder_type is not None and remainder_type == tl.uint8:
                low, high = tl.split(tl.reshape(remainder, (VECTORS, LANES // 2, 2)))
                tl.store(pair_pointers, (low & 15) | (high << 4), pair_mask)
            elif remainder_type is not None:
                tl.store(remainder_pointers, remainder, mask)
            if sharing == "element":
                tl.store(v_pointers, v, mask)
                squares = tl.fma(gradient, gradient, squares)
    if sharing == "element":  # `reduce` may not have run, so check the gradient here.
        report_nonfinite(tensor, tl.sum(squares, 1))


@triton.jit
def _sum_squares(
    tensor: tl.tensor,
    gradient_address: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    in_bounds: tl.tensor,
    columns: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    width: tl.tensor,
    dtype: tl.constexpr,
    access: tl.constexpr,
    eviction: tl.constexpr,
) -> tl.tensor:
    """g², added element by element over the subtiles that lie side by side in some rows."""
    unscale = load_float(tensor, records.TENSOR.unscale)
    squares = tl.full((VECTORS, LANES), 0, tl.float32)
    for first_column in range(left, right, width):
        mask = _mask(in_bounds, columns, right - first_column, access)
        stored = _load_gradient(
            tensor, gradient_address, start + first_column, offsets, mask, dtype, access, eviction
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
    """Write a tile's partial sums of g². A tile that has column sums is one subtile wide."""
    tensor, region, tile = look_up_work(programs, tensors, regions, records.REGION.words)
    tile_row, tile_column, top, bottom, left, right = _tile_bounds(region, tile)
    shift = _load_int32(region, records.REGION.shift)
    rows, columns, height, width = _subtile_layout(shift)
    gradient_address = tl.load(tensor + records.TENSOR.gradient)
    bottom = tl.where(gradient_address == records.MISSING, top, bottom)
    region_offset = tl.load(region + records.REGION.offset)
    pitch = tl.load(region + records.REGION.pitch)
    row_sums = float32s(tl.load(region + records.REGION.row_sums))
    row_sums += tile_column * tl.load(region + records.REGION.rows)
    offsets = _offsets(rows, pitch.to(tl.int32), columns, access)
    total = tl.full((VECTORS,), 0, tl.float32)
    column_squares = tl.full((VECTORS, LANES), 0, tl.float32)
    for first_row in range(top, bottom, height):
        in_bounds = rows < bottom - first_row
        squares = _sum_squares(
            tensor,
            gradient_address,
            region_offset + first_row * pitch,
            offsets,
            in_bounds,
            columns,
            left,
            right,
            width,
            gradient_type,
            access,
            eviction="",
        )
        if sharing == "columns" or sharing == "factored":
            column_squares += squares
        else:
            total += sum_lanes(squares)
        if sharing == "rows" or sharing == "factored":
            sums = sum_across(sum_lanes(squares), shift)
            tl.store(row_sums + first_row + rows, sums, in_bounds & (columns == 0))
    if sharing == "columns" or sharing == "factored":
        column_sums = float32s(tl.load(region + records.REGION.column_sums))
        column_sums += tile_row * tl.load(region + records.REGION.columns) + left
        mask = _mask(rows == 0, columns, right - left, records.PLAIN)
        tl.store(
            column_sums + _offsets(rows, 0, columns, records.PLAIN),
            sum_down(column_squares, shift),
            mask,
        )
        total = sum_lanes(column_squares)
    totals = float32s(tl.load(region + records.REGION.totals)) + tile
    vector = tl.arange(0, VECTORS)
    tl.store(totals + vector, sum_across(total, MAX_SHIFT), vector == 0)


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
    m_type: tl.constexpr,
    v_type: tl.constexpr,
    update: tl.constexpr,
    relative: tl.constexpr,
) -> None:
    """Sum rows that are each a block, and update them while their gradient is in the cache.

    Their new v is not stored here. `advance_v` stores it, from the same sums on every rank.
    """
    tensor, region, tile = look_up_work(programs, tensors, regions, records.REGION.words)
    _tile_row, _tile_column, top, bottom, left, right = _tile_bounds(region, tile)
    height = records.VECTORS >> _load_int32(region, records.REGION.shift)
    bottom = tl.where(tl.load(tensor + records.TENSOR.gradient) == records.MISSING, top, bottom)
    for first_row in range(top, bottom, height):
        # These fields are loaded in each iteration. Loaded once, they and the values computed from
        # them would occupy registers throughout, and spill.
        shift = _load_int32(region, records.REGION.shift)
        rows, columns, _height, width = _subtile_layout(shift)
        row = first_row + rows
        in_bounds = row < bottom
        pitch = tl.load(region + records.REGION.pitch)
        start = tl.load(region + records.REGION.offset) + first_row * pitch
        offsets = _offsets(rows, pitch.to(tl.int32), columns, access)
        gradient_address = tl.load(tensor + records.TENSOR.gradient)
        old_v = tl.load(float32s(tl.load(region + records.REGION.shared_v)) + row, in_bounds, 1.0)
        squares = _sum_squares(
            tensor,
            gradient_address,
            start,
            offsets,
            in_bounds,
            columns,
            left,
            right,
            width,
            gradient_type,
            access,
            eviction="evict_last",
        )
        sums = sum_across(sum_lanes(squares), shift)
        row_sums = float32s(tl.load(region + records.REGION.row_sums))
        tl.store(row_sums + row, sums, in_bounds & (columns == 0))
        if tl.load(tensor + records.TENSOR.active) != 0:
            roots, prev_roots = block_roots(tensor, old_v, next_v(tensor, old_v, sums, right), sums)
            _update_rows(
                tensor,
                region,
                first_row,
                tl.minimum(first_row + height, bottom),
                left,
                right,
                fused_roots=roots,
                fused_prev_roots=prev_roots,
                fused=True,
                sharing=sharing,
                access=access,
                gradient_type=gradient_type,
                weight_type=weight_type,
                remainder_type=remainder_type,
                m_type=m_type,
                v_type=v_type,
                update=update,
                relative=relative,
            )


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
    m_type: tl.constexpr,
    v_type: tl.constexpr,
    update: tl.constexpr,
    relative: tl.constexpr,
) -> None:
    """Update a tile from its per-element v, or from the roots that `advance_v` wrote."""
    tensor, region, tile = look_up_work(programs, tensors, regions, records.REGION.words)
    _tile_row, _tile_column, top, bottom, left, right = _tile_bounds(region, tile)
    if tl.load(tensor + records.TENSOR.active) != 0:
        unused = tile  # any value will do for the fused roots
        _update_rows(
            tensor,
            region,
            top,
            bottom,
            left,
            right,
            fused_roots=unused,
            fused_prev_roots=unused,
            fused=False,
            sharing=sharing,
            access=access,
            gradient_type=gradient_type,
            weight_type=weight_type,
            remainder_type=remainder_type,
            m_type=m_type,
            v_type=v_type,
            update=update,
            relative=relative,
        )
