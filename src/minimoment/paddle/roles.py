"""Each parameter's role, from Paddle's layer tree.

Paddle multiplies `x @ weight`, so a matrix's neurons are its columns unless its layer says
otherwise.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from paddle import Tensor, nn

from minimoment.core import names
from minimoment.core.attention import Owner, number, setting
from minimoment.core.role_reader import LayerPath, NamedLayer, Place, RoleReader
from minimoment.core.roles import (
    Axis,
    Role,
    View,
    by_shape,
    is_flat,
    matrix,
    table,
    transposed_convolution,
    vector,
)
from minimoment.step.parameters import ModelParameter

_MODEL_ZOOS = ("paddlenlp.", "paddleformers.")


class _PaddleOwner(Owner):
    def _layout(self, name: str) -> tuple[str, int] | None:
        """PaddleNLP's `qkv_proj` keeps each key and value head beside its own queries."""
        fuses = any(setting(x, "fuse_attention_qkv") for x in (self.layer, self.config))
        known = fuses or _comes_from(self.layer, _MODEL_ZOOS)
        if name == "qkv_proj" and known and not self._is_family(["CodeGen", "Phi3"]):
            return "qkv", 0
        return super()._layout(name)


class _PaddleReader(RoleReader):
    owner = _PaddleOwner

    def layer_role(self, place: Place) -> Role | None:
        return _layer_role(place)

    def bare_role(self, place: Place, stack: Role | None) -> Role:
        shape, lora = place.shape, re.search(r"(?:^|_)lora_([AB])$", place.attribute)
        if lora and len(shape) in (2, 3):
            return matrix(f"LoRA {lora[1]}", shape, "columns", stacked=len(shape) == 3)
        if role := stack or (not is_flat(shape) and _bare_projection(place)):
            return role
        role = names.loose_role([*place.names, place.attribute], shape)
        if len(shape) == 2 and role.kind in ("matrix", "LoRA A", "LoRA B"):
            return matrix(role.kind, shape, _axis(place.layer))
        return role


def read_parameters(model: nn.Layer) -> dict[int, ModelParameter]:
    """The parameters of a model, by id."""
    uses, found = list(_walk((NamedLayer("", model),))), dict[int, ModelParameter]()
    roles = _PaddleReader().read([place for place, _ in uses])
    for (place, tensor), role in zip(uses, roles, strict=True):
        each = found.setdefault(id(tensor), _parameter(tensor, role))
        each.names.append(".".join([*place.names, place.attribute]))
        if role.kind == "embedding":  # a head that is tied to it may have come first
            each.role = role
    return found


def parameter_without_model(parameter: Tensor) -> ModelParameter:
    return _parameter(parameter, _guessed_role(parameter))


def _parameter(tensor: Tensor, role: Role) -> ModelParameter:
    return ModelParameter(tensor, role, not tensor.stop_gradient, alias=tensor.name)


def _guessed_role(parameter: Tensor) -> Role:
    """The last resort: the shape, and the little that a name such as `linear_0.b_0` says."""
    shape, (layer, _, own) = parameter.shape, parameter.name.partition(".")
    if own.startswith("b_"):
        return vector("bias", shape)
    if len(shape) != 2:
        return by_shape(shape)
    return table(shape) if "embedding" in layer else matrix("matrix", shape, "columns")


def _walk(path: LayerPath) -> Iterator[tuple[Place, Tensor]]:
    for attribute, tensor in path[-1].layer.named_parameters(include_sublayers=False):
        yield Place(path, attribute, tuple(tensor.shape)), tensor
    for name, child in path[-1].layer.named_children():
        if not any(child is step.layer for step in path):
            yield from _walk((*path, NamedLayer(name, child)))


def _comes_from(layer: object, packages: Sequence[str]) -> bool:
    return any(cls.__module__.startswith(tuple(packages)) for cls in type(layer).__mro__)


def _axis(layer: nn.Layer) -> Axis:
    """The layers of `paddle.compat` lie as PyTorch's do, and some others can be told to."""
    flags = (setting(layer, flag) for flag in ("transpose_weight", "transpose_y"))
    turned = any(flag is True for flag in flags) or _comes_from(layer, ["paddle.compat."])
    return "rows" if turned else "columns"


def _layer_role(place: Place) -> Role | None:
    """The role of the weight of a linear layer, a convolution, an embedding or an output head."""
    layer, shape, path = place.layer, place.shape, place.names
    classes, lora = names.class_names(layer), names.lora_kind(path)
    if any(re.fullmatch(r"Conv\dDTranspose", name) for name in classes):
        return transposed_convolution(shape, number(layer, "_groups") or 1)
    if "_ConvNd" in classes:
        return matrix(lora or "convolution", shape)
    if len(shape) != 2:
        return None
    if any(name.endswith("Embedding") for name in classes):
        return table(shape)
    vocabulary, axis = number(place.config, "vocab_size"), _axis(layer)
    is_head = names.is_output_head(path)
    if any("Linear" in name for name in classes):
        outputs = shape[axis == "columns"]
        is_head |= outputs == vocabulary and not any(map(str.isdigit, path))
        return matrix(lora or ("output head" if is_head else "linear"), shape, axis)
    if is_head or any("LMHead" in name for name in classes):
        if shape[0] != shape[1]:
            tokens = vocabulary if vocabulary in shape else max(shape)
            axis = "rows" if shape[0] == tokens else "columns"
        elif _comes_from(layer, ["paddleformers.nn."]):
            axis = "rows"
        return matrix("output head", shape, axis)
    named = names.role_by_path([*path, place.attribute], shape)
    return replace(named, axis=axis) if named.headless else None


def _bare_projection(place: Place) -> Role | None:
    """The role of a projection that attention holds as a parameter, with no layer around it."""
    layer, shape = place.layer, place.shape
    if not (names.is_attention(type(layer).__name__) and names.projection(place.attribute)):
        return None
    if len(shape) == 4 and shape[0] == 3:  # FusedMultiHeadAttention: [3, heads, head, hidden]
        return Role("linear", shape, View(1, prod(shape[:3]), shape[3]))
    return matrix("linear", shape, _axis(layer)) if len(shape) == 2 else None
