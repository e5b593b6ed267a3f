"""What `offload=True` adds to `layerwise`: its checks, the blocks' visits and the host's steps."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from minimoment.core.errors import InputError
from minimoment.torch.engines import fsdp2
from minimoment.torch.layerwise import free_memory, needs, pinned
from minimoment.torch.layerwise.blocks import inherits
from minimoment.torch.layerwise.errors import offload_error
from minimoment.torch.layerwise.host_steps import HostSteps, Steps
from minimoment.torch.layerwise.offload import (
    Offload,
    checked_blocks,
    choose_device,
    offload,
    offload_of,
)
from minimoment.torch.layerwise.schedule import Stage
from minimoment.torch.layerwise.tape import Tape

_SHARD = "fully_shard(..., offload_policy=CPUOffloadPolicy(pin_memory=False))"


def ddp_error() -> InputError:
    return offload_error("DDP", f"On several GPUs, shard each block and the model with {_SHARD}")


class Offloading:
    """The constructor checks the set-up, and changes nothing. Under FSDP2, that does the copying.

    Attributes:
        steps: Runs the work on each bucket.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        blocks: Iterable[nn.Module],
        units: Sequence[fsdp2.Unit],
        device: torch.device | str | int | None,
        gpu_memory: int | None,
    ) -> None:
        if any(inherits(module, "DistributedDataParallel") for module in model.modules()):
            raise ddp_error()
        if not all(unit.offloads for unit in units):
            raise offload_error("FSDP2 with its shards on the GPU", f"Call {_SHARD}")
        self._model, blocks, states = model, list(blocks), needs.state_sizes(optimizer)
        self._blocks, self._device = blocks, None
        if not units:
            checked_blocks(model)
            self._device = choose_device(model, device)
            needs.check_gpu(model, blocks, self._device, states, gpu_memory)
        self.host = needs.HostCheck(optimizer, blocks, states)
        self.host.before_training()
        self.steps = Steps()
        self._offload: Offload | None = None

    def install(self, tape: Tape, undo: ExitStack) -> None:
        """A model that was offloaded before, as by a trainer, stays so when `undo` is closed."""
        if self._device:
            was_offloaded = offload_of(self._model)
            self._offload = offload(self._model, self._device)
            if not was_offloaded:
                undo.callback(self._offload.remove)
            undo.enter_context(self._offload.training(tape))
            self.steps = HostSteps(self._device)
            undo.callback(setattr, self, "steps", Steps())  # That frees its buffers.
        if self._device and self._device.type != "cpu":
            self._pin_weights(self._device, undo)
        else:
            self.host.claim_weights()
        tape.room.before_growing = self.host.before_growing

    def _pin_weights(self, device: torch.device, undo: ExitStack) -> None:
        """Frozen weights may be mapped from a file, and stay so on a host with little room."""
        weights = dict.fromkeys(w for block in self._blocks for w in block.parameters() if w.is_cpu)
        frozen = needs.bytes_of(each for each in weights if not each.requires_grad)
        has_room = free_memory.host_has_room(frozen + self.host.missing_state())
        for weight in weights:
            if weight.requires_grad or has_room:
                pinned.move(weight, device, undo)

    def visit(self, stage: Stage, later: Iterable[Stage]) -> AbstractContextManager[None]:
        """Have a stage's blocks on the GPU, and fetch those of the next."""
        if self._offload is None:
            return nullcontext()
        return self._offload.for_backward(stage.blocks, (each.blocks for each in later))

    def end_window(self) -> None:
        if self._offload:
            self._offload.visits.drop_copies()
