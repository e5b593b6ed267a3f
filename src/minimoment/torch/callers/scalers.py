"""Loss scalers, and Lightning, which asks their question for another purpose."""

import sys
from typing import Any

from torch import Tensor

from minimoment.core.errors import InputError

_LIGHTNING = ("lightning.", "lightning_fabric.", "pytorch_lightning.")


def step_supports_amp_scaling(optimizer: Any) -> bool:
    """If true, GradScaler hands over its scale and verdict as tensors, and the host never waits.

    FSDP1's scaler agrees on a verdict between the ranks only if it is told no. Lightning
    refuses to clip unless it is told no, and then unscales first; it reads this same attribute
    of the bare optimizer, so only the caller tells the two apart.
    """
    caller = sys._getframe(1).f_globals.get("__name__", "")
    return not (optimizer._registry.flattened or caller.startswith(_LIGHTNING))


def active_scaler(scaler: Any) -> Any:
    """The scaler, or None if it is switched off."""
    if scaler is not None and not hasattr(scaler, "_per_optimizer_states"):
        if hasattr(scaler, "is_enabled") and not scaler.is_enabled():
            return None
        raise InputError(f"scaler must be a torch.amp.GradScaler, not a {type(scaler).__name__}.")
    return scaler


def loss_scale(scaler: Any) -> Tensor:
    """`get_scale()` would make the host wait."""
    if scaler._scale is None:
        raise InputError("The scaler has scaled no loss. Call scaler.scale(loss).backward().")
    return scaler._scale


def tell_scaler(scaler: Any, optimizer: Any, overflows: Tensor) -> None:
    """Leave the verdict where `update()` reads it. Its own search finds no gradients."""
    found = overflows.to(scaler._scale.device).reshape(1)
    scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {found.device: found}
