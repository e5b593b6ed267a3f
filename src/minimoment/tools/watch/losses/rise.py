"""One rise of the loss, and what its shape says: a spike or lasting, a fault or just the data.

docs/watching.md gives the thresholds, and the runs that they were set on.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from minimoment.tools.watch.step_record import StepRecord

#: With fewer earlier steps, nothing is known of the noise.
FEW_STEPS = 5
#: A rise that ends within so many steps is a spike.
SPIKE_STEPS = 10
#: The height of a lasting rise is a median of so many steps.
HEIGHT_STEPS = 9
#: So many steps are kept from before a rise, and from its beginning.
KEPT_STEPS = 60
#: A loss within this ratio of its level is at that level.
SAME = math.log(1.15)
#: Fine-tunes change the median tensor by less than this at a step, and ruinous rates by more.
LARGE_UPDATE = 1e-3


def usual(records: Iterable[StepRecord], metric: str) -> float:
    """The median of a metric over the steps that have it, or NaN."""
    values = [value for record in records if math.isfinite(value := record[metric])]
    return median(values) if values else math.nan


def highest(records: Iterable[StepRecord], metric: str) -> float:
    values = [value for record in records if math.isfinite(value := record[metric])]
    return max(values, default=math.nan)


def has_leapt(earlier: Sequence[StepRecord], latest: Sequence[StepRecord], metric: str) -> bool:
    return len(earlier) >= 3 and highest(latest, metric) > 3 * highest(earlier, metric) > 0


@dataclass(frozen=True)
class Baseline:
    """What a loss is held against.

    Attributes:
        offset: It is added to both losses of a ratio. So a loss near zero, whose ratios are all
            large, has to rise by much to count.
        noise: The standard deviation of `rise` from step to step.
    """

    level: float
    offset: float
    noise: float = 0.0

    def rise(self, loss: float) -> float:
        """The logarithm of the ratio to the level."""
        return math.log(max(loss + self.offset, 1e-30) / (self.level + self.offset))

    def is_above(self, loss: float, ratio: float, difference: float) -> bool:
        return self.rise(loss) >= math.log(ratio) and loss - self.level >= difference

    def is_clearly_above(self, loss: float) -> bool:
        return self.is_above(loss, 1.3, 1) or self.is_above(loss, 2, 0)

    def is_far_above(self, loss: float, *, lasting: bool = False) -> bool:
        """Further than one sound data set lies from another."""
        ratio, difference = (1.6, 3) if lasting else (2.2, 3.5)
        return self.is_above(loss, ratio, difference) or self.is_above(loss, 8, 0)


class Rise:
    """A run of steps with a raised loss.

    Attributes:
        before: The last sound steps.
        steps: Its first steps.
        latest: Its latest steps.
        jump: The step at which the loss jumped, or None if it drifted up.
        after_restart: The schedule has just gone back up to a rate that the run has had.
        height: The highest that the median of `latest` has been.
        came_back: The loss has returned to its level.
    """

    def __init__(
        self,
        baseline: Baseline,
        before: Sequence[StepRecord],
        steps: Sequence[StepRecord],
        jump: StepRecord | None,
        after_restart: bool,
    ) -> None:
        self.baseline, self.jump, self.after_restart = baseline, jump, after_restart
        self.before = before[-KEPT_STEPS:]
        self.steps: list[StepRecord] = []
        self.latest: deque[StepRecord] = deque(maxlen=HEIGHT_STEPS)
        self.peak = self.last_raised = steps[0]
        self.height = baseline.level
        self.came_back = False
        for record in steps:
            self.add(record)

    def add(self, record: StepRecord) -> None:
        self.latest.append(record)
        if len(self.steps) < KEPT_STEPS:
            self.steps.append(record)
        if record["loss"] > self.peak["loss"]:
            self.peak = record
        if self.baseline.rise(record["loss"]) > max(self._margin, 2 * self.baseline.noise):
            self.last_raised = record
        if FEW_STEPS <= len(self.steps) <= HEIGHT_STEPS:
            self.height = usual(self.latest, "loss")
        elif len(self.steps) > HEIGHT_STEPS:
            self.height = max(self.height, usual(self.latest, "loss"))

    @property
    def _margin(self) -> float:
        return min(SAME, 0.3 * self.baseline.rise(self.peak["loss"]))

    @property
    def length(self) -> int:
        return self.last_raised.step - self.steps[0].step + 1

    @property
    def is_over(self) -> bool:
        """A spike is over after three steps at the level. A longer rise needs more of them."""
        if self.latest[-1].step - self.last_raised.step < 3:
            return False
        is_spike = self.jump is not None and self.length <= SPIKE_STEPS
        return is_spike or self.baseline.rise(usual(self.latest, "loss")) < self._margin

    @property
    def is_lasting(self) -> bool:
        """Whether it is no spike. One that has been up for five steps in a row is judged early."""
        if self.jump is None or self.length > SPIKE_STEPS:
            return self.jump is None or self.baseline.rise(self.height) > self._margin
        is_up = self.last_raised is self.latest[-1] and self.length >= FEW_STEPS
        return is_up and self.baseline.rise(self.height) > self._margin

    @property
    def is_far(self) -> bool:
        if self.is_lasting and self.baseline.is_far_above(self.height, lasting=True):
            return True
        return self.jump is not None and self.baseline.is_far_above(self.worst_loss)

    @property
    def worst_loss(self) -> float:
        """That of a step or a micro-batch. One of many raises its step's only by its share."""
        batch = self.jump.batch if self.jump else None
        if batch is None or batch.loss is None or (batch.labels or 8) < 8:  # Few labels are noise.
            return self.peak["loss"]
        return max(self.peak["loss"], batch.loss)

    @property
    def updates_have_leapt(self) -> bool:
        """The last updates before it, or their rate, were three times as large as the others."""
        earlier, latest = self.before[-20:-2], self.before[-2:]
        return has_leapt(earlier, latest, "update_ratio") or has_leapt(earlier, latest, "lr")

    @property
    def gradients_ratio(self) -> float:
        """The gradients' norm in its first steps, over the usual one."""
        return usual(self.steps[:3], "backward_norm") / (usual(self.before, "backward_norm") or 1)

    @property
    def is_change_of_data(self) -> bool:
        """It stepped up to a plateau, while the updates and the gradients stayed as they were."""
        if len(self.before) < FEW_STEPS or self.updates_have_leapt or self.gradients_ratio > 5:
            return False
        rise = self.baseline.rise
        plateau = rise(usual(self.steps[2:20], "loss"))
        is_sudden = rise(usual(self.steps[:3], "loss")) >= 0.7 * plateau
        overshoot = rise(highest(self.steps[:20], "loss")) - plateau
        is_flat = overshoot < max(2 * SAME, 4 * self.baseline.noise)
        return is_sudden and is_flat and plateau >= 0.6 * rise(self.height)

    @property
    def is_gradual(self) -> bool:
        """Bad batches raise their own steps alike. Weights take some steps to go wrong or heal."""
        rises = [self.baseline.rise(each["loss"]) for each in self.steps[: self.length]]
        is_high = [each > 0.6 * max(rises) for each in rises]
        return not is_high[0] or is_high.count(False) > 1

    @property
    def is_fault(self) -> bool:
        """A rise that is not far counts only if the updates can be blamed for it."""
        if self.is_far:
            return True
        if self.after_restart:
            return False
        if self.updates_have_leapt:
            return True
        if (
            not highest([*self.before[-2:], *self.steps, *self.latest], "update_ratio")
            >= LARGE_UPDATE
        ):
            return False
        if not self.is_lasting:
            is_sharp = self.baseline.rise(self.peak["loss"]) > 10 * self.baseline.noise > 0
            return is_sharp and self.is_gradual and self.gradients_ratio > 3
        labels = usual(self.latest, "labels") / (usual(self.before, "labels") or 1)
        has_other_lengths = labels > 1.5 or labels < 1 / 1.5
        is_high = self.baseline.is_clearly_above(self.height) or self.gradients_ratio > 3
        return is_high and not has_other_lengths and not self.is_change_of_data
