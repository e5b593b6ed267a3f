"""Divides an optimizer's parameters into buckets, each of which is updated in one go."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from minimoment.step.inputs import StepInputs
from minimoment.torch.engines import fsdp2
from minimoment.torch.groups import GroupedTensor, select_groups
from minimoment.torch.layerwise.schedule import Stage
from minimoment.torch.registry import Group


@dataclass(eq=False)
class Bucket:
    """The parameters of one block, or of one module outside the blocks, under any sharding.

    Attributes:
        blocks: The indices of the blocks that use them. It is empty outside the blocks.
        units: The units of FSDP2 that hold them.
    """

    groups: Sequence[Group]
    params: StepInputs
    blocks: set[int]
    units: list[fsdp2.Unit]

    def last_use(self, stages: Sequence[Stage]) -> int:
        """After which stage the gradients are complete, and the old weights no longer needed."""
        own = set(map(id, self.params.tensors))
        leaves = own.union(*(map(id, unit.unsharded(own)) for unit in self.units))
        uses = (
            index
            for index, stage in enumerate(stages)
            if not (self.blocks.isdisjoint(stage.blocks) and leaves.isdisjoint(stage.leaves))
        )
        return max(uses, default=0)

    def has_gradients(self) -> bool:
        own = set(map(id, self.params.tensors))
        return any(tensor.grad is not None for tensor in self.params.tensors) or any(
            unit.has_gradients(own) for unit in self.units
        )

    def take_gradients(self) -> list[Tensor | None]:
        gradients = [tensor.grad for tensor in self.params.tensors]
        self.drop_gradients()
        return gradients

    def drop_gradients(self) -> None:
        for tensor in self.params.tensors:
            tensor.grad = None
        for unit in self.units:
            unit.drop_gradients(set(map(id, self.params.tensors)))


def make_buckets(
    optimizer: Any, model: nn.Module, blocks: Sequence[nn.Module], units: Sequence[fsdp2.Unit]
) -> list[Bucket]:
    """The blocks' buckets come first."""
    # FSDP2 may have put whole parameters into the modules, in the place of the optimizer's.
    unit_of = {id(tensor): unit for unit in units for tensor in unit.parameters}
    sharded = {key: tensor for unit in units for key, tensor in unit.sharded_by_id().items()}
    owners: dict[int, nn.Module] = {}
    blocks_of: dict[nn.Module | None, set[int]] = defaultdict(set)
    for index, block in enumerate(blocks):
        for tensor in block.parameters():
            blocks_of[owners.setdefault(id(sharded.get(id(tensor), tensor)), block)].add(index)
    for module in model.modules():
        for tensor in module.parameters(recurse=False):
            owners.setdefault(id(sharded.get(id(tensor), tensor)), module)

    members: dict[nn.Module | None, list[GroupedTensor]] = defaultdict(list)
    for group, pairs in zip(optimizer.param_groups, optimizer._layouts(), strict=True):
        for tensor, layout in pairs:
            members[owners.get(id(tensor))].append(GroupedTensor(tensor, layout, group))
    buckets = []
    for owner, own in members.items():
        own_units = dict.fromkeys(unit_of.get(id(member.tensor)) for member in own)
        buckets.append(Bucket(*select_groups(own), blocks_of[owner], [*filter(None, own_units)]))
    return sorted(buckets, key=lambda bucket: not bucket.blocks)
