"""What the ranks do together in a step: they agree on its order, and sum each bucket once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from minimoment.torch.adapter import accepted_device
from minimoment.torch.engines import ddp
from minimoment.torch.layerwise.buckets import Bucket


class Ranks:
    """Without DDP or FSDP2, its methods do nothing."""

    def __init__(self, buckets: Sequence[Bucket], replicas: ddp.Replicas | None) -> None:
        self._replicas = replicas
        layouts = [layout for bucket in buckets for layout in bucket.params.layouts]
        groups = [g for each in layouts for g in (*each.process_groups, *each.replica_groups)]
        self._groups: list[Any] = list(
            dict.fromkeys([*groups, *filter(None, [replicas and replicas.group])])
        )

    def maximum(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks, whose micro-batches may have used other layers."""
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        for group in self._groups:
            tensor = tensor.to(accepted_device(tensor.device, dist.get_backend_config(group)))
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return tensor.tolist()

    def reduce(self, buckets: Sequence[Bucket]) -> None:
        """Leave in each parameter's `.grad` what the engine's own backward pass would have."""
        for bucket in buckets:
            if bucket.unit:
                bucket.unit.reduce()
        if self._replicas is None:
            return
        alike: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in (tensor for bucket in buckets for tensor in bucket.params.tensors):
            if tensor.requires_grad and id(tensor) in self._replicas.ids:
                alike[tensor.dtype, tensor.device].append(tensor)
        for tensors in alike.values():
            _average_gradients(tensors, self._replicas.group)


def _average_gradients(tensors: Sequence[Tensor], group: Any) -> None:
    """One all-reduce. A parameter keeps None only if no rank has a gradient for it."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_zeros(sum(sizes) + len(tensors))
    *parts, used = flat.split([*sizes, len(tensors)])
    used_here = [tensor.grad is not None for tensor in tensors]
    used.copy_(torch.tensor(used_here, device="cpu"))
    for tensor, part in zip(tensors, parts, strict=True):
        if tensor.grad is not None:
            torch.div(tensor.grad, group.size(), out=part.view_as(tensor))
            tensor.grad = None
    dist.all_reduce(flat, group=group)
    used_anywhere = used_here if all(used_here) else used.tolist()
    for tensor, part, is_used in zip(tensors, parts, used_anywhere, strict=True):
        tensor.grad = part.view_as(tensor) if is_used else None
