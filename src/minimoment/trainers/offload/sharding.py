"""Gives a Trainer on several ranks FSDP2 with `CPUOffloadPolicy`, through Accelerate's plugin."""

import logging
from collections.abc import Callable
from typing import Any

import accelerate
from torch import nn

from minimoment.torch.engines.dtensor import is_dtensor
from minimoment.torch.layerwise.blocks import require_blocks
from minimoment.trainers.modes import OFFLOAD, unsupported_error
from minimoment.trainers.patching import temporary_attribute, wrap

_logger = logging.getLogger("minimoment")


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def is_ours(trainer: Any) -> bool:
    """Whether the script asked for no engine, and `turn_on` chose FSDP2."""
    return trainer.is_fsdp_enabled and hasattr(_plugin(trainer), "_from_minimoment")


def _plugin(trainer: Any) -> Any:
    return trainer.accelerator.state.fsdp_plugin


def turn_on(trainer: Any) -> None:
    """Make the Trainer shard its model with CPU offload, when it first trains or evaluates."""
    from torch.distributed.fsdp import CPUOffloadPolicy
    from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

    if is_sharded(trainer.model):  # The script has done it. `layerwise` checks how.
        return
    blocks = require_blocks(trainer.model)
    _check(trainer)
    if not trainer.is_fsdp_enabled:
        _add_plugin(trainer)
    plugin = _plugin(trainer)
    # torch rounds each pinned tensor up to a power of two, which can nearly double the weights.
    plugin.cpu_offload = CPUOffloadPolicy(pin_memory=False)
    # Whatever the script's settings say, no more than a block may be on the GPU at a time.
    plugin.reshard_after_forward, plugin.auto_wrap_policy = True, transformer_auto_wrap_policy
    plugin.transformer_cls_names_to_wrap = sorted({type(b).__name__ for b in blocks.values()})

    def without_upcast(original: Callable[..., Any], *args: Any) -> Any:
        # Under mixed precision, Accelerate would cast the weights to fp32 before it shards them:
        # https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/utils/fsdp_utils.py#L740
        with temporary_attribute(trainer.accelerator.state, "_mixed_precision", "no"):
            return original(*args)

    wrap(trainer.accelerator, "_prepare_fsdp2", without_upcast)


def _check(trainer: Any) -> None:
    if not hasattr(accelerate.Accelerator, "is_fsdp2"):
        cause = f"several ranks and accelerate {accelerate.__version__}, which has no FSDP2"
        raise unsupported_error(OFFLOAD, cause, "Upgrade accelerate, or run one process")
    for setting, problem in [
        ("bf16_full_eval", "moves the shards to the GPU"),
        ("fp16_full_eval", "moves the shards to the GPU"),
        ("sync_ref_model", "needs the reference model to be sharded too"),
    ]:
        if getattr(trainer.args, setting, False):
            cause = f"{setting} on several ranks, which {problem}"
            raise unsupported_error(OFFLOAD, cause, "Turn it off")


def _add_plugin(trainer: Any) -> None:
    """Do what `Accelerator(fsdp_plugin=...)` does, for an Accelerator that exists already.

    https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/state.py#L971-L977
    """
    state = trainer.accelerator.state
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type="FULL_STATE_DICT", cpu_ram_efficient_loading=False
    )
    if state.mixed_precision != "no":
        plugin.set_mixed_precision(state.mixed_precision)
    plugin._from_minimoment = True
    state.fsdp_plugin, state.distributed_type = plugin, accelerate.DistributedType.FSDP
    trainer.is_fsdp_enabled = True
    if trainer.is_world_process_zero():
        ranks = trainer.args.world_size
        _logger.warning("minimoment turns on FSDP2, to offload the model on %d ranks.", ranks)
