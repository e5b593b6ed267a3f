"""The account of one device's memory over time."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Literal, get_args

Phase = Literal["load", "generate", "forward", "backward", "step"]
#: The stretches of a run, from which its first steps can be put together again.
Stage = Literal["load", "state", "passes", "step"]
#: A line, the bytes by which it changes, and which block that is, if it is known.
Entry = tuple[str, int, Hashable]

#: The lines of a plan, in the order that they are shown.
LINES = (
    "weights",
    "reference_model",
    "gradients",
    "master_weights",
    "optimizer_state",
    "optimizer_temporaries",
    "generation",
    "activations",
    "logits",
    "buffers",
)
#: Lines and phases that are shown only for a run that has them.
_OPTIONAL = ("reference_model", "generation", "generate")
#: A gradient that is about to be added to another. At the peak it shows among the activations.
PASSING = "passing"


class Ledger:
    """The bytes on each line now, at their own largest, and when their sum was largest.

    Attributes:
        history: Every change, in order, under the `stage` in which it was made.
    """

    def __init__(self) -> None:
        self.phase: Phase = "load"
        self.stage: Stage = "load"
        self.history: dict[Stage, list[Entry]] = defaultdict(list)
        self.total = self.peak = 0
        self.now = dict.fromkeys((*LINES, PASSING), 0)
        self.peak_phase: Phase = "load"
        self._phases: dict[Phase, int] = dict.fromkeys(get_args(Phase), 0)
        self._largest = dict(self.now)
        self._at_peak = dict(self.now)

    def add(self, line: str, size: int, block: Hashable = None) -> None:
        """Allocate, or free if the size is negative."""
        self.now[line] += size
        self.total += size
        if size:
            self.history[self.stage].append((line, size, block))
        if size < 0:
            return
        if self.now[line] > self._largest[line]:
            self._largest[line] = self.now[line]
        if self.total > self._phases[self.phase]:
            self._phases[self.phase] = self.total
            if self.total > self.peak:
                self.peak, self.peak_phase, self._at_peak = self.total, self.phase, dict(self.now)

    def add_each(self, line: str, sizes: Iterable[int]) -> None:
        for size in sizes:
            self.add(line, size)

    def spike(self, line: str, *sizes: int) -> None:
        """Allocate and free at once."""
        self.add_each(line, sizes)
        self.add(line, -sum(sizes))

    def move(self, size: int, source: str, target: str) -> None:
        self.add(source, -size)
        self.add(target, size)

    def clear(self, line: str) -> None:
        self.add(line, -self.now[line])

    def forget_largest(self) -> None:
        """Copies that exist only while the model loads show in that phase, not on their lines."""
        self._largest = dict(self.now)

    def begin(self, phase: Phase) -> None:
        self.phase = phase
        self.add(PASSING, 0)

    @property
    def phases(self) -> dict[Phase, int]:
        """The peak of each phase."""
        return {name: size for name, size in self._phases.items() if size or name not in _OPTIONAL}

    @property
    def at_peak(self) -> dict[str, int]:
        shown = (line for line in LINES if self._largest[line] or line not in _OPTIONAL)
        lines = {line: self._at_peak[line] for line in shown}
        lines["activations"] += self._at_peak[PASSING]
        return lines

    @property
    def largest(self) -> dict[str, int]:
        return {line: max(size, self._largest[line]) for line, size in self.at_peak.items()}
