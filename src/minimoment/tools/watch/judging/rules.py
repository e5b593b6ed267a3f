"""The rules about gradients and weights. `Judge` shows every step to each.

A rule returns a finding at every step for as long as its fault lasts. `Judge` drops the repeats.
"""

from collections import Counter, deque
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from minimoment.core.errors import some_of
from minimoment.tools.findings import Finding, Severity, count_tensors
from minimoment.tools.watch.judging.audit import Audit
from minimoment.tools.watch.judging.spikes import SPIKE_RATIO, NormHistory, RareBatches
from minimoment.tools.watch.readings import Array, Check, Parameters, Reading

#: The fix for any fault that the optimizer's gradients have and the backward passes' have not.
_FIX_AFTER_BACKWARD = (
    "Look at what handles the gradients between backward() and the optimizer: the engine's "
    "reduction, a communication hook, or the script. `minimoment verify` tries DeepSpeed alone."
)


@dataclass(frozen=True)
class Evidence:
    """What a rule is shown of one step. There is an `audit` only at a check."""

    reading: Reading
    audit: Audit | None


class Rule:
    id: ClassVar[str]

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.row_count = len(parameters.names)

    def observe(self, evidence: Evidence) -> bool:
        """Update the rule's history. Returns whether this step can show or rule out its fault."""
        return True

    def find_fault(self, evidence: Evidence) -> Finding | None:
        """Called only if `observe` has returned True. None means that the fault is absent."""
        raise NotImplementedError

    def finding(
        self, severity: Severity, reading: Reading, row: int | None, message: str, fix: str
    ) -> Finding:
        return Finding(
            rule=self.id,
            severity=severity,
            step=reading.step,
            parameter=None if row is None else self.parameters.names[row],
            message=message,
            fix=fix,
        )


def _first_in_backward(reading: Reading, mask: Array) -> int | None:
    """Of the rows in the mask, the one that the backward pass reached first."""
    if not mask.any():
        return None
    order = reading.backward_order
    return int(order[mask[order]][0])


def _first_non_finite(reading: Reading) -> int | None:
    """The row where NaN or inf first appeared: in the backward pass, or else at the optimizer."""
    non_finite = ~np.isfinite(reading.backward_grad_norms)
    if not non_finite.any():
        non_finite = ~np.isfinite(reading.optimizer_grad_norms)
    return _first_in_backward(reading, non_finite)


def _whose_gradient(reading: Reading) -> str:
    batch = reading.largest_gradient
    return f" It comes from {batch.describe(reading.passes)}." if batch else ""


class NonFiniteGradient(Rule):
    """A gradient has a NaN or an inf."""

    id = "non-finite-gradient"

    def find_fault(self, evidence: Evidence) -> Finding | None:
        reading = evidence.reading
        row = _first_non_finite(reading)
        if row is None:
            return None
        count_in_backward = (~np.isfinite(reading.backward_grad_norms)).sum()
        in_loss = not np.isfinite(reading.loss or 0)
        if reading.skipped and reading.loss_scale and not in_loss:
            message = f"A gradient overflowed at a loss scale of {reading.loss_scale:g}."
            fix = "None is needed while it is rare: the scaler skips the step and lowers the scale."
            return self.finding("note", reading, row, message, fix)

        if count_in_backward and in_loss:
            cause = "The loss is NaN or inf, so the fault lies in the forward pass."
            fix = (
                "Look at this step's batch for bad values or labels that are all masked. Under "
                "fp16, an activation may pass 65,504: use bf16."
            )
        elif count_in_backward:
            opening = "The" if reading.loss is None else "The loss is finite, but the"
            cause = (
                f"{opening} backward pass gave NaN or inf to "
                f"{count_tensors(count_in_backward, self.row_count)}, and first to this one."
            )
            fix = (
                "Look at the operations just after this layer, such as a root, log or division at "
                "0. Repeat the step under torch.autograd.detect_anomaly() to name one."
            )
            if reading.uses_fp16 and not reading.loss_scale:
                cause += " It may have overflowed fp16, and no loss scaler skips such a step."
                fix = f"Use bf16, or a GradScaler. Else: {fix}"
        else:
            cause = "The optimizer got NaN or inf here, which no backward pass made."
            fix = _FIX_AFTER_BACKWARD

        if count_in_backward:
            cause += _whose_gradient(reading)
        if reading.skipped:
            outcome = "The step was skipped."
        elif np.isfinite(reading.optimizer_grad_norms).all():
            outcome = "It never reached the optimizer."
        elif reading.drops_non_finite:
            outcome = "The optimizer counted it as zero."
        else:
            outcome = "The step was not skipped."
            fix += f" Then resume from a checkpoint before step {reading.step}."
        return self.finding("error", reading, row, f"{cause} {outcome}", fix)


class GradientSpike(Rule):
    """A gradient's norm is far above its recent ones, in the backward pass or at the optimizer."""

    id = "gradient-spike"

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._backward_history = NormHistory(self.row_count)
        self._optimizer_history = NormHistory(self.row_count)
        self._backward_ratios = self._optimizer_ratios = np.zeros(self.row_count)
        self._rare_batches = RareBatches()

    def observe(self, evidence: Evidence) -> bool:
        reading = evidence.reading
        if _first_non_finite(reading) is not None:
            return False
        self._backward_ratios = self._backward_history.add(reading.backward_grad_norms)
        self._optimizer_ratios = self._optimizer_history.add(reading.optimizer_grad_norms)
        return True

    def find_fault(self, evidence: Evidence) -> Finding | None:
        reading = evidence.reading
        is_rare_batch = self._rare_batches.explain(reading, self._backward_ratios)
        if self._backward_ratios.max() > SPIKE_RATIO:
            ratios = self._backward_ratios
            place, whose = "before any clipping", _whose_gradient(reading)
            fix = (
                "Look at this step's batch. If spikes recur, lower the learning rate or warm up "
                "for longer, and clip with max_grad_norm."
            )
        else:
            ratios = self._ratios_after_backward(reading)
            place, whose = "at the optimizer, though not in the backward pass", ""
            is_rare_batch = False
            fix = _FIX_AFTER_BACKWARD
        spiking = ratios > SPIKE_RATIO
        row = _first_in_backward(reading, spiking & (ratios >= ratios.max() / 3))
        if row is None:
            return None
        message = (
            f"Its gradient is {ratios[row]:,.0f} times the largest of its last steps, {place}. "
            f"The spike is in {count_tensors(spiking.sum(), self.row_count)}.{whose}"
        )
        return self.finding("note" if is_rare_batch else "warning", reading, row, message, fix)

    def _ratios_after_backward(self, reading: Reading) -> Array:
        """The rises at the optimizer that neither the backward pass nor the clip explains."""
        # A clip that scales down less than before raises all norms alike. But it cannot raise one
        # above what the backward passes can add up to.
        upper_bound = 2 * reading.passes**0.5 * reading.backward_grad_norms
        common_rise = max(1.0, np.median(self._optimizer_ratios))
        rise_from_clip = np.where(reading.optimizer_grad_norms <= upper_bound, common_rise, 1.0)
        # A tensor that rose in the backward pass too, if not enough for a spike, is explained.
        return np.where(self._backward_ratios > 2, 0, self._optimizer_ratios / rise_from_clip)


class StepsSkipped(Rule):
    """Many of the recent steps were skipped, or the loss scale has fallen to almost nothing."""

    id = "steps-skipped"
    WINDOW = 20
    TOO_MANY_SKIPS = 5
    COLLAPSED_SCALE = 4.0

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._recent_skips: deque[bool] = deque(maxlen=self.WINDOW)
        self._first_scale = 0.0
        # A scaler begins too high, and skips steps until its scale fits. Those do not count.
        self._scaler_is_calibrating = True

    def observe(self, evidence: Evidence) -> bool:
        reading = evidence.reading
        scale = reading.loss_scale or 0.0
        self._first_scale = self._first_scale or scale
        self._recent_skips.append(reading.skipped)
        if self._scaler_is_calibrating:
            too_early_to_tell = len(self._recent_skips) < self.TOO_MANY_SKIPS
            scale_is_falling = scale < self._first_scale or too_early_to_tell
            if reading.skipped and scale_is_falling and scale > self.COLLAPSED_SCALE:
                return False
            self._scaler_is_calibrating = False
            if not reading.skipped:
                self._recent_skips.clear()
        # One good step does not end the fault. A whole window of them does.
        return reading.skipped or not any(self._recent_skips)

    def find_fault(self, evidence: Evidence) -> Finding | None:
        reading, skips = evidence.reading, sum(self._recent_skips)
        scale, row = reading.loss_scale, _first_non_finite(reading)
        message = f"{skips} of the last {len(self._recent_skips)} steps were skipped."
        if scale:
            fix = "Use bf16 if the card has it. Else lower the learning rate, or find a NaN here."
        else:
            fix = "Find the NaN or inf from this tensor, where it first appears."
        if skips and scale and scale <= self.COLLAPSED_SCALE < self._first_scale:
            message += f" The loss scale has collapsed to {scale:g}, and gradients still overflow."
            return self.finding("error", reading, row, message, fix)
        if skips < self.TOO_MANY_SKIPS:
            return None
        if scale:
            message += f" The loss scale is {scale:g}."
        return self.finding("warning", reading, row, message, fix)


class NoGradient(Rule):
    """A trainable tensor has never had a gradient other than 0."""

    id = "no-gradient"

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._always_zero = np.ones(self.row_count, bool)
        self._steps = self._idle_steps = 0

    def observe(self, evidence: Evidence) -> bool:
        reading = evidence.reading
        is_zero = (reading.backward_grad_norms == 0) & ~(reading.optimizer_grad_norms > 0)
        self._always_zero &= is_zero
        if not reading.skipped:
            self._steps += 1
            # Under GRPO, answers with equal rewards give a loss of 0 and no gradient at all.
            self._idle_steps += bool(
                is_zero.all() and reading.loss is not None and abs(reading.loss) < 1e-6
            )
        # Wait a few steps: LoRA's first matrix has no gradient until its second has moved.
        return self._steps - 0.9 * self._idle_steps >= (4 if reading.check else 10)

    def find_fault(self, evidence: Evidence) -> Finding | None:
        names = self.parameters.names
        zero_rows = np.flatnonzero(self._always_zero).tolist()
        if not zero_rows:
            return None
        # A router may leave an expert idle for a long time, so experts alone are only a note.
        outside_experts = [row for row in zero_rows if "expert" not in names[row].lower()]
        first_row, *other_rows = outside_experts or zero_rows
        message = f"It requires a gradient, and has had none but 0 in {self._steps} steps."
        if other_rows:
            message += f" Nor has {some_of((names[row] for row in other_rows), 3)}."
        fix = (
            "If it should train, look for a detach(), a no_grad() or a branch that is never taken, "
            "and pass use_reentrant=False to activation checkpointing. If not, freeze it."
        )
        severity: Severity = "warning" if outside_experts else "note"
        return self.finding(severity, evidence.reading, first_row, message, fix)


class UpdatesLost(Rule):
    """Most of a tensor's updates are too small to change its weights."""

    id = "updates-lost"

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._previous_lr = self._highest_lr = 0.0
        self._is_16_bit = np.array(["16" in dtype for dtype in parameters.dtypes])

    def observe(self, evidence: Evidence) -> bool:
        reading = evidence.reading
        self._highest_lr = max(self._highest_lr, reading.lr)
        # Updates are meant to be tiny during the warm-up, and at the end of the decay.
        in_mid_schedule = 0.05 * self._highest_lr <= reading.lr <= self._previous_lr
        self._previous_lr = reading.lr
        return in_mid_schedule and reading.check is not None and not reading.skipped

    def find_fault(self, evidence: Evidence) -> Finding | None:
        reading, check = evidence.reading, evidence.reading.check
        assert check is not None
        attempted = check.attempted_updates
        lost_shares = np.where(attempted >= 8, check.lost_updates / attempted, 0)
        # In fp32 a tiny gradient alone can lose updates, as that of a bias before a norm does.
        is_losing = lost_shares > np.where(self._is_16_bit, 0.5, 0.95)
        if not is_losing.any():
            return None
        # Name the worst tensor. Adding 1 puts those in 16 bits before all others.
        row = int(np.argmax(np.where(is_losing, lost_shares + self._is_16_bit, 0)))
        message = (
            f"{lost_shares[row]:.0%} of its updates rounded to nothing in "
            f"{self.parameters.dtypes[row]}, at a learning rate of {reading.lr:.3g}. "
            f"Most are lost in {count_tensors(is_losing.sum(), self.row_count)}."
        )
        if self._is_16_bit[row]:
            fix = (
                "Keep fp32 master weights, or use an optimizer that rounds stochastically or keeps "
                "a remainder, such as --optim adamw_16bit_moment."
            )
            return self.finding("warning", reading, row, message, fix)
        fix = "Raise the learning rate, or look for an eps that is far above the gradients."
        numels = self.parameters.numels
        is_widespread = numels[is_losing].sum() > 0.1 * numels.sum()
        return self.finding("warning" if is_widespread else "note", reading, row, message, fix)


class ReplicasDiffer(Rule):
    """Ranks that hold the same elements of a tensor have different values in them."""

    id = "replicas-differ"

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._last_equal_step: int | None = None

    def observe(self, evidence: Evidence) -> bool:
        return evidence.reading.check is not None and evidence.reading.ranks > 1

    def find_fault(self, evidence: Evidence) -> Finding | None:
        reading, check = evidence.reading, evidence.reading.check
        assert check is not None
        differs = _replicas_differ(check)
        row = _first_in_backward(reading, differs)
        if row is None:
            self._last_equal_step = reading.step
            return None
        if self._last_equal_step:
            since = f"They were equal at step {self._last_equal_step}."
        else:
            since = "They did so at the first check."
        ranks = some_of([str(rank) for rank in _minority_ranks(check, row)])
        message = (
            f"Its weights on rank {ranks} are not those of the other replicas. Replicas "
            f"differ in {count_tensors(differs.sum(), self.row_count)}. {since}"
        )
        fix = (
            "Look for gradients that are not reduced (a last micro-batch under no_sync(), or a "
            "call of model.module), for code that changes weights or gradients on one rank, and "
            "for failing hardware."
        )
        return self.finding("error", reading, row, message, fix)


def _replicas_differ(check: Check) -> Array:
    """For each row, whether two ranks have the same shard with different checksums."""
    # Sorting the ranks by their shard makes replicas neighbours.
    order = np.argsort(check.shard_ids, axis=0, kind="stable")
    shard_ids = np.take_along_axis(check.shard_ids, order, axis=0)
    checksums = np.take_along_axis(check.checksums, order, axis=0)
    are_replicas = (shard_ids[1:] == shard_ids[:-1]) & (shard_ids[1:] != 0)
    return (are_replicas & (checksums[1:] != checksums[:-1])).any(0)


def _minority_ranks(check: Check, row: int) -> list[int]:
    """The ranks whose checksum is not the commonest for their shard. A tie favours lower ranks."""
    by_rank = list(zip(check.shard_ids[:, row], check.checksums[:, row], strict=True))
    commonest: dict[int, int] = {}
    for (shard, checksum), _ in Counter(by_rank).most_common():
        commonest.setdefault(shard, checksum)
    return [rank for rank, (shard, checksum) in enumerate(by_rank) if checksum != commonest[shard]]


class EngineGradientsWrong(Rule):
    """The optimizer's gradients are not those of the backward passes. audit.py finds that out."""

    id = "engine-gradients-wrong"

    def observe(self, evidence: Evidence) -> bool:
        return evidence.audit is not None or evidence.reading.scale_omitted

    def find_fault(self, evidence: Evidence) -> Finding | None:
        reading, audit = evidence.reading, evidence.audit
        if reading.scale_omitted:
            message = (
                "DeepSpeed did not multiply the loss by its loss scale, but divides the gradients "
                f"by it. Every gradient reaches the optimizer {reading.loss_scale:g} times too "
                "small, and nothing guards against fp16's underflow."
            )
            fix = "Use ZeRO stage 1 or above, or bf16."
            return self.finding("error", reading, None, message, fix)
        if audit is None or len(audit.wrong_rows) == 0:
            return None
        worst_row = int(audit.wrong_rows[0])
        (error,) = audit.errors[audit.rows == worst_row]
        cause, fix = _explain_weights(audit, reading.passes)
        message = (
            "What reached the optimizer is not the mean of what the backward passes made, in "
            f"{count_tensors(len(audit.wrong_rows), len(audit.rows))}. "
            f"This one is off by {error:.0%}. {cause}"
        )
        return self.finding("error", reading, worst_row, message, fix)


def _explain_weights(audit: Audit, passes: int) -> tuple[str, str]:
    """The cause and the fix that the fitted weights point to."""
    if audit.weights is None:
        cause = "No sum of the micro-batches gives it: it was overwritten, or read too early."
        return cause, _FIX_AFTER_BACKWARD
    largest = np.abs(audit.weights).max()
    if not largest:
        return "The optimizer got no gradient for them, or zeros.", _FIX_AFTER_BACKWARD
    # `or 0` keeps -0.0 from being printed as "-0".
    *weights, leftover = (round(weight, 1) or 0 for weight in (audit.weights / largest).tolist())
    if leftover:
        cause = "The gradient of the step before is still in it."
        return cause, "Call zero_grad() after each step."
    if len(set(weights)) == 1:
        cause = f"They are {largest / audit.common_factor:.3g} times as large as the others imply."
        return cause, _FIX_AFTER_BACKWARD

    listed = [f"{weight:g}" for weight in weights]
    if len(weights) < passes:  # The second to last weight stands for several passes.
        listed[-2] = f"{listed[-2]} ({passes - len(weights) + 1} times)"
    cause = f"The {passes} micro-batches count with weights {', '.join(listed)}"
    first, *middle, last = weights
    if last and not any(middle) and not all(weights):
        cause += ": only the first and the last are kept" if first else ": only the last is kept"
    fix = "Look for a zero_grad() between micro-batches. Else try another release of the engine."
    return f"{cause}.", fix


#: Where several rules fire at one step, the likeliest cause of the others is reported first.
RULES = (
    NonFiniteGradient,
    EngineGradientsWrong,
    GradientSpike,
    ReplicasDiffer,
    StepsSkipped,
    NoGradient,
    UpdatesLost,
)
