"""A model as it will train, without weights, and with one layer standing for all that are alike."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import torch
import transformers
from torch import nn

from minimoment.core.roles import Role
from minimoment.tools.hf.models import build_on_meta, nearest_config
from minimoment.tools.plan.job import PassSpec
from minimoment.tools.plan.substitutes import QuantizedLinear, flash_attention
from minimoment.tools.plan.tensor_parallel import split
from minimoment.tools.plan.trained import choose_trained, linear_layers
from minimoment.torch.roles.partition import named_roles

_FLASH = "minimoment_fused"

_LIFTED_BY_AXOLOTL = ("embed_tokens", "lm_head", "norm", ".gate.")


@dataclass(frozen=True, eq=False)
class Weight:
    """One parameter of the whole model.

    Attributes:
        dtype: As the forward pass sees it.
        layer: Its place in the stack of layers, if it has one.
    """

    name: str
    role: Role
    dtype: str
    trains: bool
    quantized: bool
    layer: int | None = None

    @cached_property
    def numel(self) -> int:
        return prod(self.role.shape)


class Skipped(nn.Module):
    """Takes the place of a layer that another stands for, and repeats the last real result."""

    def __init__(self, original: nn.Module, relay: list[Any], ends_run: bool) -> None:
        super().__init__()
        plain = (bool, int, float, str)  # Models ask their layers for such things as their type.
        vars(self).update({k: v for k, v in vars(original).items() if isinstance(v, plain)})
        self.relay, self.ends_run = relay, ends_run

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.relay.pop() if self.ends_run else self.relay[0]


@dataclass(frozen=True)
class Skeleton:
    """A model on the meta device.

    Attributes:
        stack: The name of the list of layers.
        doubles: For each layer of that list, the one that is traced for it.
    """

    model: Any
    stack: str
    doubles: tuple[int, ...]

    def layer_of(self, name: str) -> int | None:
        inside = self.doubles and name.startswith(f"{self.stack}.")
        return int(name[len(self.stack) + 1 :].partition(".")[0]) if inside else None

    def whole_layer(self, name: str) -> int | None:
        """The number of the layer that this module is, not one that it lies in."""
        return self.layer_of(name) if name.rpartition(".")[0] == self.stack else None

    def moved(self, name: str, layer: int) -> str:
        """The name of the same thing in another layer."""
        if self.layer_of(name) is None:
            return name
        _, dot, rest = name[len(self.stack) + 1 :].partition(".")
        return f"{self.stack}.{layer}{dot}{rest}"

    def weights(self) -> list[Weight]:
        """Every parameter, those of the skipped layers too, in the model's order."""
        roles = named_roles(self.model)
        packed = {id(m.weight) for m in self.model.modules() if isinstance(m, QuantizedLinear)}
        before: list[Weight] = []
        after: list[Weight] = []
        layers: dict[int, list[Weight]] = {}
        for name, tensor in self.model.named_parameters():
            dtype = str(tensor.dtype).removeprefix("torch.")
            weight = Weight(name, roles[name], dtype, tensor.requires_grad, id(tensor) in packed)
            if (layer := self.layer_of(name)) is not None:
                layers.setdefault(layer, []).append(weight)
            else:
                (after if layers else before).append(weight)
        inside = [
            replace(weight, name=self.moved(weight.name, layer), layer=layer)
            for layer, double in enumerate(self.doubles)
            for weight in layers.get(double, ())
        ]
        return before + inside + after


def build_skeleton(spec: PassSpec, *, every_layer: bool = False) -> Skeleton:
    model, stack, doubles = copy.deepcopy(_thinned(spec.model, every_layer, spec.trainable_layers))
    skeleton = Skeleton(model.train(), stack, doubles)
    if doubles:
        _link(model.get_submodule(stack), doubles)
    if spec.tensor_parallel > 1:
        split(model, spec.tensor_parallel)
    head = model.get_output_embeddings()
    if spec.objective == "reward" and spec.logits != "whole" and head is not None:
        model.set_output_embeddings(nn.Linear(head.in_features, 1, bias=False, device="meta"))
    if spec.quantization_bit:
        for module in linear_layers(model).values():
            if type(module) is nn.Linear:
                module.__class__ = QuantizedLinear
    chosen = _trainable(len(doubles), spec.trainable_layers)
    choose_trained(
        model, spec, lambda name: not spec.trainable_layers or skeleton.layer_of(name) in chosen
    )
    for name, tensor in model.named_parameters():
        if tensor.is_floating_point():
            dtype = spec.trained_dtype if tensor.requires_grad else spec.frozen_dtype
            if spec.fp32_embeddings and any(part in name for part in _LIFTED_BY_AXOLOTL):
                dtype = "float32"
            tensor.data = tensor.data.to(getattr(torch, dtype))
    _choose_attention(model, spec)
    return skeleton


def _trainable(layers: int, count: int) -> range:
    """The last `count` layers, or the first if it is negative. 0 is all."""
    return range(layers)[-count:] if count >= 0 else range(layers)[:-count]


@lru_cache(maxsize=8)
def _thinned(name: str, every_layer: bool, trainable: int) -> tuple[Any, str, tuple[int, ...]]:
    """The model with its first layer, its last, and one of each kind between them."""
    config = copy.deepcopy(nearest_config(name)[0])
    model = build_on_meta(config)
    lists = [pair for pair in model.named_modules() if isinstance(pair[1], nn.ModuleList)]
    if not lists:
        return model, "", ()
    stack, layers = max(lists, key=lambda pair: sum(p.numel() for p in pair[1].parameters()))
    types = getattr(config.get_text_config(), "layer_types", None) or ()
    first: dict[object, int] = {}
    doubles, chosen = [], _trainable(len(layers), trainable)
    for index, layer in enumerate(layers):
        shapes = tuple((key, tensor.shape) for key, tensor in layer.named_parameters())
        alone = every_layer or index in (0, chosen.start, len(layers) - 1)
        kind = index if alone else (type(layer), shapes, index in chosen, *types[index : index + 1])
        doubles.append(first.setdefault(kind, index))
    for index, double in enumerate(doubles):
        if double != index:
            layers[index] = Skipped(layers[index], [], doubles[index + 1] == index + 1)
    return model, stack, tuple(doubles)


def _link(layers: Any, doubles: tuple[int, ...]) -> None:
    """Hand each real layer's result to the skipped ones after it."""
    relay: list[Any] = []

    def hand_on(module: nn.Module, args: Any, result: Any) -> None:
        if torch._C._current_graph_task_id() < 0:  # not while a checkpoint is recomputed
            relay.append(result)

    for index, double in enumerate(doubles):
        if double != index:
            layers[index].relay = relay
            if doubles[index - 1] == index - 1:
                layers[index - 1].register_forward_hook(hand_on)


def _choose_attention(model: Any, spec: PassSpec) -> None:
    """A model that has no fused attention keeps the eager one, as it does in transformers."""
    if spec.attn_implementation == "eager":
        model.config._attn_implementation = "eager"
    elif spec.attn_implementation == "flash" and model._supports_attention_backend:
        transformers.AttentionInterface.register(_FLASH, flash_attention)
        model.config._attn_implementation = _FLASH
