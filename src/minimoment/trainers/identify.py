"""Tells which optimizer a framework is really about to step. This module imports no framework."""

import sys
from typing import Any


def unwrap_optimizer(optimizer: Any) -> Any:
    """The torch optimizer inside the wrappers of Accelerate, DeepSpeed and BAdam."""
    while True:
        inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "base_optimizer", None)
        if inner is None or inner is optimizer:
            return optimizer
        optimizer = inner


def unwrap_paddle_optimizer(optimizer: Any) -> Any:
    """The Paddle optimizer inside the wrappers for sharding and for main gradients."""
    while hasattr(optimizer, "_inner_opt"):
        optimizer = optimizer._inner_opt
    return optimizer


def is_ours(optimizer: Any) -> bool:
    """Whether this is one of minimoment's torch optimizers."""
    base = sys.modules.get("minimoment.torch.base")
    return base is not None and isinstance(optimizer, base.Optimizer)


def describe(optimizer: Any) -> str:
    """The optimizer's class for a message, with its formats if it is one of minimoment's."""
    cls = type(optimizer)
    if not hasattr(optimizer, "_algorithm"):
        return f"{cls.__module__}.{cls.__name__}"
    group = getattr(optimizer, "param_groups", [{}])[0]
    formats = [f"{key}={group[key]}" for key in ("moments", "master_bits") if key in group]
    return ", ".join([f"minimoment.{cls.__name__}", *formats])
