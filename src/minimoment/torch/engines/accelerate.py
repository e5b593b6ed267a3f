"""Accelerate. All that we assume of its internals is here."""

import inspect
from typing import Any

from torch import Tensor


def report_overflow(optimizer: Any, found_inf: Tensor) -> None:
    """Tell Accelerate whether the loss scaler's step is skipped, so that its scheduler waits.

    It takes any call of `step()` for a step, and spies on that through a closure that it puts in
    the method's place. The verdict stays a tensor, which Accelerate reads when it needs it.
    """
    spy = vars(optimizer).get("step")
    if inspect.isfunction(spy) and spy.__module__ == "accelerate.optimizer":
        for wrapper in inspect.getclosurevars(spy).nonlocals.values():
            if hasattr(wrapper, "_accelerate_step_called"):
                wrapper._accelerate_step_called = found_inf == 0
