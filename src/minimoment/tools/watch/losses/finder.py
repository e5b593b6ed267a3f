"""Finds where the loss rises above its level and its noise: in a jump, or in a drift."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from statistics import median

from minimoment.tools.watch.losses.baseline import Baseline
from minimoment.tools.watch.losses.rise import (
    FEW_STEPS,
    HEIGHT_STEPS,
    KEPT_STEPS,
    SAME,
    SPIKE_STEPS,
    Rise,
    has_leapt,
    usual,
)
from minimoment.tools.watch.step_record import StepRecord

#: How many sound steps are remembered, and how many of the latest give the level.
HISTORY, _LEVEL_STEPS = 1000, 20


class RiseFinder:
    """Takes the steps whose loss is finite, in order.

    Args:
        first_loss: That of the run's first step, if this does not begin there.

    Attributes:
        current: The rise that has not ended yet.
    """

    def __init__(self, first_loss: float | None = None) -> None:
        self.current: Rise | None = None
        self._first_loss = first_loss
        self._sound: deque[StepRecord] = deque(maxlen=HISTORY)
        self._losses: deque[float] = deque(maxlen=_LEVEL_STEPS)
        #: How far each of the last sound steps lay above the level of its time.
        self._sound_rises: deque[float] = deque(maxlen=200)
        self._lowest_level, self._lowest_step = math.inf, 0
        self._largest_size, self._has_no_floor = 0.0, False
        self._lr, self._peak_lr, self._last_restart = 0.0, 0.0, -math.inf

    def add(self, record: StepRecord) -> Rise | None:
        """Returns the rise that has ended with this step, if one has."""
        self._follow_schedule(record)
        if self._first_loss is None:
            self._first_loss = record["loss"]
        # A policy's loss begins at 0, and it or a critic's may be negative. Neither has a level.
        self._has_no_floor |= record["loss"] < 0 or self._first_loss < 1e-4
        if self.current and self._is_overtaken(self.current, record):
            steps, self.current = self.current.steps, None
            for each in steps:
                self._accept(each)
        if self.current:
            return self._continue(self.current, record)
        self.current = self._jump(record) if self._sound else None
        if self.current is None:
            self._accept(record)
            self.current = self._drift()
        return None

    def _follow_schedule(self, record: StepRecord) -> None:
        lr = record["lr"]
        if self._lr < min(lr, 0.5 * self._peak_lr) and lr <= 1.05 * self._peak_lr:
            self._last_restart = record.step
        self._lr, self._peak_lr = lr, max(self._peak_lr, lr)

    def _accept(self, record: StepRecord) -> None:
        loss = record["loss"]
        self._largest_size = max(self._largest_size, abs(loss))
        if len(self._losses) >= FEW_STEPS:
            level = median(self._losses)
            if level < self._lowest_level:
                self._lowest_level, self._lowest_step = level, record.step
            rise = Baseline(level, self._offset).rise(loss)
            self._sound_rises.append(rise / self._extra_noise(record) if rise > SAME else rise)
        self._sound.append(record)
        self._losses.append(loss)

    def _extra_noise(self, record: StepRecord) -> float:
        """A mean over fewer labels than usual is noisier, by this factor."""
        labels = usual(self._latest(_LEVEL_STEPS), "labels")
        return math.sqrt(max(1, labels / max(record["labels"], 1)))

    @staticmethod
    def _is_overtaken(rise: Rise, record: StepRecord) -> bool:
        """A hard batch just before a bad one must not lend it its date."""
        is_one_step = rise.jump is rise.last_raised is rise.steps[0] and len(rise.steps) > 1
        return is_one_step and not rise.is_fault and rise.baseline.is_far_above(record["loss"])

    def _continue(self, rise: Rise, record: StepRecord) -> Rise | None:
        rise.add(record)
        has_begun_to_last = len(rise.steps) == FEW_STEPS and rise.is_lasting
        if has_begun_to_last and rise.jump is rise.steps[0] and not rise.is_change_of_data:
            rise = self.current = self._with_climb(rise)
        rise.came_back = rise.is_over
        if not rise.came_back and (rise.length <= SPIKE_STEPS or rise.is_fault):
            return None
        self.current = None
        # What is no fault is part of the run, and the next rise like it is no surprise.
        after = [each for each in rise.latest if each.step > rise.last_raised.step]
        is_part_of_run = not rise.is_fault and len(rise.steps) < KEPT_STEPS
        for each in rise.steps if is_part_of_run else after or rise.latest:
            self._accept(each)
        return rise if rise.came_back or rise.is_change_of_data else None

    @property
    def _offset(self) -> float:
        return 0.5 + 10 * self._largest_size if self._has_no_floor else 0.5

    @property
    def _by_chance(self) -> float:
        """The longer a run is, the more standard deviations its noise reaches by chance."""
        return 0.6 * math.log10(max(1, self._sound[-1].step / 300))

    def _latest(self, count: int) -> list[StepRecord]:
        return list(islice(reversed(self._sound), count))[::-1]

    def _baseline(self, level: float) -> Baseline:
        """The noise comes from the differences between neighbours, which a trend leaves alone."""
        baseline = Baseline(level, self._offset, first_loss=self._first_loss or 0)
        rises = [baseline.rise(record["loss"]) for record in self._latest(KEPT_STEPS)]
        if len(rises) < FEW_STEPS:
            return baseline
        differences = sorted(abs(b - a) for a, b in pairwise(rises))
        kept = differences[: math.ceil(0.9 * len(differences))]
        # For normal noise, the mean of the smallest 90% is 0.93 standard deviations.
        return replace(baseline, noise=sum(kept) / len(kept) / 0.93)

    def _rise(self, baseline: Baseline, steps: list[StepRecord], jump: StepRecord | None) -> Rise:
        first = steps[0].step
        before = [each for each in self._latest(len(steps) + KEPT_STEPS) if each.step < first]
        return Rise(baseline, before, steps, jump, first - self._last_restart < KEPT_STEPS)

    def _jump(self, record: StepRecord) -> Rise | None:
        loss, level = record["loss"], median(self._losses)
        latest_level = median(list(self._losses)[-FEW_STEPS:])
        if Baseline(min(level, latest_level), self._offset).rise(loss) < SAME:
            return None
        baseline = self._baseline(level)
        # A new model's loss falls so fast at first that the median of the last steps lags behind.
        is_falling = len(self._sound) <= 2 * _LEVEL_STEPS and level < baseline.first_loss
        if is_falling and baseline.rise(latest_level) < -2 * baseline.noise:
            baseline = replace(baseline, level=latest_level)
        rise = self._rise(baseline, [record], record)
        if len(rise.before) < FEW_STEPS:
            return rise if rise.is_far and self._extra_noise(record) < 2 else None
        deviations = 4.5 if baseline.is_clearly_above(loss) else 10
        if baseline.is_above(rise.worst_loss, ratio=2.2, difference=6):  # as random tokens are
            deviations = 3
        top = max(self._sound_rises, default=0)
        # A loss near 0 has rare large values, which grow as the model grows confident.
        above_top = 1.25 * top + (math.log(2) if top > 1 and level < 0.5 else 0)
        limit = max((deviations + self._by_chance) * baseline.noise, above_top)
        return rise if baseline.rise(loss) > limit * self._extra_noise(record) else None

    def _with_climb(self, rise: Rise) -> Rise:
        """A loss that diverges may have climbed for some steps before it jumped."""
        baseline, losses = rise.baseline, [record["loss"] for record in rise.before]
        if len(losses) < _LEVEL_STEPS:  # The climb may make up most of the run so far.
            levels = (median(losses[:count]) for count in range(2, len(losses) + 1))
            baseline = replace(baseline, level=min(levels, default=losses[0]))
        lowest = losses.index(min(losses))
        climb = _climb(rise.before[lowest:], baseline, deviations=2)
        if not climb:
            return rise
        return self._begin(self._rise(baseline, [*climb, *rise.steps], rise.jump))

    def _drift(self) -> Rise | None:
        count = len(self._sound)
        if count <= HEIGHT_STEPS or (count > _LEVEL_STEPS and self._sound[-1].step % 3):
            return None
        now, first = median(list(self._losses)[-HEIGHT_STEPS:]), self._sound[0]["loss"]
        # A loss that rises from the start has only its first value for a level.
        is_from_start = count <= _LEVEL_STEPS and first == self._first_loss and now > first + 2.5
        level = first if is_from_start else self._lowest_level
        if not Baseline(level, self._offset).is_clearly_above(now):
            return None
        baseline = self._baseline(level)
        if baseline.rise(now) < ((3 if is_from_start else 2) + self._by_chance) * baseline.noise:
            return None
        # The steps before the lowest level lie above it too, but they were on the way down.
        since = 0 if is_from_start else self._lowest_step - _LEVEL_STEPS // 2
        climb = _climb([each for each in self._sound if each.step >= since], baseline, 1.5)
        if len(climb) < FEW_STEPS:
            return None
        rise = self._rise(baseline, climb, None)
        # Where data sets are mixed, the median moves between their levels by chance.
        earlier = rise.before[-_LEVEL_STEPS:] if rise.is_far else rise.before
        is_new = len(earlier) < _LEVEL_STEPS or sum(each["loss"] > now for each in earlier) < 2
        if is_new and rise.is_fault:
            return self._begin(rise)
        if len(climb) > KEPT_STEPS:  # The loss has a new level.
            self._lowest_level, self._lowest_step = now, self._sound[-1].step
        return None

    def _begin(self, rise: Rise) -> Rise:
        """Take a rise's first steps back from the sound ones."""
        while self._sound[-1].step >= rise.steps[0].step:
            self._sound.pop()
            if self._sound_rises:
                self._sound_rises.pop()
        self._losses.clear()
        self._losses.extend(record["loss"] for record in self._latest(_LEVEL_STEPS))
        return rise


def _climb(
    records: Sequence[StepRecord], baseline: Baseline, deviations: float
) -> list[StepRecord]:
    """The last steps that together lie furthest above the noise, as CUSUM dates a change."""
    margin = max(SAME, deviations * baseline.noise)
    excesses = (baseline.rise(record["loss"]) - margin for record in reversed(records[1:]))
    sums = [0.0, *accumulate(excesses)]
    first = len(records) - sums.index(max(sums))
    # Noise can make it begin a little early. A leap of the rate dates it exactly.
    for index in range(first, min(first + FEW_STEPS, len(records) - 1)):
        if has_leapt(records[max(0, index - _LEVEL_STEPS) : index], [records[index]], "lr"):
            return list(records[index + 1 :])
    return list(records[first:])
