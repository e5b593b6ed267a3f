"""Divides an optimizer's parameters into buckets, each of which is updated in one go."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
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
    """The parameters of one block, of one module outside the blocks, or of one unit of FSDP2.

    Attributes:
        blocks: The indices of the blocks that use them. It is empty outside the blocks.
        unit: FSDP2's unit. Even a frozen one has a bucket, so that it is sharded again.
    """

    groups: Sequence[Group]
    params: StepInputs
    blocks: set[int]
    unit: fsdp2.Unit | None

    def last_stage(self, stages: Sequence[Stage]) -> int:
        """After which stage the gradients are complete, and the old weights no longer needed."""
        if self.unit and not self.blocks:
            return max(0, len(stages) - 1)  # Any stage may read its weights, even frozen ones.
        leaves = set(map(id, self.unit.unsharded if self.unit else self.params.tensors))
        uses = (
            index
            for index, stage in enumerate(stages)
            if not (self.blocks.isdisjoint(stage.blocks) and leaves.isdisjoint(stage.leaves))
        )
        return max(uses, default=0)

    def take_gradients(self) -> list[Tensor | None]:
        gradients = [tensor.grad for tensor in self.params.tensors]
        self.drop_gradients()
        return gradients

    def drop_gradients(self) -> None:
        for tensor in self.params.tensors:
            tensor.grad = None
        if self.unit:
            self.unit.drop_gradients()


def make_buckets(
    optimizer: Any, model: nn.Module, blocks: Sequence[nn.Module], units: Sequence[fsdp2.Unit]
) -> list[Bucket]:
    """Call this while FSDP2's parameters are sharded."""
    # A parameter's bucket is named by its unit, else by its first block, else by its module.
    keys: dict[int, Hashable] = {}
    blocks_of: dict[Hashable, set[int]] = defaultdict(set)
    for unit in units:
        keys |= dict.fromkeys(map(id, unit.parameters), unit)
    for index, block in enumerate(blocks):
        inside = set(block.modules())
        for unit in units:
            if inside.issuperset(unit.modules):
                blocks_of[unit].add(index)
        for tensor in block.parameters():
            if not isinstance(key := keys.setdefault(id(tensor), block), fsdp2.Unit):
                blocks_of[key].add(index)
    for module in model.modules():
        for tensor in module.parameters(recurse=False):
            keys.setdefault(id(tensor), module)

    members: dict[Hashable, list[GroupedTensor]] = {unit: [] for unit in units}
    for group, pairs in zip(optimizer.param_groups, optimizer._layouts(), strict=True):
        for tensor, layout in pairs:
            members.setdefault(keys.get(id(tensor)), []).append(
                GroupedTensor(tensor, layout, group)
            )
    buckets = [
        Bucket(*select_groups(own), blocks_of[key], key if isinstance(key, fsdp2.Unit) else None)
        for key, own in members.items()
    ]
    # Of the buckets that are complete together, a large one says most about the global norm.
    return sorted(buckets, key=lambda each: -sum(tensor.numel() for tensor in each.params.tensors))
