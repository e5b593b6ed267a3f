"""`DeepSpeedConfig`: a run's config as written, and as the Trainer and Accelerate complete it."""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import convert_entry
from minimoment.tools.runconfig.origins import Origin, Sourced
from minimoment.tools.runconfig.parse.documents import Keys
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.translate.deepspeed_keys import ZERO
from minimoment.tools.runconfig.values import Converter

Source = Literal["json", "accelerate", "stand-in"]

GATHER_ON_SAVE = f"{ZERO}.stage3_gather_16bit_weights_on_model_save"


class ZeroSetting(NamedTuple):
    """A setting that is a key of the `zero_optimization` section."""

    key: str
    convert: Converter
    default: Any


_SIZE = values.integer(0)
#: minimoment's flag for each of these settings overrides its key, whatever the file says.
ZERO_SETTINGS = {
    "offload_optimizer": ZeroSetting("offload_optimizer.device", values.device, "none"),
    "offload_param": ZeroSetting("offload_param.device", values.device, "none"),
    "overlap_comm": ZeroSetting("overlap_comm", values.switch, default=False),
    "contiguous_gradients": ZeroSetting("contiguous_gradients", values.switch, default=True),
    "reduce_bucket_size": ZeroSetting("reduce_bucket_size", values.integer(1), 500_000_000),
    "allgather_bucket_size": ZeroSetting("allgather_bucket_size", _SIZE, 500_000_000),
    "prefetch_bucket_size": ZeroSetting("stage3_prefetch_bucket_size", _SIZE, 50_000_000),
    "param_persistence_threshold": ZeroSetting("stage3_param_persistence_threshold", _SIZE, 10**5),
    "max_live_parameters": ZeroSetting("stage3_max_live_parameters", _SIZE, 1_000_000_000),
    "max_reuse_distance": ZeroSetting("stage3_max_reuse_distance", _SIZE, 1_000_000_000),
    "sub_group_size": ZeroSetting("sub_group_size", _SIZE, 1_000_000_000),
}
#: The keys that the Trainer compares with its arguments, and the settings that each one must match.
TRAINER_CHECKED_KEYS = {
    "train_micro_batch_size_per_gpu": ("batch_size",),
    "gradient_accumulation_steps": ("gradient_accumulation_steps",),
    "gradient_clipping": ("max_grad_norm",),
    "optimizer.params.lr": ("learning_rate",),
    "optimizer.params.betas": ("adam_beta1", "adam_beta2"),
    "optimizer.params.eps": ("adam_epsilon",),
    "optimizer.params.weight_decay": ("weight_decay",),
    "scheduler.params.warmup_max_lr": ("learning_rate",),
    "fp16.enabled": ("mixed_precision",),
    "bf16.enabled": ("mixed_precision",),
}
#: What DeepSpeed's Adam uses for a parameter that is left out.
ADAM_DEFAULTS = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def get(config: Mapping[str, Any], key: str, otherwise: Any = None) -> Any:
    """The value of a key such as "bf16.enabled"."""
    value: Any = config
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return otherwise if value is None else value


def put(config: dict[str, Any], key: str, value: Any) -> None:
    """Set a key such as "bf16.enabled", and create its sections if they are missing."""
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(config.get(section), dict):
            config[section] = {}
        config = config[section]
    config[last] = value


def from_arguments(settings: RunSettings) -> dict[str, Any]:
    """The keys that the Trainer fills if they are "auto", and else compares with its arguments."""
    accumulated = settings.batch_size * settings.gradient_accumulation_steps
    copied = {key: getattr(settings, names[0]) for key, names in TRAINER_CHECKED_KEYS.items()}
    return copied | {
        "train_batch_size": accumulated * settings.gpus,
        "optimizer.params.betas": [settings.adam_beta1, settings.adam_beta2],
        "fp16.enabled": settings.mixed_precision == "float16",
        "bf16.enabled": settings.mixed_precision == "bfloat16",
    }


def from_model(hidden_size: int) -> dict[str, int]:
    """The values that the Trainer gives to the "auto" sizes that depend on the model."""
    return {
        f"{ZERO}.reduce_bucket_size": hidden_size**2,
        f"{ZERO}.stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        f"{ZERO}.stage3_param_persistence_threshold": 10 * hidden_size,
    }


def _fill_auto(config: dict[str, Any], derived: Mapping[str, Any]) -> None:
    for key, value in derived.items():
        if get(config, key) == "auto":
            put(config, key, value)


@dataclass
class DeepSpeedConfig:
    """A DeepSpeed config. Its methods name keys with dots, as in "zero_optimization.stage".

    Attributes:
        source: "json" is the user's own config. "accelerate" is built from Accelerate's options.
            "stand-in" is built here, for a preset, a file that was not found, or `--zero_stage`.
        written: As its author wrote it, with the changes that flags such as `--zero_stage` make.
        config_origin: Where the config as a whole came from.
        origins: Where each key came from.
        resolved: As `deepspeed.initialize` will get it. A value that depends on the number of
            steps, or on a model that is not known, is still "auto".
        no_trainer: Whether the script calls DeepSpeed itself, so that no Trainer completes it.
    """

    source: Source
    written: dict[str, Any]
    config_origin: Origin
    origins: dict[Keys, Origin] = field(default_factory=dict)
    resolved: dict[str, Any] = field(default_factory=dict)
    no_trainer: bool = False

    @property
    def file(self) -> str:
        return self.config_origin.file

    def origin(self, key: str) -> Origin:
        """Where a key was written. For a missing key, the file in which it would be."""
        if origin := self.origins.get(tuple(key.split("."))):
            return origin
        return Origin("file", key, self.file) if self.source == "json" else self.config_origin

    def find(self, convert: Converter, *keys: str) -> Sourced | None:
        """The converted value of the first of `keys` that is set and is not "auto"."""
        for key in keys:
            if (value := get(self.written, key, "auto")) != "auto":
                return convert_entry(Sourced(value, self.origin(key)), convert)
        return None

    def changed_by_flag(self, setting: str) -> bool:
        key = "stage" if setting == "zero_stage" else ZERO_SETTINGS[setting].key
        return self.origin(f"{ZERO}.{key}").kind == "flag"

    @property
    def has_own_file(self) -> bool:
        """Whether it is a JSON file of the user's, and not a section inside another file."""
        return self.source == "json" and not self.config_origin.key

    def set(self, key: str, entry: Sourced) -> None:
        put(self.written, key, entry.value)
        self.origins[tuple(key.split("."))] = entry.origin

    def resolve(self, settings: RunSettings, hidden_size: int | None) -> None:
        """Set `resolved`: fill the "auto" values, and add the keys that Accelerate adds."""
        config = self.resolved = deepcopy(self.written)
        derived = from_arguments(settings) | (from_model(hidden_size) if hidden_size else {})
        _fill_auto(config, derived)
        _fill_auto(
            config, {"scheduler.params.warmup_min_lr": 0, f"{ZERO}.stage": settings.zero_stage}
        )
        for name in ("offload_optimizer", "offload_param"):
            _fill_auto(config, {f"{ZERO}.{name}.device": getattr(settings, name)})
        _fill_auto(config, {GATHER_ON_SAVE: False})
        if self.no_trainer:
            return
        config.setdefault("gradient_accumulation_steps", 1)
        config.setdefault("bf16", {"enabled": derived["bf16.enabled"]})
        fp16 = (
            {"enabled": True, "auto_cast": True} if derived["fp16.enabled"] else {"enabled": False}
        )
        config.setdefault("fp16", fp16)
        if "optimizer" not in config:
            config["zero_allow_untested_optimizer"] = True

    def filled(self, *, hidden_size: int, total_steps: int, gpus: int) -> dict[str, Any]:
        """A copy with no "auto" left, for `verify`'s run with its own model, length and GPUs."""
        config = deepcopy(self.resolved)
        for key, size in from_model(hidden_size).items():
            if get(self.written, key) == "auto":
                put(config, key, size)
        steps = {"total_num_steps": total_steps, "warmup_num_steps": 1}
        _fill_auto(config, {f"scheduler.params.{key}": value for key, value in steps.items()})
        factors = [config.get(key) for key in BATCH_KEYS[1:]]
        if self.written.get("train_batch_size") == "auto" and None not in factors:
            config["train_batch_size"] = gpus * math.prod(map(values.integer(1), factors))
        return config
