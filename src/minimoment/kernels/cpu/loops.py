"""The two inner loops, traced and compiled for each format that a model uses."""

from collections.abc import Callable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from minimoment.core.blocks import Rule
from minimoment.core.formats import ITEM_BYTES, Format
from minimoment.kernels import codecs, formula, noise
from minimoment.kernels.cpu.compiler import compile_function, converts_half
from minimoment.kernels.cpu.lanes import FLOAT, INT32, INT64, Emitter, Lanes
from minimoment.kernels.cpu.records import SPAN, TENSOR

#: A row is covered by vectors of the first width, and its end by each of the others in turn.
WIDTHS = (16, 8, 4, 1)
#: How many bytes ahead of a loop its buffers are prefetched.
PREFETCH = 1024


@cache
def square_loop(dtype: str, by_column: bool) -> int:
    """The address of a loop that stores a span's row sums of g², and adds to its column sums."""

    def trace(ops: Emitter, span: Any, tensor: Any) -> None:
        with ops.loop(0, span.rows) as row:
            total = ops.variable(ops.zeros(None))
            for width, start, stop in _stretches(ops, span.columns, (32, 8, 4, 1)):
                lanes = ops.variable(ops.zeros(width))
                with ops.loop(start, stop, width) as column:
                    at = row * span.pitch + column
                    if width == 32:
                        for line in range(0, width, 64 // ITEM_BYTES[dtype]):
                            ops.prefetch(span.gradient + 2 * PREFETCH, at + line, dtype)
                    words = ops.load(span.gradient, at, dtype, width)
                    gradient = codecs.decode(ops, dtype, words) * tensor.unscale
                    lanes.set(ops.multiply_add(gradient, gradient, lanes.get()))
                    if by_column:
                        sums = ops.load(span.column_values, column, "float32", width)
                        sums = ops.multiply_add(gradient, gradient, sums)
                        ops.store(span.column_values, column, "float32", sums)
                total.set(total.get() + lanes.get().total())
            ops.store(span.row_values, row, "float32", total.get())

    return _compile(f"square_{dtype}_{by_column}", trace)


@cache
def update_loop(form: Format, gradient_dtype: str, rule: Rule) -> int:
    """The address of a loop that updates a span in place."""
    own_variance = form.variance if rule == "element" else None
    dtypes = (form.weight, form.remainder, form.momentum, own_variance)

    def trace(ops: Emitter, span: Any, tensor: Any) -> None:
        c = formula.Coefficients(*(getattr(tensor, name) for name in formula.Coefficients._fields))
        addresses = (span.weight, span.remainder, span.momentum, span.variance)
        buffers = list(zip(addresses, dtypes, strict=True))
        factors = [(span.row_values, span.column_values)]
        if form.moments == "fp8":
            factors.append((span.last_row_values, span.last_column_values))

        def roots(by_row: list[Any], column: Lanes, width: int) -> formula.Roots | None:
            if rule == "element":
                return None
            values = by_row
            if rule != "rows":
                loaded = [ops.load(columns, column, "float32", width) for _, columns in factors]
                values = [x * y for x, y in zip(loaded, by_row, strict=True)] if by_row else loaded
            return formula.Roots(values[0], values[-1])

        with ops.loop(0, span.rows) as row:
            by_row = []
            if rule in ("rows", "factored"):
                by_row = [ops.load(rows, row, "float32", None) for rows, _ in factors]
            for width, start, stop in _stretches(ops, span.columns, WIDTHS):
                first = noise.counter(tensor.key, span.index + row * span.index_pitch + start)
                lanes = noise.counter(first.converted("trunc", INT32), ops.integers(range(width)))
                counter = ops.variable(lanes)
                with ops.loop(start, stop, width) as column:
                    at = row * span.pitch + column
                    if width == WIDTHS[0]:
                        ops.prefetch(span.ahead + PREFETCH, at, gradient_dtype)
                        for address, dtype in buffers:
                            if dtype:
                                ops.prefetch(address + PREFETCH, at, dtype)
                    old = formula.Stored(*(t and ops.load(a, at, t, width) for a, t in buffers))
                    words = ops.load(span.gradient, at, gradient_dtype, width)
                    new = formula.update(
                        ops,
                        form,
                        c,
                        old,
                        codecs.decode(ops, gradient_dtype, words),
                        roots(by_row, column, width),
                        noise.draws(counter.get()),
                        clamp=rule == "factored",
                    )
                    for (address, dtype), words in zip(buffers, new, strict=True):
                        if dtype:
                            ops.store(address, at, dtype, words)
                    counter.set(counter.get() + noise.wrap(width * noise.STRIDE))

    name = "_".join(map(str, (*dtypes, gradient_dtype, rule)))
    return _compile(f"update_{name}", trace)


def _stretches(
    ops: Emitter, columns: Lanes, widths: tuple[int, ...]
) -> Iterator[tuple[int, Lanes, Lanes]]:
    """For each width, the columns that vectors of that width cover, where there are any."""
    start = columns * 0
    for width in widths:
        stop = columns & -width
        with ops.when(start < stop):
            yield width, start, stop
        start = stop


def _fields(ops: Emitter, address: Lanes, record: np.dtype) -> SimpleNamespace:
    """Load a record's fields. LLVM drops those that go unused."""
    fields = {}
    for name, (dtype, offset, *_) in (record.fields or {}).items():
        kind = FLOAT if dtype.kind == "f" else INT64
        pointer = ops.builder.inttoptr((address + offset).value, kind.as_pointer())
        fields[name] = Lanes(ops.builder, ops.builder.load(pointer))
    return SimpleNamespace(**fields)


def _compile(name: str, trace: Callable[[Emitter, Any, Any], None]) -> int:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ops = Emitter(builder, converts_half(context))
        span = _fields(ops, Lanes(builder, arguments[0]), SPAN)
        trace(ops, span, _fields(ops, span.tensor, TENSOR))
        return context.get_dummy_value()

    @intrinsic
    def traced(typing_context: Any, span: Any) -> Any:
        return types.void(types.int64), emit

    def loop(span: int) -> None:
        traced(span)

    return compile_function(name, loop, arguments=1).address
