"""Tensors that wait for the deferred backward pass: on the GPU if it has room, else on the host."""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from minimoment.torch import dispatch
from minimoment.torch.layerwise import free_memory
from minimoment.torch.layerwise.bus import Bus, Lane, Transfer
from minimoment.torch.layerwise.errors import layerwise_error


class Waiting:
    """One tensor, which `get` returns on the device that it came from."""

    def __init__(self, tensor: Tensor) -> None:
        self.device, self.version = tensor.device, dispatch.version(tensor)
        self._tensor, self._moved = tensor.detach(), False
        self._leaving: Transfer | None = None
        self._returning: Transfer | None = None

    def move_to_host(self) -> "Waiting":
        if self._can_move():
            self._tensor, self._moved = self.get().cpu(), True
        return self

    def begin_move(self, lane: Lane) -> None:
        """Copy it in the background. It stays on the GPU as well until `end_move`."""
        if self._can_move():
            self._leaving = lane.send([self._tensor])

    def end_move(self) -> None:
        if self._leaving:
            leaving, self._leaving = self._leaving, None
            (copy,) = leaving.wait()
            if not self._has_changed():
                self._tensor, self._moved = copy, True

    def prefetch(self, lane: Lane) -> None:
        """Have it on the GPU in time for the next `get`."""
        if not self._returning:
            self._returning = lane.send([self._tensor]) if self._moved else Transfer([self._tensor])

    def get(self) -> Tensor:
        if self._has_changed():
            raise layerwise_error(
                "an input of a block that was changed in place before optimizer.step()",
                "Give each micro-batch its own tensors",
            )
        returning, self._returning = self._returning, None
        return returning.wait()[0] if returning else self._tensor.to(self.device)

    def _can_move(self) -> bool:
        return self.device.type != "cpu" and type(self._tensor) is Tensor  # A DTensor must stay.

    def _has_changed(self) -> bool:
        return not self._moved and dispatch.version(self._tensor) != self.version


class WaitingRoom:
    """Decides where the checkpointed inputs and the gradients between blocks wait.

    At first all of them go to the host. The peak of such a window shows how much of the GPU the
    passes themselves need. From then on, tensors stay in the memory that is left.

    Args:
        gpu_memory: The bytes that the run's tensors may take on a GPU. By default, what is free.

    Attributes:
        bus: With one, the copies run in the background. Otherwise they block.
        before_move: Called with the size of each tensor that is about to go to the host.
    """

    def __init__(self, gpu_memory: int | None) -> None:
        self.bus: Bus | None = None
        self.before_move: Callable[[int], None] = lambda size: None
        self._gpu_memory = gpu_memory
        self._known = WeakIdKeyDictionary()
        self._on_gpu = weakref.WeakKeyDictionary[Waiting, int]()  # with their sizes
        self._leaving: Waiting | None = None
        #: By device: the largest tensor of this window.
        self._largest: dict[torch.device, int] = {}
        #: By device: the memory that the run may take, and what it holds between windows.
        self._limits: dict[torch.device, tuple[float, int]] = {}
        #: By device: what the passes took beyond the weights and state, and that window's largest.
        self._measured: dict[torch.device, tuple[int, int]] = {}
        self._windows, self._all_moved = 0, True

    def add(self, tensor: Tensor) -> Waiting:
        """A tensor that several blocks take, such as an encoder's output, waits only once."""
        if tensor.is_cpu:
            return Waiting(tensor)
        waiting = self._known.get(tensor, lambda: None)()
        if waiting is None or waiting.version != dispatch.version(tensor):
            waiting = Waiting(tensor)
            self._known[tensor] = weakref.ref(waiting)
            self._on_gpu[waiting] = tensor.nbytes
            self._largest[tensor.device] = max(tensor.nbytes, self._largest.get(tensor.device, 1))
            while self._on_gpu and not self._has_room(tensor.device):
                self._move(*self._on_gpu.popitem())
            self._all_moved &= not self._on_gpu
        return waiting

    def _move(self, waiting: Waiting, size: int) -> None:
        self.before_move(size)
        if self.bus:
            self._end_move()  # So no more than one is on the GPU only to be copied.
            waiting.begin_move(self.bus.down)
            self._leaving = waiting
        else:
            waiting.move_to_host()

    def _end_move(self) -> None:
        leaving, self._leaving = self._leaving, None
        if leaving:
            leaving.end_move()

    def prefetch(self, needed_next: Iterable[Waiting]) -> None:
        if self.bus:
            for waiting in needed_next:
                waiting.prefetch(self.bus.up)

    def spare(self, device: torch.device) -> float:
        """The bytes of a GPU that this window's passes leave unused, or 0 until that is known."""
        if device not in self._measured:
            return 0
        limit, between_windows = self._limits[device]
        return max(limit - between_windows - self._needed(device), 0)

    def _has_room(self, device: torch.device) -> bool:
        if device not in self._measured:
            return False
        limit, _ = self._limits[device]
        allocated = torch.get_device_module(device).memory_allocated(device)
        return allocated + self._needed(device) <= limit

    def _needed(self, device: torch.device) -> float:
        working, largest = self._measured[device]
        # Attention may grow with the square of a longer batch.
        return working * max(1.0, self._largest.get(device, 0) / largest) ** 2

    def end_window(self) -> None:
        self._end_move()
        self._windows += 1
        for device, largest in self._largest.items():
            module = torch.get_device_module(device)
            if not hasattr(module, "max_memory_allocated"):
                continue
            allocated = module.memory_allocated(device)
            # The first window does not count, because the optimizer's state did not exist yet.
            _, measured_largest = self._measured.get(device, (0, 0))
            nothing_stayed = self._all_moved and not self.spare(device)
            if self._windows > 1 and nothing_stayed and largest > measured_largest:
                self._measured[device] = module.max_memory_allocated(device) - allocated, largest
            self._limits[device] = self._limit(device), allocated
        self._largest, self._all_moved = {}, True

    def _limit(self, device: torch.device) -> float:
        if self._gpu_memory is not None:
            return self._gpu_memory
        return free_memory.USABLE * (free_memory.for_tensors(device) or 0)
