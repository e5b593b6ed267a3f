"""The settings of a DeepSpeed config that would put another optimizer in the place of ours."""

from typing import Any

from minimoment.core.errors import InputError

_FORCE = "zero_force_ds_cpu_optimizer"


def admit_our_optimizer(config: dict[str, Any], name: str, file: str | None = None) -> None:
    """Change the defaults that stand in our optimizer's way, and refuse what was written so."""
    where = file or "the DeepSpeed config"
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
    own_adam = [key for key in ("zenflow", "reflow") if zero.get(key) is not None]
    own_adam += ["super_offload"] if offload.get("super_offload") else []
    if own_adam:
        raise InputError(
            f'"{own_adam[0]}" in {where} steps with DeepSpeed\'s own Adam, and not with '
            f"minimoment's {name}. Delete it."
        )
    if offload.get("device", "none") != "none" or zero.get("cpu_offload"):
        if config.get(_FORCE):
            raise InputError(
                f'"{_FORCE}": true in {where} would replace minimoment\'s {name} by '
                "DeepSpeedCPUAdam. Delete it: ours then steps on its own CPU kernels."
            )
        config[_FORCE] = False
