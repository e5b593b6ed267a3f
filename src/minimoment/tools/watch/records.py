"""Writes a watch's records, which reporting/reader.py reads. docs/watching.md has the format.

Each start of a run creates a file of its own and only appends to it, a whole line at a time. So a
resumed run never touches the file that a killed one has left. Unfreezing a parameter counts as a
start too, because it changes the list of parameters.
"""

import json
import math
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from minimoment.core.errors import InputError
from minimoment.tools.findings import Finding
from minimoment.tools.watch import norm_codec
from minimoment.tools.watch.readings import Reading

VERSION = 1
#: The keys of a finding, in the records and in the output of `minimoment report --json`.
FINDING_KEYS = ("rule", "severity", "step", "parameter", "message", "fix")


def check_arguments(folder: str | os.PathLike[str], every: int) -> Path:
    """Refuse a bad folder or interval. Returns the absolute path, since a script may `chdir`."""
    if isinstance(every, bool) or not hasattr(every, "__index__") or every < 1:
        raise InputError(f"every must be a whole number of 1 or more, not {every!r}.")
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InputError(f"Name a folder for the records, such as runs/a, not {folder!r}.")
    path = os.path.abspath(os.path.expanduser(folder))
    if os.path.isfile(path):
        raise InputError(f"{folder} is a file. Name a folder for the records.")
    return Path(path)


class RecordWriter:
    """Appends to one start's file. After an `OSError` it calls `on_failure`, and writes no more.

    Attributes:
        report_command: The command that explains these records, for the log.
    """

    def __init__(
        self, folder: Path, header: Mapping[str, Any], on_failure: Callable[[str], None]
    ) -> None:
        self._folder, self._on_failure = folder, on_failure
        self._path: Path | None = None
        self._failed = False
        shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
        self.report_command = shlex.join(["minimoment", "report", str(shown)])
        self._write({"minimoment_watch": VERSION, **header})

    def add_step(
        self, reading: Reading, metrics: Mapping[str, float], fired_rules: Sequence[str]
    ) -> None:
        record: dict[str, Any] = {
            "step": reading.step,
            "loss": _rounded(reading.loss, digits=7),
            "lr": _rounded(reading.lr, digits=5),
        }
        for name, value in metrics.items():
            record[name] = _rounded(value, digits=4)
        if reading.loss_scale:
            record["loss_scale"] = reading.loss_scale  # exact, in place of the rounded metric
        if reading.skipped:
            record["skipped"] = True
        if fired_rules:
            record["seen"] = fired_rules
        norms = reading.optimizer_grad_norms
        digits = norm_codec.digits_at(reading.step, len(norms))
        if digits and not reading.skipped:
            record["sizes"] = norm_codec.encode(norms, digits)
        self._write(record)

    def add_finding(self, finding: Finding) -> None:
        self._write({"finding": finding.as_json(FINDING_KEYS)})

    def withdraw(self, rule: str) -> None:
        """Tell the reader to drop the rule's earlier findings, which were false alarms."""
        self._write({"withdrawn": rule})

    def _write(self, record: Mapping[str, Any]) -> None:
        if self._failed:
            return
        line = json.dumps(record, separators=(",", ":"), default=str) + "\n"
        try:
            self._path = self._path or self._create_file()
            # If the file has been deleted, mode "a" would create a new one that has no header.
            with self._path.open("r+b") as file:
                file.seek(0, os.SEEK_END)
                file.write(line.encode())
        except OSError as error:
            self._failed = True
            self._on_failure(
                f"cannot write to {self._folder} ({error.strerror}), and keeps no more records"
            )

    def _create_file(self) -> Path:
        """Create start-NNNN.jsonl, with a number above those that the folder has."""
        self._folder.mkdir(parents=True, exist_ok=True)
        endings = [path.stem.removeprefix("start-") for path in self._folder.glob("start-*.jsonl")]
        number = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
        while True:
            number += 1
            path = self._folder / f"start-{number:04d}.jsonl"
            try:
                path.touch(exist_ok=False)
            except FileExistsError:  # Another process has just taken this number.
                continue
            return path


def _rounded(value: float, *, digits: int) -> float | None:
    """The value with so many significant digits, or None for NaN and inf, which JSON lacks."""
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None
