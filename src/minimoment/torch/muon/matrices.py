"""The entries with which the shared kernels step one hidden matrix."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minimoment.core.blocks import Blocks
from minimoment.core.dtypes import dtype_name
from minimoment.core.roles import Run
from minimoment.core.shards import Slab
from minimoment.kernels import noise
from minimoment.kernels.rules.muon import descend, nesterov, nesterov_in_bfloat16
from minimoment.kernels.table import Entry
from minimoment.step.kernel_cache import TableRow
from minimoment.torch.muon.exchange import Slabs, elements
from minimoment.torch.muon.schedule import Shape

#: The first index and the length, along dimension 0, of a local tensor's part. None is all of it.
Cut = tuple[int, int] | None


@dataclass(frozen=True)
class Matrix:
    """One matrix of a parameter: the only one, or an expert of a stack.

    Attributes:
        parent: The parameter's place in the work table.
        whole: The parameter's entry.
        slabs: What this rank holds, as if the matrix were a tensor of its own.
    """

    parent: int
    whole: Entry
    stack: int
    shape: Shape
    slabs: Slabs
    cut: Cut

    def direction_entry(self, direction: Tensor) -> Entry:
        """Advances m and v, and leaves the Nesterov direction in a `direction` of zeros."""
        whole, size = self.whole, self.whole.blocks.per_matrix
        form = replace(whole.format, weight=dtype_name(direction.dtype), master_bits=16)
        entry = self._entry(
            blocks=replace(whole.blocks, view=whole.blocks.view._replace(stacks=1)),
            format=replace(form, packed=False),
            decays=False,
            stream=noise.stream(whole.stream, self.stack),
            weight=direction,
            remainder=None,
            momentum=narrowed(whole.momentum, self.cut),
            shared=whole.shared.narrow(0, self.stack * size, size),  # type: ignore[union-attr]
            update_rule=nesterov if direction.dtype == torch.float32 else nesterov_in_bfloat16,
        )
        # The first matrix counts the parameter's steps.
        return _with_own_counters(entry) if self.stack else entry

    def update_entry(self, dtype: torch.dtype) -> Entry:
        """Decays the weight, subtracts an update of this dtype, and rounds.

        A kernel needs some v, so it gets one value that nothing reads.
        """
        whole, view = self.whole, self.whole.blocks.view._replace(stacks=1)
        entry = self._entry(
            blocks=Blocks("rows", view, (Run(1, view.rows),), "tensor"),
            format=replace(whole.format, moments="bf16", has_momentum=False),
            gradient_dtype=dtype_name(dtype),
            stream=noise.stream(whole.stream, -1 - self.stack),
            weight=narrowed(whole.weight, self.cut),
            remainder=narrowed(whole.remainder, self.cut),
            momentum=None,
            shared=whole.history.new_zeros(1),
            update_rule=descend,
        )
        return _with_own_counters(entry)

    def _entry(self, **changes: object) -> Entry:
        return replace(self.whole, slabs=self.slabs, offset=0, **changes)  # type: ignore[arg-type]


def matrices_of(parent: int, row: TableRow) -> list[Matrix]:
    entry, shape = row.entry, Shape.of(row.info.role)
    held: dict[int, list[Slab]] = defaultdict(list)
    for slab in entry.slabs:
        held[slab.stack].append(slab)
    found = []
    for stack in range(entry.blocks.view.stacks):
        start = held[stack][0].offset if held[stack] else 0
        slabs = tuple(slab._replace(offset=slab.offset - start, stack=0) for slab in held[stack])
        cut, count = None, elements(slabs)
        if 0 < count < entry.weight.numel():
            width = entry.weight.numel() // len(entry.weight)
            cut = (entry.offset + start) // width, count // width
        found.append(Matrix(parent, entry, stack, shape, slabs, cut))
    return found


def narrowed(tensor: Tensor | None, cut: Cut) -> Tensor | None:
    return tensor if tensor is None or cut is None else tensor.narrow(0, *cut)


def _with_own_counters(entry: Entry) -> Entry:
    return replace(entry, step=entry.step.clone(), history=entry.history.clone())
