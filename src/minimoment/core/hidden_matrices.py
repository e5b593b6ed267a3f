"""Which parameters are hidden matrices, and so follow Muon."""

import warnings
from collections.abc import Mapping, Sequence

from minimoment.core import names
from minimoment.core.blocks import override_for
from minimoment.core.errors import InputError, check_choice, some_of
from minimoment.core.roles import Role

OVERRIDES = ("muon", "factored")
#: What a model calls the layer that scores classes, or gives a reward or a value.
_HEADS = {"score", "classifier", "head", "heads", "fc", "qa_outputs", "v_head", "value_head"}


def is_hidden(name: str, role: Role) -> bool:
    """Whether a parameter maps one hidden state to another.

    What is looked up or scored row by row does not, and neither does a depthwise convolution, whose
    rows never meet.
    """
    if role.is_vector or role.is_table or min(role.view[1:]) < 2:
        return False
    if role.kind == "convolution" and role.shape[1] == 1:
        return False
    *layers, _ = name.split(".")
    place = next((at for at, layer in enumerate(layers) if layer in _HEADS), None)
    if place is not None and not any(map(str.isdigit, layers[:place])):
        return False
    return not names.is_output_head(layers)


def choose_hidden(
    parameters: Sequence[tuple[Sequence[str], Role]], overrides: Mapping[str, str]
) -> list[bool]:
    """Whether each of several parameters follows Muon. They are given as for `choose_blocks`."""
    for pattern, rule in overrides.items():
        check_choice(f"blocks[{pattern!r}]", rule, OVERRIDES)
    chosen, undivided = [], []
    for called, role in parameters:
        override = override_for(called, overrides)
        if override == "muon" and (role.is_vector or not role.numel):
            raise InputError(
                f"blocks= asks for Muon in {called[0]}, which is no matrix. Narrow the pattern."
            )
        chosen.append(override == "muon" if override else is_hidden(called[0], role))
        if chosen[-1] and not override and role.headless and role.kind.startswith("fused"):
            undivided.append(called[0])
    if undivided:
        warnings.warn(
            f"The parts of {some_of(undivided)} were not found, so Muon takes each as one matrix. "
            "Pass the model and give its attention modules a `num_heads` or `head_dim` attribute, "
            "or choose a rule with blocks=.",
            stacklevel=2,
        )
    return chosen
