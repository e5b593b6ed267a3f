"""The account of one device's memory over time."""

from typing import Literal, get_args

Phase = Literal["load", "forward", "backward", "step"]

#: The lines of a plan, in the order that they are shown.
LINES = (
    "weights",
    "gradients",
    "master_weights",
    "optimizer_state",
    "optimizer_temporaries",
    "activations",
    "logits",
    "buffers",
)
#: A gradient that is about to be added to another. At the peak it shows among the activations.
PASSING = "passing"


class Ledger:
    """The bytes on each line now, at their own largest, and when their sum was largest."""

    def __init__(self) -> None:
        self.phase: Phase = "load"
        self.total = self.peak = 0
        self.now = dict.fromkeys((*LINES, PASSING), 0)
        self.peak_phase: Phase = "load"
        self.phases: dict[Phase, int] = dict.fromkeys(get_args(Phase), 0)
        self._largest = dict(self.now)
        self._at_peak = dict(self.now)

    def add(self, line: str, size: int) -> None:
        """Allocate, or free if the size is negative."""
        self.now[line] += size
        self.total += size
        if size < 0:
            return
        if self.now[line] > self._largest[line]:
            self._largest[line] = self.now[line]
        if self.total > self.phases[self.phase]:
            self.phases[self.phase] = self.total
            if self.total > self.peak:
                self.peak, self.peak_phase, self._at_peak = self.total, self.phase, dict(self.now)

    def spike(self, line: str, size: int) -> None:
        """Allocate and free at once."""
        self.add(line, size)
        self.add(line, -size)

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
    def at_peak(self) -> dict[str, int]:
        lines = {line: self._at_peak[line] for line in LINES}
        lines["activations"] += self._at_peak[PASSING]
        return lines

    @property
    def largest(self) -> dict[str, int]:
        return {line: max(size, self._largest[line]) for line, size in self.at_peak.items()}
