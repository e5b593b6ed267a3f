"""Refuses an offloaded run that cannot fit the host or the GPU, before it has begun.

These are lower bounds, which leave out the activations. `minimoment plan` counts those too.
"""

from collections.abc import Iterable
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.core.sizes import format_bytes
from minimoment.torch.engines import dtensor
from minimoment.torch.layerwise import free_memory
from minimoment.torch.layerwise.host_steps import GRADIENT_BUFFERS

#: What a parameter takes with bf16 weights, a shared v, no momentum and a 4-bit remainder.
_LEAST_BYTES = 2.5
_LEAST_FORMAT = "bf16 weights and AdamFactored with momentum=False and master_bits=20"


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(dtensor.local(tensor).nbytes for tensor in tensors)


def _trained(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]


def state_sizes(optimizer: Any) -> dict[Tensor, int]:
    """The bytes of this rank's state for each trained tensor, whether or not it exists yet."""
    whole = {row.name: row.state_bytes for row in optimizer.describe()}
    return {
        tensor: whole[layout.name] * dtensor.local(tensor).numel() // max(tensor.numel(), 1)
        for pairs in optimizer._layouts()
        for tensor, layout in pairs
        if tensor.requires_grad
    }


def check_gpu(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    device: torch.device,
    states: dict[Tensor, int] | None = None,
    gpu_memory: int | None = None,
) -> None:
    """Without `states`, the model only has to run. `gpu_memory` replaces what is free."""
    available = gpu_memory or free_memory.for_tensors(device)
    if available is None:
        return
    inside = sorted((list(block.parameters()) for block in blocks), key=bytes_of, reverse=True)
    outside = set(model.parameters()).difference(*inside)
    sizes = {
        "the embedding, the head and the buffers": bytes_of([*outside, *model.buffers()]),
        "two blocks": sum(map(bytes_of, inside[:2])),
    }
    if states is not None:
        sizes["the state of the embedding and the head"] = sum(states.get(t, 0) for t in outside)
        groups = [*inside, *([tensor] for tensor in outside)]
        sizes["gradients"] = max(bytes_of(_trained(group)) for group in groups)
    if (needed := sum(sizes.values())) > available:
        raise InputError(
            f"offload needs at least {format_bytes(needed)} of {device} before any activations "
            f"({_listed(sizes)}), and has {format_bytes(available)}. Give it more, or freeze the "
            f"embedding and the head, or train with {_LEAST_FORMAT}. minimoment plan gives the "
            "whole figure."
        )


class HostCheck:
    """Checks the host's memory before the first step, and whenever a window has taken more."""

    def __init__(
        self, optimizer: Any, blocks: Iterable[nn.Module], states: dict[Tensor, int]
    ) -> None:
        self._optimizer = optimizer
        trained = [_trained(block.parameters()) for block in blocks]
        self._states = {tensor: states.get(tensor, 0) for each in trained for tensor in each}
        self._buffers = GRADIENT_BUFFERS * max(map(bytes_of, trained))

    def before_training(self) -> None:
        weights, memory = bytes_of(self._states), psutil.Process().memory_info()
        # Weights that are mapped from a file, or are on the GPU, take no memory of ours yet.
        own_memory = memory.rss - getattr(memory, "shared", 0)
        held = min(bytes_of(each for each in self._states if each.is_cpu), own_memory)
        sizes = {
            "the blocks' weights": weights,
            "their state": sum(self._states.values()),
            "gradients": self._buffers,
        }
        held += sizes["their state"] - self.missing_state()
        needed, available = sum(sizes.values()), held + free_memory.free_on_host()
        if needed > available:
            numel = sum(dtensor.local(tensor).numel() for tensor in self._states)
            least = numel * _LEAST_BYTES + self._buffers * 2 * numel / weights
            fix = (
                f"Train with {_LEAST_FORMAT}, which need {format_bytes(least)}"
                if least <= available
                else f"Train fewer weights, as LoRA does: even with {_LEAST_FORMAT}, it holds "
                f"{available / least:.0%} of these"
            )
            raise InputError(
                f"offload needs at least {format_bytes(needed)} of host memory before any "
                f"activations ({_listed(sizes)}), and this process can have "
                f"{format_bytes(available)}. {fix}."
            )

    @torch.no_grad()
    def claim_weights(self) -> None:
        """Write to each weight, so that one that is mapped from a file counts as used memory."""
        for tensor in self._states:
            dtensor.local(tensor).data.mul_(1)

    def before_growing(self, size: int) -> None:
        """Linux would kill the process without a word."""
        free, missing = free_memory.free_on_host(), self.missing_state()
        missing += 0 if self._optimizer.state else self._buffers
        if 2 * size + missing > free:
            state = f", and the step has yet to take {format_bytes(missing)}" if missing else ""
            raise InputError(
                f"The checkpointed inputs of one step do not fit the host: {format_bytes(free)} is "
                f"left{state}. Take fewer tokens in a step. minimoment plan --host_memory tells "
                "whether a run fits."
            )

    def missing_state(self) -> int:
        """The bytes that the first step has yet to allocate."""
        state = self._optimizer.state
        return sum(size for tensor, size in self._states.items() if not state.get(tensor))


def _listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{format_bytes(size)} for {what}" for what, size in sizes.items() if size)
