"""Values that DeepSpeed's or Accelerate's config repeats, and that must follow an argument."""

from collections.abc import Iterator
from typing import Any

from minimoment.tools.runconfig.config_edits.edits import Edit, Editor
from minimoment.tools.runconfig.settings import RunSettings
from minimoment.tools.runconfig.translate.deepspeed import DeepSpeedConfig, from_arguments, get

_STEPS = "gradient_accumulation_steps"
_OF_ACCELERATE = {"bfloat16": "bf16", "float16": "fp16", None: "no"}


def in_json(config: DeepSpeedConfig, old: RunSettings, new: RunSettings) -> dict[str, Any]:
    """The keys of a DeepSpeed config that would disagree with the new settings, put right."""
    before, changed = from_arguments(old), {}
    for key, value in from_arguments(new).items():
        literal = get(config.written, key)
        if value == before[key] or literal in ("auto", value):
            continue
        # Accelerate takes a missing accumulation for 1, and adds a missing precision by itself.
        if literal is not None or key == _STEPS or (config.raw and value):
            changed[key] = value if config.raw or literal is not None else "auto"
    return changed


def in_launcher(editor: Editor) -> Iterator[Edit]:
    old, new = editor.setup.settings, editor.new
    for name in ("mixed_precision", _STEPS):
        entry, value = editor.setup.launcher.get(name), getattr(new, name)
        if entry and entry.value not in ("auto", None) and value != getattr(old, name):
            yield editor.replace(entry.origin, _OF_ACCELERATE.get(value, value))
