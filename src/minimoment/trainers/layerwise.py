"""The part of `layerwise=true` that is the same in Hugging Face's Trainer and in Lightning."""

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from minimoment.core.errors import InputError
from minimoment.trainers import modes


class _Limits(NamedTuple):
    """The norms at which an optimizer and its trainer would each clip in the ordinary step."""

    own: float | None
    trainers: float | None


_limits = weakref.WeakKeyDictionary[Any, _Limits]()


def unsupported_error(cause: str, fix: str) -> InputError:
    return modes.unsupported_error(modes.LAYERWISE, cause, fix)


@contextmanager
def stepping(
    model: Any, optimizer: Any, *, max_norm: float | None, **options: Any
) -> Iterator[None]:
    """Turn on `layerwise` for the body, and make the optimizer clip at the trainer's `max_norm`.

    `options` are those of `layerwise()`. If the user has called that already, that handle is used,
    and is left on.
    """
    from minimoment.torch.layerwise.handle import layerwise

    handle = None if optimizer._layerwise else layerwise(model, optimizer, **options)
    _limits[optimizer] = _Limits(optimizer.max_grad_norm, None)
    try:
        set_trainers_limit(optimizer, max_norm)
        yield
    finally:
        optimizer.max_grad_norm = _limits.pop(optimizer).own
        if handle:
            handle.remove()


def set_trainers_limit(optimizer: Any, max_norm: float | None) -> None:
    """To clip at the trainer's norm and then at the optimizer's own is to clip at the lower one."""
    limits = _limits[optimizer]._replace(trainers=max_norm if max_norm and max_norm > 0 else None)
    _limits[optimizer] = limits
    optimizer.max_grad_norm = min(filter(None, limits), default=None)


def trainers_limit(optimizer: Any) -> float | None:
    """The norm at which this optimizer clips in its trainer's place, if it does."""
    return _limits[optimizer].trainers if optimizer in _limits else optimizer._trainers_limit


def announce(optimizer: Any, *, device: Any, costs: Iterable[str]) -> None:
    """Log that the mode is on, and how it clips.

    `device` is where the blocks run. `costs` are as for `modes.announce`.
    """
    limit = optimizer.max_grad_norm
    if limit in (None, math.inf):
        clip = "nothing is clipped"
    elif optimizer._layerwise._clip == "predicted":
        clip = f"the clip at {limit:g} uses a predicted norm"
    else:
        clip = f"the clip at {limit:g} is exact"
    how = "with one block's gradients alive"
    if optimizer._layerwise._offloading:
        how = f"and offloads the blocks to the host, from where each visits {device}"
    line = f"minimoment steps layerwise, {how}: {clip}."
    modes.announce(modes.LAYERWISE, line, costs)
