"""Cuts a slab into the tiles that the threads take. `kernel.py` calls `tiles`.

The tiles depend only on shapes, so the order of every sum is the same for any number of threads.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minimoment.core.blocks import Blocks
from minimoment.core.integers import ceil_div
from minimoment.core.shards import Slab
from minimoment.kernels.chunks import block_edges
from minimoment.kernels.cpu.records import MAX_COLUMNS, MAX_ROWS
from minimoment.kernels.table import first_index, split

#: The elements in a tile, roughly.
TILE_SIZE = 1 << 18
#: The largest block or tensor that one thread sums and then updates while it is in the cache.
MAX_CACHED_ELEMENTS = 1 << 21
#: The length of the rows that a tensor with a per-element v is cut into.
_FLAT_COLUMNS = 4096


class Tile(NamedTuple):
    """The fields of `records.TILE` that say where a tile lies.

    Attributes:
        offset, pitch: Its first element and its pitch in this rank's shard.
        first_index, index_pitch: The same in the whole tensor. The random bits depend on these.
        stack, row, rows, column, columns: Its matrix, and its rectangle in that matrix.
        first_block: The block that its first line belongs to.
        has_whole_blocks: Whether it consists of whole blocks of rows, so that the sums of those
            blocks need nothing from any other tile or rank.
    """

    offset: int
    pitch: int
    first_index: int
    index_pitch: int
    stack: int
    row: int
    rows: int
    column: int
    columns: int
    first_block: int
    has_whole_blocks: bool


def uniform_width(blocks: Blocks) -> int:
    """The number of lines in each block, or 0 if the blocks differ. It is 1 for a factored v."""
    if len(blocks.runs) > 1:
        return 0
    return blocks.runs[0].width if blocks.runs else 1


def tiles(blocks: Blocks, slab: Slab) -> Iterator[Tile]:
    has_full_rows = slab.columns == blocks.view.columns
    if blocks.rule == "element" and has_full_rows:
        yield from _flat_tiles(slab, first_index(blocks, slab))
        return
    tile_rows = max(1, TILE_SIZE // slab.columns)
    if blocks.rule in ("columns", "factored"):
        # Each tile keeps its own column sums, so a large matrix is cut into only a few.
        eighth_of_rows = ceil_div(slab.rows, 8)
        tile_rows = max(tile_rows, min(eighth_of_rows, 2048), 32)
    widest_block = max((run.width for run in blocks.runs), default=1)
    tiles_can_hold_blocks = (
        blocks.rule in ("rows", "factored")
        and has_full_rows
        and slab.columns <= MAX_COLUMNS
        and widest_block <= MAX_ROWS // 2
        and widest_block * slab.columns <= MAX_CACHED_ELEMENTS
    )
    bands = _cut_at_blocks(blocks, slab, tile_rows) if tiles_can_hold_blocks else [(slab, False)]
    for band, has_whole_blocks in bands:
        parts = [band] if has_whole_blocks else split(band, tile_rows, MAX_COLUMNS)
        for part in parts:
            first_line = part.column if blocks.rule == "columns" else part.row
            yield Tile(
                offset=part.offset,
                pitch=slab.columns,
                first_index=first_index(blocks, part),
                index_pitch=blocks.view.columns,
                stack=part.stack,
                row=part.row,
                rows=part.rows,
                column=part.column,
                columns=part.columns,
                first_block=_block_of(blocks, first_line),
                has_whole_blocks=has_whole_blocks,
            )


def _flat_tiles(slab: Slab, slab_index: int) -> Iterator[Tile]:
    """Tiles for a per-element v. The shape does not matter then, and long rows vectorize best."""
    numel, done = slab.rows * slab.columns, 0
    while done < numel:
        columns = min(_FLAT_COLUMNS, numel - done)
        rows = min(TILE_SIZE, numel - done) // columns
        yield Tile(
            offset=slab.offset + done,
            pitch=columns,
            first_index=slab_index + done,
            index_pitch=columns,
            stack=0,
            row=0,
            rows=rows,
            column=0,
            columns=columns,
            first_block=0,
            has_whole_blocks=False,
        )
        done += rows * columns


def _cut_at_blocks(blocks: Blocks, slab: Slab, rows: int) -> Iterator[tuple[Slab, bool]]:
    """Cut a slab at the edges of blocks, into bands of about `rows` rows.

    Yields each band, and whether it has whole blocks. Only the first and the last may not, where
    the shard begins or ends within a block.
    """
    row, stop = slab.row, slab.row + slab.rows
    while row < stop:
        block = _block_of(blocks, row)
        end = _first_line(blocks, block + 1)
        has_whole_blocks = _first_line(blocks, block) == row and end <= stop
        if has_whole_blocks:
            end = max(end, _first_line(blocks, _block_of(blocks, min(row + rows, stop))))
        end = min(end, stop)
        offset = slab.offset + (row - slab.row) * slab.columns
        yield slab._replace(offset=offset, row=row, rows=end - row), has_whole_blocks
        row = end


def _block_of(blocks: Blocks, line: int) -> int:
    width = uniform_width(blocks)
    if width:
        return line // width
    return int(np.searchsorted(block_edges(blocks.runs), line, side="right")) - 1


def _first_line(blocks: Blocks, block: int) -> int:
    width = uniform_width(blocks)
    return block * width if width else int(block_edges(blocks.runs)[block])
