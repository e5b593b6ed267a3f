"""PyTorch's side of `step.adapter.FrameworkAdapter`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.step.adapter import resized_error
from minimoment.step.inputs import StepInput, StepInputs
from minimoment.step.state import TENSOR_KEYS, State, with_records
from minimoment.torch.device_ops import TorchOps
from minimoment.torch.engines import dtensor

_PLAIN_TYPES = (torch.nn.Parameter, Tensor)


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
        weights = []
        for tensor, gradient in zip(inputs.tensors, inputs.gradients, strict=True):
            weight = tensor if type(tensor) in _PLAIN_TYPES else dtensor.local(tensor)
            # The gradient's address and strides are read anew at each step. A missing gradient
            # counts as one that is like its weight, so it may come and go.
            grad = weight if gradient is None else gradient
            if grad.layout is not torch.strided:
                return object()  # This equals no other signature.
            weights.append(
                (
                    *(weight.data_ptr(), weight.dtype, weight.shape, weight.stride()),
                    *(grad.dtype, grad.numel(), grad.device),
                )
            )
        state_addresses = [
            value.data_ptr() if type(value) is Tensor else _local_address(value)
            for state in with_records(map(states.get, inputs.tensors))
            for key in TENSOR_KEYS
            if (value := state.get(key)) is not None
        ]
        return inputs.layouts, weights, state_addresses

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


def _local_address(value: Any) -> int | None:
    return dtensor.local(value).data_ptr() if isinstance(value, Tensor) else None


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
