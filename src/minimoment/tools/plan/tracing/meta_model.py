"""Builds the model that is traced: on the meta device, set up as it will train, and shortened.

Tracing every layer of a large model is slow, and most layers allocate the same. So only one layer
of each kind is kept, and the others are replaced by `SkippedLayer`. `trace` later repeats the
events of each traced layer for the layers that it represents.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from minimoment.core.roles import Role
from minimoment.tools.hf.models import build_on_meta, nearest_config
from minimoment.tools.plan.job import PassSpec
from minimoment.tools.plan.tracing.gpu_ops import QuantizedLinear, flash_attention
from minimoment.tools.plan.tracing.tensor_parallel import shrink_to_one_rank
from minimoment.tools.plan.tracing.trainable import linear_layers, set_trainable
from minimoment.torch.layerwise.blocks import inherits
from minimoment.torch.layerwise.logits import find_heads
from minimoment.torch.roles.preview import named_roles

#: The name under which `flash_attention` is registered with transformers.
_FLASH_ATTENTION_NAME = "minimoment_fused"
#: Parts of the names of the weights that axolotl casts to float32.
_AXOLOTL_FP32_NAMES = ("embed_tokens", "lm_head", "norm", ".gate.")


@dataclass(frozen=True, eq=False)
class Weight:
    """One parameter of the full model.

    Attributes:
        dtype: The dtype in the forward pass. The engine may store the weight in another.
        layer: The index of its layer, or None for a weight outside the layers.
    """

    name: str
    role: Role
    dtype: str
    trainable: bool
    quantized: bool
    layer: int | None = None

    @cached_property
    def numel(self) -> int:
        return prod(self.role.shape)


class SkippedLayer(nn.Module):
    """Replaces a layer that is not traced. It returns the output of the last traced layer.

    Attributes:
        outputs: A list that all skipped layers share, into which a traced layer puts its output.
        last_in_a_row: Whether a traced layer comes next. If so, this layer removes the output from
            the list, so that the list does not keep it alive.
    """

    def __init__(self, original: nn.Module, *, last_in_a_row: bool) -> None:
        super().__init__()
        # Models read plain attributes of their layers, such as the type of attention.
        for name, value in vars(original).items():
            if isinstance(value, bool | int | float | str):
                vars(self)[name] = value
        self.outputs: list[Any] = []
        self.last_in_a_row = last_in_a_row

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.outputs.pop() if self.last_in_a_row else self.outputs[0]


@dataclass(frozen=True)
class MetaModel:
    """A shortened model on the meta device.

    Attributes:
        layers_name: The name of the `ModuleList` of layers, such as "model.layers".
        representatives: For each layer, the index of the traced layer that represents it. For five
            equal layers it is (0, 1, 1, 1, 4).
    """

    model: Any
    layers_name: str
    representatives: tuple[int, ...]

    def layer_containing(self, name: str) -> int | None:
        """The index of the layer that a module or weight belongs to, if any."""
        prefix = f"{self.layers_name}."
        if not self.representatives or not name.startswith(prefix):
            return None
        index, _, _ = name.removeprefix(prefix).partition(".")
        return int(index)

    def layer_index(self, name: str) -> int | None:
        """The index of a module that is itself a layer. None for any other module."""
        parent, _, _ = name.rpartition(".")
        return self.layer_containing(name) if parent == self.layers_name else None

    def name_in_layer(self, name: str, layer: int) -> str:
        """The name of the same module or weight in another layer. Other names are unchanged."""
        if self.layer_containing(name) is None:
            return name
        _, dot, rest = name.removeprefix(f"{self.layers_name}.").partition(".")
        return f"{self.layers_name}.{layer}{dot}{rest}"

    def layers_represented_by(self) -> dict[int, list[int]]:
        """The layers that each traced layer represents, itself included."""
        layers: dict[int, list[int]] = {}
        for layer, traced in enumerate(self.representatives):
            layers.setdefault(traced, []).append(layer)
        return layers

    def weights(self) -> list[Weight]:
        """Every parameter, also those of the skipped layers, in the model's order."""
        roles = named_roles(self.model)
        quantized = {id(m.weight) for m in self.model.modules() if isinstance(m, QuantizedLinear)}
        before_layers: list[Weight] = []
        after_layers: list[Weight] = []
        by_traced_layer: dict[int, list[Weight]] = {}
        for name, tensor in self.model.named_parameters():
            weight = Weight(
                name=name,
                role=roles[name],
                dtype=str(tensor.dtype).removeprefix("torch."),
                trainable=tensor.requires_grad,
                quantized=id(tensor) in quantized,
            )
            layer = self.layer_containing(name)
            if layer is not None:
                by_traced_layer.setdefault(layer, []).append(weight)
            elif by_traced_layer:
                after_layers.append(weight)
            else:
                before_layers.append(weight)
        in_layers = [
            replace(weight, name=self.name_in_layer(weight.name, layer), layer=layer)
            for layer, traced in enumerate(self.representatives)
            for weight in by_traced_layer.get(traced, ())
        ]
        return before_layers + in_layers + after_layers


def build_meta_model(spec: PassSpec, *, every_layer: bool = False) -> MetaModel:
    """The model as `spec` trains it. With `every_layer`, no layer is skipped."""
    meta = copy.deepcopy(_shortened_model(spec.model, spec.trainable_layers, every_layer))
    model = meta.model.train()
    connect_skipped_layers(meta)
    if spec.tensor_parallel > 1:
        shrink_to_one_rank(model, spec.tensor_parallel)
    head = model.get_output_embeddings()
    if spec.objective == "reward" and spec.logits != "whole" and head is not None:
        model.set_output_embeddings(nn.Linear(head.in_features, 1, bias=False, device="meta"))
    if spec.quantization_bit:
        for module in linear_layers(model).values():
            if type(module) is nn.Linear:
                module.__class__ = QuantizedLinear
    trainable_layers = _trainable_layers(len(meta.representatives), spec.trainable_layers)

    def in_trainable_layer(name: str) -> bool:
        return not spec.trainable_layers or meta.layer_containing(name) in trainable_layers

    set_trainable(model, spec, in_trainable_layer)
    set_dtypes(model, spec)
    set_attention(model, spec.attn_implementation)
    return meta


def unsplit_weights(spec: PassSpec) -> tuple[Weight, ...]:
    """The weights with the shapes that they have before tensor parallelism splits them."""
    return tuple(build_meta_model(replace(spec, tensor_parallel=1)).weights())


def _trainable_layers(layer_count: int, count: int) -> range:
    """The last `count` layers, or the first if it is negative. 0 is all."""
    layers = range(layer_count)
    return layers[-count:] if count >= 0 else layers[:-count]


@lru_cache(maxsize=8)
def _shortened_model(name: str, trainable_layers: int, every_layer: bool) -> MetaModel:
    config, _ = nearest_config(name)
    return shorten(build_on_meta(copy.deepcopy(config)), trainable_layers, every_layer=every_layer)


def shorten(model: nn.Module, trainable_layers: int = 0, *, every_layer: bool) -> MetaModel:
    """Leave a model its first, its last and its first trainable layer, and one of each kind."""
    lists = {key: m for key, m in model.named_modules() if isinstance(m, nn.ModuleList) and key}
    if not lists:
        return MetaModel(model, layers_name="", representatives=())
    layers_name = max(lists, key=lambda key: sum(p.numel() for p in lists[key].parameters()))
    layers = lists[layers_name]

    config = config_of(model)
    layer_types = getattr(config and config.get_text_config(), "layer_types", None) or ()
    trainable = _trainable_layers(len(layers), trainable_layers)
    first_of_kind: dict[object, int] = {}
    representatives = []
    for index, layer in enumerate(layers):
        if every_layer or index in (0, trainable.start, len(layers) - 1):
            representatives.append(index)
            continue
        weights = tuple((k, w.shape, w.dtype, w.requires_grad) for k, w in layer.named_parameters())
        layer_type = layer_types[index] if index < len(layer_types) else None
        checkpoints = getattr(layer, "gradient_checkpointing", False)
        kind = (type(layer), weights, index in trainable, layer_type, checkpoints)
        representatives.append(first_of_kind.setdefault(kind, index))

    for index, traced in enumerate(representatives):
        if traced != index:
            next_is_traced = representatives[index + 1] == index + 1
            layers[index] = SkippedLayer(layers[index], last_in_a_row=next_is_traced)
    return MetaModel(model, layers_name, tuple(representatives))


def connect_skipped_layers(meta: MetaModel) -> None:
    """Make each traced layer hand its output to the skipped layers that follow it."""
    if not meta.representatives:
        return
    outputs: list[Any] = []

    def save_output(module: nn.Module, args: Any, output: Any) -> None:
        recomputing_a_checkpoint = torch._C._current_graph_task_id() >= 0
        if not recomputing_a_checkpoint:
            outputs.append(output)

    for previous, layer in pairwise(meta.model.get_submodule(meta.layers_name)):
        if isinstance(layer, SkippedLayer):
            layer.outputs = outputs
            if not isinstance(previous, SkippedLayer):
                previous.register_forward_hook(save_output)


def set_dtypes(model: Any, spec: PassSpec) -> None:
    for name, tensor in model.named_parameters():
        if tensor.is_floating_point():
            dtype = spec.trained_dtype if tensor.requires_grad else spec.frozen_dtype
            if spec.fp32_embeddings and any(part in name for part in _AXOLOTL_FP32_NAMES):
                dtype = "float32"
            tensor.data = tensor.data.to(getattr(torch, dtype))


def set_attention(model: nn.Module, implementation: str) -> None:
    """A model that has no fused attention keeps the eager one, as it does in transformers."""
    transformers.AttentionInterface.register(_FLASH_ATTENTION_NAME, flash_attention)
    for part in pretrained_parts(model):
        if implementation == "flash" and part._supports_attention_backend:
            part.config._attn_implementation = _FLASH_ATTENTION_NAME
        elif implementation == "eager":
            part.config._attn_implementation = "eager"
        elif "flash" in str(part.config._attn_implementation):
            part.config._attn_implementation = "sdpa"


def attention_of(model: nn.Module) -> str:
    """The language model's attention, as a value of `attn_implementation`."""
    parts = pretrained_parts(model)
    with_head = [part for part in parts if part.get_output_embeddings() is not None]
    config = next((part.config for part in (*with_head[-1:], *parts)), None)
    name = str(config and config.get_text_config()._attn_implementation)
    return "flash" if "flash" in name else "eager" if name == "eager" else "sdpa"


def pretrained_parts(model: nn.Module) -> list[Any]:
    """The models of transformers inside this one, the outermost first."""
    return [each for each in model.modules() if inherits(each, "PreTrainedModel")]


def config_of(model: nn.Module) -> Any:
    return next((part.config for part in pretrained_parts(model)), None)


def output_head(model: nn.Module) -> Any:
    """The layer that gives the logits, or None."""
    heads = (part.get_output_embeddings() for part in pretrained_parts(model))
    return next(heads, None) or next(iter(find_heads(model)), None)


def replace_tensors(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer by what `make` gives for it. Tied weights stay tied."""
    new: dict[Tensor, Any] = {}
    for module in model.modules():
        tables: tuple[Any, ...] = (module._parameters, module._buffers)
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and tensor not in new:
                    new[tensor] = make(tensor)
                    if isinstance(tensor, nn.Parameter):
                        new[tensor] = nn.Parameter(new[tensor], tensor.requires_grad)
                table[name] = new.get(tensor)
