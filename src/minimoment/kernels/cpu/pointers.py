"""Raw memory for the compiled driver: records and arrays at an address, calls and an atomic."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from minimoment.kernels.cpu import records
from minimoment.kernels.cpu.compiler import host, processor
from minimoment.kernels.cpu.lanes import DOUBLE, FLOAT, INT64, LINE, Emitter, Lanes

#: Marks a function that only compiled code calls.
internal = register_jitable(error_model="numpy", no_cfunc_wrapper=True)


def _view(kind: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return intrinsic(lambda typing_context, address: (kind(types.int64), emit))


def _array(dtype: Any) -> Any:
    return _view(types.CPointer(numba.from_dtype(np.dtype(dtype))))


def record_view(dtype: np.dtype) -> Any:
    """A function from an address to the record that lies there."""
    return _view(numba.from_dtype(dtype))


floats, doubles, longs = _array(np.float32), _array(np.float64), _array(np.int64)
shorts, words = _array(np.uint16), _array(np.uint32)
call_at, span_at = _view(numba.from_dtype(records.CALL)), _view(numba.from_dtype(records.SPAN))
tensor_at, tile_at = _view(numba.from_dtype(records.TENSOR)), _view(numba.from_dtype(records.TILE))


@intrinsic
def invoke(typing_context: Any, function: Any, argument: Any) -> Any:
    """Call the C function at an address with one int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [INT64]).as_pointer()
        builder.call(builder.inttoptr(arguments[0], kind), [arguments[1]])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@intrinsic
def claim(typing_context: Any, address: Any) -> Any:
    """Add one to the int64 at an address, atomically, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], INT64.as_pointer())
        return builder.atomic_rmw("add", pointer, INT64(1), "monotonic")

    return types.int64(types.int64), emit


def traced(function: Callable[..., Any], result: Any = types.float32) -> Any:
    """A shared function of `ops` and scalars, for compiled code. Each operand keeps its width."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = (Lanes(builder, x) for x in cgutils.unpack_tuple(builder, arguments[0]))
        found = function(Emitter(builder, processor(host())), *operands)
        if isinstance(found, Lanes):
            return found.value
        narrow = [x.converted("fptrunc", FLOAT) if x.element != FLOAT else x for x in found]
        return context.make_tuple(builder, result, [x.value for x in narrow])

    def typer(typing_context: Any, *operands: Any) -> Any:
        return result(types.StarArgTuple.from_types(operands)), emit

    return intrinsic(typer)


def mapped(function: Callable[..., Any]) -> Any:
    """The same over arrays, as `(target, count, *operands)`. An int64 is the address of floats."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ops = Emitter(builder, processor(host()))
        target, count, *given = (
            Lanes(builder, x) for x in cgutils.unpack_tuple(builder, arguments[0])
        )
        for width, start, stop in ops.stretches(count, (LINE, 1)):
            with ops.loop(start, stop, width) as at:
                values = (
                    x if x.element == FLOAT else ops.load(x, at, "float32", width) for x in given
                )
                ops.store(target, at, "float32", function(ops, *values))
        return context.get_dummy_value()

    def typer(typing_context: Any, *operands: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(operands)), emit

    return intrinsic(typer)


@intrinsic
def add_up(typing_context: Any, address: Any, count: Any) -> Any:
    """The sum of some floats in float64, in the same order on every processor."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ops, total = Emitter(builder, processor(host())), Lanes(builder, DOUBLE(0))
        values, count, sums = *(Lanes(builder, x) for x in arguments), ops.variable(total)
        for width, start, stop in ops.stretches(count, (LINE, 1)):
            lanes = ops.variable(Lanes(builder, total.spread(width)))
            with ops.loop(start, stop, width) as at:
                lanes.set(
                    lanes.get() + ops.load(values, at, "float32", width).converted("fpext", DOUBLE)
                )
            sums.set(sums.get() + lanes.get().total())
        return sums.get().value

    return types.float64(types.int64, types.int64), emit
