"""The interface of a sharding engine: the questions about what it has done to the parameters.

The main answer is a `Layout` (see `step/parameters.py`), which says which shard of which parameter
a tensor holds on this rank.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from minimoment.step.parameters import Layout, ParameterInfo, TensorLayout

#: A group's parameters as the optimizer was given them, before an engine replaced them.
Originals = Sequence[tuple[Any, ParameterInfo]]


class Flattened(NamedTuple):
    """A parameter that an engine has moved into a flat buffer, as FSDP1 does.

    A tied parameter has one of these for each module that uses it.

    Attributes:
        module, attribute: Where the model uses the parameter.
        shape: The parameter's shape before it was flattened.
        tensor: The flat tensor that the optimizer gets in place of the parameter.
        position: The parameter's index among those in the flat buffer.
        locate: Returns the layout of `tensor`, given (info, position) of each parameter in it.
    """

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    tensor: Tensor
    position: int
    locate: Callable[[Sequence[tuple[ParameterInfo, int]]], Layout]


class ParameterUse(NamedTuple):
    """Where a model uses a parameter, and which tensor gets its gradient from autograd.

    `watch` hooks that tensor, to see the gradient before it is reduced. Under FSDP it is the
    all-gathered copy. For a parameter that is not sharded, it is the parameter itself.

    Attributes:
        module, attribute: Where the model uses the parameter.
        shape: The shape of the whole parameter.
        tensor: The sharded tensor that the optimizer gets.
        locate: Returns the layout of the parameter within `tensor`.
        leaf: Returns the gathered tensor that gets the gradient. It may be None before first use.
        start: The parameter's offset in the leaf, if the leaf is a flat buffer.
    """

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    tensor: Tensor
    locate: Callable[[ParameterInfo], Layout]
    leaf: Callable[[], Tensor | None]
    start: int | None = None


class ShardingEngine(Protocol):
    """An engine's module subclasses this, overrides what applies, and has an instance as `ENGINE`.

    Every engine is asked about every tensor. For a tensor that it has not sharded, an engine
    returns the default below.
    """

    def whole_shape(self, parameter: Tensor) -> tuple[int, ...] | None:
        """The unsharded shape of a parameter, if the engine has changed the tensor's `shape`."""
        return None

    def layout(self, tensor: Tensor, info: ParameterInfo) -> Layout | None:
        """The layout of a tensor that holds a shard of the single parameter `info`."""
        return None

    def partitions(self, tensors: Sequence[Tensor], originals: Originals) -> list[TensorLayout]:
        """The flat tensors that the engine steps in place of a group's parameters, with layouts.

        `tensors` is what the group holds at this moment.
        """
        return []

    def is_flattened(self, tensor: Tensor) -> bool:
        """Whether this is the `tensor` of a `Flattened`, and so lacks its parameter's shape."""
        return False

    def flattened(self, model: nn.Module) -> Iterable[Flattened]:
        """The model's parameters that the engine has moved into flat buffers."""
        return ()

    def gathered(self, model: nn.Module) -> Iterable[ParameterUse]:
        """The model's parameters that the engine all-gathers.

        The answer is the same throughout a step. That of `model.parameters()` is not, because the
        engine swaps the gathered copies in and out.
        """
        return ()

    def wrapped_models(self) -> Iterable[nn.Module]:
        """The models to search for flattened parameters, if the optimizer was given no model."""
        return ()

    def is_start_up_step(self) -> bool:
        """Whether the engine is calling `step()` on zero gradients only to allocate the state."""
        return False

    def clipping_conflict(self) -> str | None:
        """The message that refuses `max_grad_norm`, if the engine is calling and clips itself."""
        return None
