"""Accelerate. All that we assume of its internals is here."""

import inspect
import sys
from typing import Any

from torch import Tensor

from minimoment.core.errors import InputError


def _get_defaults(optimizer: Any) -> dict[str, Any]:
    if sys._getframe(1).f_code.co_name == "map_pytorch_optim_to_deepspeed":
        raise InputError(
            "Accelerate would replace this optimizer by DeepSpeedCPUAdam. Set "
            '"zero_force_ds_cpu_optimizer": false in the DeepSpeed config, or call '
            "minimoment.register() first."
        )
    return vars(optimizer)["defaults"]


def _set_defaults(optimizer: Any, value: dict[str, Any]) -> None:
    vars(optimizer)["defaults"] = value


#: `Optimizer.defaults`. Under offload, Accelerate builds a DeepSpeedCPUAdam in the place of any
#: optimizer. It reads `defaults` to do so, and that is the only sign of it that the optimizer gets.
guarded_defaults: Any = property(_get_defaults, _set_defaults)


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
