"""The results file, which holds one JSON record for each finished run."""

import json
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from benchmarks.quality.sweep import TORCH, Entrant, Run, Task, runs
from minimoment.core.errors import InputError
from minimoment.core.text import read_text

Record = dict[str, Any]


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

    def find(self, run: Run) -> Record | None:
        return self.records.get((run.task.name, run.entrant, run.rate, run.seed))

    def missing(self, task: Task) -> list[Run]:
        return [run for run in runs([task]) if self.find(run) is None]

    def curve(self, run: Run) -> list[tuple[int, float]]:
        return self.records[run.task.name, run.entrant, run.rate, run.seed]["curve"]

    def losses(self, task: Task, entrant: Entrant, rate: float) -> list[float]:
        """The last held-out loss with each of the seeds that all entrants share."""
        return [self.curve(Run(task, entrant, rate, seed))[-1][1] for seed in task.seeds]

    def loss(self, task: Task, entrant: Entrant, rate: float) -> float:
        return mean(self.losses(task, entrant, rate))

    def noise(self, task: Task, rate: float) -> float:
        """The standard deviation of the last loss of torch's AdamW, over all its seeds."""
        seeds = (*task.seeds, *task.noise_seeds)
        return stdev(self.curve(Run(task, TORCH, rate, seed))[-1][1] for seed in seeds)

    def best_rate(self, task: Task) -> float:
        """The rate at which torch's AdamW ends lowest."""
        return min(task.rates, key=lambda rate: self.loss(task, TORCH, rate))

    def state_bytes(self, task: Task, entrant: Entrant) -> float:
        """The optimizer's state for each trained parameter."""
        record = self.records[task.name, entrant, task.rates[0], task.seeds[0]]
        return record["state_bytes"] / record["parameters"]
