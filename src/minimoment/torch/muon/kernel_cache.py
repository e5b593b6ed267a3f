"""Build Muon's kernels. What the ranks must agree on is worked out once, and kept."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minimoment.kernels.backends import build_kernel
from minimoment.kernels.device_ops import DeviceOps
from minimoment.kernels.table import Kernel
from minimoment.step.kernel_cache import KernelCache, TableRow
from minimoment.torch.adapter import ADAPTER
from minimoment.torch.engines import ddp
from minimoment.torch.muon.exchange import Exchange, RankGroups
from minimoment.torch.muon.kernel import GroupRounds, MuonKernel, RoundKernels
from minimoment.torch.muon.matrices import Matrix, matrices_of
from minimoment.torch.registry import Registry


class MuonKernelCache(KernelCache):
    """A `KernelCache` that builds a `MuonKernel` for each table with hidden matrices.

    One rank may rebuild its kernels while the others do not, because only its memory has moved. So
    a rebuild must need no collective: the results of those are kept, even through `clear()`.
    """

    def __init__(self, registry: Registry, backend: str) -> None:
        super().__init__(ADAPTER, registry.algorithm, backend)
        self._registry = registry
        #: DDP's process group, by parameter ordinal. It is looked up once, since that is slow.
        self._ddp_groups: dict[int, Any] | None = None
        self._rank_groups: dict[Hashable, tuple[RankGroups, torch.dtype]] = {}
        self._exchanges: dict[Hashable, list[Exchange]] = {}
        self._scratches: dict[Hashable, Tensor] = {}

    def _build_kernel(self, table: Sequence[TableRow], ops: DeviceOps) -> Kernel:
        by_groups: dict[tuple[Any, Any], list[Matrix]] = defaultdict(list)
        for index, row in enumerate(table):
            if row.info.muon:
                groups = row.layout.process_groups, self._replica_groups(row)
                by_groups[groups] += matrices_of(index, row)
        if not by_groups:
            return super()._build_kernel(table, ops)
        adam = None
        if adam_indices := [index for index, row in enumerate(table) if not row.info.muon]:
            adam_rows = [table[index] for index in adam_indices]
            adam = super()._build_kernel(adam_rows, ops), adam_indices
        group_rounds = [
            self._group_rounds(table, groups, matrices, ops)
            for groups, matrices in by_groups.items()
        ]
        return MuonKernel(len(table), adam, group_rounds)

    def _replica_groups(self, row: TableRow) -> tuple[Any, ...]:
        """The process groups that hold copies of this shard. DDP's is not in the layout."""
        if row.layout.replica_groups or row.layout.process_groups or row.layout.flat:
            return row.layout.replica_groups
        if self._ddp_groups is None:
            members = (member for record in self._registry.groups for member in record.members)
            ordinals = {member.identity: member.parameters[0].ordinal for member in members}
            self._ddp_groups = {
                ordinals[key]: group for key, group in ddp.groups_of(ordinals).items()
            }
        return (self._ddp_groups[row.info.ordinal],) if row.info.ordinal in self._ddp_groups else ()

    def _group_rounds(
        self,
        table: Sequence[TableRow],
        groups: tuple[Any, Any],
        matrices: Sequence[Matrix],
        ops: DeviceOps,
    ) -> GroupRounds:
        device = matrices[0].parameter.step.device
        if (groups, device) not in self._rank_groups:
            rank_groups = RankGroups.of(*groups, device)
            self._rank_groups[groups, device] = rank_groups, rank_groups.working_dtype()
        rank_groups, dtype = self._rank_groups[groups, device]
        key = (
            rank_groups,
            *((table[each.table_index].info.ordinal, each.slabs) for each in matrices),
        )
        if key not in self._exchanges:
            shapes, slabs = [m.shape for m in matrices], [m.slabs for m in matrices]
            self._exchanges[key] = rank_groups.exchanges(shapes, slabs)
        exchanges = self._exchanges[key]
        scratch = self._scratch(max(each.numel for each in exchanges), dtype, device)
        build = partial(build_kernel, self._backend, ops=ops)
        return GroupRounds(
            rank_groups, [RoundKernels(each, matrices, scratch, build) for each in exchanges]
        )

    def _scratch(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """All kernels share one buffer. When it grows, those that hold the old one are dropped."""
        scratch = self._scratches.get((dtype, device))
        if scratch is None or len(scratch) < numel:
            if scratch is not None:
                self.clear()
            scratch = torch.empty(numel, dtype=dtype, device=device)
            self._scratches[dtype, device] = scratch
        return scratch
