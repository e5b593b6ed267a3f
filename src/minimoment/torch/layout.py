"""Find out what the tensors in a group hold, now that an engine may have swapped them."""

from collections.abc import Sequence

from torch import Tensor

from minimoment.core.errors import InputError, some_of
from minimoment.core.shards import FlatShard
from minimoment.core.tracked import Piece, Tracked
from minimoment.torch.engines import deepspeed, dtensor
from minimoment.torch.engines.holding import Holding
from minimoment.torch.registry import Group, Member, Registry, Roster

Held = tuple[Tensor, Holding]


class Layout:
    """The holdings of an optimizer's tensors."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        # Filled by steps alone: before the first, an engine may still replace a tensor to free it.
        self._stepped: dict[int, dict[int, Held]] = {}
        self._rosters: dict[int, Roster] = {}

    def stepping(self, group: Group) -> list[Held]:
        """The tensors that are in the group now."""
        known = self._stepped.get(id(group), {})
        if not all(id(tensor) in known for tensor in group["params"]):
            known = self._stepped[id(group)] = {id(pair[0]): pair for pair in self.resolve(group)}
            if not all(id(tensor) in known for tensor in group["params"]):
                raise _swapped(group["params"], self._roster(group))
        return [known[id(tensor)] for tensor in group["params"]]

    def resolve(self, group: Group) -> list[Held]:
        """All the tensors of a group, also those that ZeRO-3 keeps out of it between steps."""
        tensors, roster = group["params"], self._roster(group)
        originals = roster.originals()
        deepspeed.refuse_model_parallel(originals)
        if partitions := deepspeed.partitions(tensors, originals):
            return partitions
        roster.members, roster.tensors = self._members(tensors, roster), tensors
        return [(t, _holding(t, m)) for t, m in zip(tensors, roster.members, strict=True)]

    def _roster(self, group: Group) -> Roster:
        if len(self._rosters) != len(self.registry.rosters):
            self._rosters = {id(roster.group): roster for roster in self.registry.rosters}
        if id(group) in self._rosters:
            return self._rosters[id(group)]
        for roster in self.registry.rosters:
            if roster.tensors is group["params"]:
                roster.group = group  # an engine has put a copy in its place
                self._rosters.clear()
                return roster
        self.registry.rosters.append(Roster(group, [], []))
        return self.registry.rosters[-1]

    def _members(self, tensors: Sequence[Tensor], roster: Roster) -> list[Member]:
        """Match tensors to members: by identity, else one for one, else as newcomers."""
        if list(map(id, tensors)) == [member.identity for member in roster.members]:
            by_id = {member.identity: member for member in roster.members}
        else:
            by_id = {m.identity: m for each in self.registry.rosters for m in each.members}
        found = [by_id.get(id(tensor)) for tensor in tensors]
        if all(m is not None and _fits(t, m) for t, m in zip(tensors, found, strict=True)):
            return [member for member in found if member]
        # ZeRO-0 in 16 bits steps copies of the trainable parameters, and Accelerate puts FSDP2's
        # parameters in the places of the old ones.
        pairs = zip(roster.tensors, roster.members, strict=False)
        for members in (roster.members, [m for tensor, m in pairs if tensor.requires_grad]):
            if len(members) == len(tensors) and all(map(_fits, tensors, members)):
                for tensor, member in zip(tensors, members, strict=True):
                    member.identity = id(tensor)
                return list(members)
        for tensor, known in zip(tensors, found, strict=True):
            if known and not _fits(tensor, known):
                raise resized(tensor, known.tracked[0])
        if not set(roster.members) <= set(found):
            raise _swapped(tensors, roster)
        new = [(None, t) for t, member in zip(tensors, found, strict=True) if member is None]
        added = iter(self.registry.add(new))
        return [member or next(added) for member in found]


def resized(tensor: Tensor, tracked: Tracked) -> InputError:
    return InputError(
        f"{tracked.name} had the shape {tracked.role.shape} when the optimizer was built and has "
        f"{tuple(tensor.shape)} now. Build the optimizer after whatever resizes or wraps the model."
    )


def _fits(tensor: Tensor, member: Member) -> bool:
    if member.holding:
        return id(tensor) == member.identity
    return deepspeed.whole_shape(tensor) == member.tracked[0].role.shape


def _holding(tensor: Tensor, member: Member) -> Holding:
    tracked = member.tracked[0]
    if dtensor.is_dtensor(tensor):
        return dtensor.holding(tensor, tracked)
    return member.holding or Holding((Piece(tracked, FlatShard(0, tracked.role.numel)),))


def _swapped(tensors: Sequence[Tensor], roster: Roster) -> InputError:
    names = some_of(member.tracked[0].name for member in roster.members)
    shapes = some_of(str(tuple(tensor.shape)) for tensor in tensors)
    return InputError(
        f"Something has replaced the parameters {names} in param_groups by tensors of shape "
        f"{shapes}, and minimoment cannot tell which elements are whose. It knows DeepSpeed, FSDP "
        "and DTensor; under another wrapper, use torch.optim.AdamW."
    )
