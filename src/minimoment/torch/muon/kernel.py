"""The `table.Kernel` for a work table that has hidden matrices. It is made of ordinary kernels.

The hidden matrices step in rounds, a few at a time, so that the temporary memory does not grow
with the model. A round has three stages:

1. One kernel advances the momenta, and writes the Nesterov directions into a scratch buffer.
2. The ranks orthogonalise the directions in that buffer.
3. A second kernel subtracts the results from the weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from minimoment.kernels.second_moment import OVERFLOW
from minimoment.kernels.table import Entry, Kernel, KernelArgs
from minimoment.torch.muon.exchange import Exchange, RankGroups, count_elements, rank, world_size
from minimoment.torch.muon.matrices import Matrix, narrowed

BuildKernel = Callable[[Sequence[Entry]], Kernel]


class RoundKernels:
    """The two kernels of one round. Their `KernelArgs.groups` have Muon's beta as beta1.

    Attributes:
        buffer: This rank's shards of the round's matrices, as a view of the scratch buffer.
        table_indices: For each entry of `momentum_kernel`, its parameter's index in the work table.
        counter_copies: (copy, original) pairs. An entry with a step count and a history of its own
            takes its parameter's values before each step.
        rms_copies: (copy, original) pairs of the recent gradients' RMS, for each expert of a stack
            but the first, which uses the parameter's own.
    """

    def __init__(
        self,
        exchange: Exchange,
        all_matrices: Sequence[Matrix],
        scratch: Tensor,
        build: BuildKernel,
    ) -> None:
        matrices = [all_matrices[index] for index in exchange.matrices]
        self.exchange, self.buffer = exchange, scratch[: exchange.numel]
        self.table_indices = [matrix.table_index for matrix in matrices]
        self._gradient_parts = [
            (matrix.parameter.gradient_index, matrix.local_range) for matrix in matrices
        ]

        shards = self.buffer.split([count_elements(matrix.slabs) for matrix in matrices])
        momentum_entries = list(map(Matrix.momentum_entry, matrices, shards))
        self.momentum_kernel = build(_numbered(momentum_entries))

        local_matrices = [matrix for matrix in matrices if matrix.slabs]
        weight_entries = [matrix.weight_entry(scratch.dtype) for matrix in local_matrices]
        self._weight_kernel = build(_numbered(weight_entries)) if weight_entries else None
        self._updates = [shard for shard in shards if len(shard)]
        self._local_indices = torch.tensor(
            [matrix.table_index for matrix in local_matrices],
            dtype=torch.long,
            device=scratch.device,
        )
        # A kernel holds only addresses, so something else must keep these placeholders alive.
        self._placeholder_v = [entry.shared_v for entry in weight_entries]

        self.counter_copies: list[tuple[Tensor, Tensor]] = []
        entries = [*momentum_entries, *weight_entries]
        for entry, matrix in zip(entries, [*matrices, *local_matrices], strict=True):
            if entry.step is not matrix.parameter.step:
                self.counter_copies.append((entry.step, matrix.parameter.step))
                self.counter_copies.append((entry.history, matrix.parameter.history))
        self.rms_copies = [
            (entry.history[1:], matrix.parameter.history[1:])
            for entry, matrix in zip(momentum_entries, matrices, strict=True)
            if matrix.stack
        ]

    def has_gradient(self, args: KernelArgs) -> bool:
        return any(args.gradients[source] is not None for source, _ in self._gradient_parts)

    def reduce(self, args: KernelArgs) -> None:
        self.momentum_kernel.reduce(self._with_own_gradients(args))

    def advance_momentum(self, args: KernelArgs) -> None:
        """Stage 1. It leaves the directions in `buffer`."""
        self.buffer.zero_()
        self.momentum_kernel.apply(self._with_own_gradients(args))

    def update_weights(self, args: KernelArgs, active: Tensor) -> None:
        """Stage 3. `active` says for each entry of the work table whether it steps."""
        if kernel := self._weight_kernel:
            args = KernelArgs(args.groups, self._updates, clipping=True, skip=args.skip)
            kernel.reduce(args)
            # Keep only the flags. With sums of zero, nothing clips the update.
            kernel.sums.zero_()[: len(self._local_indices)] = active[self._local_indices]
            kernel.apply(args)

    def _with_own_gradients(self, args: KernelArgs) -> KernelArgs:
        parts = [narrowed(args.gradients[source], part) for source, part in self._gradient_parts]
        return args._replace(gradients=parts)


class GroupRounds(NamedTuple):
    """The rounds of the matrices that are sharded and replicated over the same ranks."""

    rank_groups: RankGroups
    rounds: Sequence[RoundKernels]


class MuonKernel:
    """`KernelArgs.groups` has every group twice: first for the other tensors, then for Muon.

    `sums` begins with the usual flags and totals of the whole table. A copy of each inner kernel's
    sums follows, so that one all-reduce serves them all. The last value is a zero, for padding.

    Args:
        size: The number of entries in the work table.
        adam: The kernel of the other tensors, if there are any, and their indices in the table.
    """

    def __init__(
        self,
        size: int,
        adam: tuple[Kernel, Sequence[int]] | None,
        group_rounds: Sequence[GroupRounds],
    ) -> None:
        self._size, self._group_rounds = size, group_rounds
        self._adam_kernel = adam[0] if adam else None
        self._rounds = [round_ for each in group_rounds for round_ in each.rounds]
        inner: list[tuple[Kernel, Sequence[int]]] = [
            (round_.momentum_kernel, round_.table_indices) for round_ in self._rounds
        ]
        if adam:
            inner.append(adam)
        self.name = inner[0][0].name
        self._inner_sums = [kernel.sums for kernel, _ in inner]
        lengths = [len(sums) for sums in self._inner_sums]
        self.sums = self._inner_sums[0].new_zeros(2 * size + sum(lengths) + 1)
        self._inner_copies = self.sums[2 * size : -1].split(lengths)

        # Where in `sums` each inner entry's flag and total lie. A stack of experts has several.
        flags, owners = [], []
        totals: list[list[int]] = [[] for _ in range(size)]
        start = 2 * size
        for (_, table_indices), length in zip(inner, lengths, strict=True):
            for position, table_index in enumerate(table_indices):
                flags.append(start + position)
                owners.append(table_index)
                totals[table_index].append(start + len(table_indices) + position)
            start += length
        widest, padding = max(map(len, totals)), start
        flag_of = dict(zip(owners, flags, strict=True))
        device = self.sums.device
        self._inner_flags = torch.tensor(flags, device=device)
        self._inner_owners = torch.tensor(owners, device=device)
        self._flag_of_entry = torch.tensor([flag_of[index] for index in range(size)], device=device)
        self._totals_of_entry = torch.tensor(
            [row + [padding] * (widest - len(row)) for row in totals], device=device
        )

        pairs = [pair for round_ in self._rounds for pair in round_.counter_copies]
        self._counter_copies = [copy for copy, _ in pairs]
        self._counter_originals = [original for _, original in pairs]

    def reduce(self, args: KernelArgs) -> None:
        adam_args, muon_args = _split_args(args)
        if self._counter_copies:
            torch._foreach_copy_(self._counter_copies, self._counter_originals)
        if self._adam_kernel:
            self._adam_kernel.reduce(adam_args)
        for round_ in self._rounds:
            round_.reduce(muon_args)
        torch._foreach_copy_(self._inner_copies, self._inner_sums)
        self.sums[: self._size] = self.sums[self._flag_of_entry]
        self.sums[self._size : 2 * self._size] = self.sums[self._totals_of_entry].sum(1)

    def apply(self, args: KernelArgs) -> None:
        adam_args, muon_args = _split_args(args)
        active = self.sums[: self._size]
        if args.skip_nonfinite:
            active = active * (self.sums[self._size : 2 * self._size] < OVERFLOW)
        self.sums[self._inner_flags] = active[self._inner_owners]
        torch._foreach_copy_(self._inner_sums, self._inner_copies)
        if self._adam_kernel:
            self._adam_kernel.apply(adam_args)
        for rank_groups, rounds in self._group_rounds:
            # Under sharding every round runs: only the device knows if another rank has a gradient.
            if rank_groups.shards is None:
                rounds = [round_ for round_ in rounds if round_.has_gradient(args)]
            replicas = world_size(rank_groups.replicas)
            for start in range(0, len(rounds), replicas):
                _run_rounds(rank_groups, rounds[start : start + replicas], muon_args, active)
        # A stack keeps the largest RMS of its experts, so that a rise in any of them is followed.
        for round_ in self._rounds:
            for copy, original in round_.rms_copies:
                original.clamp_(min=copy)


def _numbered(entries: Sequence[Entry]) -> list[Entry]:
    """The entries, each reading the gradient at its own index."""
    return [replace(entry, gradient_index=index) for index, entry in enumerate(entries)]


def _split_args(args: KernelArgs) -> tuple[KernelArgs, KernelArgs]:
    """The arguments for the other tensors, and those for the hidden matrices.

    The second has `clipping` set, which stops a kernel from updating anything in `reduce`.
    """
    half = len(args.groups) // 2
    muon_args = args._replace(groups=args.groups[half:], clipping=True, skip_nonfinite=False)
    return args._replace(groups=args.groups[:half]), muon_args


def _run_rounds(
    rank_groups: RankGroups, rounds: Sequence[RoundKernels], args: KernelArgs, active: Tensor
) -> None:
    """Run one round for each replica. Replica r orthogonalises round r, and broadcasts the result.

    Every replica advances every momentum and updates every weight, so that all stay identical.
    """
    this_replica, result = rank(rank_groups.replicas), rounds[0].buffer
    for replica, round_ in enumerate(rounds):
        round_.advance_momentum(args)
        if replica == this_replica:
            round_.exchange.orthogonalise(round_.buffer)
            # The next round overwrites the scratch buffer.
            result = round_.buffer.clone() if len(rounds) > 1 else round_.buffer
    for replica, round_ in enumerate(rounds):
        if rank_groups.replicas is not None:
            if replica == this_replica:
                round_.buffer.copy_(result)
            rank_groups.broadcast(round_.buffer, replica)
        round_.update_weights(args, active)
