"""Collects the releases and settings of a run, for the first line of its records."""

import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from minimoment import __version__
from minimoment.core.dtypes import dtype_name
from minimoment.tools.watch.measuring.watched_model import WatchedModel
from minimoment.torch.engines.deepspeed import RunningEngine

_LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate", "peft", "trl")
#: Records get shared, so nothing that may be a credential goes into them.
_SECRET_KEY = re.compile(r"(^|_)(token|key|secret|password)$", re.IGNORECASE)
#: Trainer arguments that differ between any two runs, or that are recorded elsewhere.
_OMITTED_ARGUMENTS = (
    "output_dir",
    "logging_dir",
    "run_name",
    "deepspeed",
    "resume_from_checkpoint",
)
#: Keys of a parameter group that are no settings, or that change as the run goes on.
_OMITTED_GROUP_KEYS = ("params", "param_names", "lr", "step")
_MAX_GROUPS = 16
#: Options that our optimizers keep as attributes, and not in their groups.
_OUR_OPTIONS = ("max_grad_norm", "max_grad_ratio")


def loaded_releases() -> dict[str, str]:
    """The versions of the libraries that this process has imported, whatever is installed."""
    releases = {"minimoment": __version__}
    for name in _LIBRARIES:
        version = getattr(sys.modules.get(name), "__version__", None)
        if version:
            releases[name] = str(version)
    return releases


def collect_settings(
    model: WatchedModel, optimizer: Any, engine: RunningEngine | None, trainer: Any
) -> dict[str, Any]:
    settings = {
        "dtype": sorted({dtype_name(use.tensor.dtype) for use in model.uses}),
        "trained_parameters": sum(info.role.numel for info in model.infos),
        "seed": torch.initial_seed(),
        "optimizer": _optimizer_settings(optimizer),
    }
    if engine:
        settings["deepspeed"] = engine.config
    if trainer:
        settings["trainer"] = _without(trainer.args.to_dict(), _OMITTED_ARGUMENTS)
    return _to_json(settings)


def _optimizer_settings(optimizer: Any) -> dict[str, Any]:
    package = type(optimizer).__module__.partition(".")[0]
    settings: dict[str, Any] = {"class": f"{package}.{type(optimizer).__name__}"}
    for name in _OUR_OPTIONS:
        if hasattr(optimizer, name):
            settings[name] = getattr(optimizer, name)
    if layerwise := getattr(optimizer, "_layerwise", None):
        settings["layerwise"] = f"clip={layerwise._clip}"
    settings["groups"] = {}
    for index, group in enumerate(optimizer.param_groups[:_MAX_GROUPS]):
        base_lr = group.get("initial_lr", group.get("lr"))
        settings["groups"][index] = {"lr": base_lr, **_without(group, _OMITTED_GROUP_KEYS)}
    return settings


def _without(mapping: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _to_json(value: Any) -> Any:
    """The value in JSON's types and without secrets. Any other object becomes its class's name."""
    if isinstance(value, Mapping):
        return {
            str(key): _to_json(item)
            for key, item in value.items()
            if not _SECRET_KEY.search(str(key))
        }
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)  # JSON has no inf
    if value is None or isinstance(value, str | int):
        return value
    return str(value) if isinstance(value, torch.dtype) else type(value).__name__
