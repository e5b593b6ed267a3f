"""The loss of a linear head, taken in chunks of tokens so that whole logits never exist.

`F.linear_cross_entropy` cannot serve: models scale, cap or cast their logits before the loss.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from minimoment.core.errors import InputError
from minimoment.core.integers import ceil_div

#: The tokens in one product with the head's weight. No more than these run as the model has it.
CHUNK_TOKENS = 512
#: Each chunk rounds the weight's gradient once more. So a very long input takes larger chunks.
MAX_CHUNKS = 32
#: The logits in one softmax, which needs about three fp32 copies of them.
SOFTMAX_ELEMENTS = 2**24

#: From logits (tokens, classes) and targets (tokens,) to a loss for each token.
TokenLoss = Callable[[Tensor, Tensor], Tensor]


def chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    token_loss: TokenLoss,
    divisor: Tensor | None,
) -> Tensor:
    """`token_loss(linear(hidden, weight, bias), target)`, for `hidden` of shape (tokens, width).

    With a `divisor`, the result is the sum of the losses over it. `token_loss` runs with autocast
    off, and may run again in the backward pass.
    """
    # A sum's gradient is known up to a factor, so the forward pass takes it while it has the
    # logits. In fp16 it needs the loss scale to stay in range, so it waits for the backward pass.
    early = divisor is not None and torch.is_grad_enabled() and weight.dtype != torch.float16
    return _ChunkedLoss.apply(hidden, weight, bias, target, token_loss, divisor, early)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype to which autocast now casts on this device. It is None if autocast is off."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def autocast_to(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Restore a state that `autocast_dtype` returned."""
    if dtype == autocast_dtype(device):
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        token_loss: TokenLoss,
        divisor: Tensor | None,
        early: bool,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, target)
        ctx.token_loss = token_loss
        needed = [early and needs for needs in ctx.needs_input_grad[:3]]
        losses, grads = _run(hidden, weight, bias, target, token_loss, needed, hidden.new_ones(()))
        ctx.grads = grads if early else None
        ctx.factor = 1.0
        if divisor is None:
            return losses
        # If every label is ignored, torch's mean is a NaN and its gradient is zero.
        ctx.factor = torch.where(divisor == 0, 0.0, 1 / divisor)
        return (losses.sum(dtype=divisor.dtype) / divisor).to(losses.dtype)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise InputError(
                "layerwise takes the loss in chunks, which gives no second derivative. "
                "Leave out create_graph=True, or train without layerwise."
            )
        scale = grad_loss * ctx.factor
        # The early gradients serve once. A second pass through a retained graph takes new ones.
        grads, ctx.grads = ctx.grads, None
        if grads is None:
            hidden, weight, bias, target = ctx.saved_tensors
            needed = ctx.needs_input_grad[:3]
            _, grads = _run(hidden, weight, bias, target, ctx.token_loss, needed, scale)
        else:
            # A GPU would round a factor without dimensions to the 16 bits of the gradient.
            scale = scale if scale.is_cpu else scale.reshape(1)
            grads = [grad if grad is None else grad.mul_(scale) for grad in grads]
        return *grads, None, None, None, None


def _run(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    token_loss: TokenLoss,
    needed: Sequence[bool],
    grad_losses: Tensor,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss, and the `needed` ones of the gradients of hidden, weight and bias."""
    grad_hidden = hidden.new_empty(hidden.shape) if needed[0] else None
    grad_weight = torch.zeros_like(weight) if needed[1] else None
    at_least_fp32 = torch.promote_types(weight.dtype, torch.float32)
    grad_bias = weight.new_zeros(len(weight), dtype=at_least_fp32) if needed[2] else None
    grad_losses = grad_losses.expand(len(hidden))
    tokens = max(CHUNK_TOKENS, ceil_div(len(hidden), MAX_CHUNKS) if needed[1] else 0)
    softmax_tokens = max(1, SOFTMAX_ELEMENTS // len(weight))
    losses = []
    with autocast_to(hidden.device, None):
        for start in range(0, len(hidden), tokens):
            rows = slice(start, start + tokens)
            chunk = functional.linear(hidden[rows], weight, bias)
            parts = [x.split(softmax_tokens) for x in (chunk, target[rows], grad_losses[rows])]
            for part in zip(*parts, strict=True):
                if any(needed):
                    losses.append(_replace_by_gradient(token_loss, *part))
                else:
                    losses.append(token_loss(*part[:2]))
            if grad_hidden is not None:
                torch.mm(chunk, weight, out=grad_hidden[rows])
            if grad_weight is not None:
                grad_weight.addmm_(chunk.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += chunk.sum(0)
            del chunk, parts, part  # The next chunk takes their memory.
    return torch.cat(losses), [grad_hidden, grad_weight, grad_bias]


def _replace_by_gradient(
    token_loss: TokenLoss, logits: Tensor, target: Tensor, grad_losses: Tensor
) -> Tensor:
    """Return the losses, and overwrite the logits with their gradient."""
    leaf = logits.detach().requires_grad_()
    # These hooks hide the small graph from the caller's, which may be those of a checkpoint.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        losses = token_loss(leaf, target)
    logits.copy_(torch.autograd.grad(losses, leaf, grad_losses.to(losses.dtype))[0])
    return losses.detach()
