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


class RankGroups(NamedTuple):
    """The process groups over which some matrices are sharded and replicated.

    Attributes:
        shards, replicas: A process group each, or None for this rank alone.
        device: Where they communicate and orthogonalise. Under CPU offload with NCCL, the GPU.
    """

    shards: Any
    replicas: Any
    device: torch.device

    @classmethod
    def of(
        cls, shards: Sequence[Any], replicas: Sequence[Any], device: torch.device
    ) -> "RankGroups":
        """Merge the groups of a device mesh's dimensions. This is a collective call."""
        for group in (*shards, *replicas):
            device = accepted_device(device, dist.get_backend_config(group))
        return cls(_merge_groups(shards, device), _merge_groups(replicas, device), device)

    def working_dtype(self) -> torch.dtype:
        """bfloat16 if every rank multiplies it fast, else float32. This is a collective call."""
        dtypes = {newton_schulz.working_dtype(self.device)}
        for group in (self.shards, self.replicas):
            dtypes = dtypes.union(*_all_gather(dtypes, group, self.device))
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    def exchanges(self, shapes: Sequence[Shape], slabs: Sequence[Slabs]) -> list["Exchange"]:
        """One for each round. This is a collective call: each rank passes the slabs it holds."""
        slabs_by_rank = _all_gather(
            {index: local for index, local in enumerate(slabs) if local}, self.shards, self.device
        )
        counts: list[dict[int, int]] = [{} for _ in shapes]
        for rank, by_matrix in enumerate(slabs_by_rank):
            for index, rank_slabs in by_matrix.items():
                counts[index][rank] = count_elements(rank_slabs)
        limit, ranks = batch_limit(shapes, self.device.type == "cpu"), len(slabs_by_rank)
        rounds = schedule(shapes, counts, ranks, ranks * world_size(self.replicas), limit)
        return [Exchange(self, jobs, shapes, slabs_by_rank, counts) for jobs in rounds]

    def broadcast(self, local: Tensor, replica: int) -> None:
        """Give all replicas of this shard what one of them has in `local`."""
        if len(local):
            moved = local.to(self.device)
            dist.broadcast(moved, dist.get_global_rank(self.replicas, replica), self.replicas)
            local.copy_(moved)


class Exchange:
    """This rank's communication in one round.

    Args:
        jobs: For each rank, the indices of the matrices that it orthogonalises.
        counts: For each matrix, how many of its elements each rank holds.

    Attributes:
        matrices: The indices of all the jobs' matrices, in the order of their local shards.
        numel: The number of elements in those shards.
    """

    def __init__(
        self,
        rank_groups: RankGroups,
        jobs: Round,
        shapes: Sequence[Shape],
        slabs_by_rank: Sequence[dict[int, Slabs]],
        counts: Sequence[dict[int, int]],
    ) -> None:
        this_rank, ranks = rank(rank_groups.shards), range(len(jobs))
        self._rank_groups, self._job = rank_groups, jobs[this_rank]
        self._shape = shapes[self._job[0]] if self._job else None
        self._send_counts = [sum(counts[index].get(this_rank, 0) for index in job) for job in jobs]
        self._receive_counts = [
            sum(counts[index].get(other, 0) for index in self._job) for other in ranks
        ]
        self._pieces = [
            (position, slab)
            for other in ranks
            for position, index in enumerate(self._job)
            for slab in slabs_by_rank[other].get(index, ())
        ]
        self._needs_all_to_all = any(
            counts[index].keys() != {owner} for owner in ranks for index in jobs[owner]
        )
        self.matrices, self.numel = [index for job in jobs for index in job], sum(self._send_counts)

    def orthogonalise(self, local: Tensor) -> None:
        """Replace this rank's shards of the directions by those of the updates."""
        moved = local.to(self._rank_groups.device)
        if self._needs_all_to_all:
            received, group = moved.new_empty(sum(self._receive_counts)), self._rank_groups.shards
            dist.all_to_all_single(received, moved, self._receive_counts, self._send_counts, group)
            if self._shape:
                self._orthogonalise_pieces(received, self._shape)
            dist.all_to_all_single(moved, received, self._send_counts, self._receive_counts, group)
        elif shape := self._shape:
            newton_schulz.orthogonalise(moved.view(-1, *shape[:2]), shape.axis, shape.parts)
        local.copy_(moved)

    def _orthogonalise_pieces(self, received: Tensor, shape: Shape) -> None:
        """Assemble whole matrices from the ranks' pieces, orthogonalise them, and copy back."""
        batch = received.new_empty(len(self._job), shape.rows, shape.columns)
        targets = [
            batch[position].narrow(0, slab.row, slab.rows).narrow(1, slab.column, slab.columns)
            for position, slab in self._pieces
        ]
        flat_pieces = received.split([target.numel() for target in targets])
        pieces = list(map(Tensor.view_as, flat_pieces, targets))
        torch._foreach_copy_(targets, pieces)
        newton_schulz.orthogonalise(batch, shape.axis, shape.parts)
        torch._foreach_copy_(pieces, targets)


def count_elements(slabs: Slabs) -> int:
    return sum(slab.rows * slab.columns for slab in slabs)


def world_size(group: Any) -> int:
    return 1 if group is None else dist.get_world_size(group)


def rank(group: Any) -> int:
    return 0 if group is None else dist.get_rank(group)


def _all_gather(value: Any, group: Any, device: torch.device) -> list[Any]:
    """Every rank's value.

    NCCL sends objects from the current device, which a DDP script may have left at GPU 0:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/distributed_c10d.py#L3463
    """
    values = [value] * world_size(group)
    if group is not None:
        with TorchOps(device).current():
            dist.all_gather_object(values, value, group)
    return values


def _merge_groups(groups: Sequence[Any], device: torch.device) -> Any:
    """One group with the ranks that these span together."""
    if len(groups) < 2:
        return groups[0] if groups else None
    ranks = [dist.get_rank()]
    for group in groups:
        ranks = sorted(each for theirs in _all_gather(ranks, group, device) for each in theirs)
    backend = dist.get_backend_config(groups[0])
    return dist.new_group(ranks, backend=backend, use_local_synchronization=True)
