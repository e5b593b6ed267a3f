"""What a run was started with, as the first line of its records has it."""

import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from minimoment import __version__
from minimoment.core.dtypes import dtype_name
from minimoment.tools.watch.measuring.model import WatchedModel
from minimoment.torch.engines.deepspeed import RunningEngine

_LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate", "peft", "trl")
#: Records get shared, so nothing that may be a credential goes into them.
_SECRET = re.compile(r"(^|_)(token|key|secret|password)$", re.IGNORECASE)
#: What differs between any two runs, or is recorded elsewhere.
_TRAINER_NOISE = ("output_dir", "logging_dir", "run_name", "deepspeed", "resume_from_checkpoint")
_GROUP_NOISE = ("params", "param_names", "lr", "step")
_OUR_OPTIONS = ("max_grad_norm", "max_grad_ratio")


def releases() -> dict[str, str]:
    """Of the libraries that are really loaded, which need not be the installed ones."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {"minimoment": __version__} | {name: str(text) for name, text in loaded.items() if text}


def settings_of(
    model: WatchedModel, optimizer: Any, engine: RunningEngine | None, trainer: Any
) -> dict[str, Any]:
    groups = [
        {"lr": group.get("initial_lr", group.get("lr"))}
        | {key: value for key, value in group.items() if key not in _GROUP_NOISE}
        for group in optimizer.param_groups
    ]
    cls = type(optimizer)
    settings = {
        "dtype": sorted({dtype_name(use.tensor.dtype) for use in model.uses}),
        "trained_parameters": sum(info.role.numel for info in model.infos),
        "seed": torch.initial_seed(),
        "optimizer": {
            "class": f"{cls.__module__.partition('.')[0]}.{cls.__name__}",
            **{name: getattr(optimizer, name) for name in _OUR_OPTIONS if hasattr(optimizer, name)},
            "groups": dict(enumerate(groups[:16])),
        },
    }
    if engine:
        settings["deepspeed"] = engine.config
    if trainer:
        arguments = trainer.args.to_dict().items()
        settings["trainer"] = {key: value for key, value in arguments if key not in _TRAINER_NOISE}
    return _plain(settings)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            str(key): _plain(each) for key, each in value.items() if not _SECRET.search(str(key))
        }
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)  # JSON has no inf
    if value is None or isinstance(value, str | int):
        return value
    return str(value) if isinstance(value, torch.dtype) else type(value).__name__
