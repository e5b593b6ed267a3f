"""Reads DeepSpeed's and FSDP's settings from a Trainer's arguments and from Accelerate's variables.

https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/utils/launch.py
"""

import json
import os
from typing import Any

from torch import nn

from minimoment.tools.plan.from_trainer.marks import AFTER_DEEPSPEED, argument
from minimoment.tools.plan.tracing.meta_model import pretrained_parts
from minimoment.trainers.engines import uses_deepspeed, uses_fsdp

_FSDP_OPTIONS = (
    *("version", "reshard_after_forward", "sharding_strategy", "offload_params", "cpu_offload"),
    "activation_checkpointing",
)


def engine_settings(args: Any, model: nn.Module) -> dict[str, Any]:
    if uses_deepspeed(args):
        return {"deepspeed": _deepspeed_config(args), "sharded_loading": _uses_zero_init(model)}
    if not uses_fsdp(args):
        return {}
    options = {key.removeprefix("FSDP_").lower(): os.environ[key] for key in _variables("FSDP_")}
    for key, value in (argument(args, "fsdp_plugin_args") or {}).items():
        options[key.removeprefix("fsdp_")] = value
    known = {key: str(options[key]) for key in _FSDP_OPTIONS if options.get(key) is not None}
    settings = {"fsdp": "true", "fsdp_config": json.dumps({"version": 1, **known})}
    if known.get("activation_checkpointing", "").lower() == "true":
        return {**settings, "gradient_checkpointing": True}
    return settings


def splits_tensors_or_sequences(args: Any) -> bool:
    config = argument(args, "parallelism_config")
    sizes = [getattr(config, f"{kind}_size", 1) or 1 for kind in ("tp", "cp", "sp")]
    sizes += [os.environ.get(f"PARALLELISM_CONFIG_{kind}_SIZE", 1) for kind in ("TP", "CP", "SP")]
    sizes += [argument(args, name) or 1 for name in ("tp_size", "sequence_parallel_size")]
    return max(map(int, sizes)) > 1


def _variables(prefix: str) -> list[str]:
    return [name for name in os.environ if name.startswith(prefix)]


def _deepspeed_config(args: Any) -> str:
    """The path of its file, or the JSON itself."""

    def variable(name: str, default: str = "none") -> str:
        return os.environ.get(f"ACCELERATE_DEEPSPEED_{name}", default)

    config = args.deepspeed or variable("CONFIG_FILE")
    if config == "none":
        config = {
            "zero_optimization": {
                "stage": int(variable("ZERO_STAGE", "2")),
                "offload_optimizer": {"device": variable("OFFLOAD_OPTIMIZER_DEVICE")},
                "offload_param": {"device": variable("OFFLOAD_PARAM_DEVICE")},
            }
        }
    return json.dumps(config, default=str) if isinstance(config, dict) else str(config)


def _uses_zero_init(model: nn.Module) -> bool:
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        return True
    is_off = os.environ.get("ACCELERATE_DEEPSPEED_ZERO3_INIT", "").lower() == "false"
    return not is_off and any(vars(part).get(AFTER_DEEPSPEED) for part in pretrained_parts(model))
