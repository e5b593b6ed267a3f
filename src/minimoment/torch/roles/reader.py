"""Roles from the types and attributes of torch's modules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from minimoment.core import names
from minimoment.core.attention import number
from minimoment.core.role_reader import WEIGHT, LayerPath, NamedLayer, Place, RoleReader
from minimoment.core.roles import (
    Role,
    View,
    is_flat,
    matrix,
    table,
    transposed_convolution,
)
from minimoment.torch.roles.tree import read_paths


class Slot(NamedTuple):
    """Where a model holds a parameter, and the shape of the whole tensor."""

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]


def read_roles(model: nn.Module, slots: Sequence[Slot]) -> list[Role]:
    """The role of each slot. Pass every parameter of the model: siblings explain each other."""
    paths = read_paths(model)
    return _TorchReader().read([_place(slot, paths) for slot in slots])


def _place(slot: Slot, paths: dict[int, LayerPath]) -> Place:
    """A slot as the model's author would name it."""
    module, attribute, shape = slot.module, slot.attribute, tuple(slot.shape)
    path = paths.get(id(module), (NamedLayer("", module),))
    if len(path) > 2 and path[-2].name == "parametrizations":
        # Weight norm splits a weight in two, and the first part is the lengths.
        suffix = "_g" if attribute == "original0" and is_flat(shape) else ""
        return Place(path[:-2], path[-1].name + suffix, shape)
    return Place(path, attribute, shape)


class _TorchReader(RoleReader):
    def holder(self, place: Place) -> tuple[LayerPath, str]:
        """A projection may be a small module, or a Sequential, around the layer with the weight."""
        path, name = super().holder(place)
        inner = place.attribute in WEIGHT and name in ("linear", "conv", "0")
        if inner and len(path) > 1 and names.projection(path[-1].name):
            return path[:-1], path[-1].name
        return path, name

    def layer_role(self, place: Place) -> Role | None:
        return _layer_role(place)

    def bare_role(self, place: Place, stack: Role | None) -> Role:
        role = stack or (not is_flat(place.shape) and _bare_projection(place))
        return role or names.loose_role([*place.names, place.attribute], place.shape)


def _layer_role(place: Place) -> Role | None:
    """The role of the weight of a linear layer, a convolution or an embedding."""
    module, shape, layers = place.layer, place.shape, place.names
    classes = names.class_names(module)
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
    scores_tokens = not repeated and shape[0] == number(place.config, "vocab_size")
    head = names.is_output_head(layers) or (scores_tokens and len(layers) > 0)
    return matrix(lora or ("output head" if head else "linear"), shape)


def _bare_projection(place: Place) -> Role | None:
    """The role of a projection that attention holds as a parameter, with no layer around it."""
    module, attribute, shape = place.layer, place.attribute, place.shape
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
