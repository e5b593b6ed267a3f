"""Global and shared memory. Both refuse an access that is misaligned or out of bounds."""

import ctypes

import numpy as np


class DeviceFaultError(RuntimeError):
    """What would end a CUDA context. The messages have the driver's words."""


class Memory:
    """Loads and stores `size` bytes at each of a flat array of int64 addresses."""

    def load(self, addresses, size):
        items, places = self._locate(addresses, size)
        return items.take(places)

    def store(self, addresses, values):
        items, places = self._locate(addresses, values.itemsize)
        items[places] = values

    def _locate(self, addresses, size):
        if np.bitwise_or.reduce(addresses) % size:
            raise DeviceFaultError("CUDA error: misaligned address")
        first, last = int(addresses.min()), int(addresses.max())
        if not self._contains(addresses, first, last, size):
            raise DeviceFaultError("CUDA error: an illegal memory access was encountered")
        span = (ctypes.c_char * (last + size - first)).from_address(first)
        return np.frombuffer(span, f"V{size}"), addresses - first >> size.bit_length() - 1


class GlobalMemory(Memory):
    """The host's memory, as far as it lies in one of these (address, size) allocations."""

    def __init__(self, allocations):
        self._starts, sizes = np.array(sorted([(0, 0), *allocations]), np.int64).T.copy()
        self._stops = self._starts + sizes

    def _contains(self, addresses, first, last, size):
        def stops(at):
            return self._stops[self._starts.searchsorted(at, "right") - 1]

        return first > 0 and (
            last + size <= stops(first) or (addresses + size <= stops(addresses)).all()
        )


class SharedMemory(Memory):
    """That of several programs, each with `size` bytes. It begins as NaNs."""

    def __init__(self, programs, size):

        self._size, self._pitch = size, -(-size // 16) * 16 + 16
        self._bytes = np.full(programs * self._pitch + 16, 0xFF, np.uint8)
        first = -(-self._bytes.ctypes.data // 16) * 16
        self._starts = first + self._pitch * np.arange(programs, dtype=np.int64)[:, None]
        self._first = first

    def addresses(self, offsets):
        """From each thread's offset. One that is out of bounds stays so."""
        return self._starts + np.minimum(offsets & 0xFFFFFFFF, self._pitch - 16)

    def _contains(self, addresses, first, last, size):
        return ((addresses - self._first) % self._pitch).max() + size <= self._size
