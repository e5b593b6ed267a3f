"""One rank's part of a model that transformers has split by the `tp_plan` of its architecture."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError

#: For each style: the dimension of the weight that is split, and which end of the layer is whole.
_STYLES = {
    "colwise": (0, ""),
    "rowwise": (1, ""),
    "embedding_rowwise": (0, ""),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), (0, "output")),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), (1, "input")),
}
_LEFT_WHOLE = re.compile(r"replicate.*|mla_kv_a_proj|local_params")


def split(model: Any, ranks: int) -> None:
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
    done: set[int] = set()
    for path, module in model.named_modules():
        style = styles.get(re.sub(r"\.\d+(?=\.|$)", ".*", path), "replicate")
        if _LEFT_WHOLE.fullmatch(style):
            continue
        if style not in _STYLES:
            raise InputError(f"A plan cannot count {name}'s tensor-parallel style {style!r}.")
        dim, whole = _STYLES[style]
        for tensor in module.parameters(recurse=False):
            if id(tensor) not in done and dim < tensor.dim():  # A tied weight is split once.
                done.add(id(tensor))
                tensor.data = tensor.data.chunk(ranks, dim)[0].clone()
        if isinstance(module, nn.Linear):
            _join(module, whole)
        else:
            module.forward = partial(_look_up, module)


def _join(module: nn.Linear, whole: str) -> None:
    rows, columns = module.weight.shape
    if whole == "output":
        width = module.out_features
        module.register_forward_hook(lambda _, args, part: _Resized.apply(part, width))
    else:
        module.out_features = rows
    if whole == "input":
        module.register_forward_pre_hook(lambda _, args: _Resized.apply(args[0], columns))
    module.in_features = columns


def _look_up(module: nn.Embedding, tokens: Tensor) -> Tensor:
    return _SplitEmbedding.apply(tokens, module.weight, module.num_embeddings)


class _SplitEmbedding(torch.autograd.Function):
    """DTensor gives an embedding that is split by rows the gradient of all of them."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, rows: int) -> Tensor:
        ctx.rows, ctx.own = rows, len(weight)
        return weight.new_empty(*tokens.shape, weight.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient.new_empty(ctx.rows, gradient.shape[-1])[: ctx.own], None


class _Resized(torch.autograd.Function):
    """All ranks' columns gathered through a buffer, or this rank's taken out of them."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, width: int) -> Tensor:
        ctx.width = tensor.shape[-1]
        shape = (*tensor.shape[:-1], width)
        _buffer = tensor.new_empty(shape) if width > ctx.width else None
        return tensor.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Resized.forward(ctx, gradient, ctx.width), None
