"""A `table.Kernel` for a table with hidden matrices, made of ordinary kernels.

Those matrices step a round at a time, so that the temporaries do not grow with the model. One
kernel writes a round's directions into a scratch buffer, the ranks orthogonalise them there, and
another kernel subtracts them from the weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from minimoment.kernels.second_moment import OVERFLOW
from minimoment.kernels.table import Entry, Kernel, KernelArgs
from minimoment.torch.muon.exchange import Exchange, Team, elements, rank, size
from minimoment.torch.muon.matrices import Matrix, narrowed

Build = Callable[[Sequence[Entry]], Kernel]


class Round:
    """The kernels of one round. Their `KernelArgs.groups` have Muon's beta as beta1.

    Attributes:
        local: This rank's shards of the round's matrices, in the scratch buffer.
        parents: The place in the whole table of each entry of `directing`.
    """

    def __init__(
        self, exchange: Exchange, matrices: Sequence[Matrix], scratch: Tensor, build: Build
    ) -> None:
        own = [matrices[at] for at in exchange.matrices]
        self.exchange, self.local = exchange, scratch[: exchange.numel]
        self.parents = [matrix.parent for matrix in own]
        self._gradients = [(matrix.whole.source, matrix.cut) for matrix in own]
        shards = self.local.split([elements(matrix.slabs) for matrix in own])
        directing = [*map(Matrix.direction_entry, own, shards)]
        held = [matrix for matrix in own if matrix.slabs]
        updating = [matrix.update_entry(scratch.dtype) for matrix in held]
        self.directing = build(_numbered(directing))
        self._updating = build(_numbered(updating)) if updating else None
        self._updates = [shard for shard in shards if len(shard)]
        self._held = torch.tensor([m.parent for m in held], dtype=torch.long, device=scratch.device)
        # A fused kernel keeps only addresses.
        self._unread = [entry.shared for entry in updating]
        #: Each entry's own step count and history, and the parameter's, which they must follow.
        self.counters = [
            (getattr(entry, key), getattr(matrix.whole, key))
            for entry, matrix in zip([*directing, *updating], [*own, *held], strict=True)
            for key in ("step", "history")
            if entry.step is not matrix.whole.step
        ]
        #: The recent gradients' sizes of each expert but the first, and of its parameter.
        self.sizes = [
            (entry.history[1:], matrix.whole.history[1:])
            for entry, matrix in zip(directing, own, strict=True)
            if matrix.stack
        ]

    def has_gradient(self, step: KernelArgs) -> bool:
        return any(step.gradients[source] is not None for source, _ in self._gradients)

    def reduce(self, step: KernelArgs) -> None:
        gradients = [narrowed(step.gradients[source], cut) for source, cut in self._gradients]
        self.directing.reduce(step._replace(gradients=gradients))

    def direct(self, step: KernelArgs) -> None:
        gradients = [narrowed(step.gradients[source], cut) for source, cut in self._gradients]
        self.local.zero_()
        self.directing.apply(step._replace(gradients=gradients))

    def update(self, step: KernelArgs, active: Tensor) -> None:
        """`active` has a flag for each entry of the whole table."""
        if kernel := self._updating:
            step = KernelArgs(step.groups, self._updates, clipping=True, skip=step.skip)
            kernel.reduce(step)
            # With sums of zero, nothing clips the update.
            kernel.sums.zero_()[: len(self._held)] = active[self._held]
            kernel.apply(step)


class Shift(NamedTuple):
    """The rounds of the matrices that one team holds."""

    team: Team
    rounds: Sequence[Round]


class MuonKernel:
    """`KernelArgs.groups` has every group twice: for the other tensors, then for Muon.

    After the usual flags and totals, `sums` has those of each inner kernel, and a zero.

    Args:
        rest: The kernel of the other tensors, if there are any, and their places in the table.
    """

    def __init__(
        self, size: int, rest: tuple[Kernel, Sequence[int]] | None, shifts: Sequence[Shift]
    ) -> None:
        self._size, self._rest, self._shifts = size, rest[0] if rest else None, shifts
        self._rounds = [each for shift in shifts for each in shift.rounds]
        inner = [*((each.directing, each.parents) for each in self._rounds), *filter(None, [rest])]
        self.name, self._inner = inner[0][0].name, [kernel.sums for kernel, _ in inner]
        lengths = [len(sums) for sums in self._inner]
        self.sums = self._inner[0].new_zeros(2 * size + sum(lengths) + 1)
        self._copies = self.sums[2 * size : -1].split(lengths)
        flags, parents, totals, start = [], [], [list[int]() for _ in range(size)], 2 * size
        for (_, places), length in zip(inner, lengths, strict=True):
            for at, parent in enumerate(places):
                flags.append(start + at)
                parents.append(parent)
                totals[parent].append(start + len(places) + at)
            start += length
        widest = max(map(len, totals))
        padded = [own + [start] * (widest - len(own)) for own in totals]
        first = [*map(dict(zip(parents, flags, strict=True)).get, range(size))]
        self._flags, self._parents, self._totals, self._first = (
            torch.tensor(places, device=self.sums.device)
            for places in (flags, parents, padded, first)
        )
        self._counters = [own for each in self._rounds for own, _ in each.counters]
        self._followed = [whole for each in self._rounds for _, whole in each.counters]

    def reduce(self, step: KernelArgs) -> None:
        others, hidden = _split(step)
        if self._counters:
            torch._foreach_copy_(self._counters, self._followed)
        if self._rest:
            self._rest.reduce(others)
        for each in self._rounds:
            each.reduce(hidden)
        torch._foreach_copy_(self._copies, self._inner)
        self.sums[: self._size] = self.sums[self._first]
        self.sums[self._size : 2 * self._size] = self.sums[self._totals].sum(1)

    def apply(self, step: KernelArgs) -> None:
        others, hidden = _split(step)
        active = self.sums[: self._size]
        if step.skip_nonfinite:
            active = active * (self.sums[self._size : 2 * self._size] < OVERFLOW)
        self.sums[self._flags] = active[self._parents]
        torch._foreach_copy_(self._inner, self._copies)
        if self._rest:
            self._rest.apply(others)
        for team, rounds in self._shifts:
            # Whether another shard has a gradient is known only on the device.
            due = [each for each in rounds if team.shards is not None or each.has_gradient(step)]
            replicas = size(team.replicas)
            for start in range(0, len(due), replicas):
                _take_turn(team, due[start : start + replicas], hidden, active)
        # A stack keeps the sizes of its largest gradients, so a rise in any expert is followed.
        for own, whole in (pair for each in self._rounds for pair in each.sizes):
            whole.clamp_(min=own)


def _numbered(entries: Sequence[Entry]) -> list[Entry]:
    return [replace(entry, source=at) for at, entry in enumerate(entries)]


def _split(step: KernelArgs) -> tuple[KernelArgs, KernelArgs]:
    """For the other tensors, and for the hidden ones, none of which may be applied early."""
    half = len(step.groups) // 2
    hidden = step._replace(groups=step.groups[half:], clipping=True, skip_nonfinite=False)
    return step._replace(groups=step.groups[:half]), hidden


def _take_turn(team: Team, rounds: Sequence[Round], step: KernelArgs, active: Tensor) -> None:
    """Replica r orthogonalises round r. All advance every momentum, and update every weight."""
    here, finished = rank(team.replicas), rounds[0].local
    for replica, each in enumerate(rounds):
        each.direct(step)
        if replica == here:
            each.exchange.orthogonalise(each.local)
            finished = each.local.clone() if len(rounds) > 1 else each.local
    for replica, each in enumerate(rounds):
        if team.replicas is not None:
            if replica == here:
                each.local.copy_(finished)
            team.broadcast(each.local, replica)
        each.update(step, active)
