"""Shrinks a model to one rank's part, as transformers' tensor parallelism would split it."""

import re
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError


class _Style(NamedTuple):
    """How a layer is split: the weight's dimension, and which end has the unsplit width, if any."""

    dim: int
    unsplit_end: Literal["input", "output"] | None = None


#: The styles that an architecture's `tp_plan` can name for a module.
_STYLES = {
    "colwise": _Style(dim=0),
    "rowwise": _Style(dim=1),
    "embedding_rowwise": _Style(dim=0),
    "colwise_gather_output": _Style(dim=0, unsplit_end="output"),
    "colwise_rep": _Style(dim=0, unsplit_end="output"),
    "rowwise_split_input": _Style(dim=1, unsplit_end="input"),
    "rowwise_rep": _Style(dim=1, unsplit_end="input"),
}
_REPLICATED_STYLES = re.compile(r"replicate.*|mla_kv_a_proj|local_params")


def shrink_to_one_rank(model: Any, ranks: int) -> None:
    """Shrink the weights of a model on the meta device to one rank's."""
    name, config = type(model).__name__, model.config.get_text_config()
    if not config.base_model_tp_plan:
        raise InputError(f"transformers has no tensor parallelism for {name}. Run without it.")
    styles = model._tp_plan
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % ranks:
        raise InputError(
            f"{name} has {heads} key and value heads, which {ranks} ranks cannot share equally. "
            f"Give tensor_parallel a number that divides {heads}."
        )
    already_split: set[int] = set()
    for path, module in model.named_modules():
        style = styles.get(re.sub(r"\.\d+(?=\.|$)", ".*", path), "replicate")
        if _REPLICATED_STYLES.fullmatch(style):
            continue
        if style not in _STYLES:
            raise InputError(f"A plan cannot count {name}'s tensor-parallel style {style!r}.")
        dim, unsplit_end = _STYLES[style]
        for tensor in module.parameters(recurse=False):
            if id(tensor) not in already_split and dim < tensor.dim():  # Tied weights split once.
                already_split.add(id(tensor))
                tensor.data = tensor.data.chunk(ranks, dim)[0].clone()
        if isinstance(module, nn.Linear):
            _adapt_linear(module, unsplit_end)
        else:
            module.forward = partial(_split_embedding_forward, module)


def _adapt_linear(module: nn.Linear, unsplit_end: str | None) -> None:
    """Update a split layer's sizes, and gather its output or split its input if its style does."""
    rows, columns = module.weight.shape
    if unsplit_end == "output":
        width = module.out_features
        module.register_forward_hook(lambda _, args, part: _GatherOrSplit.apply(part, width))
    else:
        module.out_features = rows
    if unsplit_end == "input":
        module.register_forward_pre_hook(lambda _, args: _GatherOrSplit.apply(args[0], columns))
    module.in_features = columns


def _split_embedding_forward(module: nn.Embedding, tokens: Tensor) -> Tensor:
    return _SplitEmbedding.apply(tokens, module.weight, module.num_embeddings)


class _SplitEmbedding(torch.autograd.Function):
    """An embedding that is split by rows. DTensor allocates its gradient for all the rows."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, rows: int) -> Tensor:
        ctx.rows = rows
        ctx.local_rows = len(weight)
        return weight.new_empty(*tokens.shape, weight.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient.new_empty(ctx.rows, gradient.shape[-1])[: ctx.local_rows], None


class _GatherOrSplit(torch.autograd.Function):
    """Changes a tensor's width: an all-gather through a buffer, or a copy of this rank's part."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, width: int) -> Tensor:
        ctx.width = tensor.shape[-1]
        shape = (*tensor.shape[:-1], width)
        _buffer = tensor.new_empty(shape) if width > ctx.width else None
        return tensor.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _GatherOrSplit.forward(ctx, gradient, ctx.width), None
