"""Reading roles from a tree of layers, in any framework. No tensor is read: shards mislead."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from minimoment.core import names
from minimoment.core.attention import Owner, nearest_config, number
from minimoment.core.experts import stack_role
from minimoment.core.roles import Role, halves, is_flat, vector

#: A weight, and what weight norm, spectral norm and pruning rename it to.
WEIGHT = ("weight", "weight_v", "weight_orig")
#: Layers that keep a fused gate-up weight under a name that does not say so.
_UNNAMED_GATE_UP = {("ModernBertMLP", "Wi"), ("Dinov2SwiGLUFFN", "weights_in")}
#: The families in which the gate's neurons and the others take turns.
_INTERLEAVED_GATE_UP = ("GptOss",)


class NamedLayer(NamedTuple):
    """A layer, and the name under which its parent holds it."""

    name: str
    layer: Any


LayerPath = tuple[NamedLayer, ...]


class Place(NamedTuple):
    """Where a model holds a parameter, from its root down, and the whole tensor's shape."""

    path: LayerPath
    attribute: str
    shape: tuple[int, ...]

    @property
    def layer(self) -> Any:
        return self.path[-1].layer

    @property
    def names(self) -> list[str]:
        return [step.name for step in self.path[1:]]

    @property
    def config(self) -> object:
        return _config(self.path)


class RoleReader:
    """A framework's subclass says which way round the weights of its layers lie."""

    owner = Owner

    def read(self, places: Sequence[Place]) -> list[Role]:
        """The role at each place. Pass every parameter of a model: siblings explain each other."""
        shapes: dict[int, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for place in places:
            shapes[id(place.layer)][place.attribute] = place.shape
        roles = [self._own_role(place, shapes[id(place.layer)]) for place in places]

        owners: dict[int, Owner] = {}
        projections = []
        for at, (place, role) in enumerate(zip(places, roles, strict=True)):
            path, name = self.holder(place)
            if path and role.kind in ("linear", "convolution") and role.neuron == 1:
                own, layer = path[-1]
                if id(layer) not in owners:
                    owners[id(layer)] = self.owner(layer, own, _config(path))
                # A quantised layer's weight is packed, and no longer has the layer's shape.
                outputs = number(place.layer, "out_features") or role.view.lines(role.axis)
                owners[id(layer)].neurons[name] = outputs
                projections.append((at, owners[id(layer)], name))
        for at, owner, name in projections:
            roles[at] = owner.role(name, roles[at])
        return [*map(self._with_gate, places, roles)]

    def _with_gate(self, place: Place, role: Role) -> Role:
        """A fused gate-up weight has two parts."""
        path, name = self.holder(place)
        if role.kind not in ("linear", "experts", "matrix") or not path:
            return role
        family = type(path[-1].layer).__name__
        if names.is_gate_up(name) or (family, name) in _UNNAMED_GATE_UP:
            return halves(role, interleaved=family.startswith(_INTERLEAVED_GATE_UP))
        return role

    def _own_role(self, place: Place, shapes: Mapping[str, Sequence[int]]) -> Role:
        """A parameter's role as its own layer gives it, before attention is looked for."""
        layer, attribute, shape = place.layer, place.attribute, place.shape
        if names.is_bias(attribute):
            return vector("bias", shape)
        if attribute in WEIGHT and len(shape) >= 2:
            if place.path[-1].name.endswith(("bias", "bias_values")):
                return vector("bias", shape)  # T5 and its like look one up for each distance
            if role := self.layer_role(place):
                return role
        if any(map(names.is_norm_class, names.class_names(layer))):
            return vector("bias" if attribute == "beta" else "norm", shape)
        stack = None
        if not is_flat(shape):
            stack = stack_role(layer, place.path[-1].name, place.config, shapes, attribute)
        return self.bare_role(place, stack)

    def holder(self, place: Place) -> tuple[LayerPath, str]:
        """The layer that holds a linear map, and its name for it."""
        if place.attribute not in WEIGHT:
            return place.path, place.attribute
        return place.path[:-1], place.path[-1].name

    def layer_role(self, place: Place) -> Role | None:
        """The role of the weight of a linear layer, a convolution or an embedding."""
        raise NotImplementedError

    def bare_role(self, place: Place, stack: Role | None) -> Role:
        """The role of any other parameter. `stack` is its role if it is a stack of experts."""
        raise NotImplementedError


def _config(path: LayerPath) -> object:
    return nearest_config(step.layer for step in reversed(path))
