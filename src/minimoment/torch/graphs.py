"""Capturing a step in a CUDA graph: what rules it out, and what must outlive it.

A replay repeats what was queued on the GPU, and nothing that the host did. So a step can be
captured if the host has nothing to build, to compile or to read anew.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from minimoment.core.errors import capture_error
from minimoment.step.kernel_cache import CachedKernel
from minimoment.torch.registry import Group

#: The keys that torch's schedulers leave in a group whose rate, or whose beta1, they change.
_SCHEDULED_RATE, _SCHEDULED_BETA = "initial_lr", "base_momentum"


class CapturedKernels:
    """Keeps each captured kernel's tables alive: torch does not say when a graph is deleted."""

    def __init__(self) -> None:
        self._kept: dict[int, Sequence[CachedKernel]] = {}
        self._graph_is_valid = False

    def add(self, kernels: Sequence[CachedKernel], groups: Sequence[Group]) -> None:
        """Keep these kernels, or refuse their step if a replay would not repeat it."""
        for each in kernels:
            _check_kernel(each)
        for group in groups:
            _check_options(group, kernels[0].kernel.sums.device)
        self._kept[id(kernels)], self._graph_is_valid = kernels, True

    def invalidate(self) -> None:
        """The kernels are about to be rebuilt. Warn once if a graph uses the old ones."""
        if self._graph_is_valid:
            self._graph_is_valid = False
            warnings.warn(
                "The optimizer's parameters or state have changed since its step was captured in "
                "a CUDA graph. Do not replay that graph, whose memory may have been freed: take an "
                "ordinary step, and capture a new one.",
                stacklevel=2,
            )


def _check_kernel(each: CachedKernel) -> None:
    name = each.parameters[0].name
    if each.kernel.name != "triton":
        cause = f"{name} steps on {each.ops} with the {each.kernel.name} back end"
        raise capture_error(cause, 'Put all parameters on one GPU, and pass backend="triton"')
    with each.ops.current():
        if not each.ops.is_capturing():
            cause = f"{name} is on {each.ops}, and the graph on another device"
            raise capture_error(cause, "Put all parameters on the graph's GPU")
    if each.process_groups:
        raise capture_error(f"{name} is sharded over several ranks")


def _check_options(group: Group, device: torch.device) -> None:
    lr = group["lr"]
    if lr.device != device if isinstance(lr, Tensor) else _SCHEDULED_RATE in group:
        raise capture_error(
            f"the learning rate is not on {device}, so a replay would not follow its changes",
            f'Build the optimizer with lr=torch.tensor(rate, device="{device}")',
        )
    if _SCHEDULED_BETA in group:
        raise capture_error("a scheduler changes beta1", "Give it cycle_momentum=False")
    if any(isinstance(x, Tensor) for x in (*group["betas"], group["eps"], group["weight_decay"])):
        raise capture_error("betas, eps or weight_decay is a tensor", "Pass plain numbers")
