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
from minimoment.kernels.cpu.compiler import processor
from minimoment.kernels.cpu.lanes import FLOAT, INT64, Emitter, Lanes

#: Marks a function that only compiled code calls.
internal = register_jitable(error_model="numpy", no_cfunc_wrapper=True)


def _view(kind: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return intrinsic(lambda typing_context, address: (kind(types.int64), emit))


def _array(dtype: Any) -> Any:
    return _view(types.CPointer(numba.from_dtype(np.dtype(dtype))))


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
        found = function(Emitter(builder, processor(context)), *operands)
        if isinstance(found, Lanes):
            return found.value
        narrow = [x.converted("fptrunc", FLOAT) if x.element != FLOAT else x for x in found]
        return context.make_tuple(builder, result, [x.value for x in narrow])

    def typer(typing_context: Any, *operands: Any) -> Any:
        return result(types.StarArgTuple.from_types(operands)), emit

    return intrinsic(typer)
