"""Code that allocates what a GPU kernel would, for a pass traced on fake CPU tensors.

Only the sizes and the lifetimes of the results matter: a fake tensor has no values.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from minimoment.tools.plan.job import PassSpec

#: What CUDA's autocast runs in float32 and the CPU's does not.
_FLOAT32_ON_CUDA = frozenset(
    {
        *("softmax", "log_softmax", "layer_norm", "group_norm", "softplus"),
        *("pow", "__pow__", "rsqrt", "exp", "log", "sum", "cumsum"),
    }
)


class AsOnGpu(TorchFunctionMode):
    """Sends the operators whose memory differs between devices down CUDA's path."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # a mask of bytes
        if func is functional.cross_entropy and (args[0].dim(), args[1].dim()) == (2, 1):
            # CUDA's autocast casts up after the softmax, and the CPU's before it.
            return functional.nll_loss(args[0].log_softmax(-1), args[1])
        if func is functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = {**kwargs, "dropout_p": 0.0}  # which on a CPU would undo the fusion
        elif getattr(func, "__name__", "") in _FLOAT32_ON_CUDA and torch.is_autocast_enabled("cpu"):
            first = args[0] if args else None
            if isinstance(first, Tensor) and first.is_floating_point() and not kwargs.get("dtype"):
                args = (first.float(), *args[1:])
        return func(*args, **kwargs)


def attention_workspace(spec: PassSpec, args: Any, backward: bool) -> list[int]:
    """The blocks that a fused attention takes while it runs, from the arguments of its operator."""
    query, key, value = (tensor.numel() * tensor.element_size() for tensor in args[backward:][:3])
    sizes = []
    if backward and spec.device == "gpu":
        # It sums dQ in float32, and dK and dV for every query head.
        sizes += [4 * args[1].numel(), *[query] * 2 * (key != query)]
    if (ranks := spec.context_parallel) > 1:
        # A ring gathers the keys and values of all ranks. Ulysses trades its own for other heads'.
        sizes += [max(ranks * (key + value), 2 * query + key + value)] * (1 + backward)
    return sizes


def flash_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Attention that needs no mask, whatever its window, and no copies of grouped keys."""
    width = value.shape[-1]
    if width < query.shape[-1]:
        value = functional.pad(value, (0, query.shape[-1] - width))
    result = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True
    )
    return result[..., :width].transpose(1, 2).contiguous(), None


class _Dequantizing(torch.autograd.Function):
    """bitsandbytes unpacks a weight for each product, and saves nothing in between."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, shape: torch.Size) -> Tensor:
        ctx.shape = shape
        return inputs @ inputs.new_empty(shape).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient @ gradient.new_empty(ctx.shape), None


class QuantizedLinear(nn.Linear):
    """A frozen layer of 4 or 8 bits, which computes in the dtype of its stand-in weight."""

    def forward(self, inputs: Tensor) -> Tensor:
        product = _Dequantizing.apply(inputs.to(self.weight.dtype), self.weight.shape)
        return product.to(inputs.dtype)
