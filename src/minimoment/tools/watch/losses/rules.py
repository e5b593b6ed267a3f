"""Applies the rules about the loss to the steps of one start, in order."""

import math
from collections.abc import Mapping

from minimoment.tools.watch.losses import blame, non_finite
from minimoment.tools.watch.losses.finder import HISTORY, RiseFinder
from minimoment.tools.watch.losses.resumes import Resume
from minimoment.tools.watch.losses.rise import Rise
from minimoment.tools.watch.losses.trouble import Trouble
from minimoment.tools.watch.step_record import StepRecord


class LossRules:
    """Keeps only the last steps, so it needs no more memory for a long run.

    Args:
        earlier: By step and in order, what the earlier starts of the run have recorded.
        first_step: Where this start begins. The steps before it give the loss its level.
    """

    def __init__(self, earlier: Mapping[int, StepRecord], first_step: int) -> None:
        first_loss = earlier[1]["loss"] if first_step > 1 and 1 in earlier else math.nan
        self._rises = RiseFinder(first_loss if math.isfinite(first_loss) else None)
        self._is_adversarial = False
        self._previous: StepRecord | None = None
        #: While the loss is not finite: the step before that began, and its first step.
        self._non_finite: tuple[StepRecord | None, StepRecord] | None = None
        self._resume: Resume | None = None
        self._earlier: Mapping[int, StepRecord] = {}
        for step in range(max(1, first_step - HISTORY), first_step):
            if step in earlier:
                self.add(earlier[step])
        self._resume, self._earlier = None, earlier

    def add(self, record: StepRecord) -> list[Trouble]:
        """Take the next step. Returns the troubles that have ended with it."""
        self._follow_resume(record)
        ended: list[Trouble] = []
        self._is_adversarial |= "adversarial" in record.flags
        if "loss" not in record.metrics:
            return ended
        if not math.isfinite(record["loss"]):
            self._non_finite = self._non_finite or (self._previous, record)
            if self._rises.current:
                self._rises.current.add_non_finite(record)
        else:
            ended += self._non_finite_trouble()
            self._non_finite = None
            if not self._is_adversarial and (rise := self._rises.add(record)):
                ended.append(self._explain(rise))
        self._previous = record
        return ended

    def ongoing(self) -> list[Trouble]:
        """The troubles that have not ended, as they look now."""
        rise = self._rises.current
        troubles = [self._explain(rise)] if rise and not self._is_adversarial else []
        if self._resume and (trouble := self._resume.trouble()):
            troubles.insert(0, trouble)
        return troubles + self._non_finite_trouble()

    def needs_batch(self, record: StepRecord) -> bool:
        """Whether a finding may name the micro-batch of the step that was just added."""
        rise = self._rises.current
        return record is (self._non_finite and self._non_finite[1]) or record is (
            rise and rise.jump
        )

    def _follow_resume(self, record: StepRecord) -> None:
        if record.weights_before and record.step > 1:
            self._resume = Resume(self._earlier, record)
        elif self._resume:
            self._resume.add(record)
        self._earlier = {}

    def _explain(self, rise: Rise) -> Trouble:
        if self._resume is None:
            return blame.explain(rise)
        return blame.explain(rise, self._resume.lost(rise.steps[0].step), self._resume.step)

    def _non_finite_trouble(self) -> list[Trouble]:
        if not (self._non_finite and self._previous):
            return []
        return [non_finite.explain(*self._non_finite, self._previous.step)]
