"""The part of `layerwise=true` that is the same in Hugging Face's Trainer and in Lightning."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from minimoment.core.errors import InputError
from minimoment.trainers import modes


def unsupported_error(cause: str, fix: str) -> InputError:
    return modes.unsupported_error(modes.LAYERWISE, cause, fix)


@contextmanager
def stepping(
    model: Any, optimizer: Any, *, clip: str, max_norm: float | None, scaler: Any
) -> Iterator[None]:
    """Turn on `layerwise` for the body, and make the optimizer clip at the trainer's `max_norm`.

    If the user has called `layerwise()` already, that handle is used, and is left on.
    """
    from minimoment.torch.layerwise.handle import layerwise

    handle = None if optimizer._layerwise else layerwise(model, optimizer, clip=clip, scaler=scaler)
    own_limit = optimizer.max_grad_norm
    optimizer.max_grad_norm = lower_limit(own_limit, max_norm)
    try:
        yield
    finally:
        optimizer.max_grad_norm = own_limit
        if handle:
            handle.remove()


def lower_limit(own_limit: float | None, max_norm: float | None) -> float | None:
    """To clip at a trainer's norm and then at the optimizer's own is to clip at the lower one."""
    return min((limit for limit in (own_limit, max_norm) if limit and limit > 0), default=None)


def announce(optimizer: Any, *, costs: Iterable[str]) -> None:
    """Log that the mode is on, and how it clips. `costs` are as for `modes.announce`."""
    limit = optimizer.max_grad_norm
    if limit in (None, float("inf")):
        clip = "nothing is clipped"
    elif optimizer._layerwise._clip == "predicted":
        clip = f"the clip at {limit:g} uses a predicted norm"
    else:
        clip = f"the clip at {limit:g} is exact"
    line = f"minimoment steps layerwise, with one block's gradients alive: {clip}."
    modes.announce(modes.LAYERWISE, line, costs)
