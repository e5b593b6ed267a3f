"""The part of `step_in_backward=true` that is the same in every training framework.

`trainer_modes.py`, `paddle_backward.py` and `lightning.py` use it to turn the mode on, and to
tell the user how the training differs.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe
from minimoment.trainers import modes


def unsupported_error(cause: str, fix: str) -> InputError:
    return modes.unsupported_error(modes.IN_BACKWARD, cause, fix)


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

    `clip_setting` is the trainer's name for `max_norm`. `costs` are as for `modes.announce`.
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
    line = f"minimoment steps in the backward pass: {steps}; {clip}; grad_norm is the last batch's."
    modes.announce(modes.IN_BACKWARD, line, costs)
