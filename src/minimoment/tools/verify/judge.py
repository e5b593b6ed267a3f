"""Hold the measured steps against the reference, and collect the checks and the findings."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minimoment.core.algorithms import CLASS_NAMES, NAMES, OPTIMIZERS
from minimoment.tools.verify.diagnosis import CORRUPTION, along, diagnose, explain_factor
from minimoment.tools.verify.job import Mismatch, VerifyJob
from minimoment.tools.verify.probe import for_reference
from minimoment.tools.verify.reference import ObservedStep, Reference, clipped

Steps = Sequence[ObservedStep]

#: For gradients and for updates, by the narrowest dtype on their way.
_TOLERANCES = {
    torch.float32: (1e-4, 1e-3),
    torch.float16: (1e-2, 2e-2),
    torch.bfloat16: (6e-2, 1e-1),
}
#: Where two gradients differ in the last place, our narrow moments may round to different codes.
_MOMENT_TOLERANCES = {"fp32": 0.0, "bf16": 1e-2, "fp8": 1e-1}
#: Newton-Schulz in bf16 may round either of them another way at each of its products.
_MUON_TOLERANCE = 5e-2
#: The step whose gradient is above the clipping limit.
_LOUD = 2


class Judge:
    """A later check is not judged once an earlier one has failed: it would fail for that reason."""

    def __init__(
        self, job: VerifyJob, reference: Reference, clip: float, dtypes: Collection[torch.dtype]
    ) -> None:
        self._job, self._reference, self._clip = job, reference, clip
        gradients, updates = max(_TOLERANCES[dtype] for dtype in dtypes)
        if job.algorithm in NAMES:
            updates += _MOMENT_TOLERANCES[job.options.get("moments", "bf16")]
            updates += _MUON_TOLERANCE * OPTIMIZERS[NAMES[job.algorithm]].muon
        self._tolerances = {
            "gradients": gradients,
            "clipping": gradients,
            "updates": updates,
            "replicas": 0.0,
        }
        self._errors: dict[str, float] = {}
        self.findings: list[Mismatch] = []

    def checks(self) -> Iterator[dict[str, Any]]:
        """The largest relative error of any tensor in any step. None if it was not judged."""
        for name, most in self._tolerances.items():
            error = self._errors.get(name)
            failed = error is not None and not error <= most
            yield {"name": name, "error": error, "tolerance": most, "failed": failed}

    def _fails(self, name: str, error: float) -> bool:
        self._errors[name] = max(error, self._errors.get(name, 0.0))
        return error > self._tolerances[name]

    def _missed(self, steps: Steps) -> bool:
        """Report the first step that left the optimizer out, if there is one."""
        step = next((step for step in steps if not step.stepped), None)
        if step is not None and step.overflowed:
            message = f"Step {step.index + 1} was skipped: its gradient became inf or NaN."
            self.findings.append(Mismatch("gradients", f"{message} {CORRUPTION}"))
        elif step is not None:
            message = f"DeepSpeed did not call the optimizer in step {step.index + 1}."
            self.findings.append(Mismatch("optimizer", message))
        return step is not None

    def _error(self, seen: Tensor, due: Tensor) -> float:
        return float(self._reference.errors(seen, due).max())

    def gradients(self, steps: Steps, gains: Sequence[float]) -> float | None:
        """Judge the probe's steps. Returns a factor on the whole gradient that needs explaining."""
        if self._missed(steps):
            return None
        seen = [step.after / gain for step, gain in zip(steps, gains, strict=True)]
        terms = [self._reference.contributions(step) for step in steps]
        due = [parts.sum((0, 1)) for parts in terms]
        factor = None
        for at in range(len(steps)):
            if at == _LOUD:
                if self._fails("clipping", self._error(seen[at], clipped(due[at], self._clip))):
                    self._clipped_at(seen[at], due[at])
            elif self._fails("gradients", self._error(seen[at], due[at])):
                earlier = terms[at - 1] if at else None
                tolerance = self._tolerances["gradients"]
                found = diagnose(self._reference, seen[at], terms[at], earlier, tolerance)
                if isinstance(found, Mismatch):
                    self.findings.append(found)
                elif abs(seen[_LOUD].norm() / seen[at].norm() - 1) < 0.1:
                    self._clipped_at(seen[at], due[at])
                else:
                    factor = found
            if self.findings or factor is not None:
                break
        self._replicas(steps)
        return factor

    def factor(self, factor: float, control: ObservedStep | None, gain: float) -> None:
        """Explain such a factor, with the help of a step that had one micro-batch."""
        alone = factor
        if control is not None:
            due = self._reference.contributions(control).sum((0, 1))
            alone = along(control.after / gain, due)
        ranks, accumulation = self._reference.ranks, self._job.accumulation
        self.findings += explain_factor(factor, alone, ranks, accumulation)

    def _clipped_at(self, seen: Tensor, due: Tensor) -> None:
        before, after = float(due.norm()), float(seen.norm())
        if not self._error(seen, due * (after / before)) <= self._tolerances["clipping"]:
            what = "was scaled by different factors in different parts"
        elif abs(after / before - 1) <= self._tolerances["clipping"]:
            what = "was not clipped"
        else:
            what = f"was scaled to {after:.3g}"
        limit = f"the limit is {self._clip:g}" if self._clip > 0 else "clipping is off"
        message = f"A gradient of norm {before:.3g} {what}, though {limit}."
        if self._job.config.get("gradient_clipping") != self._job.clip:
            message += ' DeepSpeed ignores max_grad_norm unless "gradient_clipping" is "auto".'
        self.findings.append(Mismatch("clipping", message))

    def _replicas(self, steps: Steps) -> None:
        spread = max(step.spread / max(float(step.after.abs().max()), 1e-30) for step in steps)
        if self._fails("replicas", spread) and not self.findings:
            message = "After a step, the ranks no longer hold the same weights."
            self.findings.append(Mismatch("weights", message))

    def updates(self, steps: Steps, stepped: Sequence[Any], name: str | None, warmed: bool) -> None:
        """Judge the real optimizer, called `name`. If `warmed`, it first stepped on zeros."""
        job, message = self._job, None
        if not self.findings and not self._missed(steps) and job.algorithm is not None:
            error = self._update_error(steps, warmed)
            if self._fails("updates", error):
                message = f"The updates of {name} differ from those of {job.asked} in one process."
        if stepped:
            message = self._wrong_optimizer(stepped[0], name) or message
        if message:
            self.findings.append(Mismatch("optimizer", message))
        self._replicas(steps)

    def _update_error(self, steps: Steps, warmed: bool) -> float:
        reference, worst = self._reference, 0.0
        optimizer = for_reference(self._job, reference.model)
        squares = torch.zeros_like(steps[0].before)
        if warmed:
            reference.update(optimizer, steps[0].before, torch.zeros_like(squares))
        for step in steps:
            gradient = clipped(reference.contributions(step).sum((0, 1)), self._clip)
            due = reference.update(optimizer, step.before, gradient)
            # Adam divides by the gradient's size, so where that is tiny, rounding sets the sign.
            squares += gradient.square()
            firm = torch.cat([part > part.mean() / 16 for part in reference.split(squares)])
            worst = max(worst, self._error((step.after - step.before) * firm, due * firm))
        return worst

    def _wrong_optimizer(self, optimizer: Any, name: str | None) -> str | None:
        """What its class and its settings show, however close its updates may be."""
        job = self._job
        swap = f"{name} stepped, and not {job.asked}"
        if job.replaced:
            return f'{swap}: the config\'s "optimizer" section overrules it. Delete the section.'
        wanted = "torch.SGD" if job.algorithm == "sgd" else name
        if job.algorithm in NAMES:
            wanted = f"minimoment.{CLASS_NAMES[NAMES[job.algorithm]]}"
        if name != wanted:
            if name == "DeepSpeedCPUAdam":
                swap += (
                    ": Accelerate swaps it in when the optimizer is offloaded. Set "
                    '"zero_force_ds_cpu_optimizer": false'
                )
            return f"{swap}."
        group = optimizer.param_groups[0]
        for key in ("betas", "eps", "weight_decay"):
            in_both = key in job.options and key in group
            if in_both and not np.allclose(group[key], job.options[key], atol=0):
                # The decay was scaled for the tiny run, so its value would mislead.
                had = f"{key} {list(group[key]) if key == 'betas' else group[key]}"
                what = f"{had}, and not {job.options[key]}"
                if key == "weight_decay":
                    what = "another weight decay than yours" if group[key] else "no weight decay"
                fix = f' Set "optimizer.params.{key}" to "auto".' * ("optimizer" in job.config)
                return f"{name} stepped with {what}.{fix}"
        return None
