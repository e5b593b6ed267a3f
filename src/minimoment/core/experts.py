"""Recognises a weight that stacks one matrix for each expert, for `RoleReader`.

Models store these as `[experts, out, in]` or as `[experts, in, out]`, and seldom say which. This
module works that out from the layer's sizes.
"""

import re
from collections.abc import Mapping, Sequence

from minimoment.core import names
from minimoment.core.attention import hidden_size, read_attribute, read_size
from minimoment.core.roles import Axis, Role, View, matrix

_EXPERTS_CLASS = re.compile(r"Expert|Mo[eE]$|FlexibleLinear|GroupedLinear")
_NUM_EXPERTS = (
    *("num_experts", "num_local_experts", "moe_num_experts"),
    *("n_routed_experts", "n_experts"),
)
#: The names, or words in the names, of an expert's projection back to the hidden size.
_DOWN_PROJECTIONS = {"down", "out", "output", "wo", "w2", "fc2", "linear_fc2"}


def stack_role(
    layer: object, name: str, config: object, shapes: Mapping[str, Sequence[int]], attribute: str
) -> Role | None:
    """The role of the layer's parameter `attribute` if it is a stack of matrices, or else None.

    `name` is the layer's name in its parent, and `shapes` has all the layer's direct parameters.
    """
    shape, num_experts = shapes[attribute], read_size(layer, *_NUM_EXPERTS)
    if len(shape) == 2 and "DbrxExpertGLU" in names.class_names(layer):
        # DBRX joins the experts along the rows of one matrix.
        view = View(stacks=num_experts, rows=shape[0] // num_experts, columns=shape[1])
        return Role("experts", tuple(shape), view, "columns" if attribute == "w2" else "rows")
    named_experts = _EXPERTS_CLASS.search(type(layer).__name__) or "expert" in name
    if len(shape) != 3 or not (named_experts or shape[0] == num_experts):
        return None
    stacks = {key: sizes for key, sizes in shapes.items() if len(sizes) == 3}
    return matrix("experts", shape, _output_axis(layer, config, stacks), stacked=True)


def _output_axis(layer: object, config: object, stacks: Mapping[str, Sequence[int]]) -> Axis:
    """The axis of the output neurons. A layer's stacks share it, so any non-square one shows it."""
    transposed = read_attribute(layer, "is_transposed")
    if isinstance(transposed, bool):
        return "columns" if transposed else "rows"
    hidden = hidden_size(layer) or hidden_size(config)
    for name, (_, rows, columns) in stacks.items():
        if rows == columns:
            continue
        outputs = read_size(layer, "out_features", "output_size")
        if outputs in (rows, columns):
            return "rows" if outputs == rows else "columns"
        if hidden in (rows, columns) and len(stacks) > 1:
            # The hidden size is the output of a down projection, and the input of any other.
            is_down = not _DOWN_PROJECTIONS.isdisjoint([name, *names.words(name)])
            return "rows" if (hidden == rows) == is_down else "columns"
    return "rows"
