"""The two inner loops, traced and compiled for each format that a model uses."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from minimoment.core.blocks import Blocks
from minimoment.kernels.codecs.base import MOMENTS
from minimoment.kernels.cpu.compiler import Trace, compile_loop
from minimoment.kernels.cpu.lanes import FLOAT, INT64, Emitter, Lanes
from minimoment.kernels.cpu.records import SPAN, TENSOR
from minimoment.kernels.cpu.squares import write_squares
from minimoment.kernels.cpu.updates import Update
from minimoment.kernels.formula import Formula

#: A matrix with just this many columns and a shared v, such as LoRA's B, gets loops of its own in
#: which its rows share a vector.
NARROW = (16, 8)
#: The fewest rows that are worth compiling those for.
TALL = 256


def narrow_width(blocks: Blocks) -> int | None:
    _, rows, columns = blocks.view
    return columns if blocks.shared and columns in NARROW and rows >= TALL else None


@cache
def square_loop(dtype: str, by_column: bool, narrow: int | None = None) -> int:
    """The address of a loop that stores a span's row sums of g², and adds to its column sums."""
    trace = square_trace(dtype, by_column, narrow)
    return compile_loop(f"square_{dtype}_{by_column}_{narrow}", trace)


@cache
def update_loop(formula: Formula, gradient_dtype: str, narrow: int | None = None) -> int:
    """The address of a loop that updates a span in place."""
    form, sharing, rule = formula
    parts = (*formula.dtypes, form.master_bits, gradient_dtype, sharing, rule.__name__, narrow)
    # The cache on disk would not notice a change in a rule or codec that is not ours.
    homes = rule.__module__, MOMENTS[form.moments].__module__
    ours = all(home.startswith("minimoment.") for home in homes)
    trace = update_trace(formula, gradient_dtype, narrow)
    return compile_loop("_".join(map(str, ("update", *parts))), trace, ours)


def square_trace(dtype: str, by_column: bool, narrow: int | None = None) -> Trace:
    return _of_span(
        lambda ops, span, each: write_squares(ops, span, dtype, by_column, each), narrow
    )


def update_trace(formula: Formula, gradient_dtype: str, narrow: int | None = None) -> Trace:
    def write(ops: Emitter, span: Any, columns: int | None) -> None:
        update = Update(ops, span, formula, gradient_dtype, columns)
        update.write_narrow() if columns else update.write(short=bool(narrow))

    return _of_span(write, narrow)


def _of_span(write: Callable[[Emitter, Any, int | None], None], narrow: int | None) -> Trace:
    """A function of a `SPAN`'s address, with a branch for whole rows of `narrow` elements."""

    def trace(ops: Emitter, address: Lanes) -> None:
        span = _fields(ops, address, SPAN)
        span.tensor = _fields(ops, span.tensor, TENSOR)
        whole = ops.where(span.pitch != span.columns, 0, span.columns)
        for columns in ops.cases(whole, [narrow] if narrow else []):
            write(ops, span, columns)

    return trace


def _fields(ops: Emitter, address: Lanes, record: np.dtype) -> SimpleNamespace:
    """Load a record's fields. LLVM drops those that go unused."""
    fields = {"address": address}
    for name, (dtype, offset, *_) in (record.fields or {}).items():
        kind = FLOAT if dtype.kind == "f" else INT64
        pointer = ops.builder.inttoptr((address + offset).value, kind.as_pointer())
        fields[name] = Lanes(ops.builder, ops.builder.load(pointer))
    return SimpleNamespace(**fields)
