"""Builders for the common kinds of `Writer`, which turn a setting into a framework's keys."""

from typing import Any, NamedTuple

from minimoment.tools.runconfig.frameworks._base import Writer
from minimoment.tools.runconfig.settings import RunSettings

#: The name that is offered for a DeepSpeed JSON which the user has yet to write.
NEW_JSON = "ds_config.json"


class IfAbsent(NamedTuple):
    """A value that is written only if the user's files do not have the key yet."""

    value: Any


def switches(setting: str, **value_of_switch: Any) -> Writer:
    """Write a setting that has one switch for each value, such as `bf16` and `fp16`."""

    def write(new: RunSettings) -> dict[str, Any]:
        wanted = getattr(new, setting)
        return {switch: value == wanted for switch, value in value_of_switch.items()}

    return write


def attention(key: str, flash: str = "flash_attention_2", eager: str = "eager") -> Writer:
    """Write the kind of attention, under the framework's names for flash and eager attention."""
    names = {"flash": flash, "eager": eager, "sdpa": "sdpa"}
    return lambda new: {key: names[new.attn_implementation]}


def tuner(tuner_key: str, rank_key: str) -> Writer:
    """Write LoRA's rank as two keys: one that says "lora" or "full", and the rank itself."""

    def write(new: RunSettings) -> dict[str, Any]:
        return {tuner_key: "lora" if new.lora_rank else "full", rank_key: new.lora_rank or None}

    return write


def no_key(_: object) -> dict[str, Any]:
    """The writer for a setting that the Trainer has a key for, and this framework does not."""
    return {}
