"""Shards: the part of a tensor that one rank holds, in the coordinates of the whole tensor.

ZeRO and FSDP1 give a rank a range of the flattened tensor, a `FlatShard`. DTensor gives it ranges
along each dimension, a `BoxShard`. Without sharding, the shard is the whole tensor.

The kernels see neither kind. They get a shard as a list of *slabs*: rectangles whose position in
the whole matrix tells which block each element belongs to. For example, elements 2 to 11 of a
matrix of 3 x 4 are the end of the first row, and then two whole rows:

>>> for slab in FlatShard(2, 12).slabs(View(stacks=1, rows=3, columns=4)):
...     print(slab)
Slab(offset=0, stack=0, row=0, rows=1, column=2, columns=2)
Slab(offset=2, stack=0, row=1, rows=2, column=0, columns=4)
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product
from math import prod
from typing import NamedTuple

from minimoment.core.roles import View


class Slab(NamedTuple):
    """A rectangle of one matrix, whose elements the shard stores contiguously, row after row.

    Attributes:
        offset: The index of its first element in the shard.
        stack: Which matrix of the stack it lies in.
        row, column: Its top left corner in that matrix.
        rows, columns: Its size.
    """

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
        return list(_range_to_slabs(view, self.start, self.stop, offset=0))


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
        for start, stop in self._flat_ranges():
            for slab in _range_to_slabs(view, start, stop, offset):
                if slabs and _is_directly_below(slab, slabs[-1]):
                    slabs[-1] = slabs[-1]._replace(rows=slabs[-1].rows + slab.rows)
                else:
                    slabs.append(slab)
            offset += stop - start
        return slabs

    def _flat_ranges(self) -> Iterator[tuple[int, int]]:
        """The flat ranges that make up the box, in the order that the shard stores them."""
        sharded = [dim for dim, size in enumerate(self.shape) if self.ranges[dim] != (range(size),)]
        if not sharded:
            yield 0, prod(self.shape)
            return
        # The dimensions after the last sharded one are whole, so each of its ranges is contiguous.
        last = sharded[-1]
        strides = [prod(self.shape[dim + 1 :]) for dim in range(last + 1)]
        outer_offsets = [
            [index * strides[dim] for index in chain(*self.ranges[dim])] for dim in range(last)
        ]
        for offsets in product(*outer_offsets):
            base = sum(offsets)
            for part in self.ranges[last]:
                yield base + part.start * strides[last], base + part.stop * strides[last]


Shard = FlatShard | BoxShard


def overlap(numel: int, position: int, start: int, stop: int) -> tuple[FlatShard, int]:
    """The part of a tensor that lies in the slice `start:stop` of a flat buffer.

    The tensor has `numel` elements, and begins at `position` in the buffer. Returns the shard,
    which may be empty, and the shard's offset in the slice.
    """
    first, last = max(start, position), min(stop, position + numel)
    if first >= last:
        return FlatShard(0, 0), 0
    return FlatShard(first - position, last - position), first - start


def chunk(parts: Sequence[range], count: int, index: int) -> tuple[range, ...]:
    """Cut the indices in `parts` into `count` chunks as `torch.chunk` does, and return one."""
    total = sum(len(part) for part in parts)
    size = (total + count - 1) // count
    start, stop = index * size, (index + 1) * size
    selected = []
    for part in parts:
        selected.append(part[max(start, 0) : max(stop, 0)])
        start, stop = start - len(part), stop - len(part)
    return tuple(part for part in selected if part)


def _range_to_slabs(view: View, start: int, stop: int, offset: int) -> Iterator[Slab]:
    """Cut a flat range into slabs: the end of a row, whole rows, and the beginning of a row."""
    while start < stop:
        overall_row, column = divmod(start, view.columns)
        stack, row = divmod(overall_row, view.rows)
        if column or stop - start < view.columns:
            rows, columns = 1, min(view.columns - column, stop - start)
        else:
            rows, columns = min((stop - start) // view.columns, view.rows - row), view.columns
        yield Slab(offset, stack, row, rows, column, columns)
        start, offset = start + rows * columns, offset + rows * columns


def _is_directly_below(below: Slab, above: Slab) -> bool:
    same = (above.stack, above.column, above.columns) == (below.stack, below.column, below.columns)
    return same and above.row + above.rows == below.row
