"""Two workarounds for Accelerate, which `torch/base.py` builds into every optimizer."""

import inspect
from typing import Any

from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.core.introspection import direct_caller


def _get_defaults(optimizer: Any) -> dict[str, Any]:
    if direct_caller().function == "map_pytorch_optim_to_deepspeed":
        raise InputError(
            "Accelerate would replace this optimizer by DeepSpeedCPUAdam. Set "
            '"zero_force_ds_cpu_optimizer": false in the DeepSpeed config, or call '
            "minimoment.register() first."
        )
    if "defaults" not in vars(optimizer):
        # Lightning's wrappers inherit from the optimizer's class, and forward what they lack.
        raise AttributeError("defaults")
    return vars(optimizer)["defaults"]


def _set_defaults(optimizer: Any, value: dict[str, Any]) -> None:
    vars(optimizer)["defaults"] = value


#: `Optimizer.defaults`, as a property that raises if Accelerate is replacing the optimizer.
#: Under DeepSpeed's offload, `map_pytorch_optim_to_deepspeed` silently builds a DeepSpeedCPUAdam in
#: place of any optimizer. The optimizer can notice only because that function reads `defaults`:
#: https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/utils/deepspeed.py#L37
guarded_defaults: Any = property(_get_defaults, _set_defaults)


def report_overflow(optimizer: Any, found_inf: Tensor) -> None:
    """Tell Accelerate whether this step overflowed, so that it does not advance the scheduler then.

    `GradScaler` calls our `step()` even after an overflow, and the kernels skip the update. But
    Accelerate counts every call as an update: `patch_optimizer_step` replaces the method by a
    closure that sets `_accelerate_step_called` on Accelerate's wrapper.
    https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/optimizer.py#L215

    The corrected flag stays a tensor, so the host waits for it only when Accelerate reads it.
    """
    patched_step = vars(optimizer).get("step")
    if inspect.isfunction(patched_step) and patched_step.__module__ == "accelerate.optimizer":
        for wrapper in inspect.getclosurevars(patched_step).nonlocals.values():
            if hasattr(wrapper, "_accelerate_step_called"):
                wrapper._accelerate_step_called = found_inf == 0
