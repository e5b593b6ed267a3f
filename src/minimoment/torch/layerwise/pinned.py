"""Host memory of any size that a GPU copies to and from directly, with no work by the host.

torch rounds its own pinned blocks up to powers of two, and never gives them back. So these are
pages of our own, which are registered with CUDA. For any other device they stay ordinary memory.
"""

import mmap
import os
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: A `Pool` grows by this many bytes at a time.
SLAB_BYTES = 64 << 20
#: `cudaHostRegisterPortable`: the memory counts as pinned for every GPU.
_PORTABLE = 1
#: In a forked child, its parent's mappings. To close one would unmap what now lies at its address.
_inherited: list[mmap.mmap] = []


def empty(size: int, device: torch.device, undo: ExitStack | None = None) -> Tensor:
    """`size` bytes, pinned until they are freed. Closing `undo` makes them ordinary memory."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    _advise(pages, "MADV_HUGEPAGE")  # Small pages take several times as long to fill and to pin.
    owner = np.frombuffer(pages, np.uint8)
    memory = torch.from_numpy(owner)
    if unpin := _pin(memory, device):
        # Linux would copy pinned pages for each child, such as a DataLoader's worker.
        _advise(pages, "MADV_DONTFORK")
        release = weakref.finalize(owner, _release, pages, unpin, os.getpid())
        release.atexit = False
        if undo:
            undo.callback(release)
    return memory


def move(parameter: Tensor, device: torch.device, undo: ExitStack) -> None:
    """Put a parameter's values into pinned memory, in the same order."""
    if parameter.numel():
        memory = empty(parameter.nbytes, device, undo).untyped_storage()
        strides = torch.empty_like(parameter, device="meta").stride()
        with torch.inference_mode(False):
            moved = parameter.data.new_empty(0).set_(memory, 0, parameter.shape, strides)
            parameter.data = moved.copy_(parameter.data)


def _pin(memory: Tensor, device: torch.device) -> Callable[[], object] | None:
    """Returns a function that undoes it, or None if the memory has not been pinned."""
    if device.type != "cuda":
        return None
    runtime, address = torch.cuda.cudart(), memory.data_ptr()

    def register() -> int:
        with torch.cuda.device(device):
            return int(runtime.cudaHostRegister(address, memory.nbytes, _PORTABLE))

    def unregister() -> None:
        with torch.cuda.device(device):  # It may run on a thread that has no device yet.
            runtime.cudaHostUnregister(address)

    memory[:: mmap.PAGESIZE].zero_()  # torch's threads fault the pages in faster than the driver.
    # CUDA keeps a thread's last error, and torch would raise it at that thread's next kernel.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(register).result()
    if error:
        warnings.warn(
            f"minimoment could not pin host memory (CUDA error {error}), so its copies to and from "
            "the GPU are slower. Windows and WSL pin at most half of the memory.",
            stacklevel=1,
        )
        return None
    return unregister


def _release(pages: mmap.mmap, unpin: Callable[[], object], pid: int) -> None:
    if os.getpid() == pid:
        unpin()
        _advise(pages, "MADV_DOFORK")
    else:
        _inherited.append(pages)


def _advise(pages: mmap.mmap, advice: str) -> None:
    """Only Linux has these, and not each of its builds."""
    with suppress(AttributeError, OSError):
        pages.madvise(getattr(mmap, advice))


class _Range(NamedTuple):
    slab: int
    start: int
    stop: int


class Lease:
    """Bytes of a `Pool`, in one or more pieces. They go back to it when this object is freed."""

    def __init__(self, pieces: list[Tensor]) -> None:
        self.pieces = pieces


class Pool:
    """Pinned memory that is reused, since pinning takes longer than a copy.

    A lease takes whichever ranges are free, so the pool grows only when all of it is in use.

    Args:
        before_growing: Called with the size of each new slab.
    """

    def __init__(self, device: torch.device, before_growing: Callable[[int], None]) -> None:
        self._device, self._before_growing = device, before_growing
        self._slabs: list[Tensor] = []
        self._free: list[_Range] = []

    @property
    def free_bytes(self) -> int:
        return sum(stop - start for _, start, stop in [*self._free])

    def lease(self, size: int) -> Lease:
        lease, ranges = Lease([]), list[_Range]()
        weakref.finalize(lease, self._free.extend, ranges).atexit = False
        while size:
            slab, start, stop = self._free.pop() if self._free else self._grow()
            cut = min(start + size, stop)
            if cut < stop:
                self._free.append(_Range(slab, cut, stop))
            ranges.append(_Range(slab, start, cut))
            lease.pieces.append(self._slabs[slab][start:cut])
            size -= cut - start
        return lease

    def merge(self) -> None:
        """Join the free ranges that touch. Leases of changing sizes cut them ever finer."""
        merged: list[_Range] = []
        for each in sorted(self._free.pop() for _ in range(len(self._free))):
            if merged and (merged[-1].slab, merged[-1].stop) == (each.slab, each.start):
                each = each._replace(start=merged.pop().start)
            merged.append(each)
        self._free.extend(merged)

    def _grow(self) -> _Range:
        self._before_growing(SLAB_BYTES)
        self._slabs.append(empty(SLAB_BYTES, self._device))
        return _Range(len(self._slabs) - 1, 0, SLAB_BYTES)
