"""Cut a tensor into regions, and a region into tiles.

Tiles depend on the tensor's own shape and shard alone, and so does the order of every sum.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from minimoment.core.blocks import Blocks
from minimoment.core.shards import Slab
from minimoment.kernels.gpu.records import LANES, LEVELS, VECTORS
from minimoment.kernels.table import first_index, split

#: The elements in a tile, roughly: enough to pay for looking it up.
TILE_SIZE = 1 << 14
#: The longest row that one program sums and then updates, counting on the cache to hold it.
LONGEST_FUSED = 1 << 15
#: The most rows in a tile that has column sums, and its shift: a row of it is one warp.
TALLEST, COLUMN_SHIFT = 1 << 10, 5
#: The shortest row whose edges are worth regions of their own.
NARROWEST_TRIMMED = 4 * LANES
#: Rows and columns within a region are int32.
LONGEST_SIDE = 1 << 30


class Region(NamedTuple):
    """A rectangle with `pitch` elements between its rows in memory, `index_pitch` in the tensor."""

    slab: Slab
    pitch: int
    first: int
    index_pitch: int
    fusable: bool = False


class Tiling(NamedTuple):
    """The fields of `records.REGION` that say how it is cut."""

    shift: int
    tile_rows: int
    tile_columns: int

    def grid(self, slab: Slab) -> tuple[int, int]:
        """The number of tiles down and across."""
        return ceiling(slab.rows, self.tile_rows), ceiling(slab.columns, self.tile_columns)


def ceiling(count: int, size: int) -> int:
    return -(-count // size)


def covering_shift(count: int) -> int:
    """The least shift whose lanes cover `count`, or the largest."""
    return min(max(count - 1, 0).bit_length(), LEVELS)


def regions(blocks: Blocks, slab: Slab, position: int) -> Iterator[Region]:
    """A slab's regions. Its buffers begin at `position`, which may lie within a vector.

    The edges are then cut off, so that all else takes whole vectors.
    """
    pitch, lead = blocks.view.columns, -(position + slab.offset) % LANES
    if blocks.rule == "element" and (slab.columns == pitch or slab.rows == 1):
        yield from _flat(first_index(blocks, slab), slab, lead)
        return
    if lead and slab.columns % LANES == 0 and slab.columns >= NARROWEST_TRIMMED:
        edges = pairwise((0, lead, slab.columns - LANES + lead, slab.columns))
        parts = [(_strip(slab, left, right), False) for left, right in edges]
    elif blocks.rule == "rows" and slab.columns == pitch <= LONGEST_FUSED:
        parts = list(_bands(blocks, slab))
    else:
        parts = [(slab, False)]
    for band, fusable in parts:
        for part in split(band, LONGEST_SIDE, LONGEST_SIDE):
            yield Region(part, slab.columns, first_index(blocks, part), pitch, fusable)


def _strip(slab: Slab, left: int, right: int) -> Slab:
    return slab._replace(offset=slab.offset + left, column=slab.column + left, columns=right - left)


def _flat(first: int, slab: Slab, lead: int) -> Iterator[Region]:
    """Without blocks the shape does not matter: the lead, a tile to a row, and then the rest."""
    lead = min(lead, slab.rows * slab.columns)
    rows, rest = divmod(slab.rows * slab.columns - lead, TILE_SIZE)
    tail, done = rest % LANES if rest >= NARROWEST_TRIMMED else 0, 0
    for shape in ((1, lead), (rows, TILE_SIZE), (1, rest - tail), (1, tail)):
        if all(shape):
            part = Slab(slab.offset + done, 0, 0, shape[0], 0, shape[1])
            yield Region(part, TILE_SIZE, first + done, TILE_SIZE)
            done += shape[0] * shape[1]


def _bands(blocks: Blocks, slab: Slab) -> Iterator[tuple[Slab, bool]]:
    """A slab's rows, in bands where each row is a block and bands where none is."""
    stop = 0
    for single, runs in groupby(blocks.runs, lambda run: run.width == 1):
        start, stop = stop, stop + sum(run.number * run.width for run in runs)
        top, bottom = max(start, slab.row), min(stop, slab.row + slab.rows)
        if top < bottom:
            offset = slab.offset + (top - slab.row) * slab.columns
            yield slab._replace(offset=offset, row=top, rows=bottom - top), single


def tilings(blocks: Blocks, region: Region) -> tuple[Tiling, Tiling]:
    """How a region is cut for its sums, and for its update."""
    slab = region.slab
    shift = _best_shift(region, LEVELS)
    if blocks.rule in ("element", "rows"):
        columns = slab.columns if region.fusable else min(slab.columns, TILE_SIZE)
        tiling = _tiling(shift, columns, 0)
        return tiling, tiling
    # Each tile keeps a sum for each of its columns, so tall tiles keep the scratch memory small.
    narrow = _best_shift(region, COLUMN_SHIFT if slab.rows >= VECTORS >> COLUMN_SHIFT else LEVELS)
    return _tiling(narrow, 1, min(slab.rows // 4, TALLEST)), _tiling(shift, 1, 0)


def _tiling(shift: int, columns: int, rows: int) -> Tiling:
    """Whole chunks that cover these columns and rows, and more rows up to `TILE_SIZE`."""
    height, width = VECTORS >> shift, LANES << shift
    columns = width * ceiling(columns, width)
    return Tiling(shift, height * ceiling(max(rows, TILE_SIZE // columns, 1), height), columns)


def _best_shift(region: Region, largest: int) -> int:
    """The widest chunk that leaves few lanes idle. It spans a cache line, if the rows do."""
    if region.pitch * VECTORS > LONGEST_SIDE:
        return LEVELS  # a chunk of one row, because offsets within a chunk are int32
    slab = region.slab
    chunks = {
        shift: ceiling(slab.rows, VECTORS >> shift) * ceiling(slab.columns, LANES << shift)
        for shift in range(min(3, covering_shift(ceiling(slab.columns, LANES))), largest + 1)
    }
    return max(shift for shift, count in chunks.items() if count <= 1.15 * min(chunks.values()))
