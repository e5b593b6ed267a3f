"""The operators under which logits stay lazy, and what each means for a chunk of tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from minimoment.torch import dispatch

aten = torch.ops.aten
Step = Callable[[Tensor], Tensor]

_COPIES = {aten.alias, aten.clone, aten.detach}
_ELEMENTWISE = {
    *(aten.add, aten.sub, aten.mul, aten.div, aten.neg),
    *(aten.tanh, aten.sigmoid, aten.clamp, aten.masked_fill),
}
_RESHAPES = {aten.view.default, aten._unsafe_view.default}


@dataclass(frozen=True)
class Recipe:
    """How to compute some rows of a lazy tensor without the others.

    Attributes:
        class_dim: The dimension along which the vocabulary lies.
        on_hidden: These arrange the head's input as the tensor is, with the width at `class_dim`.
        on_logits: These turn the head's output of shape (tokens, classes) into the tensor's values.
    """

    class_dim: int
    on_hidden: tuple[Step, ...] = ()
    on_logits: tuple[Step, ...] = ()

    def moving_tokens(self, step: Step, class_dim: int) -> "Recipe":
        return replace(self, class_dim=class_dim, on_hidden=(*self.on_hidden, step))

    def changing_values(self, step: Step) -> "Recipe":
        return replace(self, on_logits=(*self.on_logits, step))


def extend(recipe: Recipe, logits: Tensor, func: Any, args: Any, kwargs: Any) -> Recipe | None:
    """The recipe of `func(logits, *args, **kwargs)`. It is None if that needs the real logits."""
    operator, dims, class_dim = func.overloadpacket, logits.dim(), recipe.class_dim

    def same(tensor: Tensor) -> Tensor:
        return func(tensor, *args, **kwargs)

    if dispatch.writes(func):
        return None
    if operator in _COPIES:
        return recipe
    if operator in _ELEMENTWISE:
        operands = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        if not all(_is_same_for_all_tokens(each, logits, class_dim) for each in operands):
            return None
        flat = dispatch.map_tensors(Tensor, lambda x: x.flatten() if x.dim() else x, args)
        return recipe.changing_values(lambda chunk: func(chunk, *flat, **kwargs))
    if operator is aten._to_copy:
        dtype = kwargs.get("dtype") or logits.dtype
        if dtype.is_floating_point and kwargs.get("device") in (None, logits.device):
            return recipe.changing_values(lambda chunk: chunk.to(dtype))
    if operator is aten._log_softmax and args[0] % dims == class_dim:
        return recipe.changing_values(lambda chunk: func(chunk, 1, *args[1:]))
    if func in _RESHAPES and class_dim == dims - 1 and args[0]:
        *tokens, classes = args[0]
        if classes == logits.shape[-1] or (classes == -1 and _holds_all(tokens, logits)):
            return recipe.moving_tokens(lambda x: x.reshape(*tokens, x.shape[-1]), len(tokens))
    if func is aten.slice.Tensor:
        if args and args[0] % dims == class_dim:
            return recipe.changing_values(lambda chunk: func(chunk, 1, *args[1:]))
        return recipe.moving_tokens(same, class_dim) if args or class_dim else None
    if func is aten.select.int and (dim := args[0] % dims) != class_dim:
        return recipe.moving_tokens(same, class_dim - (dim < class_dim))
    if func is aten.transpose.int:
        first, second = (dim % dims for dim in args)
        return recipe.moving_tokens(same, {first: second, second: first}.get(class_dim, class_dim))
    if func is aten.permute.default:
        order = [dim % dims for dim in args[0]]
        return recipe.moving_tokens(same, order.index(class_dim)) if class_dim in order else None
    return None


def _is_same_for_all_tokens(operand: Tensor, logits: Tensor, class_dim: int) -> bool:
    """Whether this is a constant: one number, or one for each class."""
    if not dispatch.is_plain(operand) or operand.requires_grad or operand.dim() > logits.dim():
        return False
    per_class = class_dim == logits.dim() - 1 and operand.shape[-1:] == logits.shape[-1:]
    return operand.numel() == (logits.shape[-1] if per_class else 1)


def _holds_all(tokens: list[int], logits: Tensor) -> bool:
    return torch.Size(tokens).numel() == logits.shape[:-1].numel()
