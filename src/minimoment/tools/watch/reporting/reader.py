"""Reading a watch's folder, also while the run goes on or after it was killed."""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minimoment.core.errors import InputError, some_of
from minimoment.tools.findings import SEVERITIES, Finding
from minimoment.tools.text import decode_text, read_bytes
from minimoment.tools.watch import sizes
from minimoment.tools.watch.findings import FINDING_KEYS
from minimoment.tools.watch.readings import Array
from minimoment.tools.watch.records import VERSION

#: About two million steps.
LARGEST = 2 << 30
_HEADER = {"every": int, "ranks": int, "releases": dict, "settings": dict, "parameters": list}


@dataclass(frozen=True, slots=True)
class StepRecord:
    """`figures` has NaN for what was not finite. `seen` has the rules that found their fault."""

    step: int
    figures: dict[str, float]
    skipped: bool
    seen: tuple[str, ...]
    sizes: str | None


@dataclass(eq=False)
class Start:
    """One file: the records from one start of a run to its end."""

    path: Path
    every: int
    ranks: int
    releases: dict[str, str]
    settings: dict[str, Any]
    parameters: list[str]
    steps: dict[int, StepRecord] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def sizes(self, record: StepRecord) -> Array:
        return sizes.decode(record.sizes or "", len(self.parameters))


@dataclass(frozen=True)
class RecordedRun:
    """`notes` say what could not be read."""

    name: str
    starts: list[Start]
    notes: list[str]

    def timeline(self) -> dict[int, tuple[Start, StepRecord]]:
        """The steps that led to the latest weights. A resumed run replaces those that it redoes."""
        steps: dict[int, tuple[Start, StepRecord]] = {}
        until = math.inf
        for start in reversed(self.starts):
            steps |= {step: (start, each) for step, each in start.steps.items() if step < until}
            until = min(until, min(start.steps, default=until))
        return dict(sorted(steps.items()))


def read_run(name: str) -> RecordedRun:
    """A folder that `watch` has written, or one file of it."""
    path = Path(os.path.expanduser(name))
    files = sorted(path.glob("start-*.jsonl")) if os.path.isdir(path) else [path]
    notes: list[str] = []
    starts = [start for file in files if (start := _read_start(file, notes))]
    if not starts:
        inner = sorted({str(file.parent) for file in path.glob("*/start-*.jsonl")})
        hint = "They begin at the first step of a run under `minimoment run --watch DIR`."
        hint = f"Did you mean {some_of(inner)}?" if inner else hint
        raise InputError(f"{name} holds no records of a watched run. {hint}")
    return RecordedRun(name, starts, notes)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    if os.path.isfile(path) and os.path.getsize(path) > LARGEST:
        raise InputError(f"{path} is over 2 GB, which is past the limit for one start's records.")
    # A machine that loses its power can leave zeros in place of the last lines.
    raw = re.sub(rb"\0{4,}", b"\n", read_bytes(path, LARGEST))
    lines = enumerate(decode_text(raw, path).split("\n") if raw else (), 1)
    return ((number, line) for number, line in lines if line.strip())


def _read_start(path: Path, notes: list[str]) -> Start | None:
    lines = list(_lines(path))
    start, damaged = None, []
    for number, line in lines:
        try:
            record = json.loads(line)
            if start is None:
                start = _start(path, record)
            else:
                _add(start, record)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            if (number, line) == lines[-1] and line.startswith("{") and not line.endswith("}"):
                break  # It is still being written, or the run was killed in it.
            if start is None:
                raise InputError(
                    f"{path} does not begin as the records of a watched run do (line {number})."
                ) from None
            damaged.append(str(number))
    if damaged:
        notes.append(
            f"{path}: left out as damaged, with any finding there: line {some_of(damaged)}."
        )
    return start


def _checked(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(value)
    return value


def _start(path: Path, header: Any) -> Start:
    if _checked(header["minimoment_watch"], int) > VERSION:
        raise InputError(f"{path} was written by a later release of minimoment. Upgrade this one.")
    start = Start(path, **{key: _checked(header[key], kind) for key, kind in _HEADER.items()})
    for text in (*start.parameters, *start.releases.values()):
        _checked(text, str)
    return start


def _add(start: Start, record: Any) -> None:
    if "finding" in record:
        finding = Finding(**{key: record["finding"][key] for key in FINDING_KEYS})
        if finding.severity not in SEVERITIES:
            raise ValueError(finding.severity)
        _checked(finding.step, int)
        for text in (finding.rule, finding.parameter or "", finding.message, finding.fix):
            _checked(text, str)
        start.findings.append(finding)
    elif "withdrawn" in record:
        start.findings = [each for each in start.findings if each.rule != record["withdrawn"]]
    else:
        step, text = _checked(record.pop("step"), int), record.pop("sizes", None)
        skipped, seen = record.pop("skipped", False), tuple(record.pop("seen", ()))
        if text is not None and not sizes.fits(text, len(start.parameters)):
            raise ValueError(text)
        figures = {
            name: math.nan if value is None else float(value)
            for name, value in record.items()
            if isinstance(value, int | float | None)
        }
        start.steps[step] = StepRecord(step, figures, _checked(skipped, bool), seen, text)
