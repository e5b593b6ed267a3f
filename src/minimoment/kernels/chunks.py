"""Reads, writes and sums a tensor's buffers with a framework's own operations.

The work is done one chunk at a time, so that the float32 temporaries stay small. `portable.py` and
`convert.py` are built on these functions.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from minimoment.core.blocks import Blocks
from minimoment.core.roles import Run
from minimoment.core.shards import Slab
from minimoment.kernels import noise, second_moment
from minimoment.kernels.codecs.base import Codec
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.table import Entry, first_index, split

#: The most elements in a chunk. A small chunk stays in a CPU's cache. An accelerator is faster with
#: few, large launches.
CPU_CHUNK, DEVICE_CHUNK = 1 << 16, 1 << 21


class LineRoots(NamedTuple):
    """The roots of a shared v, as arrays of shape `[stacks, lines]`. A factored v has both."""

    rows: Array | None
    columns: Array | None


class Chunk(NamedTuple):
    """A rectangle of one tensor, whose elements are consecutive in this rank's buffers.

    In its methods, `offset` is the element of `buffer` at which the tensor begins, and `packed`
    says that the buffer has two 4-bit words in each byte.
    """

    ops: DeviceOps
    entry: Entry
    slab: Slab

    def read(self, buffer: Array | None, offset: int, packed: bool = False) -> Array:
        """This chunk's words as a matrix, or None if `buffer` is None."""
        if buffer is None:
            return None
        start = offset + self.slab.offset
        count = self.slab.rows * self.slab.columns
        shape = [self.slab.rows, self.slab.columns]
        if not packed:
            return self.ops.read(buffer, start, count).reshape(shape)
        skipped = start % 2
        pairs = self.ops.read(buffer, start // 2, (skipped + count + 1) // 2).reshape([-1, 1])
        low, high = (pairs << 28) >> 28, pairs >> 4
        words = self.ops.concat([low, high]).reshape([-1])
        return words[skipped : skipped + count].reshape(shape)

    def decode(self, buffer: Array, offset: int, codec: Codec) -> Array:
        """This chunk's values in float32."""
        return codec.decode(self.ops, self.read(buffer, offset))

    def write(self, buffer: Array, offset: int, words: Array, packed: bool = False) -> None:
        start = offset + self.slab.offset
        if packed:
            pairs = words.reshape([-1, 2])
            words = (pairs[:, 0] & 15) | (pairs[:, 1] << 4)
            start //= 2
        self.ops.write(buffer, start, words.reshape([-1]))

    def random_bits(self, key: Array) -> noise.RandomBits:
        """The random bits of each element, given the tensor's `noise.step_key`."""
        blocks, slab = self.entry.blocks, self.slab
        row_starts = first_index(blocks, slab) + np.arange(slab.rows) * blocks.view.columns
        rows = self.ops.upload(row_starts.astype(np.int32).reshape(-1, 1))
        columns = self.ops.upload(np.arange(slab.columns, dtype=np.int32))
        return noise.random_bits(noise.counter(key, rows + columns))

    def root(self, roots: LineRoots) -> Array:
        """The product of the rows' and columns' roots, in a shape that broadcasts to the chunk."""
        _, stack, row, rows, column, columns = self.slab
        product = 1.0
        if roots.rows is not None:
            product = product * roots.rows[stack, row : row + rows].reshape([rows, 1])
        if roots.columns is not None:
            product = product * roots.columns[stack, column : column + columns]
        return product


def chunks(ops: DeviceOps, entry: Entry) -> Iterator[Chunk]:
    """Cut this rank's part of a tensor into chunks."""
    size = CPU_CHUNK if ops.kind == "cpu" else DEVICE_CHUNK
    for slab in entry.slabs:
        for part in split(slab, rows=max(1, size // slab.columns), columns=size):
            yield Chunk(ops, entry, part)


def sum_over_blocks(
    ops: DeviceOps, entry: Entry, values_of: Callable[[Chunk], Array]
) -> tuple[Array, Array]:
    """Sum `values_of(chunk)` over this rank's part of a tensor.

    Returns the total, and a vector with one sum for each value of the shared v. That vector is None
    for a per-element v.
    """
    blocks = entry.blocks
    stacks, rows, columns = blocks.view
    row_sums = column_sums = None
    if blocks.rule in ("rows", "factored"):
        row_sums = ops.zeros(stacks * rows, "float32")
    if blocks.rule in ("columns", "factored"):
        column_sums = ops.zeros(stacks * columns, "float32")
    chunk_totals = [ops.zeros(1, "float32")]
    for chunk in chunks(ops, entry):
        values, slab = values_of(chunk), chunk.slab
        chunk_row_sums = values.sum(1)
        chunk_totals.append(chunk_row_sums.sum(0).reshape([1]))
        if row_sums is not None:
            _add_into(ops, row_sums, slab.stack * rows + slab.row, chunk_row_sums)
        if column_sums is not None:
            _add_into(ops, column_sums, slab.stack * columns + slab.column, values.sum(0))
    total = ops.concat(chunk_totals).sum(0).reshape([1])
    if blocks.rule == "element":
        return total, None
    parts = [sums.reshape([stacks, -1]) for sums in (row_sums, column_sums) if sums is not None]
    if blocks.runs:
        parts = list(_sum_lines_of_each_block(parts[0], blocks))
    return total, ops.concat(parts).reshape([-1])


def block_sizes(ops: DeviceOps, blocks: Blocks) -> Array:
    """The number of elements that each value of a shared v averages over."""
    stacks, rows, columns = blocks.view
    if blocks.rule == "factored":
        counts_and_sizes = [(rows, columns), (columns, rows)]
    else:
        line_length = columns if blocks.rule == "rows" else rows
        counts_and_sizes = [(run.number, run.width * line_length) for run in blocks.runs]
    parts = [ops.zeros(stacks * count, "float32") + float(size) for count, size in counts_and_sizes]
    return ops.concat([part.reshape([stacks, -1]) for part in parts]).reshape([-1])


def line_roots(
    ops: DeviceOps,
    blocks: Blocks,
    shared_v: Array,
    bias_correction: Array,
    sums: Array | None = None,
) -> LineRoots:
    """The roots of a shared v, one for each row or column.

    If this step's `sums` of g² are given, the roots of blocks that overflowed are flagged.
    """
    stacks, rows, columns = blocks.view
    shared_v = shared_v.reshape([stacks, -1])
    if blocks.rule == "factored":
        v_row, v_col = shared_v[:, :rows], shared_v[:, rows:]
        mean_v_col = (v_col / float(columns)).sum(1).reshape([stacks, 1])
        return LineRoots(
            rows=second_moment.corrected_root(ops, v_row, bias_correction),
            columns=second_moment.column_root(ops, v_col, mean_v_col),
        )
    roots = second_moment.corrected_root(ops, shared_v, bias_correction)
    if sums is not None:
        roots = second_moment.flag_overflow(ops, roots, sums.reshape([stacks, -1]))
    if any(run.width > 1 for run in blocks.runs):
        roots = ops.concat(list(_repeat_for_each_line(ops, roots, blocks)))
    if blocks.rule == "rows":
        return LineRoots(rows=roots, columns=None)
    return LineRoots(rows=None, columns=roots)


@lru_cache(maxsize=64)
def block_edges(runs: tuple[Run, ...]) -> np.ndarray:
    """The first line of each block, followed by the number of lines."""
    widths = np.repeat([run.width for run in runs], [run.number for run in runs])
    return np.concatenate([[0], np.cumsum(widths)]).astype(np.int64)


def _add_into(ops: DeviceOps, sums: Array, start: int, values: Array) -> None:
    ops.write(sums, start, ops.read(sums, start, values.shape[0]) + values)


def _sum_lines_of_each_block(line_sums: Array, blocks: Blocks) -> Iterator[Array]:
    """Yields a `[stacks, blocks]` array for each run of equally wide blocks."""
    start = 0
    for count, width in blocks.runs:
        stop = start + count * width
        yield line_sums[:, start:stop].reshape([-1, count, width]).sum(2)
        start = stop


def _repeat_for_each_line(ops: DeviceOps, block_values: Array, blocks: Blocks) -> Iterator[Array]:
    """Yields a `[stacks, lines]` array for each run of equally wide blocks."""
    start = 0
    for count, width in blocks.runs:
        values = block_values[:, start : start + count].reshape([-1, count, 1])
        ones = ops.zeros(width, "float32") + 1.0
        yield (values * ones).reshape([-1, count * width])
        start += count
