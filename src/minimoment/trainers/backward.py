"""What every trainer does, and tells its user, when it steps in the backward pass."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe

# Not below a trainer's logger: some are silenced by default, and another algorithm must be told.
_logger = logging.getLogger("minimoment")

ONE_CARD = "Run one process on one GPU (CUDA_VISIBLE_DEVICES=0)"


def refusal(cause: str, fix: str) -> InputError:
    return InputError(f"step_in_backward does not work with {cause}. {fix}.")


def innermost(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate, DeepSpeed and BAdam."""
    while True:
        inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "base_optimizer", None)
        if inner is None or inner is optimizer:
            return optimizer
        optimizer = inner


@contextmanager
def stepping(
    optimizer: Any, recipe: Recipe, passes: int, max_norm: float | None, scaler: Any
) -> Iterator[None]:
    """Step in the backward pass, with a ratio in the place of the trainer's clipping."""
    handle = optimizer.step_in_backward(accumulate=passes, scaler=scaler)
    handle._trainer_does_not_clip, ratio = True, optimizer.max_grad_ratio
    optimizer.max_grad_ratio = recipe.arguments(max_norm).get("max_grad_ratio", ratio)
    try:
        yield
    finally:
        handle.remove()


def announce(
    optimizer: Any, passes: int, setting: str, max_norm: float | None, costs: Iterable[str]
) -> None:
    """Log one line on how the training differs, and one for each thing that undoes the saving."""
    steps, ratio = "each batch is one step", optimizer.max_grad_ratio
    if passes > 1:
        steps = f"the {passes} accumulated batches are not summed, each is a small step at "
        steps += f"lr/sqrt({passes})"
    if ratio is None:
        clip = f"{setting}={max_norm:g} is not used, and " if max_norm else ""
        clip += "nothing is clipped"
    else:
        clip = f"{setting}={max_norm:g} became " if max_norm else "clipping is "
        clip += f"max_grad_ratio={ratio:g}, for each tensor"
    _logger.warning(
        "minimoment steps in the backward pass: %s; %s; grad_norm is the last batch's.", steps, clip
    )
    for cost in costs:
        _logger.warning("minimoment: this undoes some of step_in_backward's saving: %s.", cost)


def fp32_weights(sizes: Iterable[tuple[int, bool]], fix: str) -> Iterator[str]:
    """A cost, if most of a model trains in fp32. Each parameter is its size and whether it does."""
    sizes = list(sizes)
    if 2 * sum(size for size, wide in sizes if wide) > sum(size for size, _ in sizes):
        yield f"the weights are fp32, at 4 bytes each where bf16 takes 2. {fix}"


def torch_sizes(model: Any) -> Iterator[tuple[int, bool]]:
    return ((p.numel(), p.requires_grad and p.element_size() > 2) for p in model.parameters())
