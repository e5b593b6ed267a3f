"""Each parameter's role, from Paddle's layer tree.

Paddle multiplies `x @ weight`, so a matrix's neurons are its columns unless its layer says
otherwise.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from paddle import Tensor, nn

from minimoment.core import names
from minimoment.core.attention import Owner, nearest_config, number, setting
from minimoment.core.experts import stack_role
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

#: A weight, and what weight norm and spectral norm rename it to.
_WEIGHT = ("weight", "weight_v", "weight_orig")
_MODEL_ZOOS = ("paddlenlp.", "paddleformers.")


@dataclass
class Listing:
    """A parameter's role, and its names in the model: several if it is tied."""

    role: Role
    names: list[str] = field(default_factory=list)


class _Place(NamedTuple):
    """A parameter, the layers from the root to it, and their names for each other."""

    layers: tuple[nn.Layer, ...]
    path: tuple[str, ...]
    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def config(self) -> object:
        return nearest_config(reversed(self.layers))


class _Owner(Owner):
    def _layout(self, name: str) -> tuple[str, int] | None:
        """PaddleNLP's `qkv_proj` keeps each key and value head beside its own queries."""
        fuses = any(setting(x, "fuse_attention_qkv") for x in (self.layer, self.config))
        known = fuses or _comes_from(self.layer, _MODEL_ZOOS)
        if name == "qkv_proj" and known and not self._is_family(["CodeGen", "Phi3"]):
            return "qkv", 0
        return super()._layout(name)


def read_roles(model: nn.Layer) -> dict[int, Listing]:
    """The listing of each parameter of a model, by the parameter's id."""
    places = list(_walk((model,), ()))
    roles = [_own_role(place) for place in places]
    owners: dict[int, Owner] = {}
    projections = []
    for at, (place, role) in enumerate(zip(places, roles, strict=True)):
        depth = len(place.layers) - (place.path[-1] in _WEIGHT)
        if depth and role.kind in ("linear", "convolution") and role.neuron == 1:
            layer, own, name = place.layers[depth - 1], *("", *place.path)[depth - 1 : depth + 1]
            config = nearest_config(reversed(place.layers[:depth]))
            owner = owners.setdefault(id(layer), _Owner(layer, own, config))
            owner.neurons[name] = role.view.lines(role.axis)
            projections.append((at, owner, name))
    for at, owner, name in projections:
        roles[at] = owner.role(name, roles[at])
    listings: dict[int, Listing] = {}
    for place, role in zip(places, roles, strict=True):
        listing = listings.setdefault(id(place.tensor), Listing(role))
        listing.names.append(".".join(place.path))
        if role.kind == "embedding":  # a head that is tied to it may have come first
            listing.role = role
    return listings


def role_without_model(parameter: Tensor) -> Role:
    """The last resort: the shape, and the little that a name such as `linear_0.b_0` says."""
    shape, (layer, _, own) = parameter.shape, parameter.name.partition(".")
    if own.startswith("b_"):
        return vector("bias", shape)
    if len(shape) != 2:
        return by_shape(shape)
    return table(shape) if "embedding" in layer else matrix("matrix", shape, "columns")


def _walk(layers: tuple[nn.Layer, ...], path: tuple[str, ...]) -> Iterator[_Place]:
    for attribute, tensor in layers[-1].named_parameters(include_sublayers=False):
        yield _Place(layers, (*path, attribute), tensor)
    for name, child in layers[-1].named_children():
        if not any(child is layer for layer in layers):
            yield from _walk((*layers, child), (*path, name))


def _comes_from(layer: object, packages: Sequence[str]) -> bool:
    return any(cls.__module__.startswith(tuple(packages)) for cls in type(layer).__mro__)


def _own_role(place: _Place) -> Role:
    """A parameter's role as its own layer gives it, before attention is looked for."""
    layer, attribute, shape = place.layers[-1], place.path[-1], place.shape
    if names.is_bias(attribute):
        return vector("bias", shape)
    if attribute in _WEIGHT and len(shape) >= 2 and (role := _layer_role(place)):
        return role
    if any(map(names.is_norm_class, names.class_names(layer))):
        return vector("norm", shape)
    lora = re.search(r"(?:^|_)lora_([AB])$", attribute)
    if lora and len(shape) in (2, 3):
        return matrix(f"LoRA {lora[1]}", shape, "columns", stacked=len(shape) == 3)
    if not is_flat(shape) and (role := _stack_role(place) or _bare_projection(place)):
        return role
    role = names.loose_role(place.path, shape)
    if len(shape) == 2 and role.kind in ("matrix", "LoRA A", "LoRA B"):
        return matrix(role.kind, shape, _axis(layer))
    return role


def _axis(layer: nn.Layer) -> Axis:
    """The layers of `paddle.compat` lie as PyTorch's do, and some others can be told to."""
    flags = (setting(layer, flag) for flag in ("transpose_weight", "transpose_y"))
    turned = any(flag is True for flag in flags) or _comes_from(layer, ["paddle.compat."])
    return "rows" if turned else "columns"


def _layer_role(place: _Place) -> Role | None:
    """The role of the weight of a linear layer, a convolution, an embedding or an output head."""
    layer, shape, path = place.layers[-1], place.shape, place.path[:-1]
    classes, lora = names.class_names(layer), names.lora_kind(path)
    if any(re.fullmatch(r"Conv\dDTranspose", name) for name in classes):
        return transposed_convolution(shape, number(layer, "_groups") or 1)
    if "_ConvNd" in classes:
        return matrix(lora or "convolution", shape)
    if len(shape) != 2:
        return None
    if path and path[-1].endswith("bias"):
        return vector("bias", shape)  # T5 and its like look one up for each distance and head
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
    named = names.role_by_path(place.path, shape)
    return replace(named, axis=axis) if named.headless else None


def _stack_role(place: _Place) -> Role | None:
    layer, own = place.layers[-1], ("", *place.path)[-2]
    shapes = {name: p.shape for name, p in layer.named_parameters(include_sublayers=False)}
    return stack_role(layer, own, place.config, shapes, place.path[-1])


def _bare_projection(place: _Place) -> Role | None:
    """The role of a projection that attention holds as a parameter, with no layer around it."""
    layer, shape = place.layers[-1], place.shape
    if not (names.is_attention(type(layer).__name__) and names.projection(place.path[-1])):
        return None
    if len(shape) == 4 and shape[0] == 3:  # FusedMultiHeadAttention: [3, heads, head, hidden]
        return Role("linear", shape, View(1, prod(shape[:3]), shape[3]))
    return matrix("linear", shape, _axis(layer)) if len(shape) == 2 else None
