"""What a live run knows of its own past: the earlier starts in its folder, and its own losses."""

from contextlib import suppress
from pathlib import Path

from minimoment.core.errors import InputError
from minimoment.tools.watch.losses.rules import LossRules
from minimoment.tools.watch.reader import read_runs
from minimoment.tools.watch.readings import Reading
from minimoment.tools.watch.runs import RecordedRun
from minimoment.tools.watch.step_record import StepRecord


class History:
    """It is made from the first step of a process, and outlasts a parameter that is unfrozen.

    Attributes:
        offset: What to add to the run's own count of steps. SGD has no count, and a run that loads
            only the weights has lost it. The step that left these weights then gives the count.
    """

    def __init__(self, folder: Path, path: Path | None, first: Reading) -> None:
        runs: list[RecordedRun] = []
        with suppress(InputError):  # What cannot be read is for `minimoment report` to explain.
            runs = read_runs(str(folder))
        own_count = first.step - 1
        earlier: dict[int, StepRecord] = {}
        self.offset = 0
        for run in reversed(runs):
            if run.first_weights == first.weights_before and not own_count:
                break  # It begins again. A warm-up's first step leaves the weights as they were.
            records = run.records()
            if steps := [n for n, each in records.items() if each.weights == first.weights_before]:
                self.offset = 0 if own_count in steps else steps[-1] - own_count
                earlier = records
                break
            if own_count and run.starts[-1].path == path:  # The same model, with other sharding.
                earlier = records
        self.loss_rules = LossRules(earlier, first.step + self.offset)
