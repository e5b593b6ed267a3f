"""The arguments that a user's Python script gives itself: its options' defaults, and constants."""

import re
from collections.abc import Iterator
from dataclasses import replace

from minimoment.tools.runconfig.arguments import ArgumentLayer
from minimoment.tools.runconfig.frameworks import FRAMEWORKS, TRAINER, setting_of
from minimoment.tools.runconfig.origins import Sourced, default
from minimoment.tools.runconfig.parse.program import Program, Statement

LOADS_MODEL = re.compile(r"(?!Peft).*(Model|For[A-Z])\w*\.from_(pretrained|config)")
#: The calls and objects that take the Trainer's arguments.
_TAKES_ARGUMENTS = re.compile(r".*(Arguments|Trainer|(SFT|[A-Z]+O|Reward)Config|training_args)")
_ADAPTER_KEYS = {"r": "lora_r", "target_modules": "target_modules"}
_ADAPTER_KEYS |= {"modules_to_save": "modules_to_save"}
#: Other frameworks' names are left out, since a script may mean something else by them.
_NAMES = {*TRAINER.names, *FRAMEWORKS["trl"].names, *_ADAPTER_KEYS.values()}
_NAMES |= {"lora_rank", "batch_size", "micro_batch_size", "cutoff_len"}


def _is_argument(name: str, value: object) -> bool:
    if name in ("bf16", "fp16"):
        return value is True
    return name in ("deepspeed", "fsdp") or (name in _NAMES and bool(setting_of(name, value)))


def option_defaults(program: Program) -> ArgumentLayer:
    """The layer that lies below the command's flags."""
    return TRAINER.adapt(
        {
            name: default(entry.value, f"the default at {entry.origin}")
            for name, entry in program.defaults.items()
            if _is_argument(name, entry.value)
        }
    )


def constants(program: Program) -> ArgumentLayer:
    """The layer that overrides the command's flags. A key that has two values is doubtful."""
    layer: ArgumentLayer = {}
    for statement in program.statements:
        for name, entry in _arguments_of(statement):
            if _is_argument(name, entry.value):
                first = layer.setdefault(name, entry)
                if first.value != entry.value or statement.condition == "other":
                    layer[name] = Sourced(first.value, replace(first.origin, doubtful=True))
    return layer


def _arguments_of(statement: Statement) -> Iterator[tuple[str, Sourced]]:
    """Under a condition on an option, only what describes the model or its adapters is taken."""
    given = statement.constants
    if statement.target.endswith("LoraConfig"):
        yield from ((key, given[name]) for name, key in _ADAPTER_KEYS.items() if name in given)
    elif statement.condition == "option":
        if LOADS_MODEL.fullmatch(statement.target):
            yield from (item for item in given.items() if not item[0].startswith("load_in"))
    elif re.search(r"\.(gradient|activation)_checkpointing_enable$", statement.target):
        yield "gradient_checkpointing", Sourced(True, statement.origin)
    elif _TAKES_ARGUMENTS.fullmatch(statement.target) or LOADS_MODEL.fullmatch(statement.target):
        yield from given.items()
