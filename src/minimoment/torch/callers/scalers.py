"""How the optimizers work with `torch.amp.GradScaler`, partly through its private attributes."""

from typing import Any

from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.core.introspection import direct_caller

_LIGHTNING = ("lightning.", "lightning_fabric.", "pytorch_lightning.")


def step_supports_amp_scaling(optimizer: Any) -> bool:
    """The getter of `Optimizer._step_supports_amp_scaling`: whether `step()` unscales gradients.

    If so, `GradScaler.step` passes the scale and the overflow flag as tensors, and the host never
    waits for the device:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/amp/grad_scaler.py#L418
    """
    # That path does not call `unscale_`, where FSDP1's `ShardedGradScaler` all-reduces the flag:
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/sharded_grad_scaler.py#L235
    if optimizer._registry.flattened:
        return False
    # Lightning's `clip_gradients` raises if this attribute is true. If it is false, Lightning
    # unscales and then clips. It reads the same attribute of the same object as the scaler, so
    # only the caller tells them apart:
    # https://github.com/Lightning-AI/pytorch-lightning/blob/2.6.6/src/lightning/pytorch/plugins/precision/amp.py#L107
    return not direct_caller().module.startswith(_LIGHTNING)


def active_scaler(scaler: Any) -> Any:
    """Check the `scaler` argument of `step_in_backward()`. Returns None for a disabled scaler."""
    if scaler is not None and not hasattr(scaler, "_per_optimizer_states"):
        if hasattr(scaler, "is_enabled") and not scaler.is_enabled():
            return None
        raise InputError(f"scaler must be a torch.amp.GradScaler, not a {type(scaler).__name__}.")
    return scaler


def loss_scale(scaler: Any) -> Tensor:
    """The scale as a tensor. The public `get_scale` calls `item()`, which makes the host wait.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/amp/grad_scaler.py#L574
    """
    if scaler._scale is None:
        raise InputError("The scaler has scaled no loss. Call scaler.scale(loss).backward().")
    return scaler._scale


def record_overflows(scaler: Any, optimizer: Any, overflows: Tensor) -> None:
    """Store the overflows of `step_in_backward()` where `GradScaler.update` reads them.

    The scaler cannot find them itself, because the gradients are freed before it looks.
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/amp/grad_scaler.py#L538
    """
    found_inf = overflows.to(scaler._scale.device).reshape(1)
    state = scaler._per_optimizer_states[id(optimizer)]
    state["found_inf_per_device"] = {found_inf.device: found_inf}
