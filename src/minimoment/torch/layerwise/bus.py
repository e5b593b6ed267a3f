"""Copies between the host and the GPU that run while the GPU computes.

Only pinned memory can be copied in the background. A model cannot be pinned, since torch rounds
each pinned block up to a power of two. So every copy goes in pieces through a few pinned buffers.
"""

import mmap
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

#: The size of each pinned buffer. It is a power of two.
BUFFER_BYTES = 16 << 20
#: The host fills or empties one of a lane's buffers while the GPU copies the other.
BUFFERS_IN_A_LANE = 2

#: From this size, a tensor on the host gets pages of its own.
_MAPPED_BYTES = 1 << 20
_HOST = torch.device("cpu")
#: A target and its source.
_Pair = tuple[Tensor, Tensor]


class Transfer:
    """Tensors that are on their way."""

    def __init__(self, tensors: Sequence[Tensor], copying: Future[None] | None = None) -> None:
        self._tensors, self._copying = tensors, copying

    def wait(self) -> Sequence[Tensor]:
        """Return them when they have arrived. Any stream or thread may then use them."""
        if self._copying:
            self._copying.result()
        return self._tensors


class Lane:
    """Copies in one direction and in order, on a thread and a stream of its own.

    On a device without streams, the copies are plain blocking ones.
    """

    def __init__(self, device: torch.device, *, to_host: bool) -> None:
        self._device, self._to_host = device, to_host
        self._module = torch.get_device_module(device)
        self._stream: Any = None
        if device.type != "cpu" and hasattr(self._module, "Stream"):
            self._stream = self._module.Stream(device)
            with self._module.stream(self._stream), torch.inference_mode(False):
                self._buffers = [_PinnedBuffer(to_host) for _ in range(BUFFERS_IN_A_LANE)]
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="minimoment-copy")

    @torch.inference_mode(False)
    def send(self, sources: Sequence[Tensor], targets: Sequence[Tensor] | None = None) -> Transfer:
        """Begin to copy. `targets` must be dense, and are new tensors by default.

        The lane keeps both sides alive until it is done, so neither is ever freed under a copy.
        """
        sources = [each.detach() for each in sources]
        if targets is None:
            targets = [
                _empty_on_host(each)
                if self._to_host
                else torch.empty_like(each, device=self._device)
                for each in sources
            ]
        if self._stream is None or not sources:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
            return Transfer(targets)
        pairs = list(map(_as_bytes, targets, sources))
        # The GPU may have yet to compute a source, or still use the memory that a target has got.
        queued = self._module.current_stream(self._device).record_event()
        return Transfer(targets, self._thread.submit(self._copy, pairs, queued))

    def _copy(self, pairs: list[_Pair], queued: Any) -> None:
        try:
            with self._module.stream(self._stream):
                self._stream.wait_event(queued)
                for buffer, pieces in zip(cycle(self._buffers), _in_pieces(pairs)):
                    buffer.finish()
                    buffer.begin(pieces, self._stream)
                for buffer in self._buffers:
                    buffer.finish()
        finally:
            pairs.clear()  # The caller may free them as soon as its wait ends.


class Bus:
    """A lane to the GPU, and one back."""

    def __init__(self, device: torch.device) -> None:
        self.up, self.down = Lane(device, to_host=False), Lane(device, to_host=True)


class _PinnedBuffer:
    def __init__(self, to_host: bool) -> None:
        self._to_host = to_host
        self._memory = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=_HOST).pin_memory()
        self._copied: Any = None
        #: What the host must take out of the buffer when the GPU has filled it.
        self._to_empty: list[_Pair] = []

    def begin(self, pieces: Sequence[_Pair], stream: Any) -> None:
        sizes = [len(target) for target, _ in pieces]
        parts = self._memory[: sum(sizes)].split(sizes)
        for (target, source), part in zip(pieces, parts, strict=True):
            part.copy_(source, non_blocking=self._to_host)
            if self._to_host:
                self._to_empty.append((target, part))
            else:
                target.copy_(part, non_blocking=True)
        self._copied = stream.record_event()

    def finish(self) -> None:
        """Wait for the GPU's side of the copy, and leave the buffer free."""
        if self._copied is not None:
            self._copied.synchronize()
        while self._to_empty:
            target, part = self._to_empty.pop()
            target.copy_(part)
        self._copied = None


def _empty_on_host(like: Tensor) -> Tensor:
    """Blocks of up to 32 MiB would fragment malloc's heap, until it held twice their size."""
    if like.nbytes < _MAPPED_BYTES:
        return torch.empty_like(like, device=_HOST)
    memory = torch.frombuffer(mmap.mmap(-1, like.nbytes, access=mmap.ACCESS_COPY), dtype=like.dtype)
    return memory.as_strided(like.shape, torch.empty_like(like, device="meta").stride())


def _as_bytes(target: Tensor, source: Tensor) -> _Pair:
    """The memory of both, with the elements in the same order."""
    if source.stride() != target.stride() or source.is_neg() or source.is_conj():
        source = torch.empty_like(target, device=source.device).copy_(source)
    flat = (target.numel(),), (1,)
    return target.as_strided(*flat).view(torch.uint8), source.as_strided(*flat).view(torch.uint8)


def _in_pieces(pairs: Sequence[_Pair]) -> Iterator[list[_Pair]]:
    """Cut large tensors and group small ones, so that each list fills a buffer."""
    pieces, free = [], BUFFER_BYTES
    for target, source in pairs:
        while size := min(len(target), free):
            pieces.append((target[:size], source[:size]))
            target, source, free = target[size:], source[size:], free - size
            if not free:
                yield pieces
                pieces, free = [], BUFFER_BYTES
    if pieces:
        yield pieces
