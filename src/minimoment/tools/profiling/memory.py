"""Measure the memory that tensors take (`tensor_bytes`) and its peak (`PeakMeter`)."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from minimoment.core.errors import InputError
from minimoment.tools.profiling.allocations import AllocationRecorder

_Address = tuple[torch.device, int]


def tensor_bytes(*holders: object, device: torch.device | str | None = None) -> int:
    """The bytes allocated for the tensors in `holders`. Views of one storage count once.

    A holder is a tensor, a module (its parameters and buffers, without gradients), an optimizer
    (its state) or any nesting of these. A DTensor counts as its local shard. With `device`, only
    tensors on that type of device count.
    """
    return sum(storage.nbytes() for storage in _storages(holders, device).values())


class LiveBytes:
    """Counts the tensors that it is shown as `tensor_bytes` does, each until it is freed."""

    def __init__(self, device: torch.device) -> None:
        self.total = 0
        self._device = device
        self._sizes: dict[_Address, int] = {}

    def add(self, *holders: object) -> None:
        for address, storage in _storages(holders, self._device).items():
            if address not in self._sizes:
                self._sizes[address] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self._remove, address)

    def _remove(self, address: _Address) -> None:
        self.total -= self._sizes.pop(address)


def _storages(
    holders: Iterable[Any], device: torch.device | str | None
) -> dict[_Address, torch.UntypedStorage]:
    storages = {}
    for tensor in _tensors(holders, seen={}):
        if device is None or tensor.device.type == torch.device(device).type:
            storage = tensor.untyped_storage()
            if storage.data_ptr():  # A meta or freed storage has no address.
                storages[tensor.device, storage.data_ptr()] = storage
    return storages


def _tensors(holders: Iterable[Any], seen: dict[int, object]) -> Iterator[torch.Tensor]:
    """Yield the plain tensors in `holders`. `seen` keeps each holder alive, so no id is reused."""
    for holder in holders:
        if id(holder) in seen:
            continue
        seen[id(holder)] = holder
        if isinstance(holder, torch.Tensor) and not is_traceable_wrapper_subclass(holder):
            yield holder
        else:
            yield from _tensors(_contents(holder), seen)


def _contents(holder: Any) -> Iterable[Any]:
    if isinstance(holder, torch.Tensor):  # A wrapper subclass, such as a DTensor.
        names, _ = holder.__tensor_flatten__()  # type: ignore[attr-defined]
        inner = [getattr(holder, name) for name in names]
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
    """The time from one `PeakMeter.mark` to the next.

    Attributes:
        start: The bytes in use when the span began, less those in use when the meter started.
        peak: The most bytes in use during the span, counted in the same way.
    """

    label: str
    start: int
    peak: int


class PeakMeter:
    """Measures the most memory that torch has allocated at any moment inside a `with` block.

        with PeakMeter("cpu", held=[model, optimizer]) as meter:
            train_one_step()
        meter.peak_bytes

    `held` names the objects whose tensors exist before the block and should count too.

    Temporaries inside an operator count. Memory that other libraries allocate (NumPy, Numba, a
    BLAS) does not, nor does memory that an allocator has only reserved.

    On a CPU the figures come from torch's profiler. So meters do not nest, the block runs slower,
    and freeing a tensor that is older than the block does not lower the count: drop old gradients
    before the block, not in it. Other threads' allocations are added at the calling thread's next
    allocation or release. They are missed if torch does not export its flags, as on Windows.

    Attributes:
        held_bytes: The bytes of the tensors in `held` on the device, when the block began.
        other_bytes: All other bytes that were allocated then. It is 0 on a CPU, which cannot tell.
        added_bytes: The highest increase over the start of the block.
        left_bytes: The increase that remained at the end of the block.
        spans: The parts into which `mark` cut the block. The first has no label.
    """

    def __init__(self, device: torch.device | str = "cpu", held: object = ()) -> None:
        self.device = torch.device(device)
        if not self.supports(self.device):
            raise InputError(f"torch keeps no record of peak memory on {self.device.type}.")
        self._held = held
        self.held_bytes = self.other_bytes = self.added_bytes = self.left_bytes = 0
        self.spans = [Span(label="", start=0, peak=0)]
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
        self._held = ()  # The meter must not keep them alive.
        if self.device.type == "cpu":
            self._recorder = AllocationRecorder()
        else:
            counters = torch.get_device_module(self.device)
            counters.reset_peak_memory_stats(self.device)
            self._start_bytes = counters.memory_allocated(self.device)
            self.other_bytes = self._start_bytes - self.held_bytes
        return self

    def mark(self, label: str) -> None:
        """Begin a new span."""
        if self.device.type == "cpu":
            self._recorder.mark()
            self._labels.append(label)
        else:
            self._read_counters()
            self._begin_span(label)

    def __exit__(self, *failure: Any) -> None:
        if self.device.type == "cpu":
            self._recorder.stop()
            self._replay_allocations()
            del self._recorder
        else:
            self._read_counters()
        self.added_bytes = max(span.peak for span in self.spans)

    def _begin_span(self, label: str) -> None:
        self.spans.append(Span(label, start=self.left_bytes, peak=self.left_bytes))

    def _update_peak(self, added_bytes: int) -> None:
        if added_bytes > self.spans[-1].peak:
            self.spans[-1] = self.spans[-1]._replace(peak=added_bytes)

    def _read_counters(self) -> None:
        counters = torch.get_device_module(self.device)
        self._update_peak(counters.max_memory_allocated(self.device) - self._start_bytes)
        self.left_bytes = counters.memory_allocated(self.device) - self._start_bytes
        counters.reset_peak_memory_stats(self.device)

    def _replay_allocations(self) -> None:
        labels = iter(self._labels)
        for change in self._recorder.changes():
            if change is None:
                self._begin_span(next(labels))
            else:
                self.left_bytes += change
                self._update_peak(self.left_bytes)
