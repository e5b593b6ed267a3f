"""One rise of the loss, and what its shape says: a spike or lasting, a fault or just the data.

docs/internals.md gives the thresholds, and docs/testing.md the runs that they were set on.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median

from minimoment.tools.watch.losses.baseline import Baseline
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
        has_blown_up: It went on into NaN or inf.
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
        self.came_back = self.has_blown_up = False
        for record in steps:
            self.add(record)

    def add(self, record: StepRecord) -> None:
        # A spike that has fallen back is not drawn out by a hard batch that happens to follow.
        has_fallen_back = self.jump and self.latest and self.latest[-1] is not self.last_raised
        self.has_blown_up = False
        self.latest.append(record)
        if len(self.steps) < KEPT_STEPS:
            self.steps.append(record)
        if record["loss"] > self.peak["loss"]:
            self.peak = record
        is_raised = self._is_high if has_fallen_back and self.length <= 3 else self._is_raised
        if is_raised(record["loss"]):
            self.last_raised = record
        if FEW_STEPS <= len(self.steps) <= HEIGHT_STEPS:
            self.height = usual(self.latest, "loss")
        elif len(self.steps) > HEIGHT_STEPS:
            self.height = max(self.height, usual(self.latest, "loss"))

    def add_non_finite(self, record: StepRecord) -> None:
        """One raised step before a NaN may be two bad batches, unless the weights are NaN."""
        is_harmed = (
            self.length > 1 or self.updates_have_leapt or "non_finite_weights" in record.flags
        )
        self.has_blown_up |= is_harmed and self.last_raised.step == record.step - 1

    def _is_raised(self, loss: float) -> bool:
        return self.baseline.rise(loss) > max(self._margin, 2 * self.baseline.noise)

    def _is_high(self, loss: float) -> bool:
        return self.baseline.rise(loss) > 0.6 * self.baseline.rise(self.peak["loss"])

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
        limit = max(self._margin, self.baseline.noise)
        return is_spike or self.baseline.rise(usual(self.latest, "loss")) < limit

    @property
    def is_lasting(self) -> bool:
        """Whether it is no spike. One that has been up for five steps in a row is judged early."""
        is_up = self.last_raised is self.latest[-1] and self.length >= FEW_STEPS
        is_long = is_up or self.length > SPIKE_STEPS
        return self.has_blown_up or self.jump is None or (is_long and self._is_raised(self.height))

    @property
    def is_far(self) -> bool:
        if self.is_lasting and self.baseline.is_far_above(self.height, lasting=True):
            return True
        if self.jump is None:
            return False
        is_worse = self.baseline.is_worse_than_untrained(self.peak["loss"])
        return is_worse or self.baseline.is_far_above(self.worst_loss)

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
    def weights_were_changed(self) -> bool:
        """The script has changed the weights just before it, and does not do so at every step."""
        earlier = ("weights_changed" in record.flags for record in self.before)
        return "weights_changed" in self.steps[0].flags and not any(earlier)

    @property
    def gradients_ratio(self) -> float:
        """The gradients' norm in its first steps, over the usual one."""
        return usual(self.steps[:3], "backward_norm") / (usual(self.before, "backward_norm") or 1)

    @property
    def is_change_of_data(self) -> bool:
        """It stepped up to its top at once, and neither the updates nor the gradients led it."""
        if len(self.before) < FEW_STEPS or self.updates_have_leapt or self.weights_were_changed:
            return False
        if self.has_blown_up:
            return False
        is_rate_climbing = self.steps[0]["lr"] > 1.3 * usual(self.before[-20:], "lr")
        if is_rate_climbing and highest(self.before[-2:], "update_ratio") >= LARGE_UPDATE:
            return False
        baseline, rise = self.baseline, self.baseline.rise
        first, top = (
            self.steps[0]["loss"],
            max(self.steps[0]["loss"], usual(self.steps[:3], "loss")),
        )
        # A loss near 0 has a gradient near 0, so the gradient may grow as the loss does.
        if self.gradients_ratio > 5 * max(1, abs(top) / max(abs(baseline.level), 1e-9)):
            return False
        last_before = usual(self.before[-3:], "loss")
        is_sudden = rise(last_before) < 0.5 * rise(top) < rise(first if self.jump else top)
        overshoot = rise(highest(self.steps[:20], "loss")) - rise(top)
        tolerance = min(max(1.5 * SAME, 7 * baseline.noise), 4 * SAME)
        is_at_top = overshoot < tolerance and rise(top) >= 0.7 * rise(self.height)
        stays = rise(usual(self.steps[:20][-FEW_STEPS:], "loss")) > 0.7 * rise(top)
        return is_sudden and is_at_top and (stays or baseline.may_be_sound_data(top))

    @property
    def high_steps(self) -> int:
        return sum(self._is_high(record["loss"]) for record in self.steps[: self.length])

    @property
    def is_gradual(self) -> bool:
        """Bad batches raise their own steps alike. Weights take some steps to go wrong or heal."""
        rise, losses = self.baseline.rise, [each["loss"] for each in self.steps[: self.length]]
        least = 0.2 * rise(self.peak["loss"])
        between = [loss for loss in losses if rise(loss) > least and not self._is_high(loss)]
        return sum(map(self._is_raised, between)) > 1

    @property
    def is_fault(self) -> bool:
        """A rise that is not far counts only if the updates can be blamed for it."""
        baseline, now = self.baseline, usual(self.latest, "loss")
        if self.is_lasting and self.is_change_of_data:  # New data are fine if they can be learnt.
            return baseline.is_far_above(now, lasting=True) and now > 0.9 * baseline.first_loss
        if self.is_far:
            return True
        if self.after_restart:
            return False
        if self.updates_have_leapt or self.weights_were_changed:
            return True
        update = highest([*self.before[-2:], *self.steps, *self.latest], "update_ratio")
        if not update >= LARGE_UPDATE:
            return False
        has_large_gradients = self.gradients_ratio > 3
        if not self.is_lasting:
            return baseline.is_sharp(self.peak["loss"]) and self.is_gradual and has_large_gradients
        # Shorter sequences have a higher loss, as where the data are sorted by length.
        labels = usual(self.latest, "labels") / (usual(self.before, "labels") or 1)
        if labels > 1.5 or labels < 1 / 1.5:
            return False
        return baseline.is_clearly_above(self.height) or has_large_gradients
