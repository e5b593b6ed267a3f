"""The allocations on one device over time. The engines write them, and the planner reads peaks."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Literal, get_args

#: Which of a plan's peaks an allocation counts towards.
Phase = Literal["load", "generate", "forward", "backward", "step"]
#: Where the allocator's replay puts an allocation. The simulator allocates the optimizer's state
#: before the passes, and a real run after them, so `allocator` puts the sections in the real order.
Section = Literal["load", "state", "passes", "step"]

#: The kinds of memory that a plan reports, in the order that they are shown.
CATEGORIES = (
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
#: Categories and phases that are shown only for a run that has them.
_OPTIONAL = ("reference_model", "generation", "generate")
#: The internal category of a gradient that is about to be added to another and then freed. At the
#: peak it is reported among the activations.
TEMPORARY_GRADIENTS = "temporary_gradients"
#: (category, size, block_id): an allocation, or a release if the size is negative. The id pairs
#: the two, if it is known.
HistoryEntry = tuple[str, int, Hashable]


class MemoryTimeline:
    """Tracks the bytes in each category, the maximum of each, and the peak of their sum.

    Attributes:
        current: The bytes that are allocated in each category. `total` is their sum.
        history: Every allocation and release, in order, under the `section` that was active.
    """

    def __init__(self) -> None:
        self.phase: Phase = "load"
        self.section: Section = "load"
        self.history: dict[Section, list[HistoryEntry]] = defaultdict(list)
        self.current = dict.fromkeys((*CATEGORIES, TEMPORARY_GRADIENTS), 0)
        self.total = 0
        self.peak = 0
        self.peak_phase: Phase = "load"
        self._phase_peaks: dict[Phase, int] = dict.fromkeys(get_args(Phase), 0)
        self._largest = dict(self.current)
        self._at_peak = dict(self.current)

    def record(self, category: str, size: int, block_id: Hashable = None) -> None:
        """Allocate `size` bytes, or free them if it is negative."""
        self.current[category] += size
        self.total += size
        if size:
            self.history[self.section].append((category, size, block_id))
        if size < 0:
            return
        if self.current[category] > self._largest[category]:
            self._largest[category] = self.current[category]
        self._update_peaks()

    def _update_peaks(self) -> None:
        if self.total > self._phase_peaks[self.phase]:
            self._phase_peaks[self.phase] = self.total
            if self.total > self.peak:
                self.peak = self.total
                self.peak_phase = self.phase
                self._at_peak = dict(self.current)

    def allocate(self, category: str, *sizes: int) -> None:
        """Allocate one block for each size."""
        for size in sizes:
            self.record(category, size)

    def free(self, category: str, size: int) -> None:
        self.record(category, -size)

    def free_all(self, category: str) -> None:
        self.free(category, self.current[category])

    def allocate_briefly(self, category: str, *sizes: int) -> None:
        """Allocate blocks and free them at once, so that they count only towards the peaks."""
        self.allocate(category, *sizes)
        self.free(category, sum(sizes))

    def recategorise(self, size: int, *, source: str, target: str) -> None:
        self.free(source, size)
        self.allocate(target, size)

    def reset_largest(self) -> None:
        """Restart each category's maximum from its current size. The phases keep their peaks."""
        self._largest = dict(self.current)

    def begin_phase(self, phase: Phase) -> None:
        self.phase = phase
        self._update_peaks()

    @property
    def phases(self) -> dict[Phase, int]:
        """The peak of each phase."""
        peaks = self._phase_peaks
        return {phase: size for phase, size in peaks.items() if size or phase not in _OPTIONAL}

    @property
    def at_peak(self) -> dict[str, int]:
        """The size of each reported category at the moment of the peak."""
        sizes = {
            category: self._at_peak[category]
            for category in CATEGORIES
            if self._largest[category] or category not in _OPTIONAL
        }
        sizes["activations"] += self._at_peak[TEMPORARY_GRADIENTS]
        return sizes

    @property
    def largest(self) -> dict[str, int]:
        """The maximum of each reported category."""
        return {name: max(size, self._largest[name]) for name, size in self.at_peak.items()}
