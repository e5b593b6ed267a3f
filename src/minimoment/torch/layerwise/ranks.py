"""What the ranks do together in a step: they agree on its order, and sum each bucket once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minimoment.torch.adapter import accepted_device
from minimoment.torch.engines import ddp, fsdp2
from minimoment.torch.layerwise.buckets import Bucket
from minimoment.torch.layerwise.schedule import Stage


class Ranks:
    """The ranks of DDP or FSDP2. In one process, there is nothing to agree on or to sum.

    Attributes:
        replicas: DDP's side, which the first forward pass finds.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self.units = fsdp2.units_in(model)
        for unit in self.units:
            unit.reshard()  # After an evaluation, the root still shows its whole weights.
        self.replicas: ddp.Replicas | None = None
        insides = [set(block.modules()) for block in blocks]
        #: The blocks inside which each unit lies. The root's unit lies in none.
        self._blocks_of = {
            unit: {index for index, inside in enumerate(insides) if inside.issuperset(unit.modules)}
            for unit in self.units
        }

    def maximum(self, values: Sequence[int], buckets: Sequence[Bucket]) -> list[int]:
        """Each value's maximum over the ranks, whose micro-batches may have used other layers."""
        layouts = (layout for bucket in buckets for layout in bucket.params.layouts)
        groups = [g for each in layouts for g in (*each.process_groups, *each.replica_groups)]
        if self.replicas:
            groups.append(self.replicas.group)
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        for group in dict.fromkeys(groups):
            tensor = tensor.to(accepted_device(tensor.device, dist.get_backend_config(group)))
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return tensor.tolist()

    def last_uses(
        self, stages: Sequence[Stage], of_buckets: Mapping[Bucket, int]
    ) -> dict[fsdp2.Unit, int]:
        """After which stage each unit is reduced and sharded again."""
        uses = {
            unit: max((n for n, stage in enumerate(stages) if _needs(stage, blocks)), default=0)
            for unit, blocks in self._blocks_of.items()
        }
        for bucket, index in of_buckets.items():
            for unit in bucket.units:
                uses[unit] = max(uses[unit], index)
        return uses

    def units_for(self, stage: Stage) -> list[fsdp2.Unit]:
        return [unit for unit, blocks in self._blocks_of.items() if _needs(stage, blocks)]

    def average(self, buckets: Sequence[Bucket]) -> None:
        """Leave in each parameter's `.grad` what DDP's own backward pass would have."""
        if self.replicas is None:
            return
        alike: dict[object, list[Tensor]] = defaultdict(list)
        for bucket in buckets:
            for tensor in bucket.params.tensors:
                if tensor.requires_grad and id(tensor) in self.replicas.ids:
                    alike[bucket, tensor.dtype, tensor.device].append(tensor)
        for tensors in alike.values():
            _average_gradients(tensors, self.replicas.group)


def _needs(stage: Stage, blocks: set[int]) -> bool:
    """Whether a stage may read the weights of a unit in these blocks. Outside them, any may."""
    return not blocks or not blocks.isdisjoint(stage.blocks)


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
