"""Tensors that wait for the deferred backward pass: on the GPU if it has room, else on the host."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from minimoment.torch import dispatch
from minimoment.torch.layerwise import free_memory, pinned
from minimoment.torch.layerwise.bus import Lane, Transfer, as_bytes
from minimoment.torch.layerwise.errors import layerwise_error


class _Route:
    """One GPU's way to the host and back, with the memory in which its tensors wait there."""

    def __init__(self, device: torch.device, before_growing: Callable[[int], None]) -> None:
        self.up, self.down = Lane(device, to_host=False), Lane(device, to_host=True)
        self.pool = pinned.Pool(device, before_growing)


class _HostCopy:
    """A tensor's bytes in the pool. They are there once `leaving` has been waited for."""

    @torch.inference_mode(False)
    def __init__(self, tensor: Tensor, route: _Route) -> None:
        self._route, self._device = route, tensor.device
        self._layout = torch.empty_like(tensor, device="meta")
        self._lease = route.pool.lease(tensor.nbytes)
        sources = self._split(as_bytes(tensor, like=self._layout))
        self.leaving = route.down.send_bytes([*zip(self._lease.pieces, sources, strict=True)], ())

    @torch.inference_mode(False)
    def fetch(self) -> Transfer:
        tensor = torch.empty_like(self._layout, device=self._device)
        targets = self._split(as_bytes(tensor))
        return self._route.up.send_bytes([*zip(targets, self._lease.pieces, strict=True)], [tensor])

    def _split(self, memory: Tensor) -> Sequence[Tensor]:
        return memory.split_with_sizes([piece.numel() for piece in self._lease.pieces])


class Waiting:
    """One tensor, which `get` returns on the device that it came from."""

    def __init__(self, tensor: Tensor) -> None:
        self.device, self.version = tensor.device, dispatch.version(tensor)
        self._content: Tensor | _HostCopy = tensor.detach()
        self._leaving: _HostCopy | None = None
        self._returning: Transfer | None = None

    def begin_move(self, route: _Route) -> None:
        """Copy it to the host in the background. It stays on the GPU as well until `end_move`."""
        if type(self._content) is Tensor:  # A DTensor must stay.
            self._leaving = _HostCopy(self._content, route)

    def end_move(self) -> None:
        if copy := self._leaving:
            self._leaving = None
            copy.leaving.wait()
            if not self._has_changed():
                self._content = copy

    def prefetch(self) -> None:
        """Have it on the GPU in time for the next `get`."""
        if not self._returning:
            content = self._content
            self._returning = (
                Transfer([content]) if isinstance(content, Tensor) else content.fetch()
            )

    def get(self) -> Tensor:
        if self._has_changed():
            raise layerwise_error(
                "an input of a block that was changed in place before optimizer.step()",
                "Give each micro-batch its own tensors",
            )
        self.prefetch()
        returning, self._returning = self._returning, None
        assert returning
        return returning.wait()[0]

    def _has_changed(self) -> bool:
        return isinstance(self._content, Tensor) and dispatch.version(self._content) != self.version


class WaitingRoom:
    """Decides where the checkpointed inputs and the gradients wait.

    At first all of them go to the host. The peak of such a window shows how much of the GPU the
    passes themselves need. From then on, tensors stay in the memory that is left.

    Args:
        gpu_memory: The bytes that the run's tensors may take on a GPU. By default, what is free.

    Attributes:
        before_growing: Called with the size of any memory that is about to be taken on the host.
    """

    def __init__(self, gpu_memory: int | None) -> None:
        self.before_growing: Callable[[int], None] = lambda size: None
        self._routes: dict[torch.device, _Route] = {}
        self._gpu_memory = gpu_memory
        self._known = WeakIdKeyDictionary()
        self._on_gpu = weakref.WeakKeyDictionary[Waiting, None]()  # a set with an order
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
            self._on_gpu[waiting] = None
            self._largest[tensor.device] = max(tensor.nbytes, self._largest.get(tensor.device, 1))
            while self._on_gpu and not self._has_room(tensor.device):
                self._move(self._on_gpu.popitem()[0])
            self._all_moved &= not self._on_gpu
        return waiting

    def add_finished(self, gradient: Tensor) -> Waiting:
        """A gradient that waits for the norm. It may be large, so its copy is over on return."""
        waiting = Waiting(gradient)
        if not gradient.is_cpu:
            if self._has_room(gradient.device):
                self._all_moved = False
            else:
                self._move(waiting)
                self._end_move()
        return waiting

    @property
    def free_on_host(self) -> int:
        """The bytes that earlier windows have taken there, and that are not in use now."""
        return sum(route.pool.free_bytes for route in self._routes.values())

    def _move(self, waiting: Waiting) -> None:
        device = waiting.device
        if device not in self._routes:
            self._routes[device] = _Route(device, self.before_growing)
        self._end_move()  # So no more than one is on the GPU only to be copied.
        waiting.begin_move(self._routes[device])
        self._leaving = waiting

    def _end_move(self) -> None:
        leaving, self._leaving = self._leaving, None
        if leaving:
            leaving.end_move()

    def release(self) -> None:
        """Give the host its memory back."""
        self._end_move()
        self._routes.clear()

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
        for route in self._routes.values():
            route.pool.merge()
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
