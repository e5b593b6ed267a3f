"""Reads the records that records.py writes, also while the run goes on or after it was killed."""

import json
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from minimoment.core.errors import InputError, some_of
from minimoment.tools.findings import SEVERITIES, Finding
from minimoment.tools.text import decode_text, read_bytes
from minimoment.tools.watch import norm_codec
from minimoment.tools.watch.readings import Array
from minimoment.tools.watch.records import FINDING_KEYS, VERSION

#: About two million steps.
MAX_FILE_BYTES = 2 << 30
_HEADER_TYPES = {"every": int, "ranks": int, "releases": dict, "settings": dict, "parameters": list}
#: What parsing a damaged line can raise.
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError)


@dataclass(frozen=True, slots=True)
class StepRecord:
    """One step's line.

    Attributes:
        metrics: All its numbers, such as "loss". One that was not finite is NaN.
        fired_rules: The rules that found an error or a warning at this step.
        encoded_norms: The gradient norms, if the line has them. `Start.grad_norms` decodes them.
    """

    step: int
    metrics: dict[str, float]
    skipped: bool
    fired_rules: tuple[str, ...]
    encoded_norms: str | None


@dataclass(eq=False)
class Start:
    """One file of records. A run gets a new file each time that it is started or resumed."""

    path: Path
    every: int
    ranks: int
    releases: dict[str, str]
    settings: dict[str, Any]
    parameters: list[str]
    steps: dict[int, StepRecord] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def grad_norms(self, record: StepRecord) -> Array:
        """The norm of each of `parameters` at the optimizer."""
        return norm_codec.decode(record.encoded_norms or "", len(self.parameters))


class TimelineEntry(NamedTuple):
    start: Start
    record: StepRecord


@dataclass(frozen=True)
class RecordedRun:
    """All starts of a run, oldest first. `notes` tell the user what could not be read."""

    name: str
    starts: list[Start]
    notes: list[str]

    def timeline(self) -> dict[int, TimelineEntry]:
        """The steps that led to the latest weights. Each start replaces those that it redoes."""
        entries = {}
        replaced_from = math.inf
        for start in reversed(self.starts):
            for step, record in start.steps.items():
                if step < replaced_from:
                    entries[step] = TimelineEntry(start, record)
            if start.steps:
                replaced_from = min(replaced_from, min(start.steps))
        return dict(sorted(entries.items()))


def read_run(name: str) -> RecordedRun:
    """Read a folder that `watch` has written, or one file of it."""
    path = Path(os.path.expanduser(name))
    files = sorted(path.glob("start-*.jsonl")) if os.path.isdir(path) else [path]
    starts: list[Start] = []
    notes: list[str] = []
    for file in files:
        start = _read_start(file, notes)
        if start:
            starts.append(start)
    if not starts:
        runs_inside = sorted({str(file.parent) for file in path.glob("*/start-*.jsonl")})
        if runs_inside:
            hint = f"Did you mean {some_of(runs_inside)}?"
        else:
            hint = "They begin at the first step of a run under `minimoment run --watch DIR`."
        raise InputError(f"{name} holds no records of a watched run. {hint}")
    return RecordedRun(name, starts, notes)


def _numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    if os.path.isfile(path) and os.path.getsize(path) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 2 GB, which is past the limit for one start's records.")
    # A machine that loses its power can leave zeros in place of the last lines.
    raw = re.sub(rb"\0{4,}", b"\n", read_bytes(path, MAX_FILE_BYTES))
    if not raw:
        return []
    lines = decode_text(raw, path).split("\n")
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _read_start(path: Path, notes: list[str]) -> Start | None:
    """None if the file has no whole header yet. Damaged lines are named in `notes`."""
    lines = _numbered_lines(path)
    start, damaged = None, []
    for number, line in lines:
        try:
            record = json.loads(line)
            if start is None:
                start = _parse_header(path, record)
            else:
                _add_record(start, record)
        except InputError:
            raise
        except _DAMAGE:
            is_last = (number, line) == lines[-1]
            if is_last and line.startswith("{") and not line.endswith("}"):
                break  # The line is still being written, or the run was killed while writing it.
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


def _require_type(value: Any, expected: type) -> Any:
    if type(value) is not expected:
        raise TypeError(value)
    return value


def _parse_header(path: Path, header: Any) -> Start:
    if _require_type(header["minimoment_watch"], int) > VERSION:
        raise InputError(f"{path} was written by a later release of minimoment. Upgrade this one.")
    values = {key: _require_type(header[key], kind) for key, kind in _HEADER_TYPES.items()}
    start = Start(path, **values)
    for text in (*start.parameters, *start.releases.values()):
        _require_type(text, str)
    return start


def _add_record(start: Start, record: Any) -> None:
    if "finding" in record:
        start.findings.append(_parse_finding(record["finding"]))
    elif "withdrawn" in record:
        rule = record["withdrawn"]
        start.findings = [finding for finding in start.findings if finding.rule != rule]
    else:
        step_record = _parse_step(record, len(start.parameters))
        start.steps[step_record.step] = step_record


def _parse_finding(values: Any) -> Finding:
    finding = Finding(**{key: values[key] for key in FINDING_KEYS})
    if finding.severity not in SEVERITIES:
        raise ValueError(finding.severity)
    _require_type(finding.step, int)
    for text in (finding.rule, finding.parameter or "", finding.message, finding.fix):
        _require_type(text, str)
    return finding


def _parse_step(record: Any, row_count: int) -> StepRecord:
    step = _require_type(record.pop("step"), int)
    skipped = _require_type(record.pop("skipped", False), bool)
    fired_rules = tuple(record.pop("seen", ()))
    encoded_norms = record.pop("sizes", None)
    if encoded_norms is not None and not norm_codec.is_valid(encoded_norms, row_count):
        raise ValueError(encoded_norms)
    metrics = {
        name: math.nan if value is None else float(value)
        for name, value in record.items()
        if isinstance(value, int | float | None)
    }
    return StepRecord(step, metrics, skipped, fired_rules, encoded_norms)
