"""Says why the loss rose, from what was recorded before and after."""

import math
from collections.abc import Sequence
from itertools import pairwise

from minimoment.tools.findings import Finding, Severity
from minimoment.tools.watch.losses.resumes import Lost
from minimoment.tools.watch.losses.rise import LARGE_UPDATE, Rise, has_leapt, highest, usual
from minimoment.tools.watch.losses.trouble import Trouble

SPIKE, DIVERGED = "loss-spike", "loss-diverged"
#: A rise that begins within so many steps of the run's start is put down to the first updates.
_FIRST_STEPS = 5


def explain(rise: Rise, lost_at_resume: Sequence[Lost] = (), resumed_at: int = 0) -> Trouble:
    """`lost_at_resume` is what did not come back, if the rise began just after a resume."""
    first = rise.steps[0].step
    last_good_step, lead, may_be_mixture = first - 1, 0, False
    if lost_at_resume:
        messages, fixes = zip(*lost_at_resume, strict=True)
        cause, fix = " ".join(("The run had just been resumed.", *messages)), " ".join(fixes)
        last_good_step, lead = resumed_at - 1, first - resumed_at
    elif rise.weights_were_changed:
        cause = "The weights are to blame: they had just been changed, and not by the optimizer."
        fix = "Look at what the script does between two steps: a load, a merge or a cast."
    elif rise.is_lasting and rise.is_change_of_data:
        cause, fix = _data_changed(rise)
    elif rise.is_lasting or _are_weights_to_blame(rise):
        cause, fix = _rate(rise)
        # A step's loss comes from the weights of the step before, so those are already harmed.
        last_good_step, lead = first - 2, 2
    else:
        cause, fix = _batch(rise)
        may_be_mixture = rise.baseline.may_be_sound_data(rise.worst_loss)

    severity: Severity = "note"
    if rise.is_fault or lost_at_resume:
        is_ruined = rise.is_lasting and rise.is_far and not rise.came_back
        is_ruined &= rise.baseline.is_clearly_above(usual(rise.latest, "loss"))
        severity = "error" if is_ruined else "warning"
    finding = Finding(
        rule=DIVERGED if rise.is_lasting else SPIKE,
        severity=severity,
        step=first,
        message=f"{_course(rise)} {cause}",
        fix=fix,
    )
    return Trouble(finding, rise.last_raised.step, last_good_step, lead, may_be_mixture)


def _course(rise: Rise) -> str:
    """What the loss did."""
    peak, latest = rise.peak, rise.latest[-1]
    when = f" at step {peak.step}" if peak is not rise.steps[0] else ""
    course = f"The loss went from about {rise.baseline.level:.3g} to {peak['loss']:.3g}{when}"
    if rise.has_blown_up:
        return f"{course}, and then to NaN or inf."
    if rise.came_back or (latest is not rise.last_raised and not rise.is_lasting):
        back = "the next step" if rise.length == 1 else f"step {rise.last_raised.step + 1}"
        return f"{course}, and was back at {back}."
    if rise.is_lasting and latest is not peak:
        now = usual(list(rise.latest)[-3:], "loss")
        return f"{course}, and was still about {now:.3g} at step {latest.step}."
    return f"{course}."


def _are_weights_to_blame(rise: Rise) -> bool:
    is_at_start = len(rise.before) < _FIRST_STEPS and rise.length > 1
    has_leap = rise.updates_have_leapt and not rise.after_restart
    return has_leap or rise.is_gradual or is_at_start


def _which_batch(rise: Rise) -> str:
    jump = rise.jump
    if jump is None or jump.batch is None:
        return ""
    when = "The" if rise.high_steps == 1 and jump is rise.steps[0] else f"At step {jump.step}, the"
    return f" {when} highest loss was in {jump.batch.describe(jump['passes'])}."


def _batch(rise: Rise) -> tuple[str, str]:
    if rise.last_raised is rise.latest[-1]:
        cause = "The next steps will tell whether the batch or the weights are to blame."
    elif rise.high_steps == 1:
        cause = "The batch is to blame, and not the weights."
    else:
        cause = f"The batches of {rise.high_steps} steps are to blame: it fell back at once."
    fix = "Look at that batch for garbage, another language or shifted labels, and mend or drop it."
    return cause + _which_batch(rise), fix


def _data_changed(rise: Rise) -> tuple[str, str]:
    cause = (
        "Likely cause: the data changed here. The loss stepped up at once, while the rate and the "
        "updates stayed as they were."
    )
    fix = "Look at the batches from here on. If another data set begins here, nothing is wrong."
    return cause + _which_batch(rise), fix


def _rate(rise: Rise) -> tuple[str, str]:
    """The cause and the fix where the updates have harmed the weights."""
    latest = rise.before[-2:]
    parts = [] if rise.is_lasting else ["The weights are to blame, and not one batch."]
    fix = "Look at the settings of the optimizer, and clip the gradients."
    if highest(latest, "lr") > 0:
        cause, fix = _blame_rate(rise)
        parts.append(cause)
    if math.isfinite(update := highest(latest, "update_ratio")):
        share = f"{update:.3g} times" if update >= 0.99 else f"{100 * update:.2g}% of"
        parts.append(f"A step then changed the median tensor by {share} its size.")
    if moved := latest[-1].moved:
        parts.append(f"The tensors that moved first were {', '.join(moved)}.")
    # A rise out of the blue may have been set off by its first batch.
    first_loss = rise.steps[0]["loss"]
    is_sudden = len(rise.before) > _FIRST_STEPS and rise.baseline.is_far_above(first_loss)
    names_batch = not rise.is_lasting or (is_sudden and not rise.updates_have_leapt)
    return " ".join(parts) + (_which_batch(rise) if names_batch else ""), fix


def _blame_rate(rise: Rise) -> tuple[str, str]:
    lr, earlier = highest(rise.before[-2:], "lr"), rise.before[-20:-2]
    rates = [record["lr"] for record in (*rise.before[-2:], *rise.steps[:1])]
    is_warming_up = all(a < b for a, b in pairwise(rates))
    is_at_start = rise.before[-1].step <= _FIRST_STEPS
    if rise.after_restart:
        cause = f"Likely cause: the schedule had just restarted, at a learning rate of {lr:.3g}."
        return cause, f"Warm up after each restart, or restart at about {_rounded(lr / 3)}."
    if has_leapt(earlier, rise.before[-2:], "lr") and not is_warming_up:
        before = highest(earlier, "lr")
        cause = f"Likely cause: the learning rate had just jumped from {before:.3g} to {lr:.3g}."
        return cause, f"Keep the rate at {before:.3g}, or raise it over some dozens of steps."

    # A rate that harms at once may be far too high. One that the run has borne for long is not.
    factor = 10.0 if is_at_start or is_warming_up else 3.0
    update = highest(rise.before[-2:], "update_ratio")
    if is_at_start:
        factor = min(max(factor, update / LARGE_UPDATE), 100)
    factor = max(factor, update / 0.1)  # No run bears steps of over a tenth of its weights.
    fix = f"Try a peak learning rate of {_rounded(lr / factor)}"
    if is_at_start and rise.before[0]["lr"] >= highest(rise.steps, "lr"):
        cause = f"there is no warm-up, and a learning rate of {lr:.3g} is too high to begin with"
        return f"Likely cause: {cause}.", f"{fix}, and warm up over 5% of the steps."
    state = "still warming up" if is_warming_up else "not warming up"
    cause = f"the learning rate is too high. It was {lr:.3g} when the rise began, and {state}"
    return f"Likely cause: {cause}.", f"{fix}."


def _rounded(lr: float) -> str:
    """To one digit, as people choose a rate: "2e-5"."""
    digit, exponent = f"{lr:.0e}".split("e")
    return f"{digit}e{int(exponent)}"
