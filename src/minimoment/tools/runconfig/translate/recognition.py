"""What a file is, and whose arguments it holds, by the keys that nothing else has."""

import re
from collections.abc import Collection
from typing import Literal

from minimoment.core.errors import InputError, some_of
from minimoment.tools.runconfig.frameworks import (
    FRAMEWORKS,
    KNOWN,
    OURS,
    SECTIONS,
    TRAINER,
    TrainingFramework,
    takes,
)
from minimoment.tools.runconfig.parse.documents import Document
from minimoment.tools.runconfig.unread import refuse_unread

_DEEPSPEED_KEYS = {
    *("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"),
    *("gradient_clipping", "steps_per_print", "zero_allow_untested_optimizer"),
}
_DEEPSPEED_SECTIONS = ("fp16", "bf16", "bfloat16", "optimizer", "scheduler", "offload_optimizer")
_ACCELERATE_KEYS = {"distributed_type", "compute_environment", "num_processes", "num_machines"}
_MODEL_KEYS = {"model_name_or_path", "base_model"}


def kind_of(document: Document) -> Literal["accelerate", "deepspeed", "model", "arguments"]:
    held = document.values
    refuse_unread("\n".join({path[-1] for path in document.lines}), document.origin())
    launches = held.keys() & _ACCELERATE_KEYS and not held.keys() & _MODEL_KEYS
    if launches or isinstance(held.get("deepspeed_config"), dict):
        return "accelerate"
    if _is_deepspeed(held):
        return "deepspeed"
    if "model_type" in held and held.keys() & {"architectures", "vocab_size", "text_config"}:
        return "model"
    if held.keys() & (KNOWN.keys() | SECTIONS):
        return "arguments"
    titles = ", ".join(framework.title for framework in FRAMEWORKS.values())
    raise InputError(f"{document.file} has no key of DeepSpeed, Accelerate, {titles}.")


def _is_deepspeed(held: dict[str, object]) -> bool:
    sections = any(isinstance(held.get(key), dict) for key in _DEEPSPEED_SECTIONS)
    # Saved training arguments list train_batch_size too.
    marked = held.keys() & _DEEPSPEED_KEYS and "per_device_train_batch_size" not in held
    misspelt = any(re.match(r"zero.?opti", key.lower()) for key in held)
    return bool(sections or marked or misspelt)


def by_sure_signs(names: Collection[str]) -> str | None:
    """The framework of lone flags. They may mix any frameworks' names."""
    found = (name for name, each in FRAMEWORKS.items() if set(names) & set(each.sure_signs))
    return next(found, None)


def recognise(names: Collection[str], file: str, syntax: str) -> str | None:
    """The framework of a file, or None for the Trainer's arguments and a script's own.

    Raises:
        InputError: If it could be that of several, which would run it differently.
    """
    script = syntax == "script"
    possible = [each for each in FRAMEWORKS.values() if each.reads_json or syntax != "json"]
    signs = {
        each.name: set(names) & {*each.sure_signs, *(() if script else each.signs)}
        for each in possible
    }
    signed = [each for each in possible if signs[each.name]]
    shown = {sign for found in signs.values() for sign in found}
    # One framework may have another's signs too, as Megatron-SWIFT has ms-swift's.
    whole = [each for each in signed if all(takes(each, sign) for sign in shown)]
    if len(whole) == 1:
        return whole[0].name
    if signed:
        raise _question(file, signed, shown)
    foreign = [name for name in names if name not in TRAINER.vocabulary and name not in OURS]
    takers = [each for each in possible if all(takes(each, name) for name in names)]
    if script:  # Anyone's script may define any name, so it takes a sign to raise a doubt.
        takers = [each for each in takers if each.extends_trainer and set(names) & set(each.signs)]
    if foreign and takers:
        raise _question(file, [*takers, TRAINER], foreign)
    return None


def _question(file: str, choices: list[TrainingFramework], keys: Collection[str]) -> InputError:
    titles = " or ".join(each.title for each in choices)
    flags = " or ".join(f"--framework {each.name}" for each in choices)
    return InputError(
        f"Is {file} for {titles}? Its keys ({some_of(sorted(keys))}) do not tell, and their "
        f"defaults differ. Add {flags}."
    )
