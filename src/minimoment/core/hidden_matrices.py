"""Chooses the parameters that `Muon` orthogonalises. It updates the rest as AdamFactored does.

A *hidden matrix* maps one hidden state to another, as the weights of attention and of an MLP do.
"""

import warnings
from collections.abc import Mapping, Sequence

from minimoment.core import names
from minimoment.core.blocks import override_for
from minimoment.core.errors import InputError, check_choice, some_of
from minimoment.core.roles import Role

#: The values that the `blocks=` argument of `Muon` takes.
OVERRIDES = ("muon", "factored")
#: The names of a final layer that outputs class scores, a reward or a value.
_TASK_HEADS = {"score", "classifier", "head", "heads", "fc", "qa_outputs", "v_head", "value_head"}


def is_hidden(name: str, role: Role) -> bool:
    """Whether a parameter is a hidden matrix.

    Vectors, embeddings and output heads are not. Neither is a depthwise convolution, because it
    does not mix its channels.
    """
    if role.is_vector or role.is_table or min(role.view.rows, role.view.columns) < 2:
        return False
    if role.kind == "convolution" and role.shape[1] == 1:
        return False
    *layers, _ = name.split(".")
    return not _is_in_task_head(layers) and not names.is_output_head(layers)


def _is_in_task_head(layers: Sequence[str]) -> bool:
    """A name such as `fc` means a task head only outside the numbered, repeated layers."""
    for layer in layers:
        if layer.isdigit():
            return False
        if layer in _TASK_HEADS:
            return True
    return False


def choose_hidden(
    parameters: Sequence[tuple[Sequence[str], Role]], overrides: Mapping[str, str]
) -> list[bool]:
    """Whether each parameter follows Muon. Each is given as (its names, its role)."""
    for pattern, rule in overrides.items():
        check_choice(f"blocks[{pattern!r}]", rule, OVERRIDES)
    chosen, undivided = [], []
    for parameter_names, role in parameters:
        override = override_for(parameter_names, overrides)
        if override == "muon" and (role.is_vector or not role.numel):
            raise InputError(
                f"blocks= asks for Muon in {parameter_names[0]}, which is no matrix. "
                "Narrow the pattern."
            )
        if override:
            chosen.append(override == "muon")
            continue
        hidden = is_hidden(parameter_names[0], role)
        chosen.append(hidden)
        if hidden and role.headless and role.kind.startswith("fused"):
            undivided.append(parameter_names[0])
    if undivided:
        warnings.warn(
            f"The parts of {some_of(undivided)} were not found, so Muon takes each as one matrix. "
            "Pass the model and give its attention modules a `num_heads` or `head_dim` attribute, "
            "or choose a rule with blocks=.",
            stacklevel=2,
        )
    return chosen
