"""The starts that a folder has recorded, and the runs that they make up."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from minimoment.tools.findings import Finding
from minimoment.tools.watch import norm_codec
from minimoment.tools.watch.readings import Array
from minimoment.tools.watch.step_record import StepRecord


class Checkpoint(NamedTuple):
    step: int
    path: str


@dataclass(eq=False)
class Start:
    """One file of records. A run gets a new file each time that it is started or resumed.

    Attributes:
        parameters: Empty if the first line is damaged.
        layers: The layers of `StepRecord.encoded_layers`. Version 1 has none.
        notes: They tell the user what could not be read.
    """

    path: Path
    every: int = 0
    ranks: int = 0
    releases: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)
    steps: dict[int, StepRecord] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def first(self) -> StepRecord | None:
        return next(iter(self.steps.values()), None)

    def grad_norms(self, record: StepRecord) -> Array:
        """The norm of each of `parameters` at the optimizer."""
        return norm_codec.decode(record.encoded_norms or "", len(self.parameters))


class TimelineEntry(NamedTuple):
    start: Start
    record: StepRecord


@dataclass(frozen=True)
class RecordedRun:
    """All starts of a run, oldest first."""

    name: str
    starts: list[Start]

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

    def records(self) -> dict[int, StepRecord]:
        return {step: entry.record for step, entry in self.timeline().items()}

    @property
    def first_weights(self) -> str | None:
        """The fingerprint of the weights before step 1, if it was recorded."""
        records = (start.steps[1] for start in self.starts if 1 in start.steps)
        return next((record.weights_before for record in records), None)


def group_into_runs(name: str, starts: Iterable[Start]) -> list[RecordedRun]:
    """The runs of one folder. The one that was started or resumed last comes last."""
    runs: list[RecordedRun] = []
    for start in starts:
        candidates = [run for run in runs if _may_continue(start, run)]
        certain = [run for run in candidates if _has_weights_of(start, run)]
        run = (certain or candidates or [RecordedRun(name, [])])[-1]
        run.starts.append(start)
        runs = [*(other for other in runs if other is not run), run]
    if len(runs) == 1:
        return runs
    return [RecordedRun(f"{name} ({run.starts[0].path.stem})", run.starts) for run in runs]


def _may_continue(start: Start, run: RecordedRun) -> bool:
    first, latest = start.first, run.starts[-1]
    if not (start.parameters and latest.parameters):
        return first is None or first.step > 1
    if any(_trains_the_same(start, other) for other in run.starts):
        fingerprints = first and first.step == 1 and first.weights_before, run.first_weights
        return not all(fingerprints) or len(set(fingerprints)) == 1
    # A parameter has been unfrozen, in the same process.
    is_next = first is not None and first.step - 1 in latest.steps and not first.weights_before
    return is_next and set(start.parameters) > set(latest.parameters)


def _trains_the_same(a: Start, b: Start) -> bool:
    counts = {str(start.settings.get("trained_parameters")) for start in (a, b)}
    return a.parameters == b.parameters and len(counts) == 1


def _has_weights_of(start: Start, run: RecordedRun) -> bool:
    first = start.first
    if first is None or first.weights_before is None:
        return False
    before = (other.steps.get(first.step - 1) for other in run.starts)
    return any(record and record.weights == first.weights_before for record in before)
