"""A change of settings, spelt as the user's own framework takes it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from minimoment.core.errors import InputError
from minimoment.tools.runconfig.arguments import Layer
from minimoment.tools.runconfig.config_edits.echoes import in_launcher
from minimoment.tools.runconfig.config_edits.edits import NO_KEY, Edit, Editor
from minimoment.tools.runconfig.config_edits.engines import (
    ENGINE_FLAGS,
    spell_deepspeed,
    spell_engine,
)
from minimoment.tools.runconfig.frameworks import SPELLINGS, can_change_memory
from minimoment.tools.runconfig.merge.setup import Setup
from minimoment.tools.runconfig.parse.flags import read_typed_flags

__all__ = ["Edit", "can_spell", "spell"]

#: The setting that each flag changes.
_SETTINGS = {key: setting for setting, keys in reversed(SPELLINGS.items()) for key in keys}
_SETTINGS |= dict.fromkeys(("bf16", "fp16", "mixed_precision"), "mixed_precision")
_SETTINGS |= {key: "lora_rank" for key, setting in _SETTINGS.items() if setting == "tuner"}
_ABOUT_THE_QUESTION = ("gpu", "gpu_memory", "framework")


def spell(setup: Setup, flags: Sequence[str]) -> list[Edit]:
    """The edits to a set-up's files that do what `setup.with_flags(flags)` does.

    A flag that changes nothing gets none.
    """
    after = setup.with_flags(flags)
    editor = Editor(setup, after.settings)
    needed = _needed(setup, read_typed_flags(flags), after)
    edits = [edit for name in needed for edit in _spell_flag(editor, name, needed)]
    if needed.keys() & ENGINE_FLAGS:
        edits += spell_engine(editor, after)
    elif after.deepspeed:
        edits += spell_deepspeed(editor, after.deepspeed)
    return list(dict.fromkeys([*edits, *in_launcher(editor)]))


def can_spell(setup: Setup, flags: Sequence[str]) -> bool:
    """Whether the framework can be told all of it. A script of the user's own can be told any."""
    return not any(edit.text.endswith(NO_KEY) for edit in spell(setup, flags))


def _needed(setup: Setup, typed: Layer, after: Setup) -> Layer:
    for name in list(typed):
        rest = {other: entry for other, entry in typed.items() if other != name}
        with suppress(InputError):
            states = can_change_memory(name) or name in _SETTINGS
            if states and _effect(setup.with_layer(rest)) == _effect(after):
                typed = rest
    return typed


def _effect(setup: Setup) -> tuple[object, ...]:
    settings = setup.settings
    trained = replace(settings, trainable_dtype=settings.trainable_dtype or settings.dtype)
    return trained, setup.deepspeed and setup.deepspeed.written


def _spell_flag(editor: Editor, name: str, typed: Layer) -> Iterator[Edit]:
    new = editor.new
    if name in ENGINE_FLAGS or name in _ABOUT_THE_QUESTION:
        return
    if name == "gpus":
        yield editor.say(f"Run on {new.gpus} GPU{'s' * (new.gpus > 1)}.")
    elif name == "expandable_segments":
        yield editor.export("PYTORCH_CUDA_ALLOC_CONF", f"{name}:{new.expandable_segments}")
    elif hasattr(new, _SETTINGS.get(name, "")):
        yield from editor.write_setting(_SETTINGS[name])
    else:
        yield from editor.write({name: typed[name].value})
