"""Measuring the memory that tensors really take, and its peak, on a CPU or a GPU."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from minimoment.core.errors import InputError
from minimoment.tools.profiling.allocations import Recording


def tensor_bytes(*holders: object, device: torch.device | str | None = None) -> int:
    """The bytes allocated for the tensors in `holders`. Views of one storage count once.

    A holder is a tensor, a module (its parameters and buffers, without gradients), an optimizer
    (its state) or any nesting of these. A DTensor counts as its local shard. With `device`, only
    tensors on that type of device count.
    """
    sizes = {}
    for tensor in _tensors(holders, {}):
        if device is None or tensor.device.type == torch.device(device).type:
            storage = tensor.untyped_storage()
            sizes[tensor.device, storage.data_ptr()] = storage.nbytes() if storage.data_ptr() else 0
    return sum(sizes.values())


def _tensors(holders: Iterable[Any], seen: dict[int, object]) -> Iterator[torch.Tensor]:
    for holder in holders:
        if id(holder) in seen:
            continue
        seen[id(holder)] = holder
        if isinstance(holder, torch.Tensor) and not is_traceable_wrapper_subclass(holder):
            yield holder
        else:
            yield from _tensors(_contents(holder), seen)


def _contents(holder: Any) -> Iterable[Any]:
    if isinstance(holder, torch.Tensor):
        inner = (getattr(holder, name) for name in holder.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        return [part for part in inner if isinstance(part, torch.Tensor)]
    if isinstance(holder, torch.nn.Module):
        return [*holder.parameters(), *holder.buffers()]
    if isinstance(holder, torch.optim.Optimizer):
        return holder.state.values()
    if isinstance(holder, Mapping):
        return holder.values()
    if isinstance(holder, list | tuple | set | Iterator):
        return holder
    # Some optimizers keep codes and scales in a small object of their own.
    fields = getattr(holder, "__dict__", {}).values()
    return [field for field in fields if isinstance(field, torch.Tensor)]


class Span(NamedTuple):
    """From one mark of a `PeakMeter` to the next: the rise at its start, and its highest."""

    label: str
    start: int
    peak: int


class PeakMeter:
    """The most memory that torch's allocator has handed out at once inside a `with` block.

        with PeakMeter("cpu", held=[model, optimizer]) as meter:
            train_one_step()
        meter.peak_bytes

    Temporaries inside an operator count. What other libraries allocate (NumPy, Numba, a BLAS) does
    not, nor does what an allocator has reserved and not handed out.

    On a CPU the figures come from torch's profiler. So meters do not nest, the block runs slower,
    and freeing a tensor that is older than the block does not lower the count: drop old gradients
    before the block, not in it. What other threads did is added at the calling thread's next
    allocation or release, and is missed by a build of torch that hides its flags (Windows).

    Attributes:
        held_bytes: What `held` took on the device when the block began.
        other_bytes: What else the device's allocator had handed out then. A CPU's does not say.
        added_bytes: The highest rise above the start of the block.
        left_bytes: The rise that remained at its end.
        spans: The parts into which `mark` cut the block. The first has no label.
    """

    def __init__(self, device: torch.device | str = "cpu", held: object = ()) -> None:
        self.device = torch.device(device)
        if not self.supports(self.device):
            raise InputError(f"torch keeps no record of peak memory on {self.device.type}.")
        self._held = held
        self.held_bytes = self.other_bytes = self.added_bytes = self.left_bytes = 0
        self.spans = [Span("", 0, 0)]
        self._labels: list[str] = []

    @staticmethod
    def supports(device: torch.device) -> bool:
        counters = getattr(torch, device.type, None)
        return device.type == "cpu" or hasattr(counters, "reset_peak_memory_stats")

    @property
    def peak_bytes(self) -> int:
        return self.held_bytes + self.added_bytes

    def __enter__(self) -> "PeakMeter":
        gc.collect()
        self.held_bytes = tensor_bytes(self._held, device=self.device)
        self._held = ()
        if self.device.type == "cpu":
            self._recording = Recording()
        else:
            counters = torch.get_device_module(self.device)
            counters.reset_peak_memory_stats(self.device)
            self._start = counters.memory_allocated(self.device)
            self.other_bytes = self._start - self.held_bytes
        return self

    def mark(self, label: str) -> None:
        """Begin a new span."""
        if self.device.type == "cpu":
            self._recording.mark()
            self._labels.append(label)
        else:
            self._read_counters()
            self.spans.append(Span(label, self.left_bytes, self.left_bytes))

    def __exit__(self, *failure: Any) -> None:
        if self.device.type == "cpu":
            self._recording.stop()
            self._replay()
            del self._recording
        else:
            self._read_counters()
        self.added_bytes = max(span.peak for span in self.spans)

    def _rise(self, level: int) -> None:
        if level > self.spans[-1].peak:
            self.spans[-1] = self.spans[-1]._replace(peak=level)

    def _read_counters(self) -> None:
        counters = torch.get_device_module(self.device)
        self._rise(counters.max_memory_allocated(self.device) - self._start)
        self.left_bytes = counters.memory_allocated(self.device) - self._start
        counters.reset_peak_memory_stats(self.device)

    def _replay(self) -> None:
        labels = iter(self._labels)
        for change in self._recording.changes():
            if change is None:
                self.spans.append(Span(next(labels), self.left_bytes, self.left_bytes))
            else:
                self.left_bytes += change
                self._rise(self.left_bytes)
