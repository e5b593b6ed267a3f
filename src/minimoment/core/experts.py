"""Weights that hold a matrix for each expert, and which way round those matrices lie."""

import re
from collections.abc import Mapping, Sequence

from minimoment.core import names
from minimoment.core.attention import model_width, number, setting
from minimoment.core.roles import Axis, Role, View, matrix

_STACKED = re.compile(r"Expert|Mo[eE]$|FlexibleLinear|GroupedLinear")
_COUNT = ("num_experts", "num_local_experts", "moe_num_experts", "n_routed_experts", "n_experts")
_INTO_MODEL = {"down", "out", "output", "wo", "w2", "fc2", "linear_fc2"}


def stack_role(
    layer: object, name: str, config: object, shapes: Mapping[str, Sequence[int]], attribute: str
) -> Role | None:
    """The role of one of a layer's own parameters if it stacks matrices, and otherwise None.

    `name` is what the layer's parent calls it, and `shapes` has all of its own parameters.
    """
    shape, count = shapes[attribute], number(layer, *_COUNT)
    if len(shape) == 2 and "DbrxExpertGLU" in names.class_names(layer):
        view = View(count, shape[0] // count, shape[1])
        return Role("experts", tuple(shape), view, "columns" if attribute == "w2" else "rows")
    called = _STACKED.search(type(layer).__name__) or "expert" in name
    if len(shape) != 3 or not (called or shape[0] == count):
        return None
    stacks = {key: each for key, each in shapes.items() if len(each) == 3}
    return matrix("experts", shape, _axis(layer, config, stacks), stacked=True)


def _axis(layer: object, config: object, stacks: Mapping[str, Sequence[int]]) -> Axis:
    """A layer keeps all its stacks the same way round, so any that is not square settles it."""
    if isinstance(transposed := setting(layer, "is_transposed"), bool):
        return "columns" if transposed else "rows"
    hidden = model_width(layer) or model_width(config)
    for name, (_, rows, columns) in stacks.items():
        if rows == columns:
            continue
        outputs = number(layer, "out_features", "output_size")
        if outputs in (rows, columns):
            return "rows" if outputs == rows else "columns"
        if hidden in (rows, columns) and len(stacks) > 1:
            into_model = name in _INTO_MODEL or not _INTO_MODEL.isdisjoint(names.words(name))
            return "rows" if (hidden == rows) == into_model else "columns"
    return "rows"
