"""Writes a watch's records, which reader.py reads. docs/internals.md has the format.

Each start of a run creates a file of its own and only appends to it, a whole line at a time. So a
resumed run never touches the file that a killed one has left. Unfreezing a parameter counts as a
start too, because it changes the list of parameters.
"""

import json
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from minimoment.core.errors import InputError
from minimoment.tools.findings import Finding
from minimoment.tools.watch import step_record
from minimoment.tools.watch.step_record import StepRecord

VERSION = 2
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
        path: The file, once it exists.
        report_command: The command that explains these records, for the log.
    """

    def __init__(
        self, folder: Path, header: Mapping[str, Any], on_failure: Callable[[str], None]
    ) -> None:
        self.folder, self._on_failure = folder, on_failure
        self.path: Path | None = None
        self._failed = False
        self._row_of_name = {name: row for row, name in enumerate(header["parameters"])}
        shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
        self.report_command = shlex.join(["minimoment", "report", str(shown)])
        self._write({"minimoment_watch": VERSION, **header})

    def add_step(self, record: StepRecord) -> None:
        self._write(step_record.to_json(record, self._row_of_name))

    def add_checkpoint(self, path: str, step: int) -> None:
        self._write({"checkpoint": path, "after_step": step})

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
            self.path = self.path or self._create_file()
            # If the file has been deleted, mode "a" would create a new one that has no header.
            with self.path.open("r+b") as file:
                file.seek(0, os.SEEK_END)
                file.write(line.encode())
        except OSError as error:
            self._failed = True
            self._on_failure(
                f"cannot write to {self.folder} ({error.strerror}), and keeps no more records"
            )

    def _create_file(self) -> Path:
        """Create start-NNNN.jsonl, with a number above those that the folder has."""
        self.folder.mkdir(parents=True, exist_ok=True)
        endings = [path.stem.removeprefix("start-") for path in self.folder.glob("start-*.jsonl")]
        number = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
        while True:
            number += 1
            path = self.folder / f"start-{number:04d}.jsonl"
            try:
                path.touch(exist_ok=False)
            except FileExistsError:  # Another process has just taken this number.
                continue
            return path
