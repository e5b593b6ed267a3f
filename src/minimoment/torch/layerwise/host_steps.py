"""Under offload, a block's gradients go to the host, where a thread steps it as the GPU goes on."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from minimoment.core.integers import ceil_div
from minimoment.torch.layerwise import pinned
from minimoment.torch.layerwise.buckets import Bucket
from minimoment.torch.layerwise.bus import Lane, Transfer

#: One block's gradients arrive while those of the block above are stepped.
GRADIENT_BUFFERS = 2
#: Each gradient begins at a cache line.
_ALIGNMENT = 64

Gradients = Sequence[Tensor | None]
Work = Callable[[Bucket, Gradients], None]


class Steps:
    """Runs each bucket's work at once, which is all that `layerwise` needs without offload."""

    @property
    def kept_bytes(self) -> int:
        """The host memory that earlier steps have taken for gradients that wait for the norm."""
        return 0

    def run(self, work: Work, bucket: Bucket, gradients: Gradients, *, keep: bool = False) -> None:
        """Call `work` with the gradients, each beside its weight. With `keep` it may keep them."""
        work(bucket, gradients)

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the body ends, no work is running after it."""
        yield


class HostSteps(Steps):
    """Runs the work in the same order, but that of the host's buckets in a thread."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lane = device, Lane(device, to_host=True)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="minimoment-step")
        self._queued: deque[Future[None]] = deque()
        #: Pinned memory for gradients: some buffers that take turns, and one for each bucket whose
        #: gradients are kept. A bucket is named by its first weight.
        self._turns = cycle(range(GRADIENT_BUFFERS))
        self._buffers: dict[int, Tensor] = {}
        self._kept: dict[Tensor, Tensor] = {}
        #: The last bucket's gradients on the GPU. To free them here makes the peak repeatable.
        self._leaving: tuple[Transfer, Gradients] | None = None

    def run(self, work: Work, bucket: Bucket, gradients: Gradients, *, keep: bool = False) -> None:
        weights = bucket.params.tensors
        self._wait_for(all_but=GRADIENT_BUFFERS - 1)
        sent = {
            index: gradient
            for index, gradient in enumerate(gradients)
            if gradient is not None and weights[index].is_cpu and not gradient.is_cpu
        }
        sources = list(sent.values())
        if keep:
            targets = self._places(sources, self._kept, weights[0])
        else:
            targets = self._places(sources, self._buffers, next(self._turns)) if sent else []
        transfer = self._lane.send(sources, targets)
        self._leaving = transfer, sources
        staying = [None if index in sent else each for index, each in enumerate(gradients)]
        indices, before = list(sent), list(self._queued)

        @torch.no_grad()
        def on_arrival() -> None:
            for earlier in before:
                earlier.result()  # After a failure, no other block may step.
            arrived = dict(zip(indices, transfer.wait(), strict=True))
            work(bucket, [arrived.get(index, each) for index, each in enumerate(staying)])

        if all(weight.is_cpu for weight in weights):
            self._queued.append(self._thread.submit(on_arrival))
        else:
            on_arrival()

    @property
    def kept_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._kept.values())

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
            self._wait_for(all_but=0)
        finally:
            wait(self._queued)
            self._queued.clear()
            self._leaving = None

    def _wait_for(self, *, all_but: int) -> None:
        """Wait for the last copy and for the oldest work. This raises the thread's exception."""
        if self._leaving:
            self._leaving[0].wait()
            self._leaving = None
        while len(self._queued) > all_but:
            self._queued[0].result()
            self._queued.popleft()

    def _places(
        self, gradients: list[Tensor], buffers: dict[Any, Tensor], key: Any
    ) -> list[Tensor]:
        """A place for each gradient in `buffers[key]`, whose earlier work has ended."""
        if not gradients:
            return []
        sizes = [ceil_div(each.nbytes, _ALIGNMENT) * _ALIGNMENT for each in gradients]
        if key not in buffers or len(buffers[key]) < sum(sizes):
            buffers.pop(key, None)
            buffers[key] = pinned.empty(sum(sizes) or _ALIGNMENT, self._device)
        parts = buffers[key][: sum(sizes)].split(sizes)
        return [
            part[: like.nbytes].view(like.dtype).view(like.shape)
            for part, like in zip(parts, gradients, strict=True)
        ]
