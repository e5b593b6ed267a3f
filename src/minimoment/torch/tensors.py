"""PyTorch's side of `step.tensors.Tensors`."""

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.step.state import TENSOR_KEYS, State, with_records
from minimoment.step.tensors import StepInput, StepInputs, resized
from minimoment.torch.arrays import TorchArrays
from minimoment.torch.engines import dtensor
from minimoment.torch.survey import surveyor


class TorchTensors:
    tensor_type = Tensor
    local = staticmethod(dtensor.local)
    sharded_like = staticmethod(dtensor.sharded_like)

    def arrays(self, x: Tensor) -> TorchArrays:
        return TorchArrays(x.device)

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
            raise resized(item.tensor, fragments[0].info)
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
        tensors = inputs.tensors
        # Hashing a tensor calls a Python function, so the states are not looked up if need not be.
        in_order = len(states) == len(tensors) and all(map(is_, states, tensors))
        own = tuple(states.values() if in_order else map(states.get, tensors))
        return inputs.layouts, _of_weights(inputs), _of_states(own)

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


TENSORS = TorchTensors()


def _of_weights(inputs: StepInputs) -> object:
    """A missing gradient counts as one that is like its weight, so it may come and go."""
    survey, stored = surveyor(), inputs.tensors
    seen: Sequence[Any] = inputs.gradients
    if not (weights := survey(stored)):
        weights = survey(stored := [*map(dtensor.local, stored)])
    if not all(inputs.present):
        seen = [x if each is None else each for x, each in zip(stored, seen, strict=True)]
    if weights and (gradients := survey(seen)):
        return weights, gradients.kinds
    return [
        (x.data_ptr(), x.dtype, x.shape, x.stride(), g.dtype, g.numel(), g.get_device())
        if g.layout is torch.strided
        else object()
        for x, g in zip(stored, seen, strict=True)
    ]


def _of_states(states: Sequence[State | None]) -> object:
    survey = surveyor()
    # A list of records ends the first survey, and a DTensor the second.
    return (
        survey(states, (*TENSOR_KEYS, "records"))
        or survey(whole := with_records(states), TENSOR_KEYS)
        or [
            x.data_ptr() if type(x) is Tensor else _address(x)
            for state in whole
            for key in TENSOR_KEYS
            if (x := state.get(key)) is not None
        ]
    )


def _address(value: Any) -> int | None:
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
