"""What the shared step must be told about a framework's tensors."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple, Protocol

from minimoment.core.errors import InputError
from minimoment.kernels.arrays import Array, Arrays
from minimoment.step.parameters import Layout, ParameterInfo


class StepInput(NamedTuple):
    """A tensor that takes part in a step, with its group's index and its local gradient."""

    tensor: Array
    layout: Layout
    group: int
    gradient: Array | None


class StepInputs:
    """`StepInput`s as columns, which a step can check with no Python call for each tensor.

    Attributes:
        present: Whether each has a gradient.
    """

    def __init__(
        self,
        tensors: Sequence[Array] = (),
        layouts: Sequence[Layout] = (),
        groups: Sequence[int] = (),
        gradients: Sequence[Array | None] = (),
    ) -> None:
        self.tensors, self.layouts = tensors, layouts
        self.groups, self.gradients = groups, gradients
        self.present = [*map(is_not, gradients, repeat(None))]

    @classmethod
    def of(cls, items: Iterable[StepInput]) -> "StepInputs":
        return cls(*zip(*items, strict=True))

    def __len__(self) -> int:
        return len(self.tensors)

    def __iter__(self) -> Iterator[StepInput]:
        return map(StepInput, self.tensors, self.layouts, self.groups, self.gradients)

    def only(self, wanted: Sequence[object]) -> "StepInputs":
        columns: list[Sequence[Any]] = [self.tensors, self.layouts, self.groups, self.gradients]
        return self if all(wanted) else StepInputs(*(tuple(compress(c, wanted)) for c in columns))


class Tensors(Protocol):
    """A framework's side of the step. Its `Arrays` are its side of the kernels."""

    @property
    def tensor_type(self) -> type: ...

    def local(self, x: Any) -> Array:
        """The part of a distributed tensor that this rank stores. Anything else is returned."""

    def sharded_like(self, x: Array, shard: Array, shape: Sequence[int] | None = None) -> Array:
        """The reverse of `local`, for a tensor that is distributed as `x` is, of `shape` or its."""

    def arrays(self, x: Array) -> Arrays:
        """The operations on a local tensor's device. They are equal where the devices are."""

    def key(self, x: Array) -> Hashable:
        """What a tensor's state is kept under."""

    def is_dense(self, x: Array) -> bool: ...

    def check_memory(self, item: StepInput) -> None:
        """Refuse a weight or gradient whose memory is not as its layout says."""

    def signature(self, inputs: StepInputs, states: Mapping[Any, dict[str, Any]]) -> object:
        """All that the kernels assume of the layouts, weights, gradients and states.

        It is taken at every step, and keeps no tensor alive.
        """

    def all_reduce(self, buffers: Sequence[tuple[Array, Sequence[Any]]]) -> None:
        """Sum each flat buffer, in place, over its process groups."""


def resized(tensor: Array, info: ParameterInfo) -> InputError:
    return InputError(
        f"{info.name} had the shape {info.role.shape} when the optimizer was built and has "
        f"{tuple(tensor.shape)} now. Build the optimizer after whatever resizes or wraps the model."
    )
