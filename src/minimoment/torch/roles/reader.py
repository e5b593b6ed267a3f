"""Roles from module types and attributes. No tensor is read: under sharding they mislead."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from minimoment.core import names
from minimoment.core.attention import Owner, nearest_config, number
from minimoment.core.experts import stack_role
from minimoment.core.roles import (
    Role,
    View,
    is_flat,
    matrix,
    table,
    transposed_convolution,
    vector,
)
from minimoment.torch.roles.tree import Path, Step, read_paths

#: What weight norm, spectral norm and pruning rename a weight to.
_WEIGHT = ("weight", "weight_v", "weight_orig")


class Slot(NamedTuple):
    """Where a model holds a parameter, and the shape of the whole tensor."""

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]


class _Place(NamedTuple):
    """A slot as the model's author would name it."""

    path: Path
    attribute: str
    shape: tuple[int, ...]

    @property
    def module(self) -> nn.Module:
        return self.path[-1].module

    @property
    def layers(self) -> list[str]:
        return [step.name for step in self.path[1:]]


def read_roles(model: nn.Module, slots: Sequence[Slot]) -> list[Role]:
    """The role of each slot. Pass every parameter of the model: siblings explain each other."""
    paths = read_paths(model)
    places = [_place(slot, paths) for slot in slots]
    shapes: dict[int, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for place in places:
        shapes[id(place.module)][place.attribute] = place.shape
    roles = [_own_role(place, shapes[id(place.module)]) for place in places]

    owners: dict[int, Owner] = {}
    projections = []
    for at, (place, role) in enumerate(zip(places, roles, strict=True)):
        path, name = _holder(place)
        if path and role.kind in ("linear", "convolution") and role.neuron == 1:
            own, layer = path[-1]
            if id(layer) not in owners:
                owners[id(layer)] = Owner(layer, own, _config(path))
            owner = owners[id(layer)]
            # A quantised layer's weight is packed, and no longer has the layer's shape.
            owner.neurons[name] = number(place.module, "out_features") or role.view.lines(role.axis)
            projections.append((at, owner, name))
    for at, owner, name in projections:
        roles[at] = owner.role(name, roles[at])
    return roles


def _place(slot: Slot, paths: dict[int, Path]) -> _Place:
    module, attribute, shape = slot.module, slot.attribute, tuple(slot.shape)
    path = paths.get(id(module), (Step("", module),))
    if len(path) > 2 and path[-2].name == "parametrizations":
        # Weight norm splits a weight in two, and the first part is the lengths.
        suffix = "_g" if attribute == "original0" and is_flat(shape) else ""
        return _Place(path[:-2], path[-1].name + suffix, shape)
    return _Place(path, attribute, shape)


def _config(path: Path) -> object:
    return nearest_config(step.module for step in reversed(path))


def _holder(place: _Place) -> tuple[Path, str]:
    """The module that holds a linear map, and its name for it."""
    path = place.path
    if place.attribute not in _WEIGHT:
        return path, place.attribute
    # A projection may be a small module, or a Sequential, around the layer that has the weight.
    inner = path[-1].name in ("linear", "conv") or path[-1].name == "0"
    if inner and len(path) > 2 and names.projection(path[-2].name):
        path = path[:-1]
    return path[:-1], path[-1].name


def _own_role(place: _Place, shapes: dict[str, tuple[int, ...]]) -> Role:
    """A parameter's role as its own module gives it, before attention is looked for."""
    module, attribute, shape = place.module, place.attribute, place.shape
    if names.is_bias(attribute):
        return vector("bias", shape)
    if attribute in _WEIGHT and len(shape) >= 2 and (role := _layer_role(place)):
        return role
    if any(map(names.is_norm_class, names.class_names(module))):
        return vector("bias" if attribute == "beta" else "norm", shape)
    if not is_flat(shape):
        config = _config(place.path)
        role = stack_role(module, place.path[-1].name, config, shapes, attribute)
        if role := role or _bare_projection(place):
            return role
    return names.loose_role([*place.layers, attribute], shape)


def _layer_role(place: _Place) -> Role | None:
    """The role of the weight of a linear layer, a convolution or an embedding."""
    module, shape, layers = place.module, place.shape, place.layers
    classes = names.class_names(module)
    if place.path[-1].name.endswith(("bias", "bias_values")):
        return vector("bias", shape)  # T5 and its like look one up for each distance and head
    if "Embedding" in classes or "EmbeddingBag" in classes:
        return table(shape)
    if "_ConvTransposeNd" in classes:
        return transposed_convolution(shape, number(module, "groups") or 1)
    lora = names.lora_kind(layers)
    if "_ConvNd" in classes:
        return matrix(lora or "convolution", shape)
    if len(shape) != 2:
        return None
    if "Conv1D" in classes:  # GPT-2's linear layer, which is [in, out]
        return matrix("linear", shape, "columns")
    outputs = number(module, "out_features")
    if outputs == shape[1] != shape[0]:
        return matrix("linear", shape, "columns")
    if not any("Linear" in name for name in classes) and outputs != shape[0]:
        # Which way round an unknown layer lies is unknown too, so its heads are.
        named = names.role_by_path([*layers, "weight"], shape)
        return named if named.headless else None
    repeated = any(name.isdigit() for name in layers)
    scores_tokens = not repeated and shape[0] == number(_config(place.path), "vocab_size")
    head = names.is_output_head(layers) or (scores_tokens and len(layers) > 0)
    return matrix(lora or ("output head" if head else "linear"), shape)


def _bare_projection(place: _Place) -> Role | None:
    """The role of a projection that attention holds as a parameter, with no layer around it."""
    module, attribute, shape = place.module, place.attribute, place.shape
    if not names.is_attention(type(module).__name__):
        return None
    if shape[1:] == (number(module, "n_head"), number(module, "d_head")) and len(attribute) == 1:
        # XLNet keeps [hidden, heads, head] both for the way in and, as `o`, for the way out.
        view = View(1, shape[0], shape[1] * shape[2])
        return Role("linear", shape, view, "rows" if attribute == "o" else "columns")
    if not (letters := names.projection(attribute)):
        return None
    if len(shape) == 2 and attribute.endswith("_weight"):  # nn.MultiheadAttention
        return matrix("linear", shape)
    if len(shape) == 2 and shape[0] >= shape[1]:  # which way round it lies is unknown
        return replace(matrix(names.projection_kind(letters), shape), headless=letters != "v")
    return None
