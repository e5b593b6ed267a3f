"""The part of a tensor that a rank holds, in the coordinates of the whole tensor.

One process is the case where the shard is everything. Either kind of shard is cut into slabs,
which is all that a kernel sees of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

from minimoment.core.roles import View


class Slab(NamedTuple):
    """A rectangle of one matrix, stored row after row from element `offset` of the shard."""

    offset: int
    stack: int
    row: int
    rows: int
    column: int
    columns: int


@dataclass(frozen=True)
class FlatShard:
    """The elements from `start` up to `stop`, in row-major order (ZeRO, FSDP1)."""

    start: int
    stop: int

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def slabs(self, view: View) -> list[Slab]:
        return list(_cut(view, self.start, self.stop, 0))


@dataclass(frozen=True)
class BoxShard:
    """Along each dimension of `shape`, the indices in the given ranges (DTensor)."""

    shape: tuple[int, ...]
    ranges: tuple[tuple[range, ...], ...]

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, ranges)) for ranges in self.ranges)

    @property
    def numel(self) -> int:
        return prod(self.local_shape)

    def slabs(self, view: View) -> list[Slab]:
        slabs: list[Slab] = []
        offset = 0
        for start, stop in self._stretches():
            for slab in _cut(view, start, stop, offset):
                if slabs and _continues(slabs[-1], slab):
                    slabs[-1] = slabs[-1]._replace(rows=slabs[-1].rows + slab.rows)
                else:
                    slabs.append(slab)
            offset += stop - start
        return slabs

    def _stretches(self) -> Iterator[tuple[int, int]]:
        """The flat ranges that make up the box, in the order that the shard stores them."""
        cut = [d for d, size in enumerate(self.shape) if self.ranges[d] != (range(size),)]
        if not cut:
            yield 0, prod(self.shape)
            return
        last = cut[-1]
        strides = [prod(self.shape[d + 1 :]) for d in range(last + 1)]
        starts = [[i * strides[d] for r in self.ranges[d] for i in r] for d in range(last)]
        for base in map(sum, product(*starts)):
            for part in self.ranges[last]:
                yield base + part.start * strides[last], base + part.stop * strides[last]


Shard = FlatShard | BoxShard


def overlap(numel: int, position: int, start: int, stop: int) -> tuple[FlatShard, int]:
    """What the slice `start:stop` of a flat buffer holds of a tensor that begins at `position`.

    Returns the shard, which may be empty, and where it begins in the slice.
    """
    first, last = max(start, position), min(stop, position + numel)
    if first >= last:
        return FlatShard(0, 0), 0
    return FlatShard(first - position, last - position), first - start


def chunk(parts: Sequence[range], count: int, index: int) -> tuple[range, ...]:
    """Chunk `index` of `count`, as `torch.chunk` cuts it, of the indices in `parts`."""
    size = -(-sum(map(len, parts)) // count)
    start, stop = index * size, (index + 1) * size
    held = []
    for part in parts:
        held.append(part[max(start, 0) : max(stop, 0)])
        start, stop = start - len(part), stop - len(part)
    return tuple(part for part in held if part)


def _cut(view: View, start: int, stop: int, offset: int) -> Iterator[Slab]:
    """A flat range as rectangles: the end of a row, whole rows, and the beginning of a row."""
    while start < stop:
        line, column = divmod(start, view.columns)
        stack, row = divmod(line, view.rows)
        if column or stop - start < view.columns:
            rows, columns = 1, min(view.columns - column, stop - start)
        else:
            rows, columns = min((stop - start) // view.columns, view.rows - row), view.columns
        yield Slab(offset, stack, row, rows, column, columns)
        start, offset = start + rows * columns, offset + rows * columns


def _continues(above: Slab, below: Slab) -> bool:
    same = (above.stack, above.column, above.columns) == (below.stack, below.column, below.columns)
    return same and above.row + above.rows == below.row
