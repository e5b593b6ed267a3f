"""Find out which parts of which parameters the tensors in `param_groups` hold.

Without sharding, each tensor is one whole parameter. A sharding engine may replace the tensors by
shards or by flat buffers at any time after the optimizer is built, and does not tell it.
"""

from collections.abc import Sequence

from torch import Tensor

from minimoment.core.errors import InputError, some_of
from minimoment.core.shards import FlatShard
from minimoment.step.adapter import resized_error
from minimoment.step.parameters import Fragment, Layout, TensorLayout
from minimoment.torch import engines
from minimoment.torch.registry import Group, GroupRecord, Registry, TensorRecord


class LayoutResolver:
    """The layouts of an optimizer's tensors."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        # Only steps fill this. It keeps the tensors alive, and before the first step an engine may
        # still replace one in order to free it.
        self._stepped: dict[int, dict[int, TensorLayout]] = {}
        self._records: dict[int, GroupRecord] = {}

    def for_step(self, group: Group) -> list[TensorLayout]:
        """The tensors that are in the group at this step, with their layouts."""
        known = self._stepped.get(id(group), {})
        if not all(id(tensor) in known for tensor in group["params"]):
            known = self._stepped[id(group)] = {id(pair[0]): pair for pair in self.resolve(group)}
            if not all(id(tensor) in known for tensor in group["params"]):
                raise _swapped(group["params"], self._record(group))
        return [known[id(tensor)] for tensor in group["params"]]

    def resolve(self, group: Group) -> list[TensorLayout]:
        """All the tensors of a group, also those that ZeRO-3 keeps out of it between steps."""
        tensors, record = group["params"], self._record(group)
        originals = record.originals()
        for engine in engines.ENGINES:
            if partitions := engine.partitions(tensors, originals):
                return partitions
        record.members, record.tensors = self._members(tensors, record), tensors
        return [(t, _layout(t, m)) for t, m in zip(tensors, record.members, strict=True)]

    def _record(self, group: Group) -> GroupRecord:
        if len(self._records) != len(self.registry.groups):
            self._records = {id(record.group): record for record in self.registry.groups}
        if id(group) in self._records:
            return self._records[id(group)]
        for record in self.registry.groups:
            if record.tensors is group["params"]:
                record.group = group  # an engine has put a copy in its place
                self._records.clear()
                return record
        self.registry.groups.append(GroupRecord(group, [], []))
        return self.registry.groups[-1]

    def _members(self, tensors: Sequence[Tensor], record: GroupRecord) -> list[TensorRecord]:
        """Each tensor's record: found by its id, else by its position, else newly made."""
        if list(map(id, tensors)) == [member.identity for member in record.members]:
            by_id = {member.identity: member for member in record.members}
        else:
            by_id = {m.identity: m for each in self.registry.groups for m in each.members}
        found = [by_id.get(id(tensor)) for tensor in tensors]
        if all(m is not None and _fits(t, m) for t, m in zip(tensors, found, strict=True)):
            return [member for member in found if member]
        # ZeRO-0 in 16 bits steps copies of the trainable parameters, and Accelerate puts FSDP2's
        # parameters in the places of the old ones.
        pairs = zip(record.tensors, record.members, strict=False)
        for members in (record.members, [m for tensor, m in pairs if tensor.requires_grad]):
            if len(members) == len(tensors) and all(map(_fits, tensors, members)):
                for tensor, member in zip(tensors, members, strict=True):
                    member.identity = id(tensor)
                return list(members)
        for tensor, known in zip(tensors, found, strict=True):
            if known and not _fits(tensor, known):
                raise resized_error(tensor, known.parameters[0])
        if not set(record.members) <= set(found):
            raise _swapped(tensors, record)
        new = [(None, t) for t, member in zip(tensors, found, strict=True) if member is None]
        added = iter(self.registry.add(new))
        return [member or next(added) for member in found]


def _fits(tensor: Tensor, member: TensorRecord) -> bool:
    if member.layout:
        return id(tensor) == member.identity
    return engines.whole_shape(tensor) == member.parameters[0].role.shape


def _layout(tensor: Tensor, member: TensorRecord) -> Layout:
    info = member.parameters[0]
    for engine in engines.ENGINES:
        if layout := engine.layout(tensor, info):
            return layout
    return member.layout or Layout((Fragment(info, FlatShard(0, info.role.numel)),))


def _swapped(tensors: Sequence[Tensor], record: GroupRecord) -> InputError:
    names = some_of(member.parameters[0].name for member in record.members)
    shapes = some_of(str(tuple(tensor.shape)) for tensor in tensors)
    return InputError(
        f"Something has replaced the parameters {names} in param_groups by tensors of shape "
        f"{shapes}, and minimoment cannot tell which elements are whose. It knows DeepSpeed, FSDP "
        "and DTensor; under another wrapper, use torch.optim.AdamW."
    )
