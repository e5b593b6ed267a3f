"""The patches for the functions with which DPO and GRPO shard a reference model, on several ranks.

A release that lacks one of them has nothing to patch.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from minimoment.trainers.offload import early
from minimoment.trainers.patching import wrap

Original = Callable[..., Any]


def patch_fsdp2_prepare_model(module: ModuleType) -> None:
    """LLaMA-Factory shards its reference model with this function, which takes it block by block.

    https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/utils/fsdp_utils.py#L740
    """

    def prepare(original: Original, accelerator: Any, model: Any) -> Any:
        early.return_to_host(model)
        return original(accelerator, model)

    if hasattr(module, "fsdp2_prepare_model"):
        wrap(module, "fsdp2_prepare_model", prepare)


def patch_prepare_fsdp(module: ModuleType) -> None:
    """Keep TRL's and ms-swift's `prepare_fsdp` from sharding a reference model.

    TRL's makes one unit of it, which FSDP2 would gather on the GPU whole:
    https://github.com/huggingface/trl/blob/v1.20.0/trl/models/utils.py#L293

    Offloaded, it needs no sharding. Its weights are never written, so if they are mapped from a
    file, the ranks on one machine share them.
    """

    def prepare(original: Original, model: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if not early.is_expected():
            return original(model, accelerator, *args, **kwargs)
        early.claim(model, accelerator.device)
        return model.eval()

    if hasattr(module, "prepare_fsdp"):
        wrap(module, "prepare_fsdp", prepare)
