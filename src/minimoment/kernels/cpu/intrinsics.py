"""The Numba intrinsics that the driver uses: raw memory, an atomic counter, and traced functions.

An intrinsic is a pair of functions. Numba calls the outer one with the types of the arguments, and
it returns a signature and `emit`. Numba then calls `emit` to generate the LLVM instructions.
"""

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
from minimoment.kernels.cpu.lanes import DOUBLE, FLOAT, FLOATS_PER_CACHE_LINE, INT64, Emitter, Lanes

#: The decorator of a function that only compiled code calls.
jitable = register_jitable(error_model="numpy", no_cfunc_wrapper=True)

#: A loop over an array takes whole vectors first, and then the remaining elements one by one.
_WIDTHS = (FLOATS_PER_CACHE_LINE, 1)


def _address_as(numba_type: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba_type))

    return intrinsic(lambda typing_context, address: (numba_type(types.int64), emit))


def _array_view(dtype: Any) -> Any:
    return _address_as(types.CPointer(numba.from_dtype(np.dtype(dtype))))


def _record_view(dtype: np.dtype) -> Any:
    return _address_as(numba.from_dtype(dtype))


#: `float32s(address)[i]` is element i of the array at that address.
float32s = _array_view(np.float32)
float64s = _array_view(np.float64)
int64s = _array_view(np.int64)
uint16s = _array_view(np.uint16)
uint32s = _array_view(np.uint32)
#: `call_at(address)` is the record at that address.
call_at = _record_view(records.CALL)
tensor_at = _record_view(records.TENSOR)
tile_at = _record_view(records.TILE)
span_at = _record_view(records.SPAN)


@intrinsic
def call_function(typing_context: Any, function: Any, argument: Any) -> Any:
    """Call the C function at the address `function`, with one int64 argument."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, value = arguments
        pointer_type = ir.FunctionType(ir.VoidType(), [INT64]).as_pointer()
        builder.call(builder.inttoptr(address, pointer_type), [value])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@intrinsic
def fetch_and_increment(typing_context: Any, address: Any) -> Any:
    """Atomically add one to the int64 at an address, and return its old value."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], INT64.as_pointer())
        return builder.atomic_rmw("add", pointer, INT64(1), "monotonic")

    return types.int64(types.int64), emit


def traced(function: Callable[..., Any], result_type: Any = types.float32) -> Any:
    """Turn the formula's `function(ops, *scalars)` into an intrinsic that takes `*scalars`.

    Each argument keeps its own type, so a float32 is not widened as Numba would widen it. If the
    function returns a tuple, its values are rounded to float32.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = function(Emitter(builder, processor(host())), *_operands(builder, arguments))
        if isinstance(result, Lanes):
            return result.value
        rounded = [x if x.element == FLOAT else x.cast("fptrunc", FLOAT) for x in result]
        return context.make_tuple(builder, result_type, [x.value for x in rounded])

    def typer(typing_context: Any, *operands: Any) -> Any:
        return result_type(types.StarArgTuple.from_types(operands)), emit

    return intrinsic(typer)


def traced_over_arrays(function: Callable[..., Any]) -> Any:
    """Turn the formula's `function(ops, *operands)` into an intrinsic that loops over arrays.

    The intrinsic takes `(target, count, *operands)`, and stores `count` results at the address
    `target`. An operand is either a float32 scalar or the int64 address of a float32 array.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ops = Emitter(builder, processor(host()))
        target, count, *operands = _operands(builder, arguments)
        for width, start, stop in ops.ranges_by_width(count, _WIDTHS):
            with ops.loop(start, stop, width) as index:
                values = [
                    x if x.element == FLOAT else ops.load(x, index, "float32", width)
                    for x in operands
                ]
                ops.store(target, index, "float32", function(ops, *values))
        return context.get_dummy_value()

    def typer(typing_context: Any, *operands: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(operands)), emit

    return intrinsic(typer)


def _operands(builder: Any, arguments: Any) -> list[Lanes]:
    """The arguments of an intrinsic that takes `*operands`. Numba passes them as one tuple."""
    return [Lanes(builder, value) for value in cgutils.unpack_tuple(builder, arguments[0])]


@intrinsic
def sum_floats(typing_context: Any, address: Any, count: Any) -> Any:
    """The float64 sum of a float32 array. The order is the same on every processor."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ops = Emitter(builder, processor(host()))
        array, length = (Lanes(builder, value) for value in arguments)
        zero = Lanes(builder, DOUBLE(0))
        total = ops.variable(zero)
        for width, start, stop in ops.ranges_by_width(length, _WIDTHS):
            lane_sums = ops.variable(Lanes(builder, zero.broadcast(width)))
            with ops.loop(start, stop, width) as index:
                so_far = lane_sums.get()
                values = ops.load(array, index, "float32", width)
                lane_sums.set(so_far + values.cast("fpext", DOUBLE))
            total.set(total.get() + lane_sums.get().sum())
        return total.get().value

    return types.float64(types.int64, types.int64), emit
