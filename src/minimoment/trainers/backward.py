"""The part of `step_in_backward=true` that is the same in every training framework.

`trainer_backward.py`, `paddle_backward.py` and `lightning.py` use it to turn the mode on, and to
tell the user how the training differs.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe

# This is not a child of a trainer's logger, since some of those are silent by default. The user
# must always learn that the algorithm has changed.
_logger = logging.getLogger("minimoment")

USE_ONE_GPU = "Run one process on one GPU (CUDA_VISIBLE_DEVICES=0)"


def unsupported_error(cause: str, fix: str) -> InputError:
    return InputError(f"step_in_backward does not work with {cause}. {fix}.")


@contextmanager
def stepping(
    optimizer: Any, recipe: Recipe, *, passes: int, max_norm: float | None, scaler: Any
) -> Iterator[None]:
    """Turn on `step_in_backward()` for the body, with `passes` accumulated batches in a step.

    The trainer's clipping at `max_norm` needs all gradients at once, so `max_grad_ratio` replaces
    it.
    """
    handle = optimizer.step_in_backward(accumulate=passes, scaler=scaler)
    handle._trainer_does_not_clip = True  # The caller disables the clipping, so do not warn of it.
    arguments = recipe.arguments(max_norm)
    optimizer.max_grad_ratio = arguments.get("max_grad_ratio", optimizer.max_grad_ratio)
    try:
        yield
    finally:
        handle.remove()


def announce(
    optimizer: Any, *, passes: int, clip_setting: str, max_norm: float | None, costs: Iterable[str]
) -> None:
    """Log how the training differs from the ordinary step.

    `clip_setting` is the trainer's name for `max_norm`. Each of `costs` is logged too, and
    describes a setting that undoes some of the memory saving.
    """
    if passes > 1:
        steps = (
            f"the {passes} accumulated batches are not summed, each is a small step at "
            f"lr/sqrt({passes})"
        )
    else:
        steps = "each batch is one step"
    ratio = optimizer.max_grad_ratio
    if ratio is None and max_norm:
        clip = f"{clip_setting}={max_norm:g} is not used, and nothing is clipped"
    elif ratio is None:
        clip = "nothing is clipped"
    elif max_norm:
        clip = f"{clip_setting}={max_norm:g} became max_grad_ratio={ratio:g}, for each tensor"
    else:
        clip = f"clipping is max_grad_ratio={ratio:g}, for each tensor"
    _logger.warning(
        "minimoment steps in the backward pass: %s; %s; grad_norm is the last batch's.", steps, clip
    )
    for cost in costs:
        _logger.warning("minimoment: this undoes some of step_in_backward's saving: %s.", cost)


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
