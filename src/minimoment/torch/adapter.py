"""PyTorch's side of `step.adapter.FrameworkAdapter`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.step.adapter import resized_error
from minimoment.step.inputs import StepInput, StepInputs
from minimoment.step.state import State, tensors_of
from minimoment.torch.device_ops import TorchOps
from minimoment.torch.engines import dtensor
from minimoment.torch.groups import same_objects


class TorchAdapter:
    tensor_type = Tensor
    local = staticmethod(dtensor.local)
    sharded_like = staticmethod(dtensor.sharded_like)

    def ops(self, x: Tensor) -> TorchOps:
        return TorchOps(x.device)

    def key(self, x: Tensor) -> Tensor:
        return x

    def is_dense(self, x: Tensor) -> bool:
        return x.layout == torch.strided

    def check_memory(self, item: StepInput) -> None:
        name, stored, fragments = (
            item.layout.name,
            dtensor.local(item.tensor),
            item.layout.fragments,
        )
        if not item.layout.flat and item.tensor.shape != fragments[0].info.role.shape:
            raise resized_error(item.tensor, fragments[0].info)
        needed = max(each.offset + each.shard.numel for each in fragments)
        for label, tensor in ((name, stored), (f"The gradient of {name}", item.gradient)):
            if tensor is not None and (_lacks_memory(tensor) or stored.numel() < needed):
                raise InputError(
                    f"{label} is a {type(tensor).__name__} on {tensor.device} without plain memory "
                    "of its own. minimoment steps dense tensors and DTensors: materialise it, or "
                    "freeze it."
                )
        sizes = zip(stored.shape, stored.stride(), strict=True)
        if stored.numel() and any(size > 1 and stride == 0 for size, stride in sizes):
            raise InputError(f"The elements of {name} overlap in memory. Clone it first.")
        if stored.is_neg():
            raise InputError(f"{name} is a negated view of its memory. Clone it first.")

    def signature(self, inputs: StepInputs, states: Mapping[Any, State]) -> object:
        weights = _local_tensors(inputs.tensors)
        # A missing gradient counts as one that is like its weight, so it may come and go. The
        # gradients' addresses and strides are not in here: the kernels take them at each step.
        gradients = [
            weight if gradient is None else gradient
            for weight, gradient in zip(weights, inputs.gradients, strict=True)
        ]
        if {gradient.layout for gradient in gradients} != {torch.strided}:
            return object()  # This equals no other signature.
        state_tensors = tensors_of(_states_of(inputs.tensors, states))
        return (
            inputs.layouts,
            list(map(Tensor.data_ptr, weights)),
            list(chain.from_iterable(map(Tensor.stride, weights))),
            list(map(Tensor.numel, weights)),
            [weight.dtype for weight in weights],
            list(map(Tensor.numel, gradients)),
            list(map(Tensor.get_device, gradients)),
            [gradient.dtype for gradient in gradients],
            list(map(Tensor.data_ptr, _local_tensors(state_tensors))),
        )

    def all_reduce(self, buffers: Sequence[tuple[Tensor, Sequence[Any]]]) -> None:
        """One collective for each group. All ranks must list their groups in the same order."""
        by_group: dict[Any, list[Tensor]] = {}
        for buffer, groups in buffers:
            for group in groups:
                by_group.setdefault(group, []).append(buffer)
        for group, parts in by_group.items():
            device = accepted_device(parts[0].device, dist.get_backend_config(group))
            moved = [part.to(device) for part in parts]
            joined = moved[0] if len(parts) == 1 else torch.cat(moved)
            dist.all_reduce(joined, group=group)
            if joined is not parts[0]:
                for part, summed in zip(parts, joined.split([len(p) for p in parts]), strict=True):
                    part.copy_(summed)


ADAPTER = TorchAdapter()


def _states_of(tensors: Sequence[Tensor], states: Mapping[Any, State]) -> Iterable[State | None]:
    """Hashing a tensor is slow, so the usual case of states in the same order needs no lookups."""
    if same_objects(states, tensors):
        return states.values()
    return map(states.get, tensors)


def _local_tensors(values: Sequence[Any]) -> Sequence[Tensor]:
    """This rank's part of each tensor. A value that is no tensor is left out."""
    if set(map(type, values)) <= {Tensor, torch.nn.Parameter}:
        return values
    return [dtensor.local(value) for value in values if isinstance(value, Tensor)]


def _lacks_memory(tensor: Tensor) -> bool:
    if (
        tensor.layout != torch.strided
        or tensor.is_meta
        or hasattr(type(tensor), "__tensor_flatten__")
    ):
        return True
    return tensor.device.type in ("cpu", "cuda") and tensor.numel() > 0 and not tensor.data_ptr()


def accepted_device(device: torch.device, backends: str) -> torch.device:
    """`device` if a group with this backend config accepts it, else the current one that it does.

    Under CPU offload the sums are on the host, and NCCL ("cuda:nccl") takes only GPU tensors.
    """
    kinds = [pair.split(":")[0] for pair in backends.split(",")]
    return device if device.type in kinds else torch.device(kinds[0])
