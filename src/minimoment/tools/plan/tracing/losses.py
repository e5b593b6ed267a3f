"""Stand-ins for the trainers' output heads and losses, which `MicroBatch` runs.

Each allocates what the real code does. A fake tensor has no values, so only the sizes and the
lifetimes of the tensors matter. That is why some results are unused, or only kept in a variable.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from minimoment.core.integers import ceil_div
from minimoment.tools.plan.job import PassSpec

#: The shape of one of TRL's tiles of logits.
_TILE_TOKENS = 4096
TILE_VOCABULARY = 32768
#: Without Triton, TRL reduces a tile with whole-tensor operators. Their temporaries take this many
#: bytes for each logit: four float32 tensors and two masks forward, and seven and one backward.
_CPU_FORWARD_BYTES = 18
_CPU_BACKWARD_BYTES = 29


def install_loss(model: Any, spec: PassSpec, remote_type: str | None = None) -> None:
    """Replace the model's output head and loss function by stand-ins for those of the run.

    `remote_type` is that of a model with code of its own, which a built-in one stands for.
    """
    head = model.get_output_embeddings()
    if spec.logits == "tiled" and head is not None:
        on_cpu = spec.device == "cpu"
        head.forward = lambda hidden: _TrlTiledHead.apply(hidden, head.weight, on_cpu)
        model.loss_function = lambda logits, *args, **kwargs: logits.sum()
    elif spec.logits.startswith("chunked") and head is not None:
        by_copy = spec.logits == "chunked_by_copy"

        def chunked_loss(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            return _LigerChunkedLoss.apply(logits, head.weight, by_copy)

        # The head does nothing, so the loss gets the hidden states as its `logits`.
        head.forward = lambda hidden: hidden.view_as(hidden)
        model.loss_function = chunked_loss
    elif spec.logits_dtype != "float32" and (spec.logits_dtype or remote_type == "qwen"):
        model.loss_function = cross_entropy_without_upcast


class _LigerChunkedLoss(torch.autograd.Function):
    """Liger's loss: logits for a few tokens at a time, and both gradients in the forward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, by_copy: bool) -> Tensor:
        vocabulary, width = weight.shape
        chunks = ceil_div(vocabulary, width)
        tokens_per_chunk = ceil_div(hidden.numel(), width * chunks)
        rows = 1 << (tokens_per_chunk - 1).bit_length()  # the next power of two
        trainable = weight.requires_grad
        ctx.gradients = torch.empty_like(hidden), torch.empty_like(weight) if trainable else None
        logits = hidden.new_empty(rows, width) @ weight.T
        if trainable and (by_copy or logits.dtype == torch.float32):
            (logits.T @ hidden.new_empty(rows, width)).float()  # one chunk's gradient of the head
        return hidden.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden_gradient, weight_gradient = ctx.gradients
        del ctx.gradients
        return hidden_gradient, weight_gradient, None


class _TrlTiledHead(torch.autograd.Function):
    """TRL's fused head: one tile of logits at a time, recomputed for float32 gradients."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, on_cpu: bool) -> Tensor:
        autocast = torch.is_autocast_enabled("cpu")
        ctx.dtype = torch.get_autocast_dtype("cpu") if autocast else hidden.dtype
        ctx.on_cpu = on_cpu
        saved_hidden = hidden.clone()
        ctx.save_for_backward(saved_hidden, weight)
        _TrlTiledHead.allocate_tile(ctx, saved_hidden, weight, _CPU_FORWARD_BYTES)
        return hidden.new_empty(*hidden.shape[:-1], 1, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden, weight = inputs = ctx.saved_tensors
        float32_gradients = [
            torch.empty_like(tensor, dtype=torch.float32) if needed else None
            for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        _tile = _TrlTiledHead.allocate_tile(ctx, hidden, weight, _CPU_BACKWARD_BYTES)
        gradients = [
            None if total is None else total.to(tensor.dtype)
            for total, tensor in zip(float32_gradients, inputs, strict=True)
        ]
        return *gradients, None

    @staticmethod
    def allocate_tile(ctx: Any, hidden: Tensor, weight: Tensor, cpu_bytes: int) -> list[Tensor]:
        """One tile of logits, and its two inputs in the compute dtype."""
        rows = hidden.flatten(0, -2)[:_TILE_TOKENS]
        weight_rows = weight[:TILE_VOCABULARY]
        tile = [
            rows.new_empty(len(rows), TILE_VOCABULARY, dtype=ctx.dtype),
            rows.to(ctx.dtype),
            weight_rows.to(ctx.dtype),
        ]
        if ctx.on_cpu:
            rows.new_empty(cpu_bytes, len(rows), len(weight_rows), dtype=torch.uint8)
        return tile


def cross_entropy_without_upcast(
    logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Cross-entropy of logits that the model has not cast up. Autocast may still do so."""
    shifted = logits[..., :-1, :].contiguous().flatten(0, -2)
    return functional.cross_entropy(shifted, labels[..., 1:].flatten())


def whole_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """The sum of the labels' log-probabilities from one softmax, as in LLaMA-Factory."""
    return logits.log_softmax(-1).gather(-1, labels).sum()


def selective_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """The same sum, a sequence at a time, as in TRL before its tiles, ms-swift and axolotl."""
    if logits.dtype == torch.float32:
        return logits.gather(-1, labels).sum() - sum(row.logsumexp(-1).sum() for row in logits)
    return torch.stack(list(map(whole_log_probs, logits, labels))).sum()
