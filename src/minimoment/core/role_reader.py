"""Reads the role of every parameter from a model's tree of layers, in any framework.

`torch/roles/reader.py` and `paddle/roles.py` subclass `RoleReader`. It is given whole shapes and
never a tensor, because a sharded tensor does not have its parameter's shape.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from minimoment.core import names
from minimoment.core.attention import ParentLayer, nearest_config, read_size
from minimoment.core.experts import stack_role
from minimoment.core.roles import Role, is_vector_shape, vector, with_two_parts

#: A layer's weight, and what weight norm, spectral norm and pruning rename it to.
WEIGHT_NAMES = ("weight", "weight_v", "weight_orig")
#: The (class, attribute) of each fused gate-up weight whose name does not say that it is one.
_UNNAMED_GATE_UP = {("ModernBertMLP", "Wi"), ("Dinov2SwiGLUFFN", "weights_in")}
#: The prefixes of classes in which the gate's neurons alternate with the up projection's.
_INTERLEAVED_GATE_UP = ("GptOss",)


class NamedLayer(NamedTuple):
    """A layer, and the name under which its parent holds it."""

    name: str
    layer: Any


#: The layers from a model's root, whose name is "", down to one layer.
LayerPath = tuple[NamedLayer, ...]


class ParameterPath(NamedTuple):
    """Where a model holds a parameter: its layer's path, its name there, and its whole shape."""

    path: LayerPath
    attribute: str
    shape: tuple[int, ...]

    @property
    def layer(self) -> Any:
        return self.path[-1].layer

    @property
    def names(self) -> list[str]:
        """The names of the layers below the root, such as `["layers", "0", "mlp", "up_proj"]`."""
        return [step.name for step in self.path[1:]]

    @property
    def config(self) -> object:
        return _config(self.path)


class RoleReader:
    """Finds roles in three passes. A subclass supplies what depends on the framework's layers."""

    parent_class = ParentLayer

    def read(self, parameters: Sequence[ParameterPath]) -> list[Role]:
        """The role of each parameter. Pass all of a model's, because a role depends on siblings."""
        roles = self._basic_roles(parameters)
        roles = self._with_attention_heads(parameters, roles)
        return [self._with_gate_up(*pair) for pair in zip(parameters, roles, strict=True)]

    def _basic_roles(self, parameters: Sequence[ParameterPath]) -> list[Role]:
        """The first pass: each role as far as the parameter's own layer shows it."""
        shapes: dict[int, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for parameter in parameters:
            shapes[id(parameter.layer)][parameter.attribute] = parameter.shape
        return [self._basic_role(p, layer_shapes=shapes[id(p.layer)]) for p in parameters]

    def _basic_role(
        self, parameter: ParameterPath, layer_shapes: Mapping[str, Sequence[int]]
    ) -> Role:
        layer_name, layer = parameter.path[-1]
        attribute, shape = parameter.attribute, parameter.shape
        if names.is_bias(attribute):
            return vector("bias", shape)
        if attribute in WEIGHT_NAMES and len(shape) >= 2:
            if layer_name.endswith(("bias", "bias_values")):
                return vector("bias", shape)  # T5 keeps its attention biases in an embedding.
            if role := self.layer_role(parameter):
                return role
        if any(names.is_norm_class(cls) for cls in names.class_names(layer)):
            return vector("bias" if attribute == "beta" else "norm", shape)
        experts = None
        if not is_vector_shape(shape):
            experts = stack_role(layer, layer_name, parameter.config, layer_shapes, attribute)
        return self.other_role(parameter, experts)

    def _with_attention_heads(
        self, parameters: Sequence[ParameterPath], roles: Sequence[Role]
    ) -> list[Role]:
        """The second pass: collect the linear layers of each parent, and then look for heads."""
        parents: dict[int, ParentLayer] = {}
        children: list[tuple[int, ParentLayer, str]] = []
        for index, (parameter, role) in enumerate(zip(parameters, roles, strict=True)):
            path, name = self.parent_and_name(parameter)
            if not (path and role.kind in ("linear", "convolution") and role.neuron == 1):
                continue
            layer_name, layer = path[-1]
            if id(layer) not in parents:
                parents[id(layer)] = self.parent_class(layer, layer_name, _config(path))
            parent = parents[id(layer)]
            # A quantised weight is packed into another shape, so the layer's own size comes first.
            out_features = read_size(parameter.layer, "out_features")
            parent.neurons[name] = out_features or role.view.lines(role.axis)
            children.append((index, parent, name))
        result = list(roles)
        for index, parent, name in children:
            result[index] = parent.role(name, roles[index])
        return result

    def _with_gate_up(self, parameter: ParameterPath, role: Role) -> Role:
        """The third pass: mark the two parts of a weight that fuses `gate_proj` and `up_proj`."""
        path, name = self.parent_and_name(parameter)
        if role.kind not in ("linear", "experts", "matrix") or not path:
            return role
        class_name = type(path[-1].layer).__name__
        if names.is_gate_up(name) or (class_name, name) in _UNNAMED_GATE_UP:
            return with_two_parts(role, interleaved=class_name.startswith(_INTERLEAVED_GATE_UP))
        return role

    def parent_and_name(self, parameter: ParameterPath) -> tuple[LayerPath, str]:
        """The path to the layer that uses a weight as a linear map, and that map's name there.

        Both `attn.q_proj.weight` and a raw parameter `attn.q_proj` give `attn` and "q_proj".
        """
        if parameter.attribute not in WEIGHT_NAMES:
            return parameter.path, parameter.attribute
        return parameter.path[:-1], parameter.path[-1].name

    def layer_role(self, parameter: ParameterPath) -> Role | None:
        """The role of the weight of a linear layer, a convolution or an embedding, or None."""
        raise NotImplementedError

    def other_role(self, parameter: ParameterPath, experts: Role | None) -> Role:
        """The role of any other parameter. `experts` is its role if it is a stack of experts."""
        raise NotImplementedError


def _config(path: LayerPath) -> object:
    return nearest_config(step.layer for step in reversed(path))
