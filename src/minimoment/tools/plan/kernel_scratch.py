"""The scratch memory that minimoment's GPU kernels keep, computed with their own tiling code."""

from functools import lru_cache
from math import prod

from minimoment.core.blocks import Blocks
from minimoment.core.shards import FlatShard
from minimoment.kernels.gpu import tiling

#: A launch's table has three int32 for each Triton program.
_PROGRAM_BYTES = 12


@lru_cache(maxsize=256)
def scratch_bytes(blocks: Blocks, numel: int, *, relative: bool) -> int:
    """The bytes of sqrt(v), partial sums and program tables for `numel` elements of a tensor.

    The records that describe the tensor, about a kilobyte, are left out. A momentum that is stored
    `relative` to sqrt(v) also needs the previous step's sqrt(v).
    """
    by_row = blocks.rule in ("rows", "factored")
    by_column = blocks.rule in ("columns", "factored")
    view = blocks.view
    sqrt_v_floats = 0
    if by_row:
        sqrt_v_floats += view.stacks * view.rows
    if by_column:
        sqrt_v_floats += view.stacks * view.columns
    floats = 2 * sqrt_v_floats if relative else sqrt_v_floats
    programs = 0
    for slab in FlatShard(0, numel).slabs(view):
        for region in tiling.regions(blocks, slab, 0):
            summing, updating = tiling.tilings(blocks, region)
            tiles_down, tiles_across = summing.grid(region.slab)
            floats += tiles_down * tiles_across
            if by_row:
                floats += region.slab.rows * tiles_across
            if by_column:
                floats += region.slab.columns * tiles_down
            programs += tiles_down * tiles_across + prod(updating.grid(region.slab))
    return 4 * floats + _PROGRAM_BYTES * programs
