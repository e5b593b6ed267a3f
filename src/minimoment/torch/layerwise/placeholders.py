"""Stands in for each `.grad` between `loss.backward()` and `optimizer.step()`.

Most gradients do not exist then. If `.grad` were None, `clip_grad_norm_` or a second optimizer
would silently pass over it. A placeholder refuses them. It also shows when `zero_grad()` has been
called, by which a loop drops the micro-batches so far.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from minimoment.torch import dispatch
from minimoment.torch.callers import autograd
from minimoment.torch.layerwise.errors import gradient_access_error

aten = torch.ops.aten


class Placeholder(Tensor):
    """A gradient without memory.

    Attributes:
        summed: What backward passes have given the tensor directly, as they do to an output head.
        zeroed: `zero_grad(set_to_none=False)` has been called.
    """

    label: str
    summed: Tensor | None
    zeroed: bool

    def __new__(cls, tensor: Tensor, label: str) -> "Placeholder":
        self = dispatch.without_storage(cls, tensor, tensor.device)
        self.label, self.summed, self.zeroed = label, None, False
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the gradient of {self.label}, which layerwise computes in optimizer.step()>"

    def data_ptr(self) -> int:
        raise gradient_access_error(self.label, "a kernel")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first = args[0]
        if func is aten.add_.Tensor and isinstance(first, cls) and autograd.in_backward_pass():
            first.summed = args[1].clone() if first.summed is None else first.summed.add_(args[1])
            return first
        if func is aten.zero_.default:
            first.summed, first.zeroed = None, True
            return first
        if func is aten._foreach_zero_.default:
            for each in first:
                each.zero_()
            return None
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            return None  # A `GradScaler` asks. The step unscales, and tells it of an overflow.
        found = (each for each in dispatch.leaves_of((args, kwargs)) if isinstance(each, cls))
        raise gradient_access_error(next(found).label, func.overloadpacket.__name__)


class Placeholders:
    """The placeholders of an optimizer's parameters."""

    def __init__(self) -> None:
        self._made: dict[Tensor, Placeholder] = {}
        self._placed: list[tuple[Tensor, Placeholder]] = []

    def place(self, names: Mapping[Tensor, str]) -> None:
        """Put one on each parameter that has none. It takes over any gradient that is there."""
        self._placed = []
        for tensor, name in names.items():
            if not tensor.requires_grad:
                continue
            placeholder = self._made.get(tensor)
            if placeholder is None or _kind(placeholder) != _kind(tensor):
                placeholder = self._made[tensor] = Placeholder(tensor, name)
            if tensor.grad is not placeholder:
                placeholder.summed, tensor.grad = tensor.grad, placeholder
            placeholder.zeroed = False
            self._placed.append((tensor, placeholder))

    def were_cleared(self) -> bool:
        """Whether all gradients have been cleared since `place`. Only some of them is refused."""
        cleared = [each for tensor, each in self._placed if tensor.grad is not each or each.zeroed]
        if 0 < len(cleared) < len(self._placed):
            raise gradient_access_error(cleared[0].label, "an assignment")
        return bool(cleared)

    def lift(self) -> None:
        """Give each parameter the real gradient that it has so far, if any."""
        for tensor, placeholder in self._placed:
            if tensor.grad is placeholder:
                tensor.grad = placeholder.summed
            placeholder.summed = None
        self._placed = []


def hide_gradients(tensors: Iterable[Tensor]) -> None:
    """Give a placeholder for good to each input that requires a gradient and is no parameter."""
    for tensor in tensors:
        if not isinstance(tensor.grad, Placeholder):
            tensor.grad = Placeholder(tensor, "an input of the model")


def _kind(tensor: Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.shape
