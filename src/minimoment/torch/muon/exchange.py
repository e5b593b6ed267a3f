"""Bring each matrix whole to the one rank that orthogonalises it, and send the result back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from minimoment.core.shards import Slab
from minimoment.torch.adapter import accepted_device
from minimoment.torch.device_ops import TorchOps
from minimoment.torch.muon import newton_schulz
from minimoment.torch.muon.schedule import Round, Shape, batch_limit, schedule

#: What a rank holds of one matrix.
Slabs = tuple[Slab, ...]


class Team(NamedTuple):
    """The process groups over which matrices are sharded and replicated. None is this rank alone.

    Attributes:
        device: Where they work. Under CPU offload with NCCL, that is the GPU.
    """

    shards: Any
    replicas: Any
    device: torch.device

    @classmethod
    def of(cls, shards: Sequence[Any], replicas: Sequence[Any], device: torch.device) -> "Team":
        """From a group for each dimension of the mesh. All their ranks call it together."""
        for group in (*shards, *replicas):
            device = accepted_device(device, dist.get_backend_config(group))
        return cls(_joined(shards, device), _joined(replicas, device), device)

    def working_dtype(self) -> torch.dtype:
        """bfloat16 if it is fast on every rank."""
        dtypes = {newton_schulz.working_dtype(self.device)}
        for group in (self.shards, self.replicas):
            dtypes = dtypes.union(*_gathered(dtypes, group, self.device))
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    def exchanges(self, shapes: Sequence[Shape], slabs: Sequence[Slabs]) -> list["Exchange"]:
        """One for each round. All ranks call it together, each with what it holds."""
        everyone = _gathered(
            {at: own for at, own in enumerate(slabs) if own}, self.shards, self.device
        )
        held: list[dict[int, int]] = [{} for _ in shapes]
        for rank, own in enumerate(everyone):
            for at, each in own.items():
                held[at][rank] = elements(each)
        limit = batch_limit(shapes, self.device.type == "cpu")
        rounds = schedule(shapes, held, len(everyone), len(everyone) * size(self.replicas), limit)
        return [Exchange(self, jobs, shapes, everyone, held) for jobs in rounds]

    def broadcast(self, local: Tensor, replica: int) -> None:
        """Give all replicas of this shard what one of them has in `local`."""
        if len(local):
            moved = local.to(self.device)
            dist.broadcast(moved, dist.get_global_rank(self.replicas, replica), self.replicas)
            local.copy_(moved)


class Exchange:
    """One rank's part in a round.

    Attributes:
        matrices: Those of all jobs. This rank's shards of them lie end to end in this order.
        numel: The elements in those shards.
    """

    def __init__(
        self,
        team: Team,
        jobs: Round,
        shapes: Sequence[Shape],
        everyone: Sequence[dict[int, Slabs]],
        held: Sequence[dict[int, int]],
    ) -> None:
        here, ranks = rank(team.shards), range(len(jobs))
        self._team, self._own = team, jobs[here]
        self._shape = shapes[self._own[0]] if self._own else None
        self._sent = [sum(held[at].get(here, 0) for at in job) for job in jobs]
        self._received = [sum(held[at].get(other, 0) for at in self._own) for other in ranks]
        self._pieces = [
            (place, slab)
            for other in ranks
            for place, at in enumerate(self._own)
            for slab in everyone[other].get(at, ())
        ]
        self._travels = any(held[at].keys() != {owner} for owner in ranks for at in jobs[owner])
        self.matrices, self.numel = [at for job in jobs for at in job], sum(self._sent)

    def orthogonalise(self, local: Tensor) -> None:
        """Replace this rank's shards of the directions by those of the updates."""
        moved = local.to(self._team.device)
        if self._travels:
            received, group = moved.new_empty(sum(self._received)), self._team.shards
            dist.all_to_all_single(received, moved, self._received, self._sent, group)
            if self._shape:
                self._in_pieces(received, self._shape)
            dist.all_to_all_single(moved, received, self._sent, self._received, group)
        elif shape := self._shape:
            newton_schulz.orthogonalise(moved.view(-1, *shape[:2]), shape.axis, shape.parts)
        local.copy_(moved)

    def _in_pieces(self, received: Tensor, shape: Shape) -> None:
        batch = received.new_empty(len(self._own), shape.rows, shape.columns)
        places = [
            batch[place, s.row : s.row + s.rows, s.column : s.column + s.columns]
            for place, s in self._pieces
        ]
        pieces = [*map(Tensor.view_as, received.split([p.numel() for p in places]), places)]
        torch._foreach_copy_(places, pieces)
        newton_schulz.orthogonalise(batch, shape.axis, shape.parts)
        torch._foreach_copy_(pieces, places)


def elements(slabs: Slabs) -> int:
    return sum(slab.rows * slab.columns for slab in slabs)


def size(group: Any) -> int:
    return 1 if group is None else dist.get_world_size(group)


def rank(group: Any) -> int:
    return 0 if group is None else dist.get_rank(group)


def _gathered(value: Any, group: Any, device: torch.device) -> list[Any]:
    """NCCL sends objects from the current device, which a DDP script may have left at GPU 0."""
    values = [value] * size(group)
    if group is not None:
        with TorchOps(device).current():
            dist.all_gather_object(values, value, group)
    return values


def _joined(groups: Sequence[Any], device: torch.device) -> Any:
    """One group with the ranks that these span together."""
    if len(groups) < 2:
        return groups[0] if groups else None
    ranks = [dist.get_rank()]
    for group in groups:
        ranks = sorted(each for theirs in _gathered(ranks, group, device) for each in theirs)
    backend = dist.get_backend_config(groups[0])
    return dist.new_group(ranks, backend=backend, use_local_synchronization=True)
