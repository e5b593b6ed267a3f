"""The instructions that sum g²: a loop of their own, and the parts that the update loop shares.

A row's sum has the same bits whichever loop makes it, and however wide the processor's vectors are.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from minimoment.kernels.codecs.base import FLOATS
from minimoment.kernels.cpu.lanes import INT64, LINE, Emitter, Lanes

#: A row is covered by runs of the first length, and its end by each of the others in turn.
RUNS = (32, 8, 4, 1)
#: The same for rows whose elements are stored in pairs.
PACKED_RUNS = (32, 8, 4, 2)
_ONE_BITS = 0x3F800000


def write_squares(ops: Emitter, span: Any, dtype: str, by_column: bool, narrow: int | None) -> None:
    """Store a span's row sums, and add to its column sums."""
    for one in ops.cases(ops.bits(span.tensor.unscale).converted("sext", INT64), [_ONE_BITS]):
        _write_squares(ops, span, dtype, by_column, narrow, 1.0 if one else span.tensor.unscale)


def _write_squares(
    ops: Emitter, span: Any, dtype: str, by_column: bool, narrow: int | None, unscale: Any
) -> None:
    def gradient_at(at: Lanes, width: int) -> Lanes:
        if distance := ops.processor.square_prefetch:
            ops.prefetch(span.gradient + distance, at, dtype, width)
        words = ops.load(span.gradient, at, dtype, width)
        return FLOATS[dtype].decode(ops, words) * unscale

    def add_to_columns(column: Any, gradient: Lanes) -> None:
        sums = ops.load(span.column_values, column, "float32", gradient.width)
        ops.store(span.column_values, column, "float32", ops.multiply_add(gradient, gradient, sums))

    if not narrow:
        with ops.loop(0, span.rows) as row:
            squares = RowSum(ops)
            for width, start, stop in ops.stretches(span.columns, RUNS):
                with squares.stretch(width, 1), ops.loop(start, stop, width) as column:
                    squares.add([gradient := gradient_at(row * span.pitch + column, width)])
                    if by_column:
                        add_to_columns(column, gradient)
            ops.store(span.row_values, row, "float32", squares.total.get())
        return
    # As many rows at once as fill a vector with their sums, which takes the fewest shuffles.
    for width, start, stop in ops.stretches(span.rows * narrow, (LINE * narrow, narrow)):
        with ops.loop(start, stop, width) as at:
            gradient = gradient_at(at, width)
            store_narrow_sums(ops, span.row_values, at, [gradient], narrow)
            if by_column:
                down = (gradient * gradient).folded(narrow)
                down += ops.load(span.column_values, 0, "float32", narrow)
                ops.store(span.column_values, 0, "float32", down)


def row_at(at: Any, narrow: int) -> Any:
    return at >> narrow.bit_length() - 1


def store_narrow_sums(
    ops: Emitter, address: Lanes, at: Lanes, parts: list[Lanes], narrow: int
) -> None:
    rows = len(parts) * (parts[0].width or 0) // narrow
    sums = reduce(operator.add, ((part * part).totals(rows) for part in parts))
    ops.store(address, row_at(at, narrow), "float32", sums)


class RowSum:
    """Writes the instructions that sum one row's g², in one order whatever the vectors are."""

    def __init__(self, ops: Emitter) -> None:
        self.ops, self.total = ops, ops.variable(ops.zeros(None))

    @contextmanager
    def stretch(self, width: int, parts: int) -> Iterator[None]:
        """Vectors that are half as wide as another loop's take turns with two sums."""
        ops, turns = self.ops, 2 if width in (16, 1) else 1
        zeros = ops.zeros(width // parts)
        self.sums = [[ops.variable(zeros) for _ in range(turns)] for _ in range(parts)]
        yield
        totals = (reduce(operator.add, (x.get() for x in part)).total() for part in self.sums)
        self.total.set(self.total.get() + reduce(operator.add, totals))

    def add(self, parts: list[Lanes]) -> None:
        for part, sums in zip(parts, self.sums, strict=True):
            added = self.ops.multiply_add(part, part, sums[0].get())
            sums[0].set(sums[-1].get())
            sums[-1].set(added)
