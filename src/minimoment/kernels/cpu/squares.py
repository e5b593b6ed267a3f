"""Emits the square loop, which sums g² over a span, and the sums that the update loop makes too.

A row's sum has the same bits whichever of the two loops makes it, and on every processor.
"""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from minimoment.kernels.codecs.base import FLOATS
from minimoment.kernels.cpu.lanes import FLOATS_PER_CACHE_LINE, INT64, Emitter, Lanes

#: A row is covered by vectors of the first width, and what is left by each of the others in turn.
ROW_WIDTHS = (32, 8, 4, 1)
#: The same if the remainders are packed, so that no pair of elements is split.
PACKED_ROW_WIDTHS = (32, 8, 4, 2)
#: The float32 1.0.
_BITS_OF_ONE = 0x3F800000


def emit_square_loop(
    ops: Emitter, span: Any, dtype: str, by_column: bool, narrow_columns: int | None
) -> None:
    """Emit code that stores each row's sum of g² and, if `by_column`, adds to each column's sum.

    The loop is emitted twice, so that a step without a loss scale saves a multiplication.
    """
    unscale_bits = ops.bits(span.tensor.unscale).cast("sext", INT64)
    for case in ops.switch(unscale_bits, [_BITS_OF_ONE]):
        unscale = 1.0 if case == _BITS_OF_ONE else span.tensor.unscale
        if narrow_columns:
            _emit_for_narrow_rows(ops, span, dtype, by_column, unscale, narrow_columns)
        else:
            _emit_row_by_row(ops, span, dtype, by_column, unscale)


def _emit_row_by_row(ops: Emitter, span: Any, dtype: str, by_column: bool, unscale: Any) -> None:
    with ops.loop(0, span.rows) as row:
        row_sum = RowSum(ops)
        for width, start, stop in ops.ranges_by_width(span.columns, ROW_WIDTHS):
            with row_sum.accumulating(width, parts=1), ops.loop(start, stop, width) as column:
                g = _load_gradient(ops, span, dtype, row * span.pitch + column, width) * unscale
                row_sum.add_squares([g])
                if by_column:
                    sums = ops.load(span.column_values, column, "float32", width)
                    ops.store(span.column_values, column, "float32", ops.multiply_add(g, g, sums))
        ops.store(span.row_values, row, "float32", row_sum.total.get())


def _emit_for_narrow_rows(
    ops: Emitter, span: Any, dtype: str, by_column: bool, unscale: Any, columns: int
) -> None:
    # Take enough rows at once for their sums to fill a vector. That needs the fewest shuffles.
    widths = (FLOATS_PER_CACHE_LINE * columns, columns)
    for width, start, stop in ops.ranges_by_width(span.rows * columns, widths):
        with ops.loop(start, stop, width) as index:
            g = _load_gradient(ops, span, dtype, index, width) * unscale
            store_narrow_row_sums(ops, span.row_values, index, [g], columns)
            if by_column:
                sums = (g * g).folded_to(columns)
                sums += ops.load(span.column_values, 0, "float32", columns)
                ops.store(span.column_values, 0, "float32", sums)


def _load_gradient(ops: Emitter, span: Any, dtype: str, index: Lanes, width: int) -> Lanes:
    if ops.processor.square_prefetch:
        ops.prefetch(span.gradient + ops.processor.square_prefetch, index, dtype, width)
    return FLOATS[dtype].decode(ops, ops.load(span.gradient, index, dtype, width))


def narrow_row_of(index: Any, columns: int) -> Any:
    """`index // columns`, where `columns` is a power of two."""
    return index >> (columns.bit_length() - 1)


def store_narrow_row_sums(
    ops: Emitter, address: Lanes, index: Lanes, parts: list[Lanes], columns: int
) -> None:
    """Store the sum of g² of each of the narrow rows that begin at element `index`.

    `parts` holds their gradient: as one vector, or as its even and its odd elements.
    """
    rows = len(parts) * (parts[0].width or 0) // columns
    sums = _add_all((g * g).group_sums(rows) for g in parts)
    ops.store(address, narrow_row_of(index, columns), "float32", sums)


class RowSum:
    """Emits the sum of one row's g², in an order that does not depend on the vectors' width.

    One loop may cover a row with vectors of 32 lanes where another uses 16, or with 2 where another
    uses 1. The narrower loop alternates between two accumulators, which then hold the same sums as
    the two halves of the wider loop's accumulator.
    """

    def __init__(self, ops: Emitter) -> None:
        self.ops = ops
        self.total = ops.variable(ops.zeros(width=None))

    @contextmanager
    def accumulating(self, width: int, parts: int) -> Iterator[None]:
        """Surrounds a loop that calls `add_squares`, and afterwards adds its sum to `total`."""
        ops = self.ops
        count = 2 if width in (16, 1) else 1
        zeros = ops.zeros(width // parts)
        self._accumulators = [[ops.variable(zeros) for _ in range(count)] for _ in range(parts)]
        yield
        total = self.total.get()
        part_sums = (
            _add_all(accumulator.get() for accumulator in accumulators).sum()
            for accumulators in self._accumulators
        )
        self.total.set(total + _add_all(part_sums))

    def add_squares(self, parts: list[Lanes]) -> None:
        for g, accumulators in zip(parts, self._accumulators, strict=True):
            # If there are two accumulators, they change places at each iteration.
            first, last = accumulators[0], accumulators[-1]
            new_sum = self.ops.multiply_add(g, g, first.get())
            first.set(last.get())
            last.set(new_sum)


def _add_all(values: Iterable[Lanes]) -> Lanes:
    """Like `sum`, which would begin by emitting an addition to zero."""
    return reduce(operator.add, values)
