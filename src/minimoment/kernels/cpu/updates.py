"""Emits the update loop, which runs `Formula.step` on each element of a span, in place.

With the sharing "rows", the loop also sums the g² of the rows at `span.next_gradient`, without
unscaling them. If summing and updating took turns, the memory bus would be idle part of the time.
With a per-element v, `span.next_gradient` is the span's own gradient, and the sums only show
whether that gradient was finite.
"""

import operator
from typing import Any

from minimoment.kernels import noise
from minimoment.kernels.codecs.base import FLOATS
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.cpu.lanes import INT32, Emitter, Lanes
from minimoment.kernels.cpu.pipeline import LoopBody
from minimoment.kernels.cpu.records import SCRATCH_COLUMNS
from minimoment.kernels.cpu.squares import (
    PACKED_ROW_WIDTHS,
    ROW_WIDTHS,
    RowSum,
    narrow_row_of,
    store_narrow_row_sums,
)
from minimoment.kernels.formula import Formula, Stored
from minimoment.kernels.momentum import Roots, inverse_unit


class UpdateLoop:
    """Emits the update loop for one formula.

    One iteration takes `width` elements, in one or two *parts*. Two parts are the even and the odd
    elements, into which narrow words can be split without a shuffle. The *main loop* is the one
    with the processor's full width. Loops of smaller widths finish each row.

    Attributes:
        narrow_columns: The length of the span's rows if they are narrow, or else None.
        buffers: The address and the dtype of each buffer, in the order of `Stored`.
        row_roots, column_roots: The addresses of this step's roots and, if the momentum is
            relative, of the previous step's. A list is empty if v is not shared along that axis.
        values_per_column: How many values `_arrange_column_roots` stores for each column.
    """

    def __init__(
        self,
        ops: Emitter,
        span: Any,
        formula: Formula,
        gradient_dtype: str,
        narrow_columns: int | None,
    ) -> None:
        self.ops, self.span, self.formula = ops, span, formula
        self.gradient_dtype, self.narrow_columns = gradient_dtype, narrow_columns
        fmt, sharing = formula.format, formula.sharing
        addresses = Stored(weight=span.weight, remainder=span.remainder, m=span.m, v=span.v)
        self.buffers = list(zip(addresses, formula.dtypes, strict=True))
        dtypes = {gradient_dtype, *formula.dtypes}
        self.prefers_pairs = dtypes.isdisjoint({"float32", "float16"})
        self.sums_next_rows = sharing in ("rows", "element")

        is_memory_bound = "float32" in dtypes and not fmt.relative
        if narrow_columns or is_memory_bound:
            self.stages = 1
        elif sharing == "element":  # More stages would need too many registers.
            self.stages = min(ops.processor.stages, 2)
        else:
            self.stages = ops.processor.stages

        self.row_roots: list[Lanes] = []
        self.column_roots: list[Lanes] = []
        if sharing in ("rows", "factored"):
            self.row_roots.append(span.row_values)
            if fmt.relative:
                self.row_roots.append(span.prev_row_roots)
        if sharing in ("columns", "factored"):
            self.column_roots.append(span.column_values)
            if fmt.relative:
                self.column_roots.append(span.prev_column_roots)
        self.values_per_column = len(self.column_roots)
        if sharing == "factored" and fmt.relative:
            self.values_per_column += 1  # for `Roots.inverse_unit`

    def emit(self, rows_are_short: bool) -> None:
        """Emit the loop over rows. Rows that are known to be short need no main loop."""
        ops, span = self.ops, self.span
        widths = PACKED_ROW_WIDTHS if self.formula.format.packed else ROW_WIDTHS
        if self.column_roots and not rows_are_short:
            self._arrange_column_roots()
        with ops.loop(0, span.rows) as row:
            self.row, self.row_start = row, row * span.pitch
            self.next_row_sum = RowSum(ops)
            self._prefetch(ops.int64(0), width=1)
            ranges = ops.ranges_by_width(span.columns, widths[1:] if rows_are_short else widths)
            for range_width, start, stop in ranges:
                width = min(range_width, ops.processor.width)
                with self.next_row_sum.accumulating(width, self._part_count(width)):
                    self._emit_columns(width, start, stop)
            if self.sums_next_rows:
                ops.store(span.next_row_sums, row, "float32", self.next_row_sum.total.get())

    def emit_narrow(self) -> None:
        """Emit the loop for a span of narrow rows, which it treats as one long row."""
        ops = self.ops
        widths = sorted({ops.processor.width, self.narrow_columns or 0}, reverse=True)
        self.row = self.row_start = ops.int64(0)
        for width, start, stop in ops.ranges_by_width(self.span.rows * self.narrow_columns, widths):
            self._emit_columns(width, start, stop)

    def _emit_columns(self, width: int, start: Lanes, stop: Lanes) -> None:
        """Emit the loop over the columns `start:stop` of a row: load, step and store."""
        ops, span = self.ops, self.span
        body = LoopBody(ops)
        part_count = self._part_count(width)
        is_main_loop = width == ops.processor.width

        def load(address: Lanes, dtype: str | None) -> list[Any]:
            if dtype is None:
                return [None] * part_count
            index = self.row_start + body.column
            parts = body.defer(self._load_parts, address, index, dtype, width)
            return [body.defer(operator.getitem, parts, part) for part in range(part_count)]

        if is_main_loop:
            body.defer_effect(self._prefetch, body.column, width)
        if self.sums_next_rows:
            body.defer_effect(self._sum_next_rows, body.column, width)
        old_words = [load(address, dtype) for address, dtype in self.buffers]
        gradient_words = load(span.gradient, self.gradient_dtype)
        first_counter = self._counter(body, width, start)

        coef = Coefficients._make(getattr(span.tensor, name) for name in Coefficients._fields)
        new_parts = []
        for part in range(part_count):
            old = Stored._make(words[part] for words in old_words)
            gradient = FLOATS[self.gradient_dtype].decode(body, gradient_words[part])
            counter = first_counter if part == 0 else noise.counter(first_counter, 1)
            random_bits = noise.random_bits(counter)
            roots = self._roots(body, width, part)
            new_parts.append(self.formula.step(body, coef, old, gradient, roots, random_bits))

        store = ops.store if part_count == 1 else ops.store_pairs
        for buffer, (address, dtype) in enumerate(self.buffers):
            if dtype is not None:
                new_words = [new[buffer] for new in new_parts]
                body.defer_effect(store, address, self.row_start + body.column, dtype, *new_words)
        body.emit_loop(start, stop, width, stages=self.stages if is_main_loop else 1)

    def _part_count(self, width: int) -> int:
        return 2 if self.formula.format.packed or (self.prefers_pairs and width > 8) else 1

    def _load_parts(self, address: Lanes, index: Lanes, dtype: str, width: int) -> list[Lanes]:
        if self._part_count(width) == 1:
            return [self.ops.load(address, index, dtype, width)]
        return self.ops.load_pairs(address, index, dtype, width)

    def _prefetch(self, column: Lanes, width: int) -> None:
        distance = self.ops.processor.update_prefetch
        for address, dtype in [(self.span.next_gradient, self.gradient_dtype), *self.buffers]:
            if dtype is not None:
                self.ops.prefetch(address + distance, self.row_start + column, dtype, width)

    def _sum_next_rows(self, column: Lanes, width: int) -> None:
        ops, span, dtype = self.ops, self.span, self.gradient_dtype
        words = self._load_parts(span.next_gradient, self.row_start + column, dtype, width)
        parts = [FLOATS[dtype].decode(ops, part) for part in words]
        if self.narrow_columns:
            store_narrow_row_sums(ops, span.next_row_sums, column, parts, self.narrow_columns)
        else:
            self.next_row_sum.add_squares(parts)

    def _counter(self, body: LoopBody, width: int, start: Lanes) -> Any:
        """The `noise.counter` of each lane of an iteration's first part.

        It is computed once before the loop, and then advanced by one addition in each iteration.
        """
        ops, span, columns = self.ops, self.span, self.narrow_columns
        lane_indices = ops.int32_vector(range(0, width, self._part_count(width)))
        if columns:  # A vector holds several rows, which may be further apart in the whole tensor.
            pitch = span.index_pitch.cast("trunc", INT32)
            first_index = narrow_row_of(start, columns) * span.index_pitch
            index_step = pitch * (width // columns)
            lane_rows = narrow_row_of(lane_indices, columns)
            lane_indices = lane_rows * pitch + (lane_indices & (columns - 1))
        else:
            first_index = self.row * span.index_pitch + start
            index_step = Lanes(ops.builder, INT32(width))
        first_counter = noise.counter(span.tensor.key, span.first_index + first_index)
        counter = ops.variable(noise.counter(first_counter.cast("trunc", INT32), lane_indices))

        def next_counter(column: Lanes) -> Lanes:
            current = counter.get()
            counter.set(noise.counter(current, index_step))
            return current

        return body.defer(next_counter, body.column)

    def _roots(self, body: LoopBody, width: int, part: int) -> Roots | None:
        """The roots of one part of an iteration, or None for a per-element v."""
        sharing = self.formula.sharing
        elements = range(part, width, self._part_count(width))
        rows = [self._load_row_roots(body, roots, width, elements) for roots in self.row_roots]
        columns = self._load_column_values(body, width, part, elements)
        if sharing == "element":
            return None
        # Only a relative momentum has previous roots. For any other, this step's stand in.
        prev = 1 if self.formula.format.relative else 0
        if sharing != "factored":
            roots = rows if sharing == "rows" else columns
            return Roots(sqrt_v=roots[0], prev_sqrt_v=roots[prev])
        return Roots(
            sqrt_v=columns[0],
            prev_sqrt_v=columns[prev],
            multiplier=rows[0],
            prev_multiplier=rows[prev],
            inverse_unit=columns[2] if len(columns) == 3 else None,
        )

    def _load_row_roots(self, body: LoopBody, address: Lanes, width: int, elements: range) -> Any:
        columns = self.narrow_columns
        if not columns:
            return self.ops.load(address, self.row, "float32", width=None)
        roots = body.load(address, narrow_row_of(body.column, columns), "float32", width // columns)
        return body.defer(Lanes.shuffled, roots, [element // columns for element in elements])

    def _load_column_values(
        self, body: LoopBody, width: int, part: int, elements: range
    ) -> list[Any]:
        """A vector for each of `column_roots`. The main loop may get `inverse_unit` as a third."""
        values = []
        if self.narrow_columns:
            for address in self.column_roots:
                roots = self.ops.load(address, 0, "float32", self.narrow_columns)
                values.append(roots.shuffled([i % self.narrow_columns for i in elements]))
        elif width == self.ops.processor.width:
            index = body.defer(lambda column: column * self.values_per_column, body.column)
            for value in range(self.values_per_column):
                address = self._arranged_address(value, part)
                values.append(body.load(address, index, "float32", len(elements)))
        else:
            for address in self.column_roots:
                roots = body.load(address, body.column, "float32", width)
                values.append(body.defer(Lanes.shuffled, roots, elements))
        return values

    def _arrange_column_roots(self) -> None:
        """Copy the columns' roots to the scratch, in the order in which the main loop loads them.

        Done once for a span, this saves each row the shuffles into parts and `inverse_unit`.
        """
        ops, width = self.ops, self.ops.processor.width
        with ops.loop(0, self.span.columns & -ROW_WIDTHS[0], width) as column:
            loaded = [self._load_parts(x, column, "float32", width) for x in self.column_roots]
            for part in range(self._part_count(width)):
                vectors = [parts[part] for parts in loaded]
                vectors.append(inverse_unit(vectors[0]))
                for value in range(self.values_per_column):
                    address = self._arranged_address(value, part)
                    ops.store(address, column * self.values_per_column, "float32", vectors[value])

    def _arranged_address(self, value: int, part: int) -> Lanes:
        """Where one vector of the first iteration lies. An iteration's vectors lie together."""
        value_bytes = 4 * self.ops.processor.width
        return self.span.address + (SCRATCH_COLUMNS + value * value_bytes + part * value_bytes // 2)
