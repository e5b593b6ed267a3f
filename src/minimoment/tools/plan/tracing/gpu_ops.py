"""Stand-ins for GPU kernels, which allocate the same memory in a pass on fake CPU tensors.

Only the sizes and the lifetimes of the results matter: a fake tensor has no values.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from minimoment.tools.plan.job import PassSpec

#: The operators that CUDA's autocast runs in float32, and the CPU's autocast does not.
_FLOAT32_ON_CUDA = frozenset(
    {
        *("softmax", "log_softmax", "layer_norm", "group_norm", "softplus"),
        *("pow", "__pow__", "rsqrt", "exp", "log", "sum", "cumsum"),
    }
)


class CudaOperatorMode(TorchFunctionMode):
    """Makes the operators whose memory depends on the device allocate as they do on CUDA."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            # CUDA saves a mask of one byte for each element.
            output, _mask = torch.native_dropout(args[0], kwargs["p"], train=True)
            return output
        if func is functional.cross_entropy and (args[0].dim(), args[1].dim()) == (2, 1):
            # CUDA's autocast casts up after the softmax, and the CPU's before it.
            options = {key: value for key, value in kwargs.items() if key != "label_smoothing"}
            return functional.nll_loss(args[0].log_softmax(-1), args[1], **options)
        if func is functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = {**kwargs, "dropout_p": 0.0}  # On a CPU, dropout disables the fused kernel.
        elif getattr(func, "__name__", "") in _FLOAT32_ON_CUDA and torch.is_autocast_enabled("cpu"):
            first = args[0] if args else None
            if isinstance(first, Tensor) and first.is_floating_point() and not kwargs.get("dtype"):
                args = (first.float(), *args[1:])
        return func(*args, **kwargs)


def attention_workspace(spec: PassSpec, args: Any, *, backward: bool) -> list[int]:
    """The sizes of a fused attention's temporaries, from the arguments of its operator."""
    # The backward operator takes the output's gradient first.
    query, key, value = args[1:4] if backward else args[:3]
    query_bytes, key_bytes, value_bytes = (
        tensor.numel() * tensor.element_size() for tensor in (query, key, value)
    )
    sizes = []
    if backward and spec.device == "gpu":
        sizes.append(4 * query.numel())  # dQ is accumulated in float32.
        if key_bytes != query_bytes:  # Grouped keys get a dK and a dV for every query head.
            sizes += [query_bytes, query_bytes]
    if spec.context_parallel > 1:
        # Ring attention gathers the keys and values of all ranks. Ulysses exchanges this rank's
        # part of every head for the whole sequence of some heads.
        ring = spec.context_parallel * (key_bytes + value_bytes)
        ulysses = 2 * query_bytes + key_bytes + value_bytes
        sizes += [max(ring, ulysses)] * (2 if backward else 1)
    return sizes


def flash_attention(
    module: nn.Module | None, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Allocates as FlashAttention: no mask, even for a window, and no copies of grouped keys."""
    width = value.shape[-1]
    if width < query.shape[-1]:
        value = functional.pad(value, (0, query.shape[-1] - width))
    result = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True
    )
    return result[..., :width].transpose(1, 2).contiguous(), None


def flash_attn_func(
    query: Tensor, key: Any = None, value: Any = None, *_: Any, **__: Any
) -> Tensor:
    """Any function of that package, on (batch, tokens, heads, width) or (tokens, heads, width)."""
    if getattr(key, "shape", ())[-1:] != query.shape[-1:]:  # The three are packed in one.
        query, key, value = query.unbind(-3)
    query_key_value = (x.view(-1, *x.shape[-3:]).transpose(1, 2) for x in (query, key, value))
    return flash_attention(None, *query_key_value)[0].view(*query.shape[:-1], -1)


class _DequantizedMatmul(torch.autograd.Function):
    """bitsandbytes dequantises the weight in each direction, and saves no tensor in between."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, shape: torch.Size) -> Tensor:
        ctx.shape = shape
        return inputs @ inputs.new_empty(shape).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient @ gradient.new_empty(ctx.shape), None


class QuantizedLinear(nn.Linear):
    """A frozen layer of 4 or 8 bits. `weight` keeps the full shape, and gives the compute dtype."""

    def forward(self, inputs: Tensor) -> Tensor:
        product = _DequantizedMatmul.apply(inputs.to(self.weight.dtype), self.weight.shape)
        return product.to(inputs.dtype)
