"""Code that allocates what each trainer's way from hidden states to a loss does.

Only the sizes and the lifetimes of the results matter: a fake tensor has no values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from minimoment.tools.hf.models import nearest_config
from minimoment.tools.plan.job import PassSpec

#: The tokens and the part of the vocabulary in one of TRL's tiles of logits.
TILE = 4096, 32768
#: Without Triton, TRL folds a tile with whole-tensor operators. They keep this many bytes for each
#: logit: four float32 tensors and two masks on the way forward, and seven and one on the way back.
_FOLDING, _UNFOLDING = 18, 29


def install(model: Any, spec: PassSpec) -> None:
    """Give a model the head and the loss that the run has."""
    head, remote = model.get_output_embeddings(), nearest_config(spec.model)[1]
    if spec.logits == "tiled" and head is not None:
        head.forward = lambda hidden: _Tiled.apply(hidden, head.weight, spec.device == "cpu")
        model.loss_function = lambda logits, *args, **kwargs: logits.sum()
    elif spec.logits.startswith("chunked") and head is not None:
        head.forward = lambda hidden: hidden.view_as(hidden)
        by_copy = spec.logits == "chunked_by_copy"
        model.loss_function = lambda logits, *a, **k: _Chunked.apply(logits, head.weight, by_copy)
    elif spec.logits_dtype != "float32" and (spec.logits_dtype or remote == "qwen"):
        model.loss_function = narrow_loss


class _Chunked(torch.autograd.Function):
    """Liger's loss: logits for a few tokens at a time, and both gradients in the forward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, by_copy: bool) -> Tensor:
        vocabulary, width = weight.shape
        chunks = -(-vocabulary // width)
        rows = 1 << (-(-hidden.numel() // width // chunks) - 1).bit_length()
        trains = weight.requires_grad
        ctx.gradients = torch.empty_like(hidden), torch.empty_like(weight) if trains else None
        logits = hidden.new_empty(rows, width) @ weight.T
        if trains and (by_copy or logits.dtype == torch.float32):
            (logits.T @ hidden.new_empty(rows, width)).float()
        return hidden.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return *vars(ctx).pop("gradients"), None


class _Tiled(torch.autograd.Function):
    """TRL's fused head: one tile of logits at a time, made again for gradients in float32."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, on_cpu: bool) -> Tensor:
        casts = torch.is_autocast_enabled("cpu")
        ctx.dtype = torch.get_autocast_dtype("cpu") if casts else hidden.dtype
        ctx.on_cpu, scored = on_cpu, hidden.clone()
        ctx.save_for_backward(scored, weight)
        _Tiled.make_tile(ctx, scored, weight, _FOLDING)
        return hidden.new_empty(*hidden.shape[:-1], 1, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden, weight = inputs = ctx.saved_tensors
        sums = [
            torch.empty_like(tensor, dtype=torch.float32) if wanted else None
            for tensor, wanted in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        _tile = _Tiled.make_tile(ctx, hidden, weight, _UNFOLDING)
        cast = (s if s is None else s.to(t.dtype) for s, t in zip(sums, inputs, strict=True))
        return *cast, None

    @staticmethod
    def make_tile(ctx: Any, hidden: Tensor, weight: Tensor, work: int) -> list[Tensor]:
        rows, part = hidden.flatten(0, -2)[: TILE[0]], weight[: TILE[1]]
        held = [rows.new_empty(len(rows), TILE[1], dtype=ctx.dtype), rows.to(ctx.dtype)]
        held.append(part.to(ctx.dtype))
        if ctx.on_cpu:
            rows.new_empty(work, len(rows), len(part), dtype=torch.uint8)
        return held


def narrow_loss(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Cross-entropy of logits that the model has not cast up. Autocast may still do so."""
    shifted = logits[..., :-1, :].contiguous().flatten(0, -2)
    return functional.cross_entropy(shifted, labels[..., 1:].flatten())


def whole_scores(logits: Tensor, labels: Tensor) -> Tensor:
    """LLaMA-Factory's log-probabilities, from a softmax of the whole batch."""
    return logits.log_softmax(-1).gather(-1, labels).sum()


def selective_scores(logits: Tensor, labels: Tensor) -> Tensor:
    """Those of TRL before its tiles, and so ms-swift's and axolotl's: a sequence at a time."""
    if logits.dtype == torch.float32:
        return logits.gather(-1, labels).sum() - sum(row.logsumexp(-1).sum() for row in logits)
    return torch.stack(list(map(whole_scores, logits, labels))).sum()
