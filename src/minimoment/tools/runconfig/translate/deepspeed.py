"""A run's DeepSpeed config: as written, and as the Trainer and Accelerate complete it."""

import math
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Arguments, typed
from minimoment.tools.runconfig.origins import Origin, Sourced, brief, default
from minimoment.tools.runconfig.parse.documents import Document, Keys, read_section
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.translate.deepspeed_keys import ZERO
from minimoment.tools.runconfig.translate.sources import Sources
from minimoment.tools.runconfig.values import Converter

Source = Literal["json", "accelerate", "stand-in"]

GATHER_ON_SAVE = f"{ZERO}.stage3_gather_16bit_weights_on_model_save"
#: The settings that are keys of that section: each key, its converter and DeepSpeed's default.
#: Our flag of the same name changes the key, whatever the file says.
ZERO_SETTINGS: dict[str, tuple[str, Converter, Any]] = {
    "offload_optimizer": ("offload_optimizer.device", values.device, "none"),
    "offload_param": ("offload_param.device", values.device, "none"),
    "overlap_comm": ("overlap_comm", values.switch, False),
    "contiguous_gradients": ("contiguous_gradients", values.switch, True),
    "reduce_bucket_size": ("reduce_bucket_size", values.whole(1), 500_000_000),
    "allgather_bucket_size": ("allgather_bucket_size", values.whole(0), 500_000_000),
    "prefetch_bucket_size": ("stage3_prefetch_bucket_size", values.whole(0), 50_000_000),
    "param_persistence_threshold": ("stage3_param_persistence_threshold", values.whole(0), 100_000),
    "max_live_parameters": ("stage3_max_live_parameters", values.whole(0), 1_000_000_000),
    "max_reuse_distance": ("stage3_max_reuse_distance", values.whole(0), 1_000_000_000),
    "sub_group_size": ("sub_group_size", values.whole(0), 1_000_000_000),
}
_ACCELERATE_KEYS: dict[str, tuple[str, Converter]] = {
    "zero_stage": (f"{ZERO}.stage", values.stage),
    "offload_optimizer_device": (f"{ZERO}.offload_optimizer.device", values.device),
    "offload_param_device": (f"{ZERO}.offload_param.device", values.device),
    "zero3_save_16bit_model": (GATHER_ON_SAVE, values.switch),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", values.whole(1)),
    "gradient_clipping": ("gradient_clipping", values.amount),
}
#: The settings from which the Trainer derives each key that it compares.
COMPARED = {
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
_PRESET = re.compile(r"(?:default-)?zero([0-3])([_-]offload)?")
_STAGE_IN_NAME = re.compile(r"(?:(?<![a-z])z|zero|stage|ds)[_-]?([0-3])(?![\dbk])")
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_SECTIONS = (
    *("fp16", "bf16", "bfloat16", "optimizer", "optimizer.params", "scheduler", "scheduler.params"),
    *("data_types", ZERO, f"{ZERO}.offload_optimizer", f"{ZERO}.offload_param"),
)


def get(config: Mapping[str, Any], key: str, otherwise: Any = None) -> Any:
    """The value of a key such as "bf16.enabled"."""
    held: Any = config
    for part in key.split("."):
        held = held.get(part) if isinstance(held, dict) else None
    return otherwise if held is None else held


def put(config: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(config.get(section), dict):
            config[section] = {}
        config = config[section]
    config[last] = value


def from_arguments(settings: RunSettings) -> dict[str, Any]:
    """The keys that the Trainer fills if they are "auto", and else compares with its arguments."""
    accumulated = settings.batch_size * settings.gradient_accumulation_steps
    copied = {key: getattr(settings, names[0]) for key, names in COMPARED.items()}
    return copied | {
        "train_batch_size": accumulated * settings.gpus,
        "optimizer.params.betas": [settings.adam_beta1, settings.adam_beta2],
        "fp16.enabled": settings.mixed_precision == "float16",
        "bf16.enabled": settings.mixed_precision == "bfloat16",
    }


def from_model(hidden_size: int) -> dict[str, int]:
    """What "auto" means for the sizes that follow the model."""
    return {
        f"{ZERO}.reduce_bucket_size": hidden_size**2,
        f"{ZERO}.stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        f"{ZERO}.stage3_param_persistence_threshold": 10 * hidden_size,
    }


def _fill(config: dict[str, Any], known: Mapping[str, Any]) -> None:
    for key, value in known.items():
        if get(config, key) == "auto":
            put(config, key, value)


@dataclass
class DeepSpeedConfig:
    """Keys are named with dots, as in "zero_optimization.stage".

    Attributes:
        source: Where it came from. "json" is the user's own; "accelerate" is built from its
            config; "stand-in" is ours, for a preset, a file that was not found or `--zero_stage`.
        written: As its author wrote it, with the changes that flags such as `--zero_stage` make.
        resolved: As `deepspeed.initialize` will get it. What follows the model or the number of
            steps is still "auto".
        raw: Whether the script calls DeepSpeed itself, so that no Trainer fills or adds anything.
    """

    source: Source
    written: dict[str, Any]
    whole: Origin
    origins: dict[Keys, Origin] = field(default_factory=dict)
    resolved: dict[str, Any] = field(default_factory=dict)
    raw: bool = False

    @property
    def file(self) -> str:
        return self.whole.file

    def origin(self, key: str) -> Origin:
        """Where a key was written. For one that is missing, the file that lacks it."""
        if found := self.origins.get(tuple(key.split("."))):
            return found
        return Origin("file", key, self.file) if self.source == "json" else self.whole

    def find(self, convert: Converter, *keys: str) -> Sourced | None:
        """The first of some keys that has a value other than "auto"."""
        for key in keys:
            if (value := get(self.written, key, "auto")) != "auto":
                return typed(Sourced(value, self.origin(key)), convert)
        return None

    def changed_by_flag(self, setting: str) -> bool:
        key = "stage" if setting == "zero_stage" else ZERO_SETTINGS[setting][0]
        return self.origin(f"{ZERO}.{key}").kind == "flag"

    @property
    def preset(self) -> str | None:
        """ms-swift's name for this config, if it has one."""
        stage = get(self.written, f"{ZERO}.stage")
        names = (f"zero{stage}", *[f"zero{stage}_offload"] * (stage in (2, 3)))
        return next(
            (name for name in names if _named(name, self.whole).written == self.written), None
        )

    def set(self, key: str, entry: Sourced) -> None:
        put(self.written, key, entry.value)
        self.origins[tuple(key.split("."))] = entry.origin

    def resolve(self, settings: RunSettings, hidden_size: int | None) -> None:
        config = self.resolved = deepcopy(self.written)
        known = from_arguments(settings) | (from_model(hidden_size) if hidden_size else {})
        _fill(config, known)
        _fill(config, {"scheduler.params.warmup_min_lr": 0, f"{ZERO}.stage": settings.zero_stage})
        for name in ("offload_optimizer", "offload_param"):
            _fill(config, {f"{ZERO}.{name}.device": getattr(settings, name)})
        _fill(config, {GATHER_ON_SAVE: False})
        if self.raw:
            return
        config.setdefault("gradient_accumulation_steps", 1)
        config.setdefault("bf16", {"enabled": known["bf16.enabled"]})
        fp16 = {"enabled": True, "auto_cast": True} if known["fp16.enabled"] else {"enabled": False}
        config.setdefault("fp16", fp16)
        if "optimizer" not in config:
            config["zero_allow_untested_optimizer"] = True

    def filled(self, *, hidden_size: int, total_steps: int, gpus: int) -> dict[str, Any]:
        """A fresh config for a run of another model, length and number of GPUs."""
        config = deepcopy(self.resolved)
        for key, size in from_model(hidden_size).items():
            if get(self.written, key) == "auto":
                put(config, key, size)
        steps = {"total_num_steps": total_steps, "warmup_num_steps": 1}
        _fill(config, {f"scheduler.params.{key}": value for key, value in steps.items()})
        factors = [config.get(key) for key in _BATCH_KEYS[1:]]
        if self.written.get("train_batch_size") == "auto" and None not in factors:
            config["train_batch_size"] = gpus * math.prod(map(values.whole(1), factors))
        return config


def find_deepspeed(
    sources: Sources, arguments: Arguments, launcher: Arguments, notes: list[str]
) -> DeepSpeedConfig | None:
    """The config that the run will use, if it uses DeepSpeed."""
    reference = arguments.get("deepspeed")
    raw = "deepspeed_config" in arguments
    if raw or reference is None:
        reference = arguments.get("deepspeed_config") or arguments.get("deepspeed_config_path")
    if reference and reference.value in (None, "", False):
        if reference.origin.kind == "flag" and "zero_stage" not in arguments:
            return None
        reference = None
    by_launcher = uses(launcher, "deepspeed")
    # ms-swift's users change the stage by naming another of its own files, whose sizes differ.
    stage = arguments.find(values.stage, "zero_stage")
    named = _PRESET.fullmatch(str(reference.value)) if reference else None
    if stage and sources.framework == "swift" and (named or not (reference or by_launcher)):
        offload = "_offload" * bool(named and named[2] and stage.value > 1)
        reference = default(f"zero{stage.value}{offload}", "ms-swift's preset")
    if by_launcher and not reference:
        reference = launcher.get("deepspeed_config_file")
        reference = None if reference and reference.value in (None, "none") else reference

    if sources.deepspeed and not (reference and reference.origin.kind == "flag"):
        config = _from_document(sources.deepspeed)
    elif reference:
        config = _follow(reference, notes)
    elif by_launcher:
        config = _stand_in(2, Origin("default", why="Accelerate's default"), "accelerate")
        config.set(GATHER_ON_SAVE, Sourced(False, config.whole))
    elif stage:
        config = _stand_in(stage.value, Origin("default", why="DeepSpeed's default"))
    else:
        return None
    config.raw = raw
    if not arguments.value(values.switch, "deepspeed_optimizer", otherwise=True):
        config.written.pop("optimizer", None)
    for name, (key, convert) in _ACCELERATE_KEYS.items() if by_launcher else ():
        takes = config.source == "accelerate" or get(config.written, key) == "auto"
        if takes and name in launcher and launcher[name].value not in ("auto", None):
            config.set(key, launcher.find(convert, name) or Sourced("auto", config.whole))
    flags = {"zero_stage": ("stage", values.stage, 0), **ZERO_SETTINGS}
    for name, (key, convert, _) in flags.items():
        if found := arguments.find(convert, name):
            config.set(f"{ZERO}.{key}", found)
    return config


def uses(launcher: Arguments, engine: str) -> Sourced | None:
    """What makes Accelerate launch with "deepspeed" or "fsdp"."""
    kind = launcher.find(values.word, "distributed_type")
    return launcher.on(f"use_{engine}") or (kind if kind and kind.value == engine else None)


def _from_document(document: Document) -> DeepSpeedConfig:
    origins = {keys: document.origin(*keys) for keys in document.lines}
    whole = document.origin()
    config = DeepSpeedConfig("json", deepcopy(document.values), whole, origins)
    for key in _SECTIONS:
        held = get(config.written, key, {})
        if key == ZERO and isinstance(held, bool):  # DeepSpeed's first spelling of stage 1
            config.written[ZERO] = {"stage": int(held)}
        elif not isinstance(held, dict):
            raise config.origin(key).error(f"must be a section in braces, not {brief(held)}.")
    if get(config.written, ZERO, {}).get("stage", 0) is None:
        raise config.origin(f"{ZERO}.stage").error("must be one of 0, 1, 2, 3, not null.")
    for key in _BATCH_KEYS:
        config.find(values.whole(1), key)
    return config


def _follow(reference: Sourced, notes: list[str]) -> DeepSpeedConfig:
    if document := read_section(reference):
        notes += document.notes
        return _from_document(document)
    origin, name = reference.origin, str(reference.value)
    if _PRESET.fullmatch(name):
        return _named(name, origin)
    ending = re.split(r"[/\\]", name)[-1].lower()
    told = _STAGE_IN_NAME.search(ending)
    if not told or origin.kind == "flag":
        raise origin.error(f"names {brief(name)}, which was not found. Pass that JSON as a file.")
    notes.append(
        f"{origin} names {name}, which was not found. Stage {told[1]} and the usual sizes were "
        "assumed from its name. Pass that JSON as a file to have it read."
    )
    return _named(ending, Origin("assumed", why=f"from the name {ending}"))


def _named(name: str, whole: Origin) -> DeepSpeedConfig:
    """The config that a name such as "zero3_offload" tells of."""
    told = _STAGE_IN_NAME.search(name)
    stage = int(told[1]) if told else 0
    config = _stand_in(stage, whole)
    zero = config.written[ZERO]
    if stage == 3:
        zero |= {key.removeprefix(f"{ZERO}."): "auto" for key in from_model(0)}
    if _PRESET.fullmatch(name):  # ms-swift's own files
        zero["overlap_comm"] = False
        zero |= {} if stage == 3 else {"reduce_bucket_size": 2e8, "allgather_bucket_size": 2e8}
    if "offload" in name:
        for section in ("offload_optimizer", "offload_param")[: 1 + (stage == 3)]:
            zero[section] = {"device": "cpu"}
    return config


def _stand_in(stage: int, why: Origin, source: Source = "stand-in") -> DeepSpeedConfig:
    written: dict[str, Any] = dict.fromkeys((*_BATCH_KEYS, "gradient_clipping"), "auto")
    written |= {"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}
    written[ZERO] = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    return DeepSpeedConfig(source, written, why)
