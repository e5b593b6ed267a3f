"""Finds a model's blocks: the repeated layers that are recomputed and stepped one at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

from minimoment.torch.layerwise.errors import layerwise_error

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_TABLES = (nn.Embedding, nn.EmbeddingBag)


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks by name, in the model's order. No block lies inside another.

    They are transformers' checkpointing layers, and the members of any other `nn.ModuleList` or
    the repeated members of an `nn.Sequential`. Single layers, such as `nn.Linear`, count only in a
    model that has nothing larger.
    """
    found = dict.fromkeys(_blocks_below(model))
    larger = [block for block in found if any(True for _ in block.children())]
    chosen = set(larger or found)
    return {name: module for name, module in model.named_modules() if module in chosen}


def require_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """`find_blocks`, which refuses a model that has none."""
    if blocks := find_blocks(model):
        return blocks
    raise layerwise_error(
        f"{type(model).__name__}, which has no blocks to checkpoint",
        "Put its repeated layers into an nn.ModuleList",
    )


def _blocks_below(module: nn.Module) -> Iterator[nn.Module]:
    repeats = Counter(map(type, module.children()))
    for child in module.children():
        listed = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential) and repeats[type(child)] > 1
        )
        if _is_transformers_layer(child) or (listed and _can_be_block(child)):
            yield child
        else:
            yield from _blocks_below(child)


def _can_be_block(module: nn.Module) -> bool:
    return (
        not isinstance(module, _CONTAINERS + _TABLES)
        and any(True for _ in module.parameters())
        and not any(map(_is_transformers_layer, module.modules()))
    )


def _is_transformers_layer(module: nn.Module) -> bool:
    return inherits(module, "GradientCheckpointingLayer")


def transformers_layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The checkpointing layers of transformers that this module itself calls."""
    for child in module.children():
        if isinstance(child, _CONTAINERS):
            yield from transformers_layers_of(child)
        elif _is_transformers_layer(child):
            yield child


def inherits(value: object, class_name: str) -> bool:
    """`isinstance`, for a class of a library that need not be installed."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def modules_around(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules whose forward pass may call a block: the model, and all between it and them."""
    blocks = set(blocks)
    return [
        module
        for module in model.modules()
        if not (module in blocks or isinstance(module, _CONTAINERS))
        and not blocks.isdisjoint(module.modules())
    ]
