"""Traces and compiles the two inner loops, once for each format that a model uses.

The square loop (`squares.py`) sums g² over a span, and the update loop (`updates.py`) steps a span.
Each is a C function that takes the address of a `records.SPAN`. `kernel.py` puts their addresses in
each tensor's record.
"""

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
from minimoment.kernels.cpu.squares import emit_square_loop
from minimoment.kernels.cpu.updates import UpdateLoop
from minimoment.kernels.formula import Formula

#: A matrix is *narrow* if it has a shared v and exactly this many columns, as LoRA's B often does.
#: It gets its own loops, in which several rows share one vector.
NARROW_COLUMNS = (16, 8)
#: A matrix with fewer rows is not worth the time to compile those loops.
MIN_NARROW_ROWS = 256


def narrow_columns_of(blocks: Blocks) -> int | None:
    """The number of columns of a narrow matrix, or None for any other."""
    _, rows, columns = blocks.view
    is_narrow = blocks.shared and columns in NARROW_COLUMNS and rows >= MIN_NARROW_ROWS
    return columns if is_narrow else None


@cache
def square_loop(dtype: str, by_column: bool, narrow_columns: int | None = None) -> int:
    """The address of the compiled square loop for gradients of this dtype."""
    trace = square_trace(dtype, by_column, narrow_columns)
    return compile_loop(f"square_{dtype}_{by_column}_{narrow_columns}", trace)


@cache
def update_loop(formula: Formula, gradient_dtype: str, narrow_columns: int | None = None) -> int:
    """The address of the compiled update loop for this formula."""
    fmt, sharing, rule = formula
    choices = [*formula.dtypes, fmt.master_bits, gradient_dtype, sharing, rule.__name__]
    name = "_".join(str(part) for part in ["update", *choices, narrow_columns])
    # The cache on disk would not notice a change in a rule or codec from another package.
    modules = rule.__module__, MOMENTS[fmt.moments].__module__
    is_built_in = all(module.startswith("minimoment.") for module in modules)
    trace = update_trace(formula, gradient_dtype, narrow_columns)
    return compile_loop(name, trace, use_cache=is_built_in)


def square_trace(dtype: str, by_column: bool, narrow_columns: int | None = None) -> Trace:
    def emit(ops: Emitter, span: Any, span_columns: int | None) -> None:
        emit_square_loop(ops, span, dtype, by_column, span_columns)

    return _trace_for_span(emit, narrow_columns)


def update_trace(formula: Formula, gradient_dtype: str, narrow_columns: int | None = None) -> Trace:
    def emit(ops: Emitter, span: Any, span_columns: int | None) -> None:
        loop = UpdateLoop(ops, span, formula, gradient_dtype, span_columns)
        if span_columns:
            loop.emit_narrow()
        else:
            loop.emit(rows_are_short=narrow_columns is not None)

    return _trace_for_span(emit, narrow_columns)


def _trace_for_span(
    emit: Callable[[Emitter, Any, int | None], None], narrow_columns: int | None
) -> Trace:
    """The trace of a function that loads a `SPAN`, and runs `emit(ops, span, span_columns)`.

    For a narrow matrix, `emit` is called twice: with `narrow_columns` for spans of whole,
    contiguous rows, and with None for other spans, such as a row that a shard has cut.
    """

    def trace(ops: Emitter, address: Lanes) -> None:
        span = _load_record(ops, address, SPAN)
        span.tensor = _load_record(ops, span.tensor, TENSOR)
        contiguous_columns = ops.where(span.pitch != span.columns, 0, span.columns)
        cases = [narrow_columns] if narrow_columns else []
        for span_columns in ops.switch(contiguous_columns, cases):
            emit(ops, span, span_columns)

    return trace


def _load_record(ops: Emitter, address: Lanes, record: np.dtype) -> SimpleNamespace:
    """Emit a load of each of a record's fields. LLVM removes those that are not used."""
    fields = {"address": address}
    for name, (dtype, offset, *_) in (record.fields or {}).items():
        llvm_type = FLOAT if dtype.kind == "f" else INT64
        pointer = ops.builder.inttoptr((address + offset).value, llvm_type.as_pointer())
        fields[name] = Lanes(ops.builder, ops.builder.load(pointer))
    return SimpleNamespace(**fields)
