"""The two inner loops, traced and compiled for each format that a model uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from minimoment.kernels import noise
from minimoment.kernels.codecs.base import FLOATS, MOMENTS
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.cpu.compiler import compile_function, processor
from minimoment.kernels.cpu.lanes import FLOAT, INT32, INT64, Emitter, Lanes
from minimoment.kernels.cpu.records import SPAN, TENSOR
from minimoment.kernels.formula import Exact, Formula, Roots, Stored

#: A row is covered by vectors of the first width, and its end by each of the others in turn.
WIDTHS = (16, 8, 4, 1)
#: The same for rows whose elements are stored in pairs. Both give a row's sum the same bits.
PACKED_WIDTHS = (16, 8, 4, 2)
#: Rows of just this many elements, as in LoRA's B, get a loop of their own with no inner one.
NARROW = (16, 8)


@cache
def square_loop(dtype: str, by_column: bool) -> int:
    """The address of a loop that stores a span's row sums of g², and adds to its column sums."""

    def trace(ops: Emitter, span: Any, tensor: Any, columns: Lanes | int) -> None:
        with ops.loop(0, span.rows) as row:
            squares = _Squares(ops, span.gradient, dtype, tensor.unscale)
            for width, start, stop in _stretches(ops, columns, WIDTHS):
                with squares.stretch(width), ops.loop(start, stop, width) as column:
                    at = row * span.pitch + column
                    if distance := ops.processor.square_prefetch:
                        ops.prefetch(span.gradient + distance, at, dtype)
                    gradient = squares.add(at, width)
                    if by_column:
                        sums = ops.load(span.column_values, column, "float32", width)
                        sums = ops.multiply_add(gradient, gradient, sums)
                        ops.store(span.column_values, column, "float32", sums)
            ops.store(span.row_values, row, "float32", squares.total.get())

    return _compile(f"square_{dtype}_{by_column}", trace)


@cache
def update_loop(formula: Formula, gradient_dtype: str) -> int:
    """The address of a loop that updates a span in place.

    Where rows share a v, it also sums the g² of the rows at `span.ahead`. Memory would lie idle
    if the two loops took turns.
    """

    def trace(ops: Emitter, span: Any, tensor: Any, columns: Lanes | int) -> None:
        with ops.loop(0, span.rows) as row:
            tracer = _Row(ops, span, tensor, row, formula, gradient_dtype)
            tracer.prefetch(0)
            widths = PACKED_WIDTHS if formula.form.packed else WIDTHS
            for width, start, stop in _stretches(ops, columns, widths):
                long = width == WIDTHS[0] and columns is span.columns
                with tracer.ahead.stretch(width):
                    (tracer.overlapped if long else tracer.plain)(start, stop, width)
            if formula.sharing == "rows":
                ops.store(span.ahead_sums, row, "float32", tracer.ahead.total.get())

    parts = (
        *formula.dtypes,
        formula.form.master_bits,
        gradient_dtype,
        formula.sharing,
        formula.rule.__name__,
    )
    name = "_".join(map(str, parts))
    # The cache on disk would not notice a change in a rule or codec that is not ours.
    homes = formula.rule.__module__, MOMENTS[formula.form.moments].__module__
    return _compile(f"update_{name}", trace, all(h.startswith("minimoment.") for h in homes))


class _Squares:
    """Writes the instructions that sum one row's g², in the same order for both loops."""

    def __init__(self, ops: Emitter, address: Lanes, dtype: str, unscale: Lanes) -> None:
        self.ops, self.address, self.dtype, self.unscale = ops, address, dtype, unscale
        self.total = ops.variable(ops.zeros(None))

    @contextmanager
    def stretch(self, width: int) -> Iterator[None]:
        """Two sums take turns, so that an addition need not wait for the one before it."""
        self.older, self.newer = (self.ops.variable(self.ops.zeros(width)) for _ in range(2))
        yield
        self.total.set(self.total.get() + (self.older.get() + self.newer.get()).total())

    def add(self, at: Lanes, width: int) -> Lanes:
        """Add one vector of the gradient, and return it."""
        words = self.ops.load(self.address, at, self.dtype, width)
        gradient = FLOATS[self.dtype].decode(self.ops, words) * self.unscale
        added = self.ops.multiply_add(gradient, gradient, self.older.get())
        self.older.set(self.newer.get())
        self.newer.set(added)
        return gradient


class _Row:
    """Writes the instructions that update one row of a span."""

    def __init__(
        self,
        ops: Emitter,
        span: Any,
        tensor: Any,
        row: Lanes,
        formula: Formula,
        gradient_dtype: str,
    ) -> None:
        self.ops, self.span, self.formula, self.sharing = ops, span, formula, formula.sharing
        self.gradient_dtype, self.start = gradient_dtype, row * span.pitch
        self.c = Coefficients(*(getattr(tensor, n) for n in Coefficients._fields))
        self.key, self.index = tensor.key, span.index + row * span.index_pitch
        addresses = (span.weight, span.remainder, span.momentum, span.variance)
        self.buffers = list(zip(addresses, formula.dtypes, strict=True))
        self.ahead = _Squares(ops, span.ahead, gradient_dtype, tensor.unscale)
        self.row_roots = []
        if self.sharing in ("rows", "factored"):
            by_row = (span.row_values, span.last_row_values)[: 1 + (formula.form.relative)]
            self.row_roots = [ops.load(values, row, "float32", None) for values in by_row]

    def prefetch(self, column: Lanes | int) -> None:
        distance = self.ops.processor.update_prefetch
        for address, dtype in [(self.span.ahead, self.gradient_dtype), *self.buffers]:
            if dtype:
                self.ops.prefetch(address + distance, self.start + column, dtype)

    def plain(self, start: Lanes, stop: Lanes, width: int) -> None:
        with self.ops.loop(start, stop, width) as column:
            counter = self._counter(column, width)
            self._encode(column, self._advance(column, width, counter), counter)

    def overlapped(self, start: Lanes, stop: Lanes, width: int) -> None:
        """Encode each vector beside the arithmetic of the next.

        One vector's chain of dependent instructions is longer than a processor looks ahead.
        """
        ops, counter = self.ops, self.ops.variable(self._counter(start, width))
        pending = [ops.variable(x) for x in self._advance(start, width, counter.get())]
        with ops.loop(start + width, stop, width) as column:
            self.prefetch(column)
            following = counter.get() + noise.wrap(width * noise.STRIDE)
            exact = self._advance(column, width, following)
            self._encode(column - width, Exact(*(x.get() for x in pending)), counter.get())
            for variable, value in zip([*pending, counter], [*exact, following], strict=True):
                variable.set(value)
        self._encode(stop - width, Exact(*(x.get() for x in pending)), counter.get())

    def _counter(self, column: Lanes, width: int) -> Lanes:
        first = noise.counter(self.key, self.index + column).converted("trunc", INT32)
        return noise.counter(first, self.ops.integers(range(width)))

    def _roots(self, column: Lanes, width: int) -> Roots | None:
        if self.sharing == "element":
            return None
        values, span = self.row_roots, self.span
        if self.sharing != "rows":
            by_column = (span.column_values, span.last_column_values)
            by_column = by_column[: 1 + (self.formula.form.relative)]
            values = [self.ops.load(each, column, "float32", width) for each in by_column]
            if self.row_roots:
                values = [x * y for x, y in zip(values, self.row_roots, strict=True)]
        return Roots(values[0], values[-1])

    def _advance(self, column: Lanes, width: int, counter: Lanes) -> Exact:
        ops, at = self.ops, self.start + column
        if self.sharing == "rows":
            self.ahead.add(at, width)
        old = Stored(*(t and ops.load(a, at, t, width) for a, t in self.buffers))
        words = ops.load(self.span.gradient, at, self.gradient_dtype, width)
        gradient, roots = FLOATS[self.gradient_dtype].decode(ops, words), self._roots(column, width)
        exact, v = self.formula.advance(ops, self.c, old, gradient, roots, noise.draws(counter))
        self._store(column, Stored(None, None, None, v))
        return exact

    def _encode(self, column: Lanes, exact: Exact, counter: Lanes) -> None:
        self._store(column, self.formula.encode(self.ops, exact, noise.draws(counter)))

    def _store(self, column: Lanes, new: Stored) -> None:
        for (address, dtype), words in zip(self.buffers, new, strict=True):
            if words is not None:
                self.ops.store(address, self.start + column, dtype, words)


def _stretches(
    ops: Emitter, columns: Lanes | int, widths: tuple[int, ...]
) -> Iterator[tuple[int, Lanes, Lanes]]:
    """For each width, the columns that vectors of that width cover, where there are any."""
    start: Any = columns * 0
    for width in widths:
        stop: Any = columns & -width
        if isinstance(columns, Lanes):
            with ops.when(start < stop):
                yield width, start, stop
        elif start < stop:
            yield width, ops.index(start), ops.index(stop)
        start = stop


def _fields(ops: Emitter, address: Lanes, record: np.dtype) -> SimpleNamespace:
    """Load a record's fields. LLVM drops those that go unused."""
    fields = {}
    for name, (dtype, offset, *_) in (record.fields or {}).items():
        kind = FLOAT if dtype.kind == "f" else INT64
        pointer = ops.builder.inttoptr((address + offset).value, kind.as_pointer())
        fields[name] = Lanes(ops.builder, ops.builder.load(pointer))
    return SimpleNamespace(**fields)


def _compile(
    name: str, trace: Callable[[Emitter, Any, Any, Lanes | int], None], cached: bool = True
) -> int:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ops = Emitter(builder, processor(context))
        span = _fields(ops, Lanes(builder, arguments[0]), SPAN)
        tensor = _fields(ops, span.tensor, TENSOR)
        for width in ops.cases(span.columns, NARROW):
            trace(ops, span, tensor, width or span.columns)
        return context.get_dummy_value()

    @intrinsic
    def traced(typing_context: Any, span: Any) -> Any:
        return types.void(types.int64), emit

    def loop(span: int) -> None:
        traced(span)

    return compile_function(name, loop, cached).address
