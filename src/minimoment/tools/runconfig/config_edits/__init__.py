"""Turns a change of settings into edits of the user's own files, in their framework's keys.

`plan` shows these edits with its advice. Read `edits_for_flags` below first.
It uses `editor.py` to write one setting, `engines.py` for a change of DeepSpeed or FSDP, and
`duplicated_values.py` for the values that a second file repeats.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.arguments import ArgumentLayer
from minimoment.tools.runconfig.config_edits.duplicated_values import launcher_edits
from minimoment.tools.runconfig.config_edits.editor import NO_KEY, Edit, Editor
from minimoment.tools.runconfig.config_edits.engines import (
    ENGINE_FLAGS,
    deepspeed_edits,
    engine_edits,
)
from minimoment.tools.runconfig.frameworks import KEYS_OF_SETTING, can_change_memory
from minimoment.tools.runconfig.identify.flags import read_typed_flags
from minimoment.tools.runconfig.setup import Setup

__all__ = ["Edit", "edits_for_flags", "has_keys_for"]

#: The setting that each flag changes.
_SETTING_OF_FLAG = {
    key: setting for setting, keys in reversed(KEYS_OF_SETTING.items()) for key in keys
}
_SETTING_OF_FLAG |= dict.fromkeys(("bf16", "fp16", "mixed_precision"), "mixed_precision")
_SETTING_OF_FLAG |= {
    key: "lora_rank" for key, setting in _SETTING_OF_FLAG.items() if setting == "tuner"
}
#: Flags that only inform minimoment, so no file has to change.
_NOT_PART_OF_THE_RUN = ("gpu", "gpu_memory", "host_memory", "framework")


def edits_for_flags(setup: Setup, flags: Sequence[str]) -> list[Edit]:
    """The edits to a set-up's files that have the effect of `setup.with_flags(flags)`.

    A flag that changes nothing gets no edit.
    """
    after = setup.with_flags(flags)
    editor = Editor(setup, after.settings)
    needed = _drop_redundant_flags(setup, read_typed_flags(flags), after)
    edits = [edit for name in needed for edit in _edits_for_flag(editor, name, needed)]
    if needed.keys() & ENGINE_FLAGS:
        edits += engine_edits(editor, after)
    elif after.deepspeed:
        edits += deepspeed_edits(editor, after.deepspeed)
    return list(dict.fromkeys([*edits, *launcher_edits(editor)]))


def has_keys_for(setup: Setup, flags: Sequence[str]) -> bool:
    """Whether the framework has keys for all the flags. It is always true for a user's script."""
    return not any(edit.text.endswith(NO_KEY) for edit in edits_for_flags(setup, flags))


def _drop_redundant_flags(setup: Setup, typed: ArgumentLayer, after: Setup) -> ArgumentLayer:
    """Remove each flag without which the settings come out the same."""
    for name in list(typed):
        rest = {other: entry for other, entry in typed.items() if other != name}
        with suppress(InputError):
            affects_settings = can_change_memory(name) or name in _SETTING_OF_FLAG
            if affects_settings and _outcome(setup.with_layer(rest)) == _outcome(after):
                typed = rest
    return typed


def _outcome(setup: Setup) -> tuple[object, ...]:
    """What must be equal for two set-ups to describe the same run."""
    settings = setup.settings
    trained = replace(settings, trainable_dtype=settings.trainable_dtype or settings.dtype)
    return trained, setup.deepspeed and setup.deepspeed.written


def _edits_for_flag(editor: Editor, name: str, typed: ArgumentLayer) -> Iterator[Edit]:
    new = editor.new
    if name in ENGINE_FLAGS or name in _NOT_PART_OF_THE_RUN:
        return
    if name == "gpus":
        yield editor.instruct(f"Run on {new.gpus} GPUs." if new.gpus > 1 else "Run on 1 GPU.")
    elif name == "expandable_segments":
        yield editor.export("PYTORCH_CUDA_ALLOC_CONF", f"{name}:{new.expandable_segments}")
    elif hasattr(new, _SETTING_OF_FLAG.get(name, "")):
        yield from editor.write_setting(_SETTING_OF_FLAG[name])
    else:
        yield from editor.write({name: typed[name].value})
