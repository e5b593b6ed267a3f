"""Checks of the options that every optimizer takes."""

import math
from collections.abc import Sequence
from typing import Any

from minimoment.core.errors import InputError, check_choice
from minimoment.core.formats import BACKENDS


def check_rates(lr: Any, betas: Sequence[Any], eps: Any, weight_decay: Any) -> None:
    """Refuse the numbers for which AdamW is not defined."""
    for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
        if not 0 <= _number(name, value) < math.inf:
            raise InputError(f"{name} must be a finite number of 0 or more, not {value}.")
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise InputError(f"betas must be a pair such as (0.9, 0.999), not {betas!r}.")
    if not all(0 <= _number("each of betas", beta) < 1 for beta in betas):
        raise InputError(f"Each of betas must be at least 0 and below 1, not {betas}.")


def check_settings(max_grad_norm: Any, backend: Any, seed: Any) -> None:
    check_choice("backend", backend, BACKENDS)
    if max_grad_norm is not None and not _number("max_grad_norm", max_grad_norm) > 0:
        raise InputError(
            f"max_grad_norm must be above 0, not {max_grad_norm}. None turns clipping off."
        )
    if not hasattr(seed, "__index__"):
        raise InputError(f"seed must be a whole number, not {seed!r}.")


def _number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"{name} must be one number, not {value!r}.")
