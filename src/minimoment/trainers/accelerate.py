"""The patch for Accelerate, which under offload rebuilds any optimizer as DeepSpeedCPUAdam."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from minimoment.trainers.deepspeed_config import admit_our_optimizer
from minimoment.trainers.patching import need, wrap
from minimoment.trainers.trainer import is_ours


def patch_accelerator(module: ModuleType) -> None:
    def prepare(original: Callable[..., Any], accelerator: Any, *given: Any, **more: Any) -> Any:
        for optimizer in filter(is_ours, given):
            if accelerator.distributed_type == "DEEPSPEED":
                config = accelerator.state.deepspeed_plugin.deepspeed_config
                admit_our_optimizer(config, type(optimizer).__name__)
        return original(accelerator, *given, **more)

    wrap(need(module, "Accelerator"), "prepare", prepare)
