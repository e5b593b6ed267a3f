"""Copies between the host and the GPU that run while the GPU computes.

Only pinned memory can be copied in the background. Any other goes in pieces through two pinned
buffers, which the host fills or empties. That is about half as fast, and takes all its cores.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

#: The size of each pinned buffer. It is a power of two.
BUFFER_BYTES = 16 << 20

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
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="minimoment-copy")

    @torch.inference_mode(False)
    def send(self, sources: Sequence[Tensor], targets: Sequence[Tensor] | None = None) -> Transfer:
        """Begin to copy. `targets` must be dense, and are new tensors by default.

        The lane keeps both sides alive until it is done, so neither is ever freed under a copy.
        """
        sources = [each.detach() for each in sources]
        if targets is None:
            device = _HOST if self._to_host else self._device
            targets = [torch.empty_like(each, device=device) for each in sources]
        pairs = zip(targets, sources, strict=True)
        return self.send_bytes([(as_bytes(t), as_bytes(s, like=t)) for t, s in pairs], targets)

    def send_bytes(self, pairs: list[_Pair], results: Sequence[Tensor]) -> Transfer:
        """`send` for pairs of byte vectors. The transfer's tensors are `results`."""
        if self._stream is None or not pairs:
            for target, source in pairs:
                target.copy_(source)
            return Transfer(results)
        # The GPU may have yet to compute a source, or still use the memory that a target has got.
        queued = self._module.current_stream(self._device).record_event()
        return Transfer(results, self._thread.submit(self._copy, pairs, queued))

    def _copy(self, pairs: list[_Pair], queued: Any) -> None:
        try:
            with self._module.stream(self._stream):
                self._stream.wait_event(queued)
                if unpinned := [pair for pair in pairs if not self._copy_if_pinned(*pair)]:
                    self._copy_unpinned(unpinned)  # It waits for the stream too.
                else:
                    self._stream.record_event().synchronize()
        finally:
            pairs.clear()  # The caller may free them as soon as its wait ends.

    def _copy_if_pinned(self, target: Tensor, source: Tensor) -> bool:
        is_pinned = (target if self._to_host else source).is_pinned()
        if is_pinned:
            target.copy_(source, non_blocking=True)
        return is_pinned

    def _copy_unpinned(self, pairs: list[_Pair]) -> None:
        for buffer, pieces in zip(cycle(self._buffers), _in_pieces(pairs)):
            buffer.finish()
            buffer.begin(pieces, self._stream)
        for buffer in self._buffers:
            buffer.finish()

    @cached_property
    def _buffers(self) -> list["_PinnedBuffer"]:
        """The host fills or empties one while the GPU copies the other."""
        return [_PinnedBuffer(self._to_host) for _ in range(2)]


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


def as_bytes(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """A tensor's memory, with the elements in the order of `like`. One of the two is dense."""
    if like is not None and (
        tensor.stride() != like.stride() or tensor.is_neg() or tensor.is_conj()
    ):
        tensor = torch.empty_like(like, device=tensor.device).copy_(tensor)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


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
