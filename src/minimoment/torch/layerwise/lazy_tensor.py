"""A head's logits as a tensor that is computed only if something reads it.

It has a true `grad_fn`, so any use of it is correct. The operators of `lazy_ops` give other lazy
tensors. A cross-entropy goes straight to the head's input, in chunks. Anything else computes the
real logits, with the same operators as the model's code ran.
"""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from minimoment.core.errors import InputError
from minimoment.torch import dispatch
from minimoment.torch.engines import fsdp2
from minimoment.torch.layerwise import lazy_ops, loss

#: These read a tensor's memory without an operator.
_READERS = {
    *(Tensor.data_ptr, Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__),
    *(Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__),
}
#: After these, the gradient must pass through the logits.
_GRADIENT_READERS = {Tensor.register_hook, Tensor.retain_grad}


class HeadCall:
    """The inputs of one call of a linear head, which all the lazy tensors that follow share."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.device = hidden.device
        #: It is empty once the real logits exist.
        self.inputs: list[Any] = []
        self.can_chunk = True
        self.values: list[weakref.ref[_Value]] = []
        self._set_inputs([hidden, weight, bias])

    def logits(self) -> Tensor:
        return _LazyLinear.apply(self, *self.inputs)

    def keep_weights(self, snapshot: Callable[[Tensor], Tensor]) -> None:
        """Use `snapshot(weight)` from now on, so that the head's own weights may change."""
        if self.inputs and not self._inputs_changed():
            hidden, *weights = self.inputs
            self._set_inputs([hidden, *dispatch.map_tensors(Tensor, snapshot, weights)])
        self.can_chunk = False

    def checked_inputs(self) -> list[Any]:
        if self._inputs_changed():
            raise InputError(
                "layerwise computes logits when they are first read, and the head's input or "
                "weight has been changed in place since its call. Read the logits before that "
                "change, or make the change on a copy."
            )
        return self.inputs

    def materialize(self) -> None:
        """Compute every lazy tensor that is alive, so that a write to one is seen by its views.

        An ordinary run would hold the same tensors.
        """
        with torch.no_grad(), loss.autocast_to(self.device, None):
            for reference in self.values:
                if (value := reference()) and value.compute:
                    value.real, value.compute = value.compute(), None
        self.inputs, self.values, self.can_chunk = [], [], False

    def linear(self) -> Tensor:
        inputs = dispatch.map_tensors(Tensor, lambda x: x.to(self.device), self.checked_inputs())
        return functional.linear(*inputs).contiguous()

    def _set_inputs(self, inputs: list[Any]) -> None:
        self.inputs = inputs
        self._versions = dispatch.map_tensors(Tensor, dispatch.version, inputs)

    def _inputs_changed(self) -> bool:
        return bool(self._versions != dispatch.map_tensors(Tensor, dispatch.version, self.inputs))


@dataclass(eq=False)
class _Value:
    """What a lazy tensor stands for. It outlives the tensor while later values need it."""

    call: HeadCall
    meta: Tensor
    recipe: lazy_ops.Recipe
    compute: Callable[[], Tensor] | None
    real: Any = None


class LazyLogits(Tensor):
    """A tensor without storage that stands for logits, or for a function of them."""

    _value: _Value

    def __new__(cls, value: _Value) -> "LazyLogits":
        tensor = dispatch.without_storage(cls, value.meta, value.call.device)
        tensor._value = value
        value.call.values.append(weakref.ref(value))
        return tensor

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(_real_leaf(self), memo)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls):
            if func in _READERS:
                return func(_real_leaf(args[0]), *args[1:], **kwargs)
            call = args[0]._value.call
            if func is Tensor.register_hook and call.inputs and fsdp2.is_pre_backward_hook(args[1]):
                # A loss in chunks passes the logits by. The head's inputs are just as early.
                trained = [each for each in call.inputs if each is not None and each.requires_grad]
                return [each.register_hook(args[1]) for each in trained]
            if func in _GRADIENT_READERS:
                call.can_chunk = False
            if func in (functional.cross_entropy, functional.nll_loss):
                result = _loss_in_chunks(func, *args, **kwargs)
                if result is not None:
                    return result
        return dispatch.call_as_tensor(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls) and args[0]._value.call.inputs:
            lazy = _record(func, args[0], args[1:], kwargs)
            if lazy is not None:
                return lazy
        real_args, real_kwargs = dispatch.map_tensors(cls, _real, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):  # as `squeeze_` is
            dispatch.copy_layout(args[0], real_args[0])
        return result


def _real(logits: LazyLogits) -> Tensor:
    logits._value.call.materialize()
    return logits._value.real


def _real_leaf(logits: LazyLogits) -> Tensor:
    return _real(logits).detach().requires_grad_(logits.requires_grad)


def _record(func: Any, logits: LazyLogits, args: Any, kwargs: Any) -> LazyLogits | None:
    """The lazy result of `func(logits, *args, **kwargs)`, if it has one."""
    parent = logits._value
    if lazy_ops.extend(parent.recipe, logits, func, args, kwargs) is None:
        return None
    # An operand, such as a bias, may change before the result is computed.
    args, kwargs = dispatch.map_tensors(Tensor, Tensor.clone, (args, kwargs))
    recipe = lazy_ops.extend(parent.recipe, logits, func, args, kwargs)
    assert recipe is not None
    meta_args = dispatch.map_tensors(Tensor, _meta_like, args)
    meta_kwargs = {key: value for key, value in kwargs.items() if key != "device"}
    with dispatch.without_modes():
        meta = func(parent.meta, *meta_args, **meta_kwargs)
    return LazyLogits(_Value(parent.call, meta, recipe, lambda: func(parent.real, *args, **kwargs)))


def _meta_like(tensor: Tensor, shape: Any = None) -> Tensor:
    with dispatch.without_modes():
        return torch.empty(shape or tensor.shape, dtype=tensor.dtype, device="meta")


class _LazyLinear(torch.autograd.Function):
    """`F.linear` with a lazy result. Its backward pass runs only if the real logits were used."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, hidden: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.is_lazy_linear = True
        meta = _meta_like(hidden, (*hidden.shape[:-1], len(weight)))
        return LazyLogits(_Value(call, meta, lazy_ops.Recipe(hidden.dim() - 1), call.linear))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight = ctx.saved_tensors
        _, needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad
        grad = grad.flatten(0, -2)
        return (
            None,
            (grad @ weight).view(hidden.shape) if needs_hidden else None,
            grad.T @ hidden.flatten(0, -2) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


def _loss_in_chunks(
    func: Any, logits: LazyLogits, target: Tensor, *, reduction: str, **options: Any
) -> Tensor | None:
    """The result of `F.cross_entropy` or `F.nll_loss`. It is None if that needs the real logits."""
    call, recipe = logits._value.call, logits._value.recipe
    needs_grad = torch.is_grad_enabled() and logits.requires_grad
    class_weight = options["weight"]
    if not (
        call.can_chunk
        and (not needs_grad or _follows_head(logits))
        and recipe.class_dim == 1
        and logits.numel()
        and dispatch.is_plain(target)
        and target.dtype == torch.int64
        and target.shape == (logits.shape[0], *logits.shape[2:])
        and reduction in ("mean", "sum", "none")
        and options["size_average"] is options["reduce"] is None
        and (class_weight is None or not class_weight.requires_grad)
    ):
        return None

    autocast = loss.autocast_dtype(call.device)
    function = partial(func, reduction="none", **options)

    def token_loss(chunk: Tensor, labels: Tensor) -> Tensor:
        chunk = reduce(lambda x, step: step(x), recipe.on_logits, chunk)
        with loss.autocast_to(chunk.device, autocast):
            return function(chunk, labels)

    divisor = None
    dtype = torch.promote_types(logits.dtype, torch.float32)
    if reduction == "sum":
        divisor = target.new_ones((), dtype=dtype)
    elif reduction == "mean":
        counts = target != options["ignore_index"]
        if class_weight is not None:
            counts = class_weight[target * counts] * counts
        divisor = counts.sum(dtype=dtype)

    hidden, weight, bias = call.checked_inputs()
    with torch.set_grad_enabled(needs_grad):
        hidden = reduce(lambda x, step: step(x), recipe.on_hidden, hidden)
        hidden = hidden.movedim(1, -1).flatten(0, -2)
        result = loss.chunked_loss(hidden, weight, bias, target.flatten(), token_loss, divisor)
        return result.view(target.shape) if reduction == "none" else result


def _follows_head(logits: Tensor) -> bool:
    """Whether the gradient is that of the recorded operators, with no cut or custom function."""
    node: Any = logits.grad_fn
    while node is not None and not isinstance(node, torch.autograd.function.FunctionCtx):
        node = next((before for before, _ in node.next_functions if before is not None), None)
    return hasattr(node, "is_lazy_linear")
