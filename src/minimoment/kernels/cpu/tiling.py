"""Cut a tensor into the tiles that threads claim.

Tiles depend on shapes alone, so sums do not depend on the number of threads.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minimoment.core.blocks import Blocks
from minimoment.core.shards import Slab
from minimoment.kernels.chunks import block_edges
from minimoment.kernels.cpu.records import MAX_COLUMNS, MAX_ROWS
from minimoment.kernels.table import first_index, split

#: The elements in a tile, roughly.
TILE_SIZE = 1 << 18
#: The largest block or tensor that is summed and updated by one thread while it is in the cache.
LARGEST_WHOLE = 1 << 21


class Tile(NamedTuple):
    """The fields of `records.TILE` that say where a tile lies."""

    offset: int
    pitch: int
    position: int
    index_pitch: int
    stack: int
    row: int
    rows: int
    column: int
    columns: int
    block: int
    whole: bool


def uniform_width(blocks: Blocks) -> int:
    """The lines in each block, or 0 if they differ. A factored v has a value for each line."""
    if len(blocks.runs) > 1:
        return 0
    return blocks.runs[0].width if blocks.runs else 1


def tiles(blocks: Blocks, slab: Slab) -> Iterator[Tile]:
    full_rows = slab.columns == blocks.view.columns
    if blocks.rule == "element" and full_rows:
        yield from _flat_tiles(first_index(blocks, slab), slab)
        return
    rows = max(1, TILE_SIZE // slab.columns)
    if blocks.rule in ("columns", "factored"):
        # Each band of rows keeps its own column sums, so a large matrix gets only a few.
        rows = max(rows, min(-(-slab.rows // 8), 2048), 32)
    width = max((run.width for run in blocks.runs), default=1)
    can_be_whole = (
        blocks.rule in ("rows", "factored")
        and full_rows
        and slab.columns <= MAX_COLUMNS
        and width <= MAX_ROWS // 2
        and width * slab.columns <= LARGEST_WHOLE
    )
    parts = _whole_blocks(blocks, slab, rows) if can_be_whole else [(slab, False)]
    for part, whole in parts:
        for tile in [part] if whole else split(part, rows, MAX_COLUMNS):
            block = _block_of(blocks, tile.column if blocks.rule == "columns" else tile.row)
            position, pitch = first_index(blocks, tile), blocks.view.columns
            yield Tile(tile.offset, slab.columns, position, pitch, *tile[1:], block, whole)


def _flat_tiles(position: int, slab: Slab) -> Iterator[Tile]:
    """Without blocks the shape does not matter, and long rows vectorise best."""
    count, done = slab.rows * slab.columns, 0
    while done < count:
        columns = min(4096, count - done)
        rows = min(TILE_SIZE, count - done) // columns
        yield Tile(
            slab.offset + done, columns, position + done, columns, 0, 0, rows, 0, columns, 0, False
        )
        done += rows * columns


def _whole_blocks(blocks: Blocks, slab: Slab, rows: int) -> Iterator[tuple[Slab, bool]]:
    """Bands of about `rows` rows that end with a block, and the cut blocks at either end."""
    row, stop = slab.row, slab.row + slab.rows
    while row < stop:
        block = _block_of(blocks, row)
        end = _edge(blocks, block + 1)
        whole = _edge(blocks, block) == row and end <= stop
        if whole:
            end = max(end, _edge(blocks, _block_of(blocks, min(row + rows, stop))))
        end = min(end, stop)
        offset = slab.offset + (row - slab.row) * slab.columns
        yield slab._replace(offset=offset, row=row, rows=end - row), whole
        row = end


def _block_of(blocks: Blocks, line: int) -> int:
    if width := uniform_width(blocks):
        return line // width
    return int(np.searchsorted(block_edges(blocks.runs), line, side="right")) - 1


def _edge(blocks: Blocks, block: int) -> int:
    width = uniform_width(blocks)
    return block * width if width else int(block_edges(blocks.runs)[block])
