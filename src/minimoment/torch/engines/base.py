"""What a sharding engine may do to an optimizer's parameters."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from minimoment.step.parameters import Layout, ParameterInfo, TensorLayout

#: A group's parameters as the optimizer was given them.
Originals = Sequence[tuple[Any, ParameterInfo]]


class Flattened(NamedTuple):
    """One place in the model where a parameter is used that an engine has taken out of it.

    Attributes:
        tensor: What the optimizer is given for it.
        position: Its number among the parameters that the tensor stands for.
        locate: The tensor's layout, given each of those parameters with its position.
    """

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    tensor: Tensor
    position: int
    locate: Callable[[Sequence[tuple[ParameterInfo, int]]], Layout]


class Gathered(NamedTuple):
    """One place in the model where an engine puts a gathered copy of a sharded parameter.

    Attributes:
        tensor: What the optimizer is given for it.
        locate: What that tensor holds of the parameter.
        leaf: The tensor that autograd gives its gradient to. It may be None until it is used.
        start: Where the parameter begins in that leaf, if the leaf is a flat buffer.
    """

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    tensor: Tensor
    locate: Callable[[ParameterInfo], Layout]
    leaf: Callable[[], Tensor | None]
    start: int | None = None


class ShardingEngine(Protocol):
    """An engine's file subclasses this, overrides what applies, and has an instance as `ENGINE`.

    Every engine is asked, so each answers only for the tensors that are its own.
    """

    def whole_shape(self, parameter: Tensor) -> tuple[int, ...] | None:
        """A parameter's shape, if the engine has changed that of its tensor."""
        return None

    def layout(self, tensor: Tensor, info: ParameterInfo) -> Layout | None:
        """What a tensor that stands for one parameter holds of it."""
        return None

    def partitions(self, tensors: Sequence[Tensor], originals: Originals) -> list[TensorLayout]:
        """All that has replaced a group's parameters. `tensors` are those in the group now."""
        return []

    def is_flattened(self, tensor: Tensor) -> bool:
        """Whether a tensor is one of `flattened`, and no longer has its parameter's shape."""
        return False

    def flattened(self, model: nn.Module) -> Iterable[Flattened]:
        return ()

    def gathered(self, model: nn.Module) -> Iterable[Gathered]:
        """The same at any moment of a step, which the model's own `parameters()` are not."""
        return ()

    def wrapped_models(self) -> Iterable[nn.Module]:
        """Where to look for flattened parameters that came without their model."""
        return ()

    def is_start_up_step(self) -> bool:
        """Whether it is stepping on zeros only to create the state."""
        return False

    def own_clipping(self) -> str | None:
        """If it drives the present pass or step and clips by itself: what to tell the user."""
        return None
