"""Updates the values that DeepSpeed's or Accelerate's config repeats, when an argument changes."""

from collections.abc import Iterator
from typing import Any

from minimoment.tools.runconfig.config_edits.editor import Edit, Editor
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.translate.deepspeed import DeepSpeedConfig, from_arguments, get

_STEPS = "gradient_accumulation_steps"
_ACCELERATE_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", None: "no"}


def deepspeed_updates(
    config: DeepSpeedConfig, old: RunSettings, new: RunSettings
) -> dict[str, Any]:
    """New values for the keys of a DeepSpeed config that would disagree with the new settings."""
    old_values = from_arguments(old)
    updates = {}
    for key, value in from_arguments(new).items():
        written = get(config.written, key)
        if value == old_values[key] or written in ("auto", value):
            continue
        if written is not None:
            updates[key] = value
        elif key == _STEPS or (config.no_trainer and value):
            # Accelerate takes a missing accumulation for 1. It adds a missing precision itself.
            updates[key] = value if config.no_trainer else "auto"
    return updates


def launcher_edits(editor: Editor) -> Iterator[Edit]:
    """The edits to Accelerate's options that would disagree with the new settings."""
    old, new = editor.setup.settings, editor.new
    for name in ("mixed_precision", _STEPS):
        entry, value = editor.setup.launcher.get(name), getattr(new, name)
        if entry and entry.value not in ("auto", None) and value != getattr(old, name):
            yield editor.replace(entry.origin, _ACCELERATE_PRECISIONS.get(value, value))
