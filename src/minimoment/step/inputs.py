"""The tensors that take part in one step."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

from minimoment.kernels.device_ops import Array
from minimoment.step.parameters import Layout


class StepInput(NamedTuple):
    """One tensor, with the index of its parameter group and this rank's part of its gradient."""

    tensor: Array
    layout: Layout
    group: int
    gradient: Array | None


@dataclass(frozen=True, eq=False)
class StepInputs:
    """Many `StepInput`s as four parallel lists. From step to step, only `gradients` is new."""

    tensors: Sequence[Array] = ()
    layouts: Sequence[Layout] = ()
    group_indices: Sequence[int] = ()
    gradients: Sequence[Array | None] = ()

    @classmethod
    def from_rows(cls, rows: Iterable[StepInput]) -> "StepInputs":
        return cls(*zip(*rows, strict=True))

    def __iter__(self) -> Iterator[StepInput]:
        return map(StepInput, self.tensors, self.layouts, self.group_indices, self.gradients)

    def without(self, indices: Container[int]) -> "StepInputs":
        kept = [index not in indices for index in range(len(self.tensors))]
        columns: list[Sequence[Any]] = [
            self.tensors,
            self.layouts,
            self.group_indices,
            self.gradients,
        ]
        return StepInputs(*(tuple(compress(column, kept)) for column in columns))
