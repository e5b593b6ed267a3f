"""Says what a resumed run did not get back: the optimizer, the schedule or the data's place."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from minimoment.tools.findings import Finding, Severity
from minimoment.tools.watch.losses.trouble import Trouble
from minimoment.tools.watch.step_record import StepRecord

RULE = "resume-incomplete"
#: So many steps after a resume are looked at, and a rise that begins in them is put down to it.
STEPS = 5


class Lost(NamedTuple):
    """One thing that did not come back, and how to get it back."""

    message: str
    fix: str


class Resume:
    """The first steps of a start that does not begin at step 1.

    Args:
        earlier: By step, what the earlier starts recorded. They may have gone on past this one.
    """

    def __init__(self, earlier: Mapping[int, StepRecord], first: StepRecord) -> None:
        self.step = first.step
        before = earlier[self.step - 1].weights if self.step - 1 in earlier else None
        self._has_other_weights = before not in (None, first.weights_before)
        self._earlier = earlier
        self._schedule = _schedule(earlier, first)
        self._steps: list[StepRecord] = []
        self._lost: list[Lost] = []
        self.add(first)

    def add(self, record: StepRecord) -> None:
        if len(self._steps) == STEPS:
            self._earlier = {}  # They take memory, and are not needed again.
            return
        earlier, steps = self._earlier, self._steps
        steps.append(record)
        found = _optimizer(steps), self._schedule, _data(earlier, steps)
        self._lost = [each for each in found if each]

    def lost(self, rise_step: int) -> list[Lost]:
        """What may explain a rise of the loss that begins at this step."""
        if not self.step <= rise_step < self.step + STEPS:
            return []
        # Other sharding gives another fingerprint too, so the weights are blamed only for a rise.
        if rise_step == self.step and self._has_other_weights:
            message = (
                f"The weights may not have come back: they are not those of step {self.step - 1}."
            )
            fix = "Check that every weight was loaded, and in the dtype that it was trained in."
            return [Lost(message, fix), *self._lost]
        return self._lost

    def trouble(self) -> Trouble | None:
        if not self._lost:
            return None
        # A new schedule or order of the data may be meant. So may a second stage of training, which
        # has a new optimizer, a new schedule and a new count of steps.
        is_new_stage = "recounted" in self._steps[0].flags and self._schedule
        severity: Severity = "warning" if _optimizer(self._steps) and not is_new_stage else "note"
        messages, fixes = zip(*self._lost, strict=True)
        finding = Finding(
            rule=RULE,
            severity=severity,
            step=self.step,
            message=" ".join((f"The run went on from step {self.step - 1}.", *messages)),
            fix=" ".join(fixes),
        )
        return Trouble(finding, self.step, self.step - 1)


def _optimizer(steps: Sequence[StepRecord]) -> Lost | None:
    if not any("fresh_optimizer" in record.flags for record in steps):
        return None
    return Lost(
        "The optimizer's state did not come back, so its moments began again from zero.",
        "Save and load the optimizer's state_dict(). Under the Trainer, leave save_only_model off "
        "and pass resume_from_checkpoint.",
    )


def _schedule(earlier: Mapping[int, StepRecord], first: StepRecord) -> Lost | None:
    """The rate is held against that of the same step, or else the line through the two before."""
    step, lr = first.step, first["lr"]
    if step in earlier:
        expected = earlier[step]["lr"]
    elif step - 1 in earlier and step - 2 in earlier:
        expected = 2 * earlier[step - 1]["lr"] - earlier[step - 2]["lr"]
    else:
        return None
    if not (expected > 0 and abs(lr - expected) > 0.25 * expected):
        return None
    if 1 in earlier and lr == earlier[1]["lr"]:
        cause = "The schedule did not come back: it began again,"
    else:
        cause = "The schedule did not come back, or was changed: the run went on"
    return Lost(
        f"{cause} at a rate of {lr:.3g} in place of {expected:.3g}.",
        "Unless you meant that, save and load the scheduler's state_dict(), and keep max_steps.",
    )


def _data(earlier: Mapping[int, StepRecord], steps: Sequence[StepRecord]) -> Lost | None:
    """Whether the first two batches are ones that the run has had, and not in their usual turn."""
    now = [record.data for record in steps[:2]]
    if len(set(now)) < 2 or None in now:
        return None

    def data_at(*numbers: int) -> list[str | None]:
        return [earlier[number].data if number in earlier else None for number in numbers]

    first = steps[0].step
    repeated = [
        step
        for step, record in earlier.items()
        if record.data == now[0] and data_at(step, step + 1) == now
    ]
    # Epochs that are not shuffled repeat too, but then after the same batch as now.
    if not repeated or any(data_at(step - 1) == data_at(first - 1) for step in repeated):
        return None
    return Lost(
        f"The data's place did not come back: the batches of step {max(repeated)} on came again.",
        "Skip the batches that were trained on. Under the Trainer, leave ignore_data_skip off.",
    )
