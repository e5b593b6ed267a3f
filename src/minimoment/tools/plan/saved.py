"""Reads and checks a plan that `minimoment plan --json` printed, for `minimoment diff`."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args, get_origin, get_type_hints

from minimoment.core.errors import InputError
from minimoment.tools.plan.difference import SETTINGS
from minimoment.tools.plan.job import TrainingJob, build_job
from minimoment.tools.plan.planner import MemoryPlan, make_plan
from minimoment.tools.runconfig import read_setup, values
from minimoment.tools.runconfig.frameworks import FRAMEWORKS
from minimoment.tools.runconfig.frameworks._base import CONVERTERS
from minimoment.tools.runconfig.origins import short_repr
from minimoment.tools.runconfig.parse.documents import Document, Keys, parse_json
from minimoment.tools.runconfig.read import read_file
from minimoment.tools.runconfig.settings import LIMITS
from minimoment.tools.runconfig.translate.deepspeed import ZERO_SETTINGS

_SAVED_PLAN_MARKER = re.compile(r"\bpeak_phase\b")
_SAVE_AGAIN = "Save the plan again with minimoment plan --json."
_SETTING_TYPES = get_type_hints(TrainingJob)
_SETTING_CHECKS = {
    **CONVERTERS,
    **{name: convert for name, (_, convert, _) in ZERO_SETTINGS.items()},
    "zero_stage": values.stage,
    "fsdp_version": values.one_of({"0": 0, "1": 1, "2": 2}),
    "completion_len": values.integer(0),
    "mixed_precision": values.dtype,
    "framework": values.one_of(FRAMEWORKS),
    "gpu_memory": values.integer(1),
    "host_memory": values.integer(1),
}


@dataclass(frozen=True)
class SavedPlan:
    """`report` is the whole JSON. `figures` has the keys of `difference.figures`."""

    report: dict[str, Any]
    settings: dict[str, Any]
    figures: dict[str, int]

    def replan(self) -> MemoryPlan:
        """Make a new plan from the saved settings. A missing one gets the Trainer's default.

        Raises:
            InputError: If the model's config cannot be found.
        """
        defaults = build_job(read_setup(flags=[f"--model={self.settings['model']}"]))
        return make_plan(replace(defaults, **self.settings))


def read_saved(file: str) -> SavedPlan | None:
    """None if the file is not a saved plan. A pipe can be read only once, so it is not opened."""
    text = read_file(file) if os.path.isfile(os.path.expanduser(file)) else ""
    if not _SAVED_PLAN_MARKER.search(text):
        return None
    document = parse_json(text, file)
    if "causes" in document.values:
        raise InputError(f"{file} is a saved diff. Save each side with minimoment plan --json.")
    paths: dict[str, Keys] = {name: ("per_device", name) for name in document.entries("per_device")}
    paths |= {"peak": ("per_device", "peak"), "load": ("phases", "load"), "host": ("host", "peak")}
    if "needed" in document.values:
        paths["needed"] = ("needed",)
    figures = {name: _read_checked(document, keys, int) for name, keys in paths.items()}
    names = [name for name in SETTINGS if name == "model" or name in document.entries("settings")]
    settings = {
        name: _read_checked(document, ("settings", name), _SETTING_TYPES[name]) for name in names
    }
    return SavedPlan(document.values | _read_notes(document), settings, figures)


def _read_notes(document: Document) -> dict[str, Any]:
    """The parts of the JSON that `diff` prints below its table, checked for their shape.

    A plan that the first release saved has no `not_understood`.
    """
    saved = document.values
    required = ("origin", "why", "could_change_memory")
    try:
        return {
            "notes": [str(note) for note in saved.get("notes", [])],
            "assumed": {
                name: {"value": guess["value"], "why": guess["why"]}
                for name, guess in saved.get("assumed", {}).items()
            },
            "not_understood": [
                entry | {field: entry[field] for field in required}
                for entry in saved.get("not_understood", [])
            ],
        }
    except (TypeError, KeyError, AttributeError):
        raise InputError(f"{document.file} has damaged notes. {_SAVE_AGAIN}") from None


def _read_checked(document: Document, keys: Keys, expected_type: Any) -> Any:
    """The value at a path of keys. It must have the expected type, and a setting its range."""
    *section, name = keys
    entry = document.entries(*section).get(name)
    if entry is None:
        raise document.origin(*keys).error(f"is missing. {_SAVE_AGAIN}")
    value = tuple(entry.value) if isinstance(entry.value, list) else entry.value
    if not _has_type(value, expected_type) or (
        keys[0] == "settings" and not _in_range(name, value)
    ):
        raise entry.origin.error(f"cannot be {short_repr(entry.value)}. {_SAVE_AGAIN}")
    return value


def _has_type(value: Any, expected_type: Any) -> bool:
    if get_origin(expected_type) is Literal:
        return value in get_args(expected_type)
    if get_origin(expected_type) is tuple:
        return isinstance(value, tuple) and all(isinstance(name, str) for name in value)
    if get_args(expected_type):
        return any(_has_type(value, option) for option in get_args(expected_type))
    return type(value) is expected_type or (expected_type is float and type(value) is int)


def _in_range(name: str, value: Any) -> bool:
    """Apply the limits of the setting's flag, so that an edited file cannot hang the planner."""
    if isinstance(value, int) and abs(value) > LIMITS.get(name, 2**60):
        return False
    try:
        if name in _SETTING_CHECKS and value is not None:
            _SETTING_CHECKS[name](value)
    except ValueError:
        return False
    return True
