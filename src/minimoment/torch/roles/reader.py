"""Finds roles from the classes and attributes of torch's modules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from minimoment.core import names
from minimoment.core.attention import read_size
from minimoment.core.role_reader import (
    WEIGHT_NAMES,
    LayerPath,
    NamedLayer,
    ParameterPath,
    RoleReader,
)
from minimoment.core.roles import (
    Role,
    View,
    is_vector_shape,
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
    """The role of each slot. Pass all of the model's, because a role depends on siblings."""
    paths = read_paths(model)
    return _TorchReader().read([_parameter_path(slot, paths) for slot in slots])


def _parameter_path(slot: Slot, paths: dict[int, LayerPath]) -> ParameterPath:
    """The slot's path as the model's author wrote it, without wrappers and parametrizations."""
    module, attribute, shape = slot.module, slot.attribute, tuple(slot.shape)
    path = paths.get(id(module), (NamedLayer("", module),))
    if len(path) > 2 and path[-2].name == "parametrizations":
        # Weight norm splits a weight in two. `original0` holds the magnitudes, like `weight_g`.
        suffix = "_g" if attribute == "original0" and is_vector_shape(shape) else ""
        return ParameterPath(path[:-2], path[-1].name + suffix, shape)
    return ParameterPath(path, attribute, shape)


class _TorchReader(RoleReader):
    def parent_and_name(self, parameter: ParameterPath) -> tuple[LayerPath, str]:
        """Look through a small module or a `Sequential` around a projection, as in `q_proj.0`."""
        path, name = super().parent_and_name(parameter)
        is_wrapped = parameter.attribute in WEIGHT_NAMES and name in ("linear", "conv", "0")
        if is_wrapped and len(path) > 1 and names.projection_letters(path[-1].name):
            return path[:-1], path[-1].name
        return path, name

    def layer_role(self, parameter: ParameterPath) -> Role | None:
        return _layer_role(parameter)

    def other_role(self, parameter: ParameterPath, experts: Role | None) -> Role:
        if experts:
            return experts
        if not is_vector_shape(parameter.shape) and (role := _raw_projection_role(parameter)):
            return role
        return names.guess_role([*parameter.names, parameter.attribute], parameter.shape)


def _layer_role(parameter: ParameterPath) -> Role | None:
    """The role of the weight of a linear layer, a convolution or an embedding."""
    module, shape, layers = parameter.layer, parameter.shape, parameter.names
    classes = names.class_names(module)
    if "Embedding" in classes or "EmbeddingBag" in classes:
        return table(shape)
    if "_ConvTransposeNd" in classes:
        return transposed_convolution(shape, read_size(module, "groups") or 1)
    lora = names.lora_kind(layers)
    if "_ConvNd" in classes:
        return matrix(lora or "convolution", shape)
    if len(shape) != 2:
        return None
    if "Conv1D" in classes:  # GPT-2's linear layer, which is [in, out]
        return matrix("linear", shape, "columns")
    outputs = read_size(module, "out_features")
    if outputs == shape[1] and outputs != shape[0]:  # another layer that is [in, out]
        return matrix("linear", shape, "columns")
    if not any("Linear" in name for name in classes) and outputs != shape[0]:
        # An unknown layer may be [out, in] or [in, out], so its heads cannot be located.
        named = names.role_by_path([*layers, "weight"], shape)
        return named if named.headless else None
    in_repeated_layer = any(name.isdigit() for name in layers)
    scores_tokens = not in_repeated_layer and shape[0] == read_size(parameter.config, "vocab_size")
    is_head = names.is_output_head(layers) or (scores_tokens and len(layers) > 0)
    return matrix(lora or ("output head" if is_head else "linear"), shape)


def _raw_projection_role(parameter: ParameterPath) -> Role | None:
    """The role of a projection that attention holds as a parameter, with no layer around it."""
    module, attribute, shape = parameter.layer, parameter.attribute, parameter.shape
    if not names.is_attention(type(module).__name__):
        return None
    heads_shape = read_size(module, "n_head"), read_size(module, "d_head")
    if shape[1:] == heads_shape and len(attribute) == 1:
        # XLNet's `q`, `k` and `v` are [hidden, heads, head], and so is its output projection `o`.
        view = View(1, shape[0], shape[1] * shape[2])
        return Role("linear", shape, view, "rows" if attribute == "o" else "columns")
    if not (letters := names.projection_letters(attribute)):
        return None
    if len(shape) == 2 and attribute.endswith("_weight"):  # nn.MultiheadAttention
        return matrix("linear", shape)
    if len(shape) == 2 and shape[0] >= shape[1]:  # It may be [out, in] or [in, out].
        return replace(matrix(names.projection_kind(letters), shape), headless=letters != "v")
    return None
