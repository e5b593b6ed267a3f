"""Reads the records that records.py writes, also while the run goes on or after it was killed."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from minimoment.core.errors import InputError, some_of
from minimoment.tools.findings import SEVERITIES, Finding
from minimoment.tools.text import read_bytes
from minimoment.tools.watch import step_record
from minimoment.tools.watch.records import FINDING_KEYS, VERSION
from minimoment.tools.watch.runs import Checkpoint, RecordedRun, Start, group_into_runs
from minimoment.tools.watch.step_record import require_type

#: About two million steps.
MAX_FILE_BYTES = 2 << 30
_HEADER_TYPES = {"every": int, "ranks": int, "releases": dict, "settings": dict, "parameters": list}
#: What parsing a damaged line can raise.
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)
#: What a byte becomes that is not text.
_BAD_BYTE = "\N{REPLACEMENT CHARACTER}"


def read_runs(name: str) -> list[RecordedRun]:
    """Read a folder that `watch` has written, or one file of it. The latest run comes last."""
    path = Path(os.path.expanduser(name))
    files = sorted(path.glob("start-*.jsonl")) if os.path.isdir(path) else [path]
    starts = [start for file in files if (start := _read_start(file))]
    if not starts:
        runs_inside = sorted({str(file.parent) for file in path.glob("*/start-*.jsonl")})
        if runs_inside:
            hint = f"Did you mean {some_of(runs_inside)}?"
        else:
            hint = "They begin at the first step of a run under `minimoment run --watch DIR`."
        raise InputError(f"{name} holds no records of a watched run. {hint}")
    return group_into_runs(name, starts)


def _numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, each with its number. An unfinished last one is left out."""
    # A read reserves as many bytes as it may return, and a resumed run reads while it trains.
    size = os.path.getsize(path) if os.path.isfile(path) else MAX_FILE_BYTES
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 2 GB, which is past the limit for one start's records.")
    # A machine that loses its power can leave zeros in place of the last lines.
    raw = re.sub(rb"\0{4,}", b"\n", read_bytes(path, size))
    text = raw.decode(json.detect_encoding(raw), "replace").replace("\r\n", "\n")
    lines = [
        (number, line) for number, line in enumerate(re.split("[\r\n]", text), 1) if line.strip()
    ]
    last = lines[-1][1].strip() if lines else ""
    # It is still being written, or the run was killed while writing it.
    is_unfinished = last.startswith("{") and last.count("{") > last.count("}")
    return lines[:-1] if is_unfinished and _BAD_BYTE not in last and not _is_json(last) else lines


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except _DAMAGE:
        return False
    return True


def _read_start(path: Path) -> Start | None:
    """None if the file has no whole line yet. Damaged lines are named in the start's notes."""
    lines = _numbered_lines(path)
    if not lines:
        return None
    (first_number, first_line), damaged = lines[0], []
    try:
        header = json.loads(first_line)
        start, version = _parse_header(path, header), header["minimoment_watch"]
    except InputError:
        raise
    except _DAMAGE:
        start, version = Start(path), None
    if version is None or _BAD_BYTE in first_line:
        start.notes.append(f"{path}: line {first_number}, with the names and settings, is damaged.")
    for number, line in lines[1:]:
        try:
            _add_line(start, line)
        except _DAMAGE:
            damaged.append(str(number))
    if version is None and not any("backward_norm" in x.metrics for x in start.steps.values()):
        raise InputError(
            f"{path} does not begin as the records of a watched run do (line {first_number})."
        )
    if damaged:
        start.notes.append(
            f"{path}: left out as damaged, with any finding there: line {some_of(damaged)}."
        )
    if version == 1:
        _drop_unseen_losses(start)
    return start


def _drop_unseen_losses(start: Start) -> None:
    """Version 1 wrote null for a loss that it could not see, as it did for a NaN."""
    records, first = start.steps.values(), start.first
    has_gradients = first and 0 < first["backward_norm"] + first["optimizer_norm"] < math.inf
    if has_gradients and all(math.isnan(record["loss"]) for record in records):
        for record in records:
            record.metrics.pop("loss", None)


def _parse_header(path: Path, header: Any) -> Start:
    if require_type(header["minimoment_watch"], int) > VERSION:
        raise InputError(f"{path} was written by a later release of minimoment. Upgrade this one.")
    values = {key: require_type(header[key], kind) for key, kind in _HEADER_TYPES.items()}
    start = Start(path, **values, layers=require_type(header.get("layers", []), list))
    for text in (*start.parameters, *start.layers, *start.releases.values()):
        require_type(text, str)
    return start


def _add_line(start: Start, line: str) -> None:
    if _BAD_BYTE in line:
        raise ValueError(line)
    values = json.loads(line)
    if "finding" in values:
        start.findings.append(_parse_finding(values["finding"]))
    elif "withdrawn" in values:
        rule = values["withdrawn"]
        start.findings = [finding for finding in start.findings if finding.rule != rule]
    elif "checkpoint" in values:
        step, path = (
            require_type(values["after_step"], int),
            require_type(values["checkpoint"], str),
        )
        start.checkpoints.append(Checkpoint(step, path))
    else:
        if not start.parameters:  # Without the names, these mean nothing.
            values = {key: values[key] for key in values.keys() - {"sizes", "layers", "moved"}}
        record = step_record.from_json(values, start.parameters, len(start.layers))
        start.steps[record.step] = record


def _parse_finding(values: Any) -> Finding:
    finding = Finding(**{key: values[key] for key in FINDING_KEYS})
    if finding.severity not in SEVERITIES:
        raise ValueError(finding.severity)
    require_type(finding.step, int)
    for text in (finding.rule, finding.parameter or "", finding.message, finding.fix):
        require_type(text, str)
    return finding
