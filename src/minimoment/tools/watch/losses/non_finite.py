"""Says why the loss is NaN or inf."""

import math

from minimoment.tools.findings import Finding
from minimoment.tools.watch.losses.trouble import Trouble
from minimoment.tools.watch.step_record import StepRecord

RULE = "non-finite-loss"


def explain(previous: StepRecord | None, first: StepRecord, last_step: int) -> Trouble:
    """The finding for a loss that is not finite from the step `first` to `last_step`."""
    cause, fix = _cause(previous, first)
    is_of_weights = "non_finite_weights" in first.flags
    until = f", and stays so until step {last_step}" if last_step > first.step else ""
    parts = [f"The loss is NaN or inf{until}.", cause]
    if not is_of_weights:
        if first.batch:
            parts.append(f"It came from {first.batch.describe(first['passes'])}.")
        if first.skipped:
            parts.append("The step was skipped.")
        elif math.isfinite(first["update_ratio"]):
            parts.append("The weights stayed finite.")
        elif "update_ratio" in first.metrics:
            parts.append("The update has left NaN in the weights.")
            fix += f" Then resume from a checkpoint before step {first.step}."
    finding = Finding(
        rule=RULE, severity="error", step=first.step, message=" ".join(parts), fix=fix
    )
    return Trouble(finding, last_step, first.step - (2 if is_of_weights else 1))


def _cause(previous: StepRecord | None, first: StepRecord) -> tuple[str, str]:
    batch = first.batch
    in_fp16 = "fp16" in first.flags or bool(batch and batch.fp16)
    if "non_finite_weights" in first.flags:
        if previous is None:
            return "The weights were NaN or inf from the start.", "Check the weights that you load."
        if not math.isfinite(previous["optimizer_norm"]):
            cause = f"A NaN or inf in the gradient of step {previous.step} has reached the weights."
            return cause, "Find where that gradient came from."
        cause = f"Step {previous.step} left NaN or inf in the weights, from finite gradients."
        if in_fp16:
            return cause, "In fp16, Adam's eps rounds to 0. Keep the weights in fp32 or bf16."
        return cause, "Lower the learning rate, and look for an eps of 0."
    if batch and batch.labels == 0:
        return (
            "The batch has no labels, so their mean is 0 / 0.",
            "Drop the rows whose labels are all -100. Truncation may have cut off their answers, "
            "or the collator may not have found where the answer begins.",
        )
    if batch and batch.non_finite_input:
        return (
            "The batch has a NaN or an inf in its inputs.",
            "Mend or drop those rows, and look for a division by 0 where they are prepared.",
        )
    if previous and previous["update_ratio"] > 10:
        cause = (
            f"Likely cause: the learning rate of {previous['lr']:.3g} is far too high. The step "
            f"before changed the median tensor by {previous['update_ratio']:.3g} times its size."
        )
        return cause, "Lower the learning rate, and warm up."
    if in_fp16:
        return (
            "Most likely an activation has overflowed fp16, which ends at 65,504. A loss scaler "
            "does not guard the forward pass.",
            "Use bf16 if the card has it, or else fp32.",
        )
    return (
        "It arose in the forward pass or in the loss itself.",
        "Run this batch alone. Look for labels that are all masked, bad values in the inputs, a "
        "row that is all padding, and a log or a division at 0.",
    )
