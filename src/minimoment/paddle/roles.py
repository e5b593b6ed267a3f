"""Reads each parameter's role from a Paddle model, for `paddle/registry.py`.

`core/roles.py` says what a role is. Paddle multiplies `x @ weight`, so a matrix's output neurons
are its columns, unless its layer says otherwise.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from paddle import Tensor, nn

from minimoment.core import names
from minimoment.core.attention import (
    INTERLEAVED,
    FusedOrder,
    ParentLayer,
    read_attribute,
    read_size,
)
from minimoment.core.role_reader import LayerPath, NamedLayer, ParameterPath, RoleReader
from minimoment.core.roles import (
    Axis,
    Role,
    View,
    by_shape,
    is_vector_shape,
    matrix,
    table,
    transposed_convolution,
    vector,
)
from minimoment.step.parameters import ModelParameter

_MODEL_ZOOS = ("paddlenlp.", "paddleformers.")


class _PaddleParentLayer(ParentLayer):
    def _fused_order(self, name: str) -> FusedOrder | None:
        """PaddleNLP's `qkv_proj` keeps each key and value head beside its own queries."""
        sources = self.layer, self.config
        has_flag = any(read_attribute(source, "fuse_attention_qkv") for source in sources)
        from_zoo = has_flag or _comes_from(self.layer, _MODEL_ZOOS)
        if name == "qkv_proj" and from_zoo and not self._class_starts_with(["CodeGen", "Phi3"]):
            return INTERLEAVED
        return super()._fused_order(name)


class _PaddleReader(RoleReader):
    parent_class = _PaddleParentLayer

    def layer_role(self, parameter: ParameterPath) -> Role | None:
        return _layer_role(parameter)

    def other_role(self, parameter: ParameterPath, experts: Role | None) -> Role:
        shape = parameter.shape
        lora = re.search(r"(?:^|_)lora_([AB])$", parameter.attribute)
        if lora and len(shape) in (2, 3):
            return matrix(f"LoRA {lora[1]}", shape, "columns", stacked=len(shape) == 3)
        if experts:
            return experts
        if not is_vector_shape(shape) and (role := _raw_projection_role(parameter)):
            return role
        role = names.guess_role([*parameter.names, parameter.attribute], shape)
        if len(shape) == 2 and role.kind in ("matrix", "LoRA A", "LoRA B"):
            return matrix(role.kind, shape, _output_axis(parameter.layer))
        return role


def read_parameters(model: nn.Layer) -> dict[int, ModelParameter]:
    """The parameters of a model, by id."""
    uses = list(_walk((NamedLayer("", model),)))
    roles = _PaddleReader().read([path for path, _ in uses])
    parameters: dict[int, ModelParameter] = {}
    for (path, tensor), role in zip(uses, roles, strict=True):
        parameter = parameters.setdefault(id(tensor), _parameter(tensor, role))
        parameter.names.append(".".join([*path.names, path.attribute]))
        if role.kind == "embedding":  # A tied output head may have come first. The embedding wins.
            parameter.role = role
    return parameters


def parameter_without_model(parameter: Tensor) -> ModelParameter:
    return _parameter(parameter, _guessed_role(parameter))


def _parameter(tensor: Tensor, role: Role) -> ModelParameter:
    return ModelParameter(tensor, role, not tensor.stop_gradient, alias=tensor.name)


def _guessed_role(parameter: Tensor) -> Role:
    """A role from the shape, and from an automatic name such as `linear_0.b_0`."""
    shape = parameter.shape
    layer, _, attribute = parameter.name.partition(".")
    if attribute.startswith("b_"):
        return vector("bias", shape)
    if len(shape) != 2:
        return by_shape(shape)
    return table(shape) if "embedding" in layer else matrix("matrix", shape, "columns")


def _walk(path: LayerPath) -> Iterator[tuple[ParameterPath, Tensor]]:
    """Every parameter in and below the last layer of `path`."""
    for attribute, tensor in path[-1].layer.named_parameters(include_sublayers=False):
        yield ParameterPath(path, attribute, tuple(tensor.shape)), tensor
    for name, child in path[-1].layer.named_children():
        if not any(child is step.layer for step in path):
            yield from _walk((*path, NamedLayer(name, child)))


def _comes_from(layer: object, packages: Sequence[str]) -> bool:
    return any(cls.__module__.startswith(tuple(packages)) for cls in type(layer).__mro__)


def _output_axis(layer: nn.Layer) -> Axis:
    """The axis of the output neurons. It is the rows in `paddle.compat`, or if a flag says so."""
    flags = (read_attribute(layer, flag) for flag in ("transpose_weight", "transpose_y"))
    transposed = any(flag is True for flag in flags) or _comes_from(layer, ["paddle.compat."])
    return "rows" if transposed else "columns"


def _layer_role(parameter: ParameterPath) -> Role | None:
    """The role of the weight of a linear layer, a convolution, an embedding or an output head."""
    layer, shape, path = parameter.layer, parameter.shape, parameter.names
    classes, lora = names.class_names(layer), names.lora_kind(path)
    if any(re.fullmatch(r"Conv\dDTranspose", name) for name in classes):
        return transposed_convolution(shape, read_size(layer, "_groups") or 1)
    if "_ConvNd" in classes:
        return matrix(lora or "convolution", shape)
    if len(shape) != 2:
        return None
    if any(name.endswith("Embedding") for name in classes):
        return table(shape)
    vocabulary, axis = read_size(parameter.config, "vocab_size"), _output_axis(layer)
    is_head = names.is_output_head(path)
    if any("Linear" in name for name in classes):
        outputs = shape[1] if axis == "columns" else shape[0]
        in_repeated_layer = any(name.isdigit() for name in path)
        is_head = is_head or (outputs == vocabulary and not in_repeated_layer)
        return matrix(lora or ("output head" if is_head else "linear"), shape, axis)
    if is_head or any("LMHead" in name for name in classes):
        if shape[0] != shape[1]:  # Heads are stored both ways, so look for the vocabulary's axis.
            tokens = vocabulary if vocabulary in shape else max(shape)
            axis = "rows" if shape[0] == tokens else "columns"
        elif _comes_from(layer, ["paddleformers.nn."]):
            axis = "rows"
        return matrix("output head", shape, axis)
    named = names.role_by_path([*path, parameter.attribute], shape)
    return replace(named, axis=axis) if named.headless else None


def _raw_projection_role(parameter: ParameterPath) -> Role | None:
    """The role of a projection that attention holds as a parameter, with no layer around it."""
    layer, shape = parameter.layer, parameter.shape
    if not (
        names.is_attention(type(layer).__name__) and names.projection_letters(parameter.attribute)
    ):
        return None
    if len(shape) == 4 and shape[0] == 3:  # FusedMultiHeadAttention: [3, heads, head, hidden]
        return Role("linear", shape, View(1, prod(shape[:3]), shape[3]))
    return matrix("linear", shape, _output_axis(layer)) if len(shape) == 2 else None
