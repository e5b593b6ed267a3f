"""Writing a watch's folder. docs/watching.md has the format.

Each start of a run makes a file of its own and only appends to it, a whole line at a time. So a
resumed run never touches what a killed one has left.
"""

import json
import math
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from minimoment.core.errors import InputError
from minimoment.tools.findings import Finding
from minimoment.tools.watch import sizes
from minimoment.tools.watch.findings import FINDING_KEYS
from minimoment.tools.watch.readings import Reading

VERSION = 1


def check_request(folder: str | os.PathLike[str], every: int) -> Path:
    """Refuse what could never work. Returns the whole path, for a script may change its folder."""
    if isinstance(every, bool) or not hasattr(every, "__index__") or every < 1:
        raise InputError(f"every must be a whole number of 1 or more, not {every!r}.")
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InputError(f"Name a folder for the records, such as runs/a, not {folder!r}.")
    path = os.path.abspath(os.path.expanduser(folder))
    if os.path.isfile(path):
        raise InputError(f"{folder} is a file. Name a folder for the records.")
    return Path(path)


class Journal:
    """One start's file. After an error of the disk it tells `on_failure`, and writes no more."""

    def __init__(
        self, folder: Path, header: Mapping[str, Any], on_failure: Callable[[str], None]
    ) -> None:
        self._folder, self._on_failure = folder, on_failure
        self._path: Path | None = None
        self._failed = False
        near = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
        self.command = shlex.join(["minimoment", "report", str(near)])
        self._write({"minimoment_watch": VERSION, **header})

    def add_step(self, reading: Reading, figures: Mapping[str, float], seen: Sequence[str]) -> None:
        record: dict[str, Any] = {"step": reading.step, "loss": _short(reading.loss, 7)}
        record |= {"lr": _short(reading.lr, 5)} | {k: _short(v, 4) for k, v in figures.items()}
        record |= {"loss_scale": reading.loss_scale} if reading.loss_scale else {}
        record |= {"skipped": True} if reading.skipped else {}
        record |= {"seen": seen} if seen else {}
        if not reading.skipped and (digits := sizes.digits_at(reading.step, len(reading.made))):
            record["sizes"] = sizes.encode(reading.received, digits)
        self._write(record)

    def add_finding(self, finding: Finding) -> None:
        self._write({"finding": finding.as_json(FINDING_KEYS)})

    def withdraw(self, rule: str) -> None:
        """The rule's findings so far have turned out to be none."""
        self._write({"withdrawn": rule})

    def _write(self, record: Mapping[str, Any]) -> None:
        if self._failed:
            return
        line = json.dumps(record, separators=(",", ":"), default=str) + "\n"
        try:
            self._path = self._path or self._create()
            with self._path.open("r+b") as file:  # Not a new one, without a header, if it is gone.
                file.seek(0, os.SEEK_END)
                file.write(line.encode())
        except OSError as error:
            self._failed = True
            self._on_failure(
                f"cannot write to {self._folder} ({error.strerror}), and keeps no more records"
            )

    def _create(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        taken = (path.stem.removeprefix("start-") for path in self._folder.glob("start-*.jsonl"))
        numbers = count(1 + max(map(int, filter(str.isdecimal, taken)), default=0))
        while True:
            path = self._folder / f"start-{next(numbers):04d}.jsonl"
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            return path


def _short(value: float, digits: int) -> float | None:
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None
