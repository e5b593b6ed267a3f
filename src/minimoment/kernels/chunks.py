"""Work on a tensor in bounded chunks, with a front end's array operations."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from minimoment.core.blocks import Blocks
from minimoment.core.roles import Run
from minimoment.core.shards import Slab
from minimoment.kernels import noise, second_moment
from minimoment.kernels.codecs.base import Codec
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.table import Entry, first_index, split

#: Elements in a chunk. A CPU keeps a small one in its cache; a device needs few, large launches.
CPU_CHUNK, DEVICE_CHUNK = 1 << 16, 1 << 21


class Chunk(NamedTuple):
    """A rectangle whose elements are consecutive in the local buffers."""

    ops: DeviceOps
    entry: Entry
    slab: Slab

    def read(self, buffer: Array | None, offset: int, packed: bool = False) -> Array:
        """This chunk's stored words, or None for a buffer that the format does not have."""
        if buffer is None:
            return None
        start, shape = offset + self.slab.offset, [self.slab.rows, self.slab.columns]
        if not packed:
            return self.ops.read(buffer, start, prod(shape)).reshape(shape)
        odd = start % 2
        pairs = self.ops.read(buffer, start // 2, (odd + prod(shape) + 1) // 2).reshape([-1, 1])
        halves = self.ops.concat([(pairs << 28) >> 28, pairs >> 4]).reshape([-1])
        return halves[odd : odd + prod(shape)].reshape(shape)

    def values(self, buffer: Array, offset: int, codec: Codec) -> Array:
        return codec.decode(self.ops, self.read(buffer, offset))

    def write(self, buffer: Array, offset: int, words: Array, packed: bool = False) -> None:
        if packed:
            pairs = words.reshape([-1, 2])
            words = (pairs[:, 0] & 15) | (pairs[:, 1] << 4)
        self.ops.write(buffer, offset + self.slab.offset >> packed, words.reshape([-1]))

    def draws(self, key: Array) -> noise.Draws:
        blocks, slab = self.entry.blocks, self.slab
        starts = first_index(blocks, slab) + np.arange(slab.rows) * blocks.view.columns
        rows = self.ops.upload(starts.astype(np.int32).reshape(-1, 1))
        columns = self.ops.upload(np.arange(slab.columns, dtype=np.int32))
        return noise.draws(noise.counter(key, rows + columns))

    def factor(self, lines: "Lines") -> Array:
        """The product of the row and column values, in a shape that broadcasts to the chunk."""
        _, stack, row, rows, column, columns = self.slab
        product = 1.0
        if lines.rows is not None:
            product = product * lines.rows[stack, row : row + rows].reshape([rows, 1])
        if lines.columns is not None:
            product = product * lines.columns[stack, column : column + columns]
        return product


class Lines(NamedTuple):
    """A value for each row, each column or both, as `[stacks, lines]` arrays."""

    rows: Array | None
    columns: Array | None


def chunks(ops: DeviceOps, entry: Entry) -> Iterator[Chunk]:
    size = CPU_CHUNK if ops.kind == "cpu" else DEVICE_CHUNK
    for slab in entry.slabs:
        for part in split(slab, max(1, size // slab.columns), size):
            yield Chunk(ops, entry, part)


def add_up(ops: DeviceOps, entry: Entry, values: Callable[[Chunk], Array]) -> tuple[Array, Array]:
    """Sum per-element values over what the entry holds: the total, and one for each shared v."""
    blocks = entry.blocks
    stacks, rows, columns = blocks.view
    by_row = by_column = None
    if blocks.rule in ("rows", "factored"):
        by_row = ops.zeros(stacks * rows, "float32")
    if blocks.rule in ("columns", "factored"):
        by_column = ops.zeros(stacks * columns, "float32")
    totals = [ops.zeros(1, "float32")]
    for chunk in chunks(ops, entry):
        each, slab = values(chunk), chunk.slab
        row_sums = each.sum(1)
        totals.append(row_sums.sum(0).reshape([1]))
        if by_row is not None:
            _add(ops, by_row, slab.stack * rows + slab.row, row_sums)
        if by_column is not None:
            _add(ops, by_column, slab.stack * columns + slab.column, each.sum(0))
    total = ops.concat(totals).sum(0).reshape([1])
    parts = [lines.reshape([stacks, -1]) for lines in (by_row, by_column) if lines is not None]
    if blocks.runs:
        parts = list(_fold(parts[0], blocks))
    return total, ops.concat(parts).reshape([-1]) if parts else None


def block_sizes(ops: DeviceOps, blocks: Blocks) -> Array:
    """The number of elements that each value of a shared v stands for."""
    stacks, rows, columns = blocks.view
    if blocks.rule == "factored":
        sizes = [(rows, columns), (columns, rows)]
    else:
        across = columns if blocks.rule == "rows" else rows
        sizes = [(run.number, run.width * across) for run in blocks.runs]
    parts = [ops.zeros(stacks * number, "float32") + float(size) for number, size in sizes]
    return ops.concat([part.reshape([stacks, -1]) for part in parts]).reshape([-1])


def means(ops: DeviceOps, blocks: Blocks, sums: Array) -> Array:
    """Sums over blocks, divided by the number of elements in each."""
    return sums / block_sizes(ops, blocks)


def line_roots(
    ops: DeviceOps, blocks: Blocks, shared: Array, correction: Array, sums: Array | None = None
) -> Lines:
    """The factors whose product is each element's bias-corrected root of a shared v.

    Given this step's `sums`, the blocks that overflowed are flagged.
    """
    stacks, rows, columns = blocks.view
    shared = shared.reshape([stacks, -1])
    if blocks.rule == "factored":
        by_row, by_column = shared[:, :rows], shared[:, rows:]
        mean = (by_column / float(columns)).sum(1).reshape([stacks, 1])
        return Lines(
            second_moment.root(ops, by_row, correction),
            second_moment.column_root(ops, by_column, mean),
        )
    roots = second_moment.root(ops, shared, correction)
    if sums is not None:
        roots = second_moment.flag_overflow(ops, roots, sums.reshape([stacks, -1]))
    if any(run.width > 1 for run in blocks.runs):
        roots = ops.concat(list(_unfold(ops, roots, blocks)))
    return Lines(roots, None) if blocks.rule == "rows" else Lines(None, roots)


@lru_cache(maxsize=64)
def block_edges(runs: tuple[Run, ...]) -> np.ndarray:
    """The first line of each block, and last the number of lines."""
    widths = np.repeat([run.width for run in runs], [run.number for run in runs])
    return np.concatenate([[0], np.cumsum(widths)]).astype(np.int64)


def _add(ops: DeviceOps, sums: Array, start: int, values: Array) -> None:
    ops.write(sums, start, ops.read(sums, start, values.shape[0]) + values)


def _fold(lines: Array, blocks: Blocks) -> Iterator[Array]:
    start = 0
    for number, width in blocks.runs:
        stop = start + number * width
        yield lines[:, start:stop].reshape([-1, number, width]).sum(2)
        start = stop


def _unfold(ops: DeviceOps, values: Array, blocks: Blocks) -> Iterator[Array]:
    start = 0
    for number, width in blocks.runs:
        each = values[:, start : start + number].reshape([-1, number, 1])
        yield (each * (ops.zeros(width, "float32") + 1.0)).reshape([-1, number * width])
        start += number
