"""Build Muon's kernels, and keep what the ranks have agreed on."""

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
from minimoment.torch.muon.exchange import Exchange, Team
from minimoment.torch.muon.kernel import MuonKernel, Round, Shift
from minimoment.torch.muon.matrices import Matrix, matrices_of
from minimoment.torch.registry import Registry


class MuonKernelCache(KernelCache):
    """One rank may build its kernels anew while the others do not, when its memory has moved.

    So whatever takes a collective is worked out once, and outlives `clear()`.
    """

    def __init__(self, registry: Registry, backend: str) -> None:
        super().__init__(ADAPTER, registry.algorithm, backend)
        self._registry = registry
        self._ddp: dict[int, Any] | None = None
        self._teams: dict[Hashable, tuple[Team, torch.dtype]] = {}
        self._exchanges: dict[Hashable, list[Exchange]] = {}
        self._scratches: dict[Hashable, Tensor] = {}

    def _build_kernel(self, table: Sequence[TableRow], ops: DeviceOps) -> Kernel:
        by_groups: dict[tuple[Any, Any], list[Matrix]] = defaultdict(list)
        for at, row in enumerate(table):
            if row.info.muon:
                by_groups[row.layout.process_groups, self._replicas(row)] += matrices_of(at, row)
        if not by_groups:
            return super()._build_kernel(table, ops)
        places = [at for at, row in enumerate(table) if not row.info.muon]
        rest = (
            (super()._build_kernel([table[at] for at in places], ops), places) if places else None
        )
        shifts = [self._shift(table, groups, own, ops) for groups, own in by_groups.items()]
        return MuonKernel(len(table), rest, shifts)

    def _replicas(self, row: TableRow) -> tuple[Any, ...]:
        if row.layout.replica_groups or row.layout.process_groups or row.layout.flat:
            return row.layout.replica_groups
        if self._ddp is None:
            members = (member for record in self._registry.groups for member in record.members)
            ordinals = {member.identity: member.parameters[0].ordinal for member in members}
            self._ddp = {ordinals[key]: group for key, group in ddp.groups_of(ordinals).items()}
        return (self._ddp[row.info.ordinal],) if row.info.ordinal in self._ddp else ()

    def _shift(
        self,
        table: Sequence[TableRow],
        groups: tuple[Any, Any],
        matrices: Sequence[Matrix],
        ops: DeviceOps,
    ) -> Shift:
        device = matrices[0].whole.step.device
        if (groups, device) not in self._teams:
            team = Team.of(*groups, device)
            self._teams[groups, device] = team, team.working_dtype()
        team, dtype = self._teams[groups, device]
        key = team, *((table[each.parent].info.ordinal, each.slabs) for each in matrices)
        if key not in self._exchanges:
            shapes, slabs = [m.shape for m in matrices], [m.slabs for m in matrices]
            self._exchanges[key] = team.exchanges(shapes, slabs)
        exchanges = self._exchanges[key]
        scratch = self._scratch(max(each.numel for each in exchanges), dtype, device)
        build = partial(build_kernel, self._backend, ops=ops)
        return Shift(team, [Round(each, matrices, scratch, build) for each in exchanges])

    def _scratch(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """All kernels share one buffer. When it grows, those that hold the old one are dropped."""
        scratch = self._scratches.get((dtype, device))
        if scratch is None or len(scratch) < numel:
            if scratch is not None:
                self.clear()
            scratch = torch.empty(numel, dtype=dtype, device=device)
            self._scratches[dtype, device] = scratch
        return scratch
