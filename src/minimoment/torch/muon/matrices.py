"""The two work-table entries with which the ordinary kernels step one hidden matrix."""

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
from minimoment.torch.muon.exchange import Slabs, count_elements
from minimoment.torch.muon.schedule import Shape

#: The first index and the length, along dimension 0, of a local tensor's part. None is all of it.
LocalRange = tuple[int, int] | None


@dataclass(frozen=True)
class Matrix:
    """One matrix of a parameter: the only one, or an expert of a stack.

    Attributes:
        table_index: The parameter's index in the work table.
        parameter: The parameter's entry.
        stack: Which matrix of the parameter it is, from 0.
        slabs: What this rank holds, as if the matrix were a tensor of its own.
        local_range: Where that lies in the local tensor.
    """

    table_index: int
    parameter: Entry
    stack: int
    shape: Shape
    slabs: Slabs
    local_range: LocalRange

    def momentum_entry(self, direction: Tensor) -> Entry:
        """The entry that advances m and v, and writes the Nesterov direction.

        `direction` takes the place of the weight, and must be zero before the kernel runs.
        """
        parameter, size = self.parameter, self.parameter.blocks.per_matrix
        form = replace(parameter.format, weight=dtype_name(direction.dtype), master_bits=16)
        entry = self._entry(
            blocks=replace(parameter.blocks, view=parameter.blocks.view._replace(stacks=1)),
            format=replace(form, packed=False),
            has_weight_decay=False,
            stream=noise.stream(parameter.stream, self.stack),
            weight=direction,
            remainder=None,
            m=narrowed(parameter.m, self.local_range),
            shared_v=parameter.shared_v.narrow(0, self.stack * size, size),  # type: ignore[union-attr]
            update_rule=nesterov if direction.dtype == torch.float32 else nesterov_in_bfloat16,
        )
        # The first matrix counts the parameter's steps.
        return _with_own_counters(entry) if self.stack else entry

    def weight_entry(self, dtype: torch.dtype) -> Entry:
        """The entry that decays the weight, subtracts an update of this dtype, and rounds.

        The update takes the place of the gradient. Every entry needs a v, so this one gets a
        placeholder of one value.
        """
        parameter, view = self.parameter, self.parameter.blocks.view._replace(stacks=1)
        entry = self._entry(
            blocks=Blocks("rows", view, (Run(1, view.rows),), "tensor"),
            format=replace(parameter.format, moments="bf16", has_momentum=False),
            gradient_dtype=dtype_name(dtype),
            stream=noise.stream(parameter.stream, -1 - self.stack),
            weight=narrowed(parameter.weight, self.local_range),
            remainder=narrowed(parameter.remainder, self.local_range),
            m=None,
            shared_v=parameter.history.new_zeros(1),
            update_rule=descend,
        )
        return _with_own_counters(entry)

    def _entry(self, **changes: object) -> Entry:
        return replace(self.parameter, slabs=self.slabs, offset=0, **changes)  # type: ignore[arg-type]


def matrices_of(table_index: int, row: TableRow) -> list[Matrix]:
    entry, shape = row.entry, Shape.of(row.info.role)
    slabs_by_stack: dict[int, list[Slab]] = defaultdict(list)
    for slab in entry.slabs:
        slabs_by_stack[slab.stack].append(slab)
    matrices = []
    for stack in range(entry.blocks.view.stacks):
        start = slabs_by_stack[stack][0].offset if slabs_by_stack[stack] else 0
        slabs = tuple(
            slab._replace(offset=slab.offset - start, stack=0) for slab in slabs_by_stack[stack]
        )
        local_range, count = None, count_elements(slabs)
        if 0 < count < entry.weight.numel():
            width = entry.weight.numel() // len(entry.weight)
            local_range = (entry.offset + start) // width, count // width
        matrices.append(Matrix(table_index, entry, stack, shape, slabs, local_range))
    return matrices


def narrowed(tensor: Tensor | None, local_range: LocalRange) -> Tensor | None:
    return tensor if tensor is None or local_range is None else tensor.narrow(0, *local_range)


def _with_own_counters(entry: Entry) -> Entry:
    return replace(entry, step=entry.step.clone(), history=entry.history.clone())
