"""The rules. Each sees every reading, and returns a finding for as long as its fault lasts."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from minimoment.core.errors import some_of
from minimoment.tools.findings import Finding, Severity
from minimoment.tools.watch.findings import count_tensors
from minimoment.tools.watch.judging.audit import Audit
from minimoment.tools.watch.readings import Array, Parameters, Reading


@dataclass(frozen=True)
class Evidence:
    reading: Reading
    audit: Audit | None


class Rule:
    id: ClassVar[str]

    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.count = parameters, len(parameters.names)

    def applies(self, evidence: Evidence) -> bool:
        """Whether this step says anything either way."""
        return True

    def judge(self, evidence: Evidence) -> Finding | None:
        raise NotImplementedError

    def found(
        self, severity: Severity, reading: Reading, row: int | None, message: str, fix: str
    ) -> Finding:
        name = None if row is None else self.parameters.names[row]
        return Finding(
            rule=self.id,
            severity=severity,
            step=reading.step,
            parameter=name,
            message=message,
            fix=fix,
        )


def _first(reading: Reading, chosen: Array) -> int | None:
    """The first of the chosen tensors that the backward pass came to."""
    return int(reading.order[chosen[reading.order]][0]) if chosen.any() else None


def _first_non_finite(reading: Reading) -> int | None:
    made = ~np.isfinite(reading.made)
    return _first(reading, made if made.any() else ~np.isfinite(reading.received))


_AFTER_BACKWARD = (
    "Look at what handles the gradients between backward() and the optimizer: the engine's "
    "reduction, a communication hook, or the script. `minimoment verify` tries DeepSpeed alone."
)


class NonFiniteGradient(Rule):
    id = "non-finite-gradient"

    def judge(self, evidence: Evidence) -> Finding | None:
        reading = evidence.reading
        if (row := _first_non_finite(reading)) is None:
            return None
        made, in_loss = (~np.isfinite(reading.made)).sum(), not np.isfinite(reading.loss)
        in_loss = in_loss and reading.passes > 0
        if reading.skipped and reading.loss_scale and not in_loss:
            message = f"A gradient overflowed at a loss scale of {reading.loss_scale:g}."
            fix = "None is needed while it is rare: the scaler skips the step and lowers the scale."
            return self.found("note", reading, row, message, fix)
        if made and in_loss:
            cause = "The loss is NaN or inf, so the fault lies in the forward pass."
            fix = (
                "Look at this step's batch for bad values or labels that are all masked. Under "
                "fp16, an activation may pass 65,504: use bf16."
            )
        elif made:
            cause = (
                f"The loss is finite, but the backward pass gave NaN or inf to "
                f"{count_tensors(made, self.count)}, and first to this one."
            )
            fix = (
                "Look at the operations just after this layer, such as a root, log or division at "
                "0. Repeat the step under torch.autograd.detect_anomaly() to name one."
            )
        else:
            cause = "The optimizer got NaN or inf here, which no backward pass made."
            fix = _AFTER_BACKWARD
        outcome = "The step was skipped." if reading.skipped else "It never reached the optimizer."
        if not reading.skipped and not np.isfinite(reading.received).all():
            outcome = "The step was not skipped."
            fix += f" Then resume from a checkpoint before step {reading.step}."
        return self.found("error", reading, row, f"{cause} {outcome}", fix)


class History:
    """Each tensor's last few sizes. Zeros are left out: an expert may rest for long."""

    LENGTH, SPIKE = 20, 10

    def __init__(self, count: int) -> None:
        self._sizes, self._seen = np.zeros((count, self.LENGTH)), np.zeros(count, int)

    def ratios(self, sizes: Array) -> Array:
        """How far each size lies above the largest of its history, to which it is then added."""
        # A gradient that is 0 but for rounding, as a key's bias has, may be of any tiny size.
        largest = np.maximum(self._sizes.max(1), 1e-7 * self._sizes.max())
        # A short history proves less.
        known = (self._seen >= 5) | ((self._seen >= 3) & (sizes > self.SPIKE**2 * largest))
        ratios = np.where(known, sizes / largest, 0)
        # A spike must not hide the next one, but a lasting rise becomes the new level.
        kept, rows = np.where(ratios > self.SPIKE, 2 * largest, sizes), np.flatnonzero(sizes)
        self._sizes[rows, self._seen[rows] % self.LENGTH] = kept[rows]
        self._seen[rows] += 1
        return ratios


class GradientSpike(Rule):
    id = "gradient-spike"

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._made, self._received = History(self.count), History(self.count)

    def applies(self, evidence: Evidence) -> bool:
        return _first_non_finite(evidence.reading) is None

    def judge(self, evidence: Evidence) -> Finding | None:
        reading = evidence.reading
        ratios, received = self._made.ratios(reading.made), self._received.ratios(reading.received)
        where, fix = (
            "before any clipping",
            "Look at this step's batch. If spikes recur, lower the learning rate or warm up for "
            "longer, and clip with max_grad_norm.",
        )
        if ratios.max() <= History.SPIKE:
            # A clip that eases raises them all, but none past what the passes can add up to.
            possible = reading.received <= 2 * reading.passes**0.5 * reading.made
            eased = np.where(possible, max(1.0, np.median(received)), 1.0)
            # A spike of the backward pass that is just short of the limit is no news.
            ratios = np.where(ratios > 2, 0, received / eased)
            where, fix = "at the optimizer, though not in the backward pass", _AFTER_BACKWARD
        spiking = ratios > History.SPIKE
        if (row := _first(reading, spiking & (ratios >= ratios.max() / 3))) is None:
            return None
        message = (
            f"Its gradient is {ratios[row]:,.0f} times the largest of its last steps, {where}. "
            f"The spike is in {count_tensors(spiking.sum(), self.count)}."
        )
        return self.found("warning", reading, row, message, fix)


class StepsSkipped(Rule):
    id = "steps-skipped"
    WINDOW, OFTEN, COLLAPSED = 20, 5, 4.0

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._skips: deque[bool] = deque(maxlen=self.WINDOW)
        self._first_scale: float | None = None
        self._searching = True

    def applies(self, evidence: Evidence) -> bool:
        """A scaler begins too high, and skips steps until it has found its scale."""
        reading = evidence.reading
        scale = reading.loss_scale or 0.0
        self._first_scale = self._first_scale or scale
        self._skips.append(reading.skipped)
        if self._searching:
            falling = scale < self._first_scale or len(self._skips) < self.OFTEN
            self._searching = reading.skipped and falling and scale > self.COLLAPSED
            if not reading.skipped:
                self._skips.clear()
        return not self._searching and (reading.skipped or not any(self._skips))

    def judge(self, evidence: Evidence) -> Finding | None:
        reading, skipped = evidence.reading, sum(self._skips)
        scale, row = reading.loss_scale, _first_non_finite(reading)
        message = f"{skipped} of the last {len(self._skips)} steps were skipped."
        fix = "Find the NaN or inf from this tensor, where it first appears."
        if scale:
            fix = "Use bf16 if the card has it. Else lower the learning rate, or find a NaN here."
        if skipped and scale and scale <= self.COLLAPSED < (self._first_scale or 0):
            message += f" The loss scale has collapsed to {scale:g}, and gradients still overflow."
            return self.found("error", reading, row, message, fix)
        if skipped < self.OFTEN:
            return None
        message += f" The loss scale is {scale:g}." if scale else ""
        return self.found("warning", reading, row, message, fix)


class NoGradient(Rule):
    id = "no-gradient"

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._never, self._steps = np.ones(self.count, bool), 0

    def applies(self, evidence: Evidence) -> bool:
        """LoRA's first matrix has none until its second has moved."""
        reading = evidence.reading
        self._never &= (reading.made == 0) & ~(reading.received > 0)
        self._steps += not reading.skipped
        return self._steps >= (4 if reading.check else 10)

    def judge(self, evidence: Evidence) -> Finding | None:
        names = self.parameters.names
        rows = np.flatnonzero(self._never).tolist()
        # A router may leave an expert alone for a long time.
        plain = [row for row in rows if "expert" not in names[row].lower()]
        if not (rows := plain or rows):
            return None
        message = f"It requires a gradient, and has had none but 0 in {self._steps} steps."
        if len(rows) > 1:
            message += f" Nor has {some_of((names[row] for row in rows[1:]), 3)}."
        fix = (
            "If it should train, look for a detach(), a no_grad() or a branch that is never taken, "
            "and pass use_reentrant=False to activation checkpointing. If not, freeze it."
        )
        return self.found("warning" if plain else "note", evidence.reading, rows[0], message, fix)


class UpdatesLost(Rule):
    id = "updates-lost"

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._last_lr = self._highest_lr = 0.0
        self._narrow = np.array(["16" in each for each in parameters.dtypes])

    def applies(self, evidence: Evidence) -> bool:
        """Updates are meant to be tiny at both ends of a schedule."""
        reading = evidence.reading
        last, self._last_lr = self._last_lr, reading.lr
        self._highest_lr = max(self._highest_lr, reading.lr)
        steady = 0.05 * self._highest_lr <= reading.lr <= last
        return steady and reading.check is not None and not reading.skipped

    def judge(self, evidence: Evidence) -> Finding | None:
        reading, check = evidence.reading, evidence.reading.check
        assert check is not None
        shares = np.where(check.tried >= 8, check.lost / check.tried, 0)
        # In fp32 a tiny gradient alone can lose updates, as that of a bias before a norm does.
        losing, numels = shares > np.where(self._narrow, 0.5, 0.95), self.parameters.numels
        if not losing.any():
            return None
        row = int(np.argmax((shares + self._narrow) * losing))
        grave = self._narrow[row] or numels[losing].sum() > 0.1 * numels.sum()
        dtype = self.parameters.dtypes[row]
        message = (
            f"{shares[row]:.0%} of its updates rounded to nothing in {dtype}, at a learning rate "
            f"of {reading.lr:.3g}. "
            f"Most are lost in {count_tensors(losing.sum(), self.count)}."
        )
        fix = "Raise the learning rate, or look for an eps that is far above the gradients."
        if self._narrow[row]:
            fix = (
                "Keep fp32 master weights, or use an optimizer that rounds stochastically or keeps "
                "a remainder, such as --optim adamw_16bit_moment."
            )
        return self.found("warning" if grave else "note", reading, row, message, fix)


class ReplicasDiffer(Rule):
    id = "replicas-differ"

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._agreed: int | None = None

    def applies(self, evidence: Evidence) -> bool:
        return evidence.reading.check is not None and evidence.reading.ranks > 1

    def judge(self, evidence: Evidence) -> Finding | None:
        reading, check = evidence.reading, evidence.reading.check
        assert check is not None
        order = np.argsort(check.shards, axis=0, kind="stable")
        shards, sums = (np.take_along_axis(x, order, 0) for x in (check.shards, check.checksums))
        differ = ((shards[1:] == shards[:-1]) & (shards[1:] != 0) & (sums[1:] != sums[:-1])).any(0)
        if (row := _first(reading, differ)) is None:
            self._agreed = reading.step
            return None
        held = list(zip(check.shards[:, row], check.checksums[:, row], strict=True))
        usual = {shard: checksum for (shard, checksum), _ in Counter(held).most_common()[::-1]}
        odd = [str(rank) for rank, (shard, checksum) in enumerate(held) if checksum != usual[shard]]
        since = f"They were equal at step {self._agreed}."
        message = (
            f"Its weights on rank {some_of(odd)} are not those of the other replicas. Replicas "
            f"differ in {count_tensors(differ.sum(), self.count)}. "
            f"{since if self._agreed else 'They did so at the first check.'}"
        )
        fix = (
            "Look for gradients that are not reduced (a last micro-batch under no_sync(), or a "
            "call of model.module), for code that changes weights or gradients on one rank, and "
            "for failing hardware."
        )
        return self.found("error", reading, row, message, fix)


class EngineGradientsWrong(Rule):
    id = "engine-gradients-wrong"

    def applies(self, evidence: Evidence) -> bool:
        return evidence.audit is not None or evidence.reading.scale_omitted

    def judge(self, evidence: Evidence) -> Finding | None:
        reading, audit = evidence.reading, evidence.audit
        if reading.scale_omitted:
            message = (
                "DeepSpeed did not multiply the loss by its loss scale, but divides the gradients "
                f"by it. Every gradient reaches the optimizer {reading.loss_scale:g} times too "
                "small, and nothing guards against fp16's underflow."
            )
            return self.found(
                "error", reading, None, message, "Use ZeRO stage 1 or above, or bf16."
            )
        if not (audit and len(audit.wrong)):
            return None
        error = audit.errors[audit.rows == audit.wrong[0]][0]
        cause, fix = _explain(audit, reading.passes)
        message = (
            "What reached the optimizer is not the mean of what the backward passes made, in "
            f"{count_tensors(len(audit.wrong), len(audit.rows))}. This one is off by {error:.0%}. "
            f"{cause}"
        )
        return self.found("error", reading, int(audit.wrong[0]), message, fix)


def _explain(audit: Audit, passes: int) -> tuple[str, str]:
    if audit.weights is None:
        cause = "No sum of the micro-batches gives it: it was overwritten, or read too early."
        return cause, _AFTER_BACKWARD
    if not (largest := np.abs(audit.weights).max()):
        return "The optimizer got no gradient for them, or zeros.", _AFTER_BACKWARD
    *weights, leftover = (round(each, 1) or 0 for each in (audit.weights / largest).tolist())
    if leftover:
        cause = "The gradient of the step before is still in it."
        return cause, "Call zero_grad() after each step."
    if len(set(weights)) == 1:
        cause = f"They are {largest / audit.factor:.3g} times as large as the others imply."
        return cause, _AFTER_BACKWARD
    listed = [f"{each:g}" for each in weights]
    if len(weights) < passes:
        listed[-2] = f"{listed[-2]} ({passes - len(weights) + 1} times)"
    cause = f"The {passes} micro-batches count with weights {', '.join(listed)}"
    if not any(weights[1:-1]) and weights[-1] and not all(weights):
        cause += f": only the {'first and the last are' if weights[0] else 'last is'} kept"
    fix = "Look for a zero_grad() between micro-batches. Else try another release of the engine."
    return f"{cause}.", fix


#: Where several find something at one step, the likeliest cause of the others comes first.
RULES = (
    *(NonFiniteGradient, EngineGradientsWrong, GradientSpike, ReplicasDiffer),
    *(StepsSkipped, NoGradient, UpdatesLost),
)
