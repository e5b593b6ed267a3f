"""What the two modes that keep no gradients, `layerwise` and `step_in_backward`, have in common."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe

# This is not a child of a trainer's logger, since some of those are silent by default. The user
# must always learn that a mode is on.
_logger = logging.getLogger("minimoment")

LAYERWISE, IN_BACKWARD = "layerwise", "step_in_backward"
#: This is `layerwise` with the model on the host. It has its own name only in messages.
OFFLOAD = "offload"
USE_ONE_GPU = "Run one process on one GPU (CUDA_VISIBLE_DEVICES=0)"


def mode_of(recipe: Recipe | None) -> str | None:
    """The name of the mode that a recipe turns on, or None for the ordinary step."""
    if recipe is None:
        return None
    return LAYERWISE if recipe.layerwise else IN_BACKWARD if recipe.in_backward else None


def unsupported_error(mode: str, cause: str, fix: str) -> InputError:
    return InputError(f"{mode} does not work with {cause}. {fix}.")


def announce(mode: str, line: str, costs: Iterable[str]) -> None:
    """Log that a mode is on, and then each setting that undoes some of its memory saving."""
    _logger.warning("%s", line)
    for cost in costs:
        _logger.warning("minimoment: this undoes some of %s's saving: %s.", mode, cost)


class WeightSize(NamedTuple):
    numel: int
    trained_in_fp32: bool


def fp32_costs(weights: Iterable[WeightSize], fix: str) -> Iterator[str]:
    """Yield one cost for `announce` if most of a model is trained in fp32, and otherwise none."""
    weights = list(weights)
    in_fp32 = sum(weight.numel for weight in weights if weight.trained_in_fp32)
    if 2 * in_fp32 > sum(weight.numel for weight in weights):
        yield f"the weights are fp32, at 4 bytes each where bf16 takes 2. {fix}"


def torch_sizes(model: Any) -> Iterator[WeightSize]:
    for weight in model.parameters():
        yield WeightSize(weight.numel(), weight.requires_grad and weight.element_size() > 2)
