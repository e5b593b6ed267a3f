"""The device's memory: the host's own, with a limit, counters, and the rules of torch's allocator.

As there, a block that is freed may be used again at once by the stream that allocated it, whatever
other streams have yet to do with it, unless `record_stream` has named them.
"""

import mmap
import weakref
from collections import deque
from dataclasses import dataclass, field

import torch

from tests.simulation.device import streams

NAME = "sim"
#: The kernels that only change a tensor's shape or storage work for any device.
ON_METADATA = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@dataclass
class Counters:
    """All sizes are in bytes. `limit` may be set.

    Attributes:
        waits: The reason for each time that the host has waited for the device.
        races: Each operation that needed a wait for another stream, and lacked it.
    """

    limit: float = float("inf")
    allocated: int = 0
    peak: int = 0
    to_device: int = 0
    to_host: int = 0
    waits: list = field(default_factory=lambda: streams.waits)
    races: list = field(default_factory=list)

    def reset(self):
        self.limit, self.peak, self.to_device, self.to_host = float("inf"), self.allocated, 0, 0
        self.waits.clear()
        self.races.clear()


counters = Counters()
#: The live blocks, by address.
blocks = {}
_freed = deque()


class Block:
    """One allocation.

    Attributes:
        uses: The time of the last use, by stream, first byte, end, and whether it wrote.
        queued: How many copies from it or to it have yet to happen.
    """

    def __init__(self, storage):
        self.storage, self.owner = storage, streams.current_stream()
        self.recorded, self.uses, self.queued = {self.owner.stream_id}, {}, 0

    def use(self, stream, time, tensor, writes):
        """Note a use, and return whether it races with another stream's."""
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        start, stop = ((tensor.storage_offset() + n) * tensor.itemsize for n in (0, last + 1))
        self.uses[stream.stream_id, start, stop, writes] = time
        return len(streams.streams) > 1 and any(
            (writes or wrote) and start < end and first < stop and not stream.follows(other, when)
            for (other, first, end, wrote), when in self.uses.items()
        )

    def spoil(self):
        uses = ((stream, time) for (stream, *_), time in self.uses.items())
        if any(
            stream not in self.recorded and not self.owner.follows(stream, t) for stream, t in uses
        ):
            counters.races.append("freed while another stream may use it")
        if self.queued:
            for stream in self.recorded:
                streams.streams[stream].catch_up()
            self.storage.fill_(0xFF)


def spoil(tensor):
    """Set every bit of a host tensor, which makes a NaN in any floating-point type."""
    ones = torch.full((tensor.itemsize,), 0xFF, dtype=torch.uint8, device="cpu")
    return (
        tensor.fill_(True)
        if tensor.dtype == torch.bool
        else tensor.copy_(ones.view(tensor.dtype)[0])
    )


def spoil_freed():
    """Call it before each piece of work. A tensor may be freed in the middle of one."""
    while _freed:
        _freed.popleft().spoil()


def block_of(tensor):
    return blocks[tensor.untyped_storage().data_ptr()] if tensor.numel() else None


def device_storage(host):
    """Make a host storage the device's."""
    address, size = host.data_ptr(), host.nbytes()
    if counters.allocated + size > counters.limit:
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {size} bytes on the simulated device, which "
            f"has {counters.allocated} of {counters.limit} in use."
        )
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device(NAME, 0), size)
    if size:
        blocks[address] = Block(host)
        counters.allocated += size
        counters.peak = max(counters.peak, counters.allocated)
        weakref.finalize(storage, _free, address, size).atexit = False
    return storage


def _free(address, size):
    counters.allocated -= size
    _freed.append(blocks.pop(address))


def off_the_heap(host):
    """A large block gets pages of its own, so that the process's RSS shows no hole that it left."""
    if (size := host.untyped_storage().nbytes()) < 1 << 20:
        return host
    pages = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    storage = pages.untyped_storage().copy_(host.untyped_storage())
    return host.set_(storage, host.storage_offset(), host.shape, host.stride())


def to_device(host, into=None):
    """Make a new host tensor's memory the device's, as a new tensor or as that of `into`."""
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    storage = device_storage(off_the_heap(host).untyped_storage())
    place = host.storage_offset(), host.shape, host.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        ON_METADATA, tensor, storage, *place
    )
    return tensor


def on_host(tensor, block):
    """A host tensor over the same memory."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if block is None:
        return host.new_empty(tensor.shape)
    host.set_(block.storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    host = host.conj() if tensor.is_conj() else host
    return torch._neg_view(host) if tensor.is_neg() else host
