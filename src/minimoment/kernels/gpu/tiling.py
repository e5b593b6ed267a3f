"""Cuts a slab into regions, and a region into tiles, for `tables.py`.

The tiles depend only on the tensor's own shape and shard, and so does the order of every sum.
This module does not import Triton, so that `minimoment plan` can count the scratch memory with it.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from minimoment.core.blocks import Blocks
from minimoment.core.integers import ceil_div
from minimoment.core.shards import Slab
from minimoment.kernels.gpu.records import LANES, MAX_SHIFT, VECTORS
from minimoment.kernels.table import first_index, split

#: The elements in a tile, roughly. That is enough work to make looking the tile up negligible.
TILE_SIZE = 1 << 14
#: The longest row that `fuse` takes. It relies on the cache to hold the row between its two reads.
MAX_FUSED_COLUMNS = 1 << 15
#: The most rows in a tile that has column sums.
MAX_TILE_ROWS = 1 << 10
#: The usual shift of such a tile. One row of its subtile is then one warp.
COLUMN_SUMS_SHIFT = 5
#: The shortest row whose misaligned ends are worth regions of their own.
MIN_TRIMMED_COLUMNS = 4 * LANES
#: The most rows or columns in a region, so that the kernels can count them in int32.
MAX_SIDE = 1 << 30


class Region(NamedTuple):
    """A rectangle of one matrix.

    Attributes:
        slab: Where it lies. Its rows are `pitch` elements apart in this rank's buffers.
        first_index, index_pitch: Its first element and its pitch in the whole tensor.
        fusable: Whether `fuse` can step it: each of its rows is one whole block.
    """

    slab: Slab
    pitch: int
    first_index: int
    index_pitch: int
    fusable: bool = False


class Tiling(NamedTuple):
    """How a region is cut into tiles. Their subtiles are 2 ** shift vectors wide."""

    shift: int
    tile_rows: int
    tile_columns: int

    def grid(self, slab: Slab) -> tuple[int, int]:
        """The number of tiles down and across."""
        return ceil_div(slab.rows, self.tile_rows), ceil_div(slab.columns, self.tile_columns)

    def tile_count(self, slab: Slab) -> int:
        down, across = self.grid(slab)
        return down * across


class Tilings(NamedTuple):
    """A region's tiling for `reduce` or `fuse`, and its tiling for `apply`."""

    summing: Tiling
    updating: Tiling


def covering_shift(count: int) -> int:
    """The smallest shift with 2 ** shift >= count, but at most `MAX_SHIFT`."""
    return min(max(count - 1, 0).bit_length(), MAX_SHIFT)


def regions(blocks: Blocks, slab: Slab, offset: int) -> Iterator[Region]:
    """Cut a slab into regions. Its tensor begins at element `offset` of the buffers.

    If the slab begins within a vector, its edges become separate regions, so that the rest can use
    wide accesses.
    """
    columns = blocks.view.columns
    has_full_rows = slab.columns == columns
    misaligned = -(offset + slab.offset) % LANES  # the elements before the first whole vector
    if blocks.rule == "element" and (has_full_rows or slab.rows == 1):
        yield from _flat_regions(slab, first_index(blocks, slab), misaligned)
        return
    if misaligned and slab.columns % LANES == 0 and slab.columns >= MIN_TRIMMED_COLUMNS:
        edges = (0, misaligned, slab.columns - LANES + misaligned, slab.columns)
        parts = [(_columns_of(slab, left, right), False) for left, right in pairwise(edges)]
    elif blocks.rule == "rows" and has_full_rows and columns <= MAX_FUSED_COLUMNS:
        parts = list(_split_off_fusable_rows(blocks, slab))
    else:
        parts = [(slab, False)]
    for part, fusable in parts:
        for piece in split(part, MAX_SIDE, MAX_SIDE):
            yield Region(
                slab=piece,
                pitch=slab.columns,
                first_index=first_index(blocks, piece),
                index_pitch=columns,
                fusable=fusable,
            )


def _columns_of(slab: Slab, left: int, right: int) -> Slab:
    return slab._replace(offset=slab.offset + left, column=slab.column + left, columns=right - left)


def _flat_regions(slab: Slab, slab_index: int, misaligned: int) -> Iterator[Region]:
    """Regions for a per-element v, for which the shape does not matter.

    They are the misaligned start, rows of one tile each, the remaining whole vectors, and the rest.
    """
    numel = slab.rows * slab.columns
    head = min(misaligned, numel)
    full_tiles, rest = divmod(numel - head, TILE_SIZE)
    tail = rest % LANES if rest >= MIN_TRIMMED_COLUMNS else 0
    done = 0
    for rows, columns in ((1, head), (full_tiles, TILE_SIZE), (1, rest - tail), (1, tail)):
        if rows and columns:
            part = Slab(slab.offset + done, stack=0, row=0, rows=rows, column=0, columns=columns)
            yield Region(
                part, pitch=TILE_SIZE, first_index=slab_index + done, index_pitch=TILE_SIZE
            )
            done += rows * columns


def _split_off_fusable_rows(blocks: Blocks, slab: Slab) -> Iterator[tuple[Slab, bool]]:
    """Cut a slab into bands of rows. Yields each band, and whether each of its rows is a block."""
    stop = 0
    for rows_are_blocks, runs in groupby(blocks.runs, lambda run: run.width == 1):
        start = stop
        stop = start + sum(run.number * run.width for run in runs)
        top, bottom = max(start, slab.row), min(stop, slab.row + slab.rows)
        if top < bottom:
            offset = slab.offset + (top - slab.row) * slab.columns
            yield slab._replace(offset=offset, row=top, rows=bottom - top), rows_are_blocks


def tilings(blocks: Blocks, region: Region) -> Tilings:
    """Choose how a region is cut into tiles."""
    slab = region.slab
    shift = _best_shift(region, MAX_SHIFT)
    if blocks.rule in ("element", "rows"):
        columns = slab.columns if region.fusable else min(slab.columns, TILE_SIZE)
        tiling = _tiling(shift, min_columns=columns)
        return Tilings(summing=tiling, updating=tiling)
    # Each tile keeps a sum for each of its columns, so tall tiles keep the scratch memory small.
    fills_a_subtile = slab.rows >= (VECTORS >> COLUMN_SUMS_SHIFT)
    summing_shift = _best_shift(region, COLUMN_SUMS_SHIFT if fills_a_subtile else MAX_SHIFT)
    summing = _tiling(summing_shift, min_rows=min(slab.rows // 4, MAX_TILE_ROWS))
    return Tilings(summing=summing, updating=_tiling(shift))


def _tiling(shift: int, min_columns: int = 1, min_rows: int = 1) -> Tiling:
    """Tiles of whole subtiles that have at least this size, and more rows up to `TILE_SIZE`."""
    height, width = VECTORS >> shift, LANES << shift
    tile_columns = width * ceil_div(min_columns, width)
    tile_rows = height * ceil_div(max(min_rows, TILE_SIZE // tile_columns, 1), height)
    return Tiling(shift, tile_rows, tile_columns)


def _best_shift(region: Region, max_shift: int) -> int:
    """The shift of the widest subtile that leaves few lanes idle.

    A subtile is at least a cache line wide (a shift of 3), unless the rows are shorter.
    """
    if region.pitch * VECTORS > MAX_SIDE:
        return MAX_SHIFT  # a subtile of one row, because offsets within a subtile are int32
    slab = region.slab
    min_shift = min(3, covering_shift(ceil_div(slab.columns, LANES)))
    subtile_counts = {
        shift: ceil_div(slab.rows, VECTORS >> shift) * ceil_div(slab.columns, LANES << shift)
        for shift in range(min_shift, max_shift + 1)
    }
    fewest = min(subtile_counts.values())
    return max(shift for shift, count in subtile_counts.items() if count <= 1.15 * fewest)
