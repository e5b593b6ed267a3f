"""The instructions that step a span in place.

Where rows share a v, they also sum the g² of the rows at `span.ahead`, without unscaling them.
Memory would lie idle if summing and updating took turns. Where each element has its own v, those
are the span's own rows, and the sums tell whether the gradient was finite.
"""

import operator
from typing import Any

from minimoment.kernels import noise
from minimoment.kernels.codecs.base import FLOATS
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.cpu.lanes import INT32, Emitter, Lanes
from minimoment.kernels.cpu.pipeline import Body
from minimoment.kernels.cpu.records import SCRATCH_COLUMNS
from minimoment.kernels.cpu.squares import PACKED_RUNS, RUNS, RowSum, row_at, store_narrow_sums
from minimoment.kernels.formula import Formula, Stored
from minimoment.kernels.momentum import Roots, inverse_unit


class Update:
    """Writes the instructions that update a span, whose `narrow` rows count as one long row.

    A turn of the loop takes `width` elements, in one part or as their even and odd halves.
    """

    def __init__(
        self, ops: Emitter, span: Any, formula: Formula, gradient_dtype: str, narrow: int | None
    ) -> None:
        self.ops, self.span, self.formula = ops, span, formula
        self.gradient_dtype, self.narrow = gradient_dtype, narrow
        addresses = (span.weight, span.remainder, span.momentum, span.variance)
        self.buffers = list(zip(addresses, formula.dtypes, strict=True))
        dtypes = {gradient_dtype, *formula.dtypes}
        self.paired = formula.form.packed or not {"float32", "float16"} & dtypes
        bound_by_memory = "float32" in dtypes and not formula.form.relative
        self.stages = 1 if narrow or bound_by_memory else ops.processor.stages
        if formula.sharing == "element":  # it has too many values in flight for more
            self.stages = min(self.stages, 2)
        self.sums_ahead = formula.sharing in ("rows", "element")
        kinds = 1 + formula.form.relative
        by_row, by_column = (formula.sharing in (axis, "factored") for axis in ("rows", "columns"))
        self.row_roots = [span.row_values, span.last_row_values][: kinds * by_row]
        self.column_roots = [span.column_values, span.last_column_values][: kinds * by_column]
        self.prepared = len(self.column_roots) + (by_row and by_column and formula.form.relative)

    def write_narrow(self) -> None:
        ops, widths = self.ops, {self.ops.processor.width, self.narrow or 0}
        self.row = self.start = ops.index(0)
        for stretch in ops.stretches(self.span.rows * self.narrow, sorted(widths, reverse=True)):
            self._write_loop(*stretch)

    def write(self, short: bool) -> None:
        """Rows that are known to be `short` need no code for the longest run."""
        ops, span = self.ops, self.span
        runs = (PACKED_RUNS if self.formula.form.packed else RUNS)[short:]
        if self.column_roots and not short:
            self._prepare_columns()
        with ops.loop(0, span.rows) as self.row:
            self.start, self.ahead = self.row * span.pitch, RowSum(ops)
            self._prefetch(ops.index(0), 1)
            for run, start, stop in ops.stretches(span.columns, runs):
                width = min(run, ops.processor.width)
                with self.ahead.stretch(width, self._parts(width)):
                    self._write_loop(width, start, stop)
            if self.sums_ahead:
                ops.store(span.ahead_sums, self.row, "float32", self.ahead.total.get())

    def _parts(self, width: int) -> int:
        return 2 if self.formula.form.packed or (self.paired and width > 8) else 1

    def _prepared(self, kind: int, part: int) -> Lanes:
        """Where a field lies for the first vector. All fields of a vector lie together."""
        width = self.ops.processor.width
        return self.span.address + (SCRATCH_COLUMNS + 4 * kind * width + 2 * part * width)

    def _prepare_columns(self) -> None:
        """Leave the fields of `Roots` that are a column's in the order of the main loop's lanes."""
        ops, width = self.ops, self.ops.processor.width
        with ops.loop(0, self.span.columns & -RUNS[0], width) as column:
            loaded = (self._load(roots, column, "float32", width) for roots in self.column_roots)
            for part, roots in enumerate(zip(*loaded, strict=True)):
                for kind, values in enumerate([*roots, inverse_unit(roots[0])][: self.prepared]):
                    ops.store(self._prepared(kind, part), column * self.prepared, "float32", values)

    def _write_loop(self, width: int, start: Lanes, stop: Lanes) -> None:
        ops, formula, body = self.ops, self.formula, Body(self.ops)
        parts, main = self._parts(width), width == ops.processor.width

        def loaded(address: Lanes, dtype: str | None) -> list[Any]:
            if not dtype:
                return [None] * parts
            both = body.defer(self._load, address, self.start + body.column, dtype, width)
            return [body.defer(operator.getitem, both, part) for part in range(parts)]

        if main:
            body.do(self._prefetch, body.column, width)
        if self.sums_ahead:
            body.do(self._sum_ahead, body.column, width)
        c = Coefficients(*(getattr(self.span.tensor, name) for name in Coefficients._fields))
        olds = map(Stored, *(loaded(*buffer) for buffer in self.buffers))
        gradients = loaded(self.span.gradient, self.gradient_dtype)
        counter, news = self._counter(body, width, start), []
        for part, old in enumerate(olds):
            gradient = FLOATS[self.gradient_dtype].decode(body, gradients[part])
            draws = noise.draws(noise.counter(counter, 1) if part else counter)
            news.append(formula.step(body, c, old, gradient, self._roots(body, width, part), draws))
        for (address, dtype), *words in zip(self.buffers, *news, strict=True):
            if dtype:
                store = ops.store if parts == 1 else ops.store_pairs
                body.do(store, address, self.start + body.column, dtype, *words)
        body.run(start, stop, width, self.stages if main else 1)

    def _load(self, address: Lanes, at: Lanes, dtype: str, width: int) -> list[Lanes]:
        if self._parts(width) == 1:
            return [self.ops.load(address, at, dtype, width)]
        return self.ops.load_pairs(address, at, dtype, width)

    def _prefetch(self, column: Lanes, width: int) -> None:
        distance = self.ops.processor.update_prefetch
        for address, dtype in [(self.span.ahead, self.gradient_dtype), *self.buffers]:
            if dtype:
                self.ops.prefetch(address + distance, self.start + column, dtype, width)

    def _sum_ahead(self, column: Lanes, width: int) -> None:
        ops, span = self.ops, self.span
        words = self._load(span.ahead, self.start + column, self.gradient_dtype, width)
        parts = [FLOATS[self.gradient_dtype].decode(ops, part) for part in words]
        if self.narrow:
            store_narrow_sums(ops, span.ahead_sums, column, parts, self.narrow)
        else:
            self.ahead.add(parts)

    def _counter(self, body: Body, width: int, start: Lanes) -> Any:
        """`noise.counter` of the first part of each vector in turn."""
        ops, span = self.ops, self.span
        lanes = ops.integers(range(0, width, self._parts(width)))
        first, step = self.row * span.index_pitch + start, Lanes(ops.builder, INT32(width))
        if narrow := self.narrow:
            pitch = span.index_pitch.converted("trunc", INT32)
            first, step = row_at(start, narrow) * span.index_pitch, pitch * (width // narrow)
            lanes = row_at(lanes, narrow) * pitch + (lanes & narrow - 1)
        key = noise.counter(self.span.tensor.key, span.index + first).converted("trunc", INT32)
        counter = ops.variable(noise.counter(key, lanes))

        def count(column: Lanes) -> Lanes:
            now = counter.get()
            counter.set(noise.counter(now, step))
            return now

        return body.defer(count, body.column)

    def _roots(self, body: Body, width: int, part: int) -> Roots | None:
        ops, narrow, parts = self.ops, self.narrow, self._parts(width)
        places = range(part, width, parts)

        def by_row(roots: Lanes) -> Any:
            if not narrow:
                return ops.load(roots, self.row, "float32", None)
            rows = body.load(roots, row_at(body.column, narrow), "float32", width // narrow)
            return body.defer(Lanes.picked, rows, [place // narrow for place in places])

        def by_column(roots: Lanes) -> Any:
            if narrow:
                return ops.load(roots, 0, "float32", narrow).picked([n % narrow for n in places])
            return body.defer(Lanes.picked, body.load(roots, body.column, "float32", width), places)

        rows = [by_row(roots) for roots in self.row_roots]
        if width == ops.processor.width and not narrow:
            addresses = (self._prepared(kind, part) for kind in range(self.prepared))
            at = body.defer(lambda column: column * self.prepared, body.column)
            columns = [body.load(each, at, "float32", len(places)) for each in addresses]
        else:
            columns = [by_column(roots) for roots in self.column_roots]
        if not (rows and columns):
            return Roots(only[0], only[-1]) if (only := rows or columns) else None
        return Roots(columns[0], columns[len(rows) - 1], rows[0], rows[-1], *columns[2:])
