"""The usual ways in which a framework is told a setting."""

from typing import Any, NamedTuple

from minimoment.tools.runconfig.frameworks._base import Writer

#: The name that is offered for a DeepSpeed JSON which the user has yet to write.
NEW_JSON = "ds_config.json"


class IfAbsent(NamedTuple):
    """A value for a key that is needed, unless the user has one for it."""

    value: Any


def switches(setting: str, **meanings: Any) -> Writer:
    """One switch for each value. The others are turned off, where they are on."""
    return lambda new: {key: getattr(new, setting) == meant for key, meant in meanings.items()}


def attention(key: str, flash: str = "flash_attention_2", eager: str = "eager") -> Writer:
    spelt = {"flash": flash, "eager": eager, "sdpa": "sdpa"}
    return lambda new: {key: spelt[new.attn_implementation]}


def tuner(key: str, rank: str) -> Writer:
    """A key that says "lora" or "full", and one for the rank."""
    return lambda new: {key: "lora" if new.lora_rank else "full", rank: new.lora_rank or None}


def no_key(_: object) -> dict[str, Any]:
    return {}
