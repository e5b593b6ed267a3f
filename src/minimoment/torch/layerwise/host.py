"""Tensors that wait for the deferred backward pass: on the GPU if it has room, else on the host."""

import math
import os
import weakref
from pathlib import Path

import psutil
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from minimoment.torch.layerwise import dispatch
from minimoment.torch.layerwise.errors import layerwise_error

#: We fill no more than this share of the memory that is free, on the GPU or on the host.
USABLE = 0.85
#: A container's limit and its use, under versions 2 and 1 of Linux's control groups.
_CONTAINER_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.current"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.usage_in_bytes"),
)


def host_has_room(size: int) -> bool:
    """Whether each rank on this machine can take this many more bytes."""
    free = psutil.virtual_memory().available
    for limit, used in (map(Path, pair) for pair in _CONTAINER_FILES):
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            free = min(free, int(text) - int(used.read_text()))
    return size * int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= USABLE * free


class Waiting:
    """One tensor, which `get` returns on the device that it came from."""

    def __init__(self, tensor: Tensor) -> None:
        self.device, self.version = tensor.device, dispatch.version(tensor)
        self._tensor, self._moved = tensor.detach(), False

    def move_to_host(self) -> "Waiting":
        if self.device.type != "cpu" and type(self._tensor) is Tensor:  # A DTensor must stay.
            self._tensor, self._moved = self.get().cpu(), True
        return self

    def get(self) -> Tensor:
        if not self._moved and dispatch.version(self._tensor) != self.version:
            raise layerwise_error(
                "an input of a block that was changed in place before optimizer.step()",
                "Give each micro-batch its own tensors",
            )
        return self._tensor.to(self.device)


class WaitingRoom:
    """Decides where the checkpointed inputs and the gradients between blocks wait.

    At first all of them go to the host. The peak of such a window shows how much of the GPU the
    passes themselves need. From then on, tensors stay in the memory that is left.

    Args:
        gpu_memory: The bytes that the run's tensors may take on a GPU. By default, what is free.
    """

    def __init__(self, gpu_memory: int | None) -> None:
        self._gpu_memory = gpu_memory
        self._known = WeakIdKeyDictionary()
        self._on_gpu = weakref.WeakSet[Waiting]()
        #: By device: the largest tensor of this window, and the memory that the run may take.
        self._largest: dict[torch.device, int] = {}
        self._limits: dict[torch.device, float] = {}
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
            self._on_gpu.add(waiting)
            self._largest[tensor.device] = max(tensor.nbytes, self._largest.get(tensor.device, 1))
            while self._on_gpu and not self._has_room(tensor.device):
                self._on_gpu.pop().move_to_host()
            self._all_moved &= not self._on_gpu
        return waiting

    def _has_room(self, device: torch.device) -> bool:
        if device not in self._measured:
            return False
        working, largest = self._measured[device]
        # Attention may grow with the square of a longer batch.
        needed = working * max(1.0, self._largest[device] / largest) ** 2
        return (
            torch.get_device_module(device).memory_allocated(device) + needed
            <= self._limits[device]
        )

    def end_window(self) -> None:
        self._windows += 1
        for device, largest in self._largest.items():
            module = torch.get_device_module(device)
            if not hasattr(module, "max_memory_allocated"):
                continue
            self._limits[device] = self._limit(device)
            # The first window does not count, because the optimizer's state did not exist yet.
            _, measured_largest = self._measured.get(device, (0, 0))
            if self._windows > 1 and self._all_moved and largest > measured_largest:
                working = module.max_memory_allocated(device) - module.memory_allocated(device)
                self._measured[device] = working, largest
        self._largest, self._all_moved = {}, True

    def _limit(self, device: torch.device) -> float:
        module = torch.get_device_module(device)
        if self._gpu_memory is not None:
            return self._gpu_memory
        if not hasattr(module, "mem_get_info"):
            return -math.inf
        free, _ = module.mem_get_info(device)
        return USABLE * (free + module.memory_reserved(device))
