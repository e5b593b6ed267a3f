"""Checks that a DeepSpeed config will not replace one of our optimizers by DeepSpeed's own."""

from typing import Any

from minimoment.core.errors import InputError

_FORCE_CPU_ADAM = "zero_force_ds_cpu_optimizer"


def prepare_deepspeed_config(config: dict[str, Any], name: str, file: str | None = None) -> None:
    """Refuse the settings that conflict with our optimizer, and turn off the default that does.

    This changes `config` in place. `name` is the optimizer's class and `file` the config's path,
    both for messages.
    """
    where = file or "the DeepSpeed config"
    # With this section, the Trainer leaves the optimizer to DeepSpeed (`deepspeed_optim_sched`):
    # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/deepspeed.py#L578
    if "optimizer" in config:
        raise InputError(
            f'The "optimizer" section of {where} would replace minimoment\'s {name}. Delete that '
            "section: the learning rate, betas, eps and weight decay then come from your arguments."
        )
    zero = config.get("zero_optimization")
    zero = zero if isinstance(zero, dict) else {}
    offload = zero.get("offload_optimizer") or {}
    if offload.get("device") == "nvme":
        raise InputError(
            f'minimoment cannot keep its state on NVMe. In {where}, set the "device" of '
            'offload_optimizer to "cpu".'
        )
    adam_only_keys = [key for key in ("zenflow", "reflow") if zero.get(key) is not None]
    if offload.get("super_offload"):
        adam_only_keys.append("super_offload")
    if adam_only_keys:
        raise InputError(
            f'"{adam_only_keys[0]}" in {where} steps with DeepSpeed\'s own Adam, and not with '
            f"minimoment's {name}. Delete it."
        )
    if offload.get("device", "none") != "none" or zero.get("cpu_offload"):
        # This key is true by default. Accelerate then replaces the optimizer (see accelerate.py),
        # and DeepSpeed's `_configure_optimizer` refuses it:
        # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/engine.py#L2527
        if config.get(_FORCE_CPU_ADAM):
            raise InputError(
                f'"{_FORCE_CPU_ADAM}": true in {where} would replace minimoment\'s {name} by '
                "DeepSpeedCPUAdam. Delete it: ours then steps on its own CPU kernels."
            )
        config[_FORCE_CPU_ADAM] = False
