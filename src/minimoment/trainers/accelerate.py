"""The patches for Accelerate: our step takes over its clip, and its DeepSpeed config is checked.

Under offload, `Accelerator.prepare` replaces any optimizer by DeepSpeedCPUAdam unless that config
forbids it (`_prepare_deepspeed`):
https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/accelerator.py#L2337-L2346
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from minimoment.trainers.clipping import clip_in_accelerate
from minimoment.trainers.deepspeed_config import prepare_deepspeed_config
from minimoment.trainers.identify import is_ours
from minimoment.trainers.patching import require_attribute, wrap


def patch_accelerator(module: ModuleType) -> None:
    def prepare(original: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        for optimizer in args:  # These are also models, data loaders and schedulers.
            if is_ours(optimizer) and accelerator.distributed_type == "DEEPSPEED":
                config = accelerator.state.deepspeed_plugin.deepspeed_config
                prepare_deepspeed_config(config, type(optimizer).__name__)
        return original(accelerator, *args, **kwargs)

    wrap(require_attribute(module, "Accelerator"), "prepare", prepare)
    wrap(module.Accelerator, "clip_grad_norm_", clip_in_accelerate)
