"""Finds the DeepSpeed config that a run will use: a JSON, a preset, or one that is implied."""

import re
from copy import deepcopy

from minimoment.tools.runconfig import values
from minimoment.tools.runconfig.arguments import Arguments
from minimoment.tools.runconfig.identify.sources import Sources
from minimoment.tools.runconfig.origins import Origin, Sourced, default, short_repr
from minimoment.tools.runconfig.parse.documents import Document, read_section
from minimoment.tools.runconfig.translate.deepspeed import (
    BATCH_KEYS,
    GATHER_ON_SAVE,
    ZERO_SETTINGS,
    DeepSpeedConfig,
    Source,
    from_model,
    get,
)
from minimoment.tools.runconfig.translate.deepspeed_keys import ZERO
from minimoment.tools.runconfig.values import Converter

#: The key of the DeepSpeed config that each option of Accelerate sets, and its converter.
_ACCELERATE_KEYS: dict[str, tuple[str, Converter]] = {
    "zero_stage": (f"{ZERO}.stage", values.stage),
    "offload_optimizer_device": (f"{ZERO}.offload_optimizer.device", values.device),
    "offload_param_device": (f"{ZERO}.offload_param.device", values.device),
    "zero3_save_16bit_model": (GATHER_ON_SAVE, values.switch),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", values.integer(1)),
    "gradient_clipping": ("gradient_clipping", values.amount),
}
#: The names of the configs that ms-swift ships, such as "zero3_offload".
_SWIFT_PRESET = re.compile(r"(?:default-)?zero([0-3])(?P<offload>[_-]offload)?")
_STAGE_IN_NAME = re.compile(r"(?:(?<![a-z])z|zero|stage|ds)[_-]?([0-3])(?![\dbk])")
#: The keys whose value must be a section.
_SECTIONS = (
    *("fp16", "bf16", "bfloat16", "optimizer", "optimizer.params", "scheduler", "scheduler.params"),
    *("data_types", ZERO, f"{ZERO}.offload_optimizer", f"{ZERO}.offload_param"),
)


def find_deepspeed(
    sources: Sources, arguments: Arguments, launcher: Arguments, notes: list[str]
) -> DeepSpeedConfig | None:
    """The config that the run will use, if it uses DeepSpeed. Remarks are added to `notes`."""
    # The Trainer's argument is `deepspeed`. `deepspeed_config` is that of DeepSpeed's own parser.
    without_trainer = "deepspeed_config" in arguments
    reference = arguments.get("deepspeed")
    if without_trainer or reference is None:
        reference = arguments.get("deepspeed_config") or arguments.get("deepspeed_config_path")
    if reference and reference.value in (None, "", False):
        if reference.origin.kind == "flag" and "zero_stage" not in arguments:
            return None  # A typed flag turns DeepSpeed off.
        reference = None

    by_accelerate = launches_with(launcher, "deepspeed")
    stage = arguments.find(values.stage, "zero_stage")
    if stage and sources.framework == "swift" and (reference or not by_accelerate):
        reference = _swift_preset_for_stage(reference, stage.value)
    if by_accelerate and not reference:
        config_file = launcher.get("deepspeed_config_file")
        if config_file and config_file.value not in (None, "none"):
            reference = config_file

    if sources.deepspeed and not (reference and reference.origin.kind == "flag"):
        config = _from_document(sources.deepspeed)
    elif reference:
        config = _from_reference(reference, notes)
    elif by_accelerate:
        config = _stand_in(2, Origin("default", why="Accelerate's default"), source="accelerate")
        config.set(GATHER_ON_SAVE, Sourced(False, config.config_origin))
    elif stage:
        config = _stand_in(stage.value, Origin("default", why="DeepSpeed's default"))
    else:
        return None

    config.no_trainer = without_trainer
    if not arguments.value(values.switch, "deepspeed_optimizer", otherwise=True):
        config.written.pop("optimizer", None)
    if by_accelerate:
        _apply_accelerate_options(config, launcher)
    _apply_flags(config, arguments)
    return config


def launches_with(launcher: Arguments, engine: str) -> Sourced | None:
    """The option that makes Accelerate launch with an engine such as "deepspeed" or "fsdp"."""
    kind = launcher.find(values.word, "distributed_type")
    return launcher.on(f"use_{engine}") or (kind if kind and kind.value == engine else None)


def matching_swift_preset(config: DeepSpeedConfig) -> str | None:
    """The name of the ms-swift preset that equals a config, if there is one."""
    stage = get(config.written, f"{ZERO}.stage")
    names = [f"zero{stage}"]
    if stage in (2, 3):
        names.append(f"zero{stage}_offload")
    for name in names:
        if _from_name(name, config.config_origin).written == config.written:
            return name
    return None


def _swift_preset_for_stage(reference: Sourced | None, stage: int) -> Sourced | None:
    """In ms-swift, one changes the stage by naming another preset, whose sizes differ too.

    A reference to the user's own file is returned as it is.
    """
    preset = _SWIFT_PRESET.fullmatch(str(reference.value)) if reference else None
    if reference and not preset:
        return reference
    offloads = preset and preset["offload"] and stage > 1
    return default(f"zero{stage}_offload" if offloads else f"zero{stage}", "ms-swift's preset")


def _apply_accelerate_options(config: DeepSpeedConfig, launcher: Arguments) -> None:
    """Accelerate's options build its own config, and fill only the "auto" values of a JSON."""
    for name, (key, convert) in _ACCELERATE_KEYS.items():
        applies = config.source == "accelerate" or get(config.written, key) == "auto"
        if applies and name in launcher and launcher[name].value not in ("auto", None):
            config.set(key, launcher.find(convert, name) or Sourced("auto", config.config_origin))


def _apply_flags(config: DeepSpeedConfig, arguments: Arguments) -> None:
    """Apply minimoment's flags, such as `--zero_stage`, which override the config."""
    if stage := arguments.find(values.stage, "zero_stage"):
        config.set(f"{ZERO}.stage", stage)
    for name, setting in ZERO_SETTINGS.items():
        if entry := arguments.find(setting.convert, name):
            config.set(f"{ZERO}.{setting.key}", entry)


def _from_document(document: Document) -> DeepSpeedConfig:
    origins = {keys: document.origin(*keys) for keys in document.lines}
    config = DeepSpeedConfig("json", deepcopy(document.values), document.origin(), origins)
    for key in _SECTIONS:
        section = get(config.written, key, {})
        if key == ZERO and isinstance(section, bool):  # Early DeepSpeed wrote stage 1 as `true`.
            config.written[ZERO] = {"stage": int(section)}
        elif not isinstance(section, dict):
            raise config.origin(key).error(
                f"must be a section in braces, not {short_repr(section)}."
            )
    if get(config.written, ZERO, {}).get("stage", 0) is None:
        raise config.origin(f"{ZERO}.stage").error("must be one of 0, 1, 2, 3, not null.")
    for key in BATCH_KEYS:
        config.find(values.integer(1), key)  # Raises if the value is invalid.
    return config


def _from_reference(reference: Sourced, notes: list[str]) -> DeepSpeedConfig:
    """Read the config that an argument names. If the file is missing, guess from its name."""
    if document := read_section(reference):
        notes += document.notes
        return _from_document(document)
    origin, path = reference.origin, str(reference.value)
    if _SWIFT_PRESET.fullmatch(path):
        return _from_name(path, origin)
    file_name = re.split(r"[/\\]", path)[-1].lower()
    stage = _STAGE_IN_NAME.search(file_name)
    if not stage or origin.kind == "flag":
        raise origin.error(
            f"names {short_repr(path)}, which was not found. Pass that JSON as a file."
        )
    notes.append(
        f"{origin} names {path}, which was not found. Stage {stage[1]} and the usual sizes were "
        "assumed from its name. Pass that JSON as a file to have it read."
    )
    return _from_name(file_name, Origin("assumed", why=f"from the name {file_name}"))


def _from_name(name: str, origin: Origin) -> DeepSpeedConfig:
    """The usual config for a name such as "zero3_offload"."""
    match = _STAGE_IN_NAME.search(name)
    stage = int(match[1]) if match else 0
    config = _stand_in(stage, origin)
    zero = config.written[ZERO]
    if stage == 3:
        zero |= {key.removeprefix(f"{ZERO}."): "auto" for key in from_model(0)}
    if _SWIFT_PRESET.fullmatch(name):
        zero["overlap_comm"] = False
        if stage != 3:
            zero |= {"reduce_bucket_size": 2e8, "allgather_bucket_size": 2e8}
    if "offload" in name:
        zero["offload_optimizer"] = {"device": "cpu"}
        if stage == 3:
            zero["offload_param"] = {"device": "cpu"}
    return config


def _stand_in(stage: int, origin: Origin, source: Source = "stand-in") -> DeepSpeedConfig:
    """The smallest config for a stage, with everything else left to the Trainer."""
    written = {
        **dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto"),
        "fp16": {"enabled": "auto"},
        "bf16": {"enabled": "auto"},
        ZERO: {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
    }
    return DeepSpeedConfig(source, written, origin)
