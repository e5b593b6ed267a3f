"""The results file, with one JSON record for each finished run, and the runs that it lacks."""

import json
from collections.abc import Iterable, Iterator
from math import inf, isfinite, isnan, sqrt
from operator import sub
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from benchmarks.quality.sweep import TORCH, Entrant, Run, Task
from minimoment.core.errors import InputError
from minimoment.tools.text import read_text

Record = dict[str, Any]
_MOST_RATES = 8


def _rounded(rate: float) -> float:
    """Round a rate, so that it gives the same key whichever multiplications produced it."""
    return float(f"{rate:.6g}")


def _spread(losses: Iterable[float]) -> float:
    """The standard deviation, which is infinite if a run diverged."""
    losses = list(losses)
    return stdev(losses) if all(map(isfinite, losses)) else inf


class Results:
    """The runs in a file, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[tuple[str, Entrant, float, int], Record] = {}
        lines = read_text(path).splitlines() if path.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    self._keep(json.loads(line))
            except (ValueError, KeyError, TypeError):
                raise InputError(
                    f"{path}, line {number} is not a run's record. Delete it to repeat that run."
                ) from None

    def _keep(self, record: Record) -> None:
        entrant = Entrant(record["optimizer"], record["format"])
        self.records[record["task"], entrant, record["rate"], record["seed"]] = record

    def append(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        self._keep(record)

    def __contains__(self, run: Run) -> bool:
        return (run.task.name, *run[1:]) in self.records

    def __getitem__(self, run: Run) -> Record:
        return self.records[run.task.name, run.entrant, run.rate, run.seed]

    def missing(self, task: Task) -> Iterator[Run]:
        """The runs that the task lacks. Each must be appended before the next is asked for."""
        return (run for run in self._runs(task) if run not in self)

    def finished(self, task: Task) -> bool:
        return next(self.missing(task), None) is None

    def _runs(self, task: Task) -> Iterator[Run]:
        for entrant, first in task.sweeps.items():
            yield from (Run(task, entrant, rate) for rate in first)
            while rate := self._next_rate(task, entrant):
                yield Run(task, entrant, rate)
        for seed in range(max(task.seeds, task.noise_seeds)):
            for entrant in task.entrants if seed < task.seeds else (TORCH,):
                yield Run(task, entrant, self.rate(task, entrant), seed)

    def _next_rate(self, task: Task, entrant: Entrant) -> float | None:
        """The rate that widens a sweep whose best is at an end of it."""
        rates, best = list(self.sweep(task, entrant)), self.rate(task, entrant)
        if rates[0] < best < rates[-1]:
            return None
        if len(rates) >= _MOST_RATES:
            raise InputError(
                f"After {len(rates)} rates, {entrant} is still best at the end of its sweep in "
                f"{task.name}, at {best:g}. Give the task more --steps, or another --rate."
            )
        return _rounded(best / task.factor if best == rates[0] else best * task.factor)

    def loss(self, run: Run) -> float:
        """The last held-out loss. A run that diverged has an infinite one."""
        loss = self[run]["curve"][-1][1]
        return inf if isnan(loss) else loss

    def sweep(self, task: Task, entrant: Entrant) -> dict[float, float]:
        """The loss with seed 0 at each rate that ran, from the lowest rate."""
        key = (task.name, entrant, 0)
        rates = sorted(rate for *who, rate, seed in self.records if (*who, seed) == key)
        return {rate: self.loss(Run(task, entrant, rate)) for rate in rates}

    def rate(self, task: Task, entrant: Entrant) -> float:
        """The entrant's best rate, or without a sweep that of torch's AdamW."""
        losses = self.sweep(task, entrant if entrant in task.sweeps else TORCH)
        return min(losses, key=losses.__getitem__)

    def best(self, task: Task, entrant: Entrant) -> Record:
        return self[Run(task, entrant, self.rate(task, entrant))]

    def losses(self, task: Task, entrant: Entrant, seeds: int) -> list[float]:
        rate = self.rate(task, entrant)
        return [self.loss(Run(task, entrant, rate, seed)) for seed in range(seeds)]

    def final(self, task: Task, entrant: Entrant) -> float:
        """The mean loss at the entrant's rate, over the seeds that all entrants share."""
        return mean(self.losses(task, entrant, task.seeds))

    def gap(self, task: Task, entrant: Entrant) -> float:
        return self.final(task, entrant) - self.final(task, TORCH)

    def gap_error(self, task: Task, entrant: Entrant) -> float:
        """The standard error of `gap`. A seed gives both optimizers the same start and batches."""
        ours, theirs = (self.losses(task, each, task.seeds) for each in (entrant, TORCH))
        return _spread(map(sub, ours, theirs)) / sqrt(task.seeds)

    def noise(self, task: Task) -> float:
        """The standard deviation of the last loss of torch's AdamW, over all its seeds."""
        return _spread(self.losses(task, TORCH, max(task.seeds, task.noise_seeds)))
