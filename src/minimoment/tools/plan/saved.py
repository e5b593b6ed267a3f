"""A plan that `minimoment plan --json` printed, read back for `diff`."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args, get_origin, get_type_hints

from minimoment.core.errors import InputError
from minimoment.tools.plan.difference import SETTINGS
from minimoment.tools.plan.job import TrainingJob, job_of
from minimoment.tools.plan.planner import MemoryPlan, make_plan
from minimoment.tools.runconfig import read_setup, values
from minimoment.tools.runconfig.frameworks import FRAMEWORKS
from minimoment.tools.runconfig.frameworks._base import CONVERTERS
from minimoment.tools.runconfig.origins import brief
from minimoment.tools.runconfig.parse.documents import Document, Keys, parse_json
from minimoment.tools.runconfig.read import read_file
from minimoment.tools.runconfig.settings import LIMITS
from minimoment.tools.runconfig.translate.deepspeed import ZERO_SETTINGS

_MARK = re.compile(r"\bpeak_phase\b")
_AGAIN = "Save the plan again with minimoment plan --json."
_TYPES = get_type_hints(TrainingJob)
_CHECKS = {
    **CONVERTERS,
    **{name: convert for name, (_, convert, _) in ZERO_SETTINGS.items()},
    "zero_stage": values.stage,
    "fsdp_version": values.one_of({"0": 0, "1": 1, "2": 2}),
    "completion_len": values.whole(0),
    "mixed_precision": values.dtype,
    "framework": values.one_of(FRAMEWORKS),
    "gpu_memory": values.whole(1),
}


@dataclass(frozen=True)
class SavedPlan:
    """`report` is the whole JSON. `figures` is what `difference.figures` gives of a plan."""

    report: dict[str, Any]
    settings: dict[str, Any]
    figures: dict[str, int]

    def again(self) -> MemoryPlan:
        """The plan of its settings, here and now. One that it lacks has the Trainer's default.

        Raises:
            InputError: If its model is not at hand.
        """
        usual = job_of(read_setup(flags=[f"--model={self.settings['model']}"]))
        return make_plan(replace(usual, **self.settings))


def read_saved(file: str) -> SavedPlan | None:
    """None if it is no saved plan. A pipe is left unread, for whatever reads it next."""
    text = read_file(file) if os.path.isfile(os.path.expanduser(file)) else ""
    if not _MARK.search(text):
        return None
    document = parse_json(text, file)
    if "causes" in document.values:
        raise InputError(f"{file} is a saved diff. Save each side with minimoment plan --json.")
    lines = document.entries("per_device")
    places: dict[str, Keys] = {line: ("per_device", line) for line in lines}
    places |= {"peak": ("per_device", "peak"), "load": ("phases", "load"), "host": ("host", "peak")}
    places |= {"needed": ("needed",)} if "needed" in document.values else {}
    figures = {line: _read(document, keys, int) for line, keys in places.items()}
    names = [name for name in SETTINGS if name == "model" or name in document.entries("settings")]
    settings = {name: _read(document, ("settings", name), _TYPES[name]) for name in names}
    return SavedPlan(document.values | _remarks(document), settings, figures)


def _remarks(document: Document) -> dict[str, Any]:
    """What is printed below a plan, as text. The first release saved no `not_understood`."""
    held, fields = document.values, ("origin", "why", "could_change_memory")
    try:
        return {
            "notes": list(map(str, held.get("notes", []))),
            "assumed": {
                name: {"value": guess["value"], "why": guess["why"]}
                for name, guess in held.get("assumed", {}).items()
            },
            "not_understood": [
                entry | {field: entry[field] for field in fields}
                for entry in held.get("not_understood", [])
            ],
        }
    except (TypeError, KeyError, AttributeError):
        raise InputError(f"{document.file} has damaged notes. {_AGAIN}") from None


def _read(document: Document, keys: Keys, kind: Any) -> Any:
    entry, name = document.entries(*keys[:-1]).get(keys[-1]), keys[-1]
    if entry is None:
        raise document.origin(*keys).error(f"is missing. {_AGAIN}")
    value = tuple(entry.value) if isinstance(entry.value, list) else entry.value
    if not _is(value, kind) or (keys[0] == "settings" and not _in_range(name, value)):
        raise entry.origin.error(f"cannot be {brief(entry.value)}. {_AGAIN}")
    return value


def _is(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is tuple:
        return isinstance(value, tuple) and all(isinstance(name, str) for name in value)
    if get_args(kind):
        return any(_is(value, each) for each in get_args(kind))
    return type(value) is kind or (kind is float and type(value) is int)


def _in_range(name: str, value: Any) -> bool:
    """As for a flag, so that an edited file cannot make a plan run without end."""
    if isinstance(value, int) and abs(value) > LIMITS.get(name, 2**60):
        return False
    try:
        if name in _CHECKS and value is not None:
            _CHECKS[name](value)
    except ValueError:
        return False
    return True
