"""Makes a model's output head return lazy logits, so that its loss is taken in chunks."""

import weakref
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.torch import dispatch
from minimoment.torch.layerwise import loss
from minimoment.torch.layerwise.blocks import find_blocks
from minimoment.torch.layerwise.lazy_tensor import HeadCall
from minimoment.torch.layerwise.patching import wrapped_forward


class LazyHead:
    """Inside this context, a long input to the model's head gives `LazyLogits`.

    Enter it before anything else wraps the head's `forward`: a patched head is left alone.

    Attributes:
        weight_may_be_freed: Whether the head's weight may lose its storage after the head's
            forward pass, as under FSDP2. The logits then keep a copy of it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.weight_may_be_freed = False
        self._model = model
        self._patches = ExitStack()
        #: The calls whose logits depend on weights that an optimizer will change.
        self._calls: weakref.WeakSet[HeadCall] = weakref.WeakSet()

    def __enter__(self) -> "LazyHead":
        for head in find_heads(self._model):
            self._patches.enter_context(wrapped_forward(head, partial(self._forward, head)))
        return self

    def __exit__(self, *failure: Any) -> None:
        self._patches.close()
        self.before_update()

    def before_update(self) -> None:
        """Give logits that are still lazy a copy of the weights, on the host."""
        snapshot = cache(lambda weight: weight.detach().to("cpu", copy=True))
        for call in self._calls:
            call.keep_weights(snapshot)
        self._calls.clear()

    def _forward(self, head: nn.Linear, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not _is_long_training_input(head, args[0]):
            return forward(*args, **kwargs)
        own = [head.weight] if head.bias is None else [head.weight, head.bias]
        hidden, *weights = inputs = [_autocast(tensor) for tensor in (*args, *own)]
        if not (
            all(map(dispatch.is_plain, inputs))
            and len({(tensor.dtype, tensor.device) for tensor in inputs}) == 1
            and hidden.shape[-1] == weights[0].shape[-1]
            and any(tensor.requires_grad for tensor in inputs)
        ):
            return forward(*args)
        shared = [weight for weight, mine in zip(weights, own, strict=True) if weight is mine]
        if shared and self.weight_may_be_freed:
            weights, shared = [weight.clone() for weight in weights], []
        call = HeadCall(hidden, weights[0], weights[1] if len(weights) > 1 else None)
        if any(weight.requires_grad for weight in shared):
            self._calls.add(call)
        return call.logits()


def find_heads(model: nn.Module) -> list[nn.Linear]:
    """The plain linear layers that give the model's logits."""
    found: list[Any] = []
    for module in model.modules():
        with suppress(AttributeError, NotImplementedError):
            found.append(module.get_output_embeddings())  # type: ignore[operator]
    found = [head for head in found if head is not None] or _layers_as_wide_as_a_vocabulary(model)
    # PEFT trains a copy of the head, which it keeps inside a wrapper.
    found += [copy for head in found for copy in getattr(head, "modules_to_save", {}).values()]
    return [
        head for head in dict.fromkeys(found) if _runs_linear(head) and "forward" not in vars(head)
    ]


def _layers_as_wide_as_a_vocabulary(model: nn.Module) -> list[nn.Linear]:
    sizes = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    inside = {each for block in find_blocks(model).values() for each in block.modules()}
    return [layer for layer in layers if layer.out_features in sizes and layer not in inside]


def _runs_linear(head: Any) -> bool:
    return getattr(type(head), "forward", None) is nn.Linear.forward


def _is_long_training_input(head: nn.Linear, hidden: Any) -> bool:
    return (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and _runs_linear(head)
        and dispatch.is_plain(hidden)
        and hidden.shape[:-1].numel() > loss.CHUNK_TOKENS
    )


def _autocast(tensor: Tensor) -> Tensor:
    """Cast an input of `F.linear` as autocast would."""
    dtype = loss.autocast_dtype(tensor.device)
    eligible = dispatch.is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize < 8
    return tensor.to(dtype) if dtype and eligible else tensor
