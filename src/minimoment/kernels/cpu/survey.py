"""A compiled loop that reads what many tensors are like, and where they lie.

It is given a framework's C functions, which read no element and wait for no device.
"""

import ctypes
from array import array
from collections.abc import Sequence
from ctypes import addressof, c_int64
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from minimoment.kernels.arrays import Survey
from minimoment.kernels.cpu.compiler import compile_function
from minimoment.kernels.cpu.pointers import internal, longs, record_view

#: What is asked of each tensor. `sizes` and `strides` are the addresses of `dim` int64.
FACTS = ("data_ptr", "dim", "sizes", "strides", "dtype", "device_type", "device_index")

#: How many tensors ahead the loop asks for memory.
_AHEAD = 8
_NO_WORDS = c_int64 * 0


class Interface(NamedTuple):
    """How to ask. Objects of any other type than these two end a survey.

    Attributes:
        getters: For each of `FACTS`, a C function of (handle, answer) that returns 0 on success.
        type_at, handle_at: The words of a Python object that have its type, and are its handle.
        storage_at: The word of what a handle points to that points to its storage. For prefetching.
    """

    getters: Sequence[Any]
    types: tuple[type, type]
    type_at: int
    handle_at: int
    storage_at: int


class _Job(ctypes.Structure):
    """Python objects are given by their ids. An answer may fill only half of its word."""

    _fields_ = tuple(
        (name, c_int64)
        for names in (
            FACTS,
            (f"get_{fact}" for fact in FACTS),
            ("type_at", "handle_at", "storage_at", "one_type", "other_type", "none"),
            ("items", "keys", "handles", "addresses"),
            ("kinds", "places", "strided", "finished"),
        )
        for name in names
    )


class Surveyor:
    def __init__(self, interface: Interface) -> None:
        getters = (ctypes.cast(each, ctypes.c_void_p).value for each in interface.getters)
        objects = map(id, (*interface.types, None))
        self._blank = _Job(*[0] * len(FACTS), *getters, *interface[2:], *objects)
        # This kind of function holds the GIL, so no object can change under the loop.
        self._run = ctypes.PYFUNCTYPE(None, c_int64)(compile_function("survey", _survey).address)

    def __call__(
        self, items: Sequence[Any], keys: Sequence[str] = (), addresses: np.ndarray | None = None
    ) -> Survey | None:
        """As `Arrays.survey`.

        With `keys`, each item is a dict or None, and only the addresses under those are read.
        """
        job, items, keys = _Job.from_buffer_copy(self._blank), tuple(items), tuple(keys)
        job.items, job.keys = id(items), id(keys)
        handles = array("q", bytes(8)) * (len(items) * max(len(keys), 1))
        job.handles = handles.buffer_info()[0]
        if addresses is not None:
            job.addresses = addressof(_NO_WORDS.from_buffer(addresses.data))
        self._run(addressof(job))
        return Survey(job.kinds, job.places, not job.strided) if job.finished else None


def _of_python(name: str, arguments: int) -> Any:
    return numba.types.ExternalFunction(name, numba.int64(*[numba.int64] * arguments))


_length, _item = _of_python("PyTuple_Size", 1), _of_python("PyTuple_GetItem", 2)
_get = _of_python("PyDict_GetItem", 2)
_job_at, _COUNT = record_view(np.dtype(_Job)), len(FACTS)


@intrinsic
def _ask(typing_context: Any, getter: Any, handle: Any, answer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * 2).as_pointer()
        return builder.call(builder.inttoptr(arguments[0], kind), arguments[1:])

    return numba.int32(numba.int64, numba.int64, numba.int64), emit


@internal
def _mixed(digest: int, value: int) -> int:
    """One to one in each argument, so that no change of a single value can go unseen."""
    product = (digest ^ value) * 0x5851F42D4C957F2D
    return (product ^ (product >> 32 & 0xFFFFFFFF)) + 1


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return numba.void(numba.int64), emit


@internal
def _gather(job: Any) -> int:
    """Fill `handles`, with 0 where there is no tensor. Returns their number, or -1."""
    keys, handles, count = _length(job.keys), longs(job.handles), 0
    for index in range(_length(job.items)):
        item = _item(job.items, index)
        for key in range(max(keys, 1)):
            handles[count] = _get(item, _item(job.keys, key)) if keys else item
            _prefetch(handles[count])
            count += 1
    for index in range(count):
        tensor = handles[index]
        if tensor in (0, job.none):
            handles[index] = 0
        elif longs(tensor)[job.type_at] in (job.one_type, job.other_type):
            handles[index] += 8 * job.handle_at
        else:
            return -1
    return count


@internal
def _add_shape(job: Any) -> None:
    places, elements = job.places, 1
    for axis in range(job.dim - 1, -1, -1):
        size, stride = longs(job.sizes)[axis], longs(job.strides)[axis]
        job.strided |= size > 1 and stride != elements
        places, elements = _mixed(_mixed(places, size), stride), elements * size
    job.places = _mixed(places, job.dim)
    for value in (job.device_type, job.device_index, job.dtype, elements):
        job.kinds = _mixed(job.kinds, value)


@internal
def _look_ahead(job: Any, index: int, count: int) -> None:
    """Nearly all of the time would go to cache misses, each of which waits for the one before."""
    handles = longs(job.handles)
    if index + 2 * _AHEAD < count and handles[index + 2 * _AHEAD]:
        for line in range(4):
            _prefetch(longs(handles[index + 2 * _AHEAD])[0] + 64 * line)
    if index + _AHEAD < count and handles[index + _AHEAD]:
        storage = longs(longs(handles[index + _AHEAD])[0])[job.storage_at]
        _prefetch(storage + 16)
        _prefetch(storage + 80)


def _survey(address: int) -> None:
    job = _job_at(address)
    handles, count, facts = longs(job.handles), _gather(job), 1 if _length(job.keys) else _COUNT
    for index in range(count):
        _look_ahead(job, index, count)
        if not handles[index]:
            job.places = _mixed(job.places, -1)
            continue
        for fact in range(facts):
            if _ask(longs(address)[_COUNT + fact], handles[index], address + 8 * fact):
                return
        job.places = _mixed(job.places, job.data_ptr)
        if facts > 1:
            _add_shape(job)
        if job.addresses:
            longs(job.addresses)[2 * index] = job.data_ptr
    job.finished = count >= 0
