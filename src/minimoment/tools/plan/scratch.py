"""The device memory that the GPU's kernels keep beside the state, from their own tiling."""

from functools import lru_cache
from math import prod

from minimoment.core.blocks import Blocks
from minimoment.core.shards import FlatShard
from minimoment.kernels.gpu import tiling

#: A launch's table has three int32 for each program.
_PROGRAM_BYTES = 12


@lru_cache(maxsize=256)
def scratch_bytes(blocks: Blocks, held: int, relative: bool) -> int:
    """The roots, partial sums and program tables for `held` elements of a tensor.

    Its records, of about a kilobyte, are left out. A `relative` momentum needs two sets of roots.
    """
    by_row, by_column = (blocks.rule in (axis, "factored") for axis in ("rows", "columns"))
    view, programs = blocks.view, 0
    floats = view.stacks * (by_row * view.rows + by_column * view.columns) * (1 + relative)
    for slab in FlatShard(0, held).slabs(view):
        for region in tiling.regions(blocks, slab, 0):
            summing, updating = tiling.tilings(blocks, region)
            down, across = summing.grid(part := region.slab)
            floats += down * across + by_row * part.rows * across + by_column * part.columns * down
            programs += down * across + prod(updating.grid(part))
    return 4 * floats + _PROGRAM_BYTES * programs
