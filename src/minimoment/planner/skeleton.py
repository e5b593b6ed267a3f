"""A model as it will train, without weights, and with one layer standing for all that are alike."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from minimoment.core.errors import InputError, nearest
from minimoment.core.extras import require
from minimoment.core.roles import Role
from minimoment.hf.models import build_on_meta, nearest_config
from minimoment.planner.job import PassSpec
from minimoment.planner.substitutes import QuantizedLinear, flash_attention
from minimoment.torch.roles.partition import named_roles

_FLASH = "minimoment_fused"
_QKV = ("q_proj", "k_proj", "v_proj")
#: What the layers of remote-code models are called in the architectures that stand in for them.
_RENAMED = {
    **dict.fromkeys(("c_attn", "W_pack", "wqkv", "query_key_value"), _QKV),
    **dict.fromkeys(("wo", "dense"), ("o_proj",)),
    "c_proj": ("o_proj", "down_proj"),
    "w1": ("up_proj",),
    "w2": ("gate_proj",),
    "w3": ("down_proj",),
    "dense_h_to_4h": ("gate_up_proj",),
    "dense_4h_to_h": ("down_proj",),
    "wte": ("embed_tokens",),
}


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
    model, stack, doubles = copy.deepcopy(_thinned(spec.model, every_layer))
    if doubles:
        _link(model.get_submodule(stack), doubles)
    if spec.quantization_bit:
        for module in _linear_layers(model).values():
            if type(module) is nn.Linear:
                module.__class__ = QuantizedLinear
    if spec.lora_rank:
        _add_adapters(model, spec)
    for tensor in model.parameters():
        if tensor.is_floating_point():
            dtype = spec.trained_dtype if tensor.requires_grad else spec.frozen_dtype
            tensor.data = tensor.data.to(getattr(torch, dtype))
    _choose_attention(model, spec)
    return Skeleton(model.train(), stack, doubles)


@lru_cache(maxsize=8)
def _thinned(name: str, every_layer: bool) -> tuple[nn.Module, str, tuple[int, ...]]:
    """The model with its first layer, its last, and one of each kind between them."""
    config = copy.deepcopy(nearest_config(name)[0])
    model = build_on_meta(config)
    lists = [pair for pair in model.named_modules() if isinstance(pair[1], nn.ModuleList)]
    if not lists:
        return model, "", ()
    stack, layers = max(lists, key=lambda pair: sum(p.numel() for p in pair[1].parameters()))
    types = getattr(config.get_text_config(), "layer_types", None) or ()
    first: dict[object, int] = {}
    doubles = []
    for index, layer in enumerate(layers):
        shapes = tuple((key, tensor.shape) for key, tensor in layer.named_parameters())
        alone = every_layer or index in (0, len(layers) - 1)
        kind = index if alone else (type(layer), shapes, *types[index : index + 1])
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


def _linear_layers(model: Any) -> dict[str, nn.Module]:
    """Every linear layer but the output head."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def _add_adapters(model: Any, spec: PassSpec) -> None:
    require("peft", extra="hf")
    import peft

    targets = _known(model, "lora_target", spec.lora_target) or list(_linear_layers(model))
    config = peft.LoraConfig(
        r=spec.lora_rank,
        target_modules=targets,
        lora_dropout=spec.lora_dropout,
        modules_to_save=_known(model, "modules_to_save", spec.modules_to_save) or None,
        init_lora_weights=False,
    )
    try:
        with torch.device("meta"):
            peft.inject_adapter_in_model(config, model)
    except (ValueError, TypeError) as error:
        cause = " ".join(str(error).split())[-300:]
        raise InputError(f"PEFT cannot put adapters on {spec.model}: {cause}") from error


def _known(model: nn.Module, option: str, wanted: tuple[str, ...]) -> list[str]:
    """The module names that the model has. Like PEFT, it takes a list in which some are not."""
    names = [f".{name}" for name, module in model.named_modules() if [*module.parameters(False)]]

    def exists(target: str) -> bool:
        return any(name.endswith(f".{target}") for name in names)

    options = (each for t in wanted for each in ([t] if exists(t) else _RENAMED.get(t, ())))
    found = list(filter(exists, dict.fromkeys(options)))
    if wanted and not found:
        leaves = dict.fromkeys(name.rpartition(".")[2] for name in names)
        raise InputError(
            f"{option} names no layer of the model: {', '.join(wanted)}. "
            f"{nearest(wanted[0], leaves)}"
        )
    return found


def _choose_attention(model: Any, spec: PassSpec) -> None:
    """A model that has no fused attention keeps the eager one, as it does in transformers."""
    if spec.attn_implementation == "eager":
        model.config._attn_implementation = "eager"
    elif spec.attn_implementation == "flash" and model._supports_attention_backend:
        transformers.AttentionInterface.register(_FLASH, flash_attention)
        model.config._attn_implementation = _FLASH
