"""Compares the observed steps with the reference, on rank 0. measure.py calls it after each run."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minimoment.core.algorithms import CLASS_NAMES, OPTIM_NAMES, OPTIMIZERS
from minimoment.tools.findings import Finding
from minimoment.tools.verify.diagnosis import (
    CORRUPTION_HINT,
    best_factor,
    diagnose,
    explain_factor,
)
from minimoment.tools.verify.job import VerifyJob, mismatch
from minimoment.tools.verify.probe import reference_optimizer
from minimoment.tools.verify.reference import ObservedStep, Reference, clipped

Steps = Sequence[ObservedStep]


class _Tolerances(NamedTuple):
    gradients: float
    updates: float


#: By the narrowest dtype that a gradient passes through.
_TOLERANCES = {
    torch.float32: _Tolerances(gradients=1e-4, updates=1e-3),
    torch.float16: _Tolerances(gradients=1e-2, updates=2e-2),
    torch.bfloat16: _Tolerances(gradients=6e-2, updates=1e-1),
}
#: Where two gradients differ in the last place, our narrow moments may round to different codes.
_MOMENT_TOLERANCES = {"fp32": 0.0, "bf16": 1e-2, "fp8": 1e-1}
#: Newton-Schulz runs in bf16, so two nearly equal gradients may round apart at each product.
_MUON_TOLERANCE = 5e-2
#: The index of the one step of each run whose gradient is above the clipping limit.
CLIPPED_STEP = 2


class Judge:
    """Collects the errors and the findings of four checks: gradients, clipping, updates, replicas.

    Once the gradients or the clipping have failed, the updates are not judged: they would fail for
    the same reason.
    """

    def __init__(
        self, job: VerifyJob, reference: Reference, clip: float, dtypes: Collection[torch.dtype]
    ) -> None:
        self._job, self._reference, self._clip = job, reference, clip
        gradients, updates = max(_TOLERANCES[dtype] for dtype in dtypes)
        if job.algorithm in OPTIM_NAMES:
            updates += _MOMENT_TOLERANCES[job.options.get("moments", "bf16")]
            if OPTIMIZERS[OPTIM_NAMES[job.algorithm]].muon:
                updates += _MUON_TOLERANCE
        self._tolerances = {
            "gradients": gradients,
            "clipping": gradients,
            "updates": updates,
            "replicas": 0.0,
        }
        self._errors: dict[str, float] = {}
        self.findings: list[Finding] = []

    def checks(self) -> Iterator[dict[str, Any]]:
        """The report's "checks". An error is the largest of any tensor in any step, or None."""
        for name, tolerance in self._tolerances.items():
            error = self._errors.get(name)
            failed = error is not None and not error <= tolerance
            yield {"name": name, "error": error, "tolerance": tolerance, "failed": failed}

    def judge_gradients(self, steps: Steps, gains: Sequence[float]) -> float | None:
        """Judge the probe's steps, up to the first that fails. `gains` has the probe's at each.

        Returns:
            The factor, if the whole gradient is off by one. `judge_factor` must then explain it.
        """
        if self._report_missed_step(steps):
            return None
        optimizer_grads = [
            step.weights_after / gain for step, gain in zip(steps, gains, strict=True)
        ]
        terms = [self._reference.gradient_terms(step) for step in steps]
        factor = None
        for index in range(len(steps)):
            if index == CLIPPED_STEP:
                self._judge_clipping(optimizer_grads[index], terms[index].sum((0, 1)))
            else:
                factor = self._judge_unclipped_step(index, optimizer_grads, terms)
            if self.findings or factor is not None:
                break
        self._judge_replicas(steps)
        return factor

    def judge_factor(self, factor: float, control_step: ObservedStep | None, gain: float) -> None:
        """Explain a factor on the whole gradient. `control_step` had only one micro-batch."""
        factor_without_accumulation = factor
        if control_step is not None:
            expected_grad = self._reference.gradient_terms(control_step).sum((0, 1))
            optimizer_grad = control_step.weights_after / gain
            factor_without_accumulation = best_factor(optimizer_grad, expected_grad)
        self.findings += explain_factor(
            factor,
            factor_without_accumulation=factor_without_accumulation,
            ranks=self._reference.ranks,
            accumulation=self._job.accumulation,
        )

    def judge_updates(
        self, steps: Steps, optimizers: Sequence[Any], name: str | None, *, stepped_on_zeros: bool
    ) -> None:
        """Judge the steps of the real optimizer.

        Args:
            optimizers: Those whose `step` was called.
            name: Their name in the report.
            stepped_on_zeros: DeepSpeed stepped once on zero gradients as it started.
        """
        job, message = self._job, None
        if not self.findings and not self._report_missed_step(steps) and job.algorithm is not None:
            error = self._update_error(steps, stepped_on_zeros=stepped_on_zeros)
            if self._record_error("updates", error):
                message = (
                    f"The updates of {name} differ from those of {job.requested} in one process."
                )
        if optimizers:
            message = self._wrong_class(name) or self._wrong_setting(optimizers[0], name) or message
        if message:
            self.findings.append(mismatch("optimizer", message))
        self._judge_replicas(steps)

    def _record_error(self, check: str, error: float) -> bool:
        """Keep the check's largest error. Returns whether this one is above the tolerance."""
        self._errors[check] = max(error, self._errors.get(check, 0.0))
        return error > self._tolerances[check]

    def _largest_error(self, observed: Tensor, expected: Tensor) -> float:
        return float(self._reference.errors(observed, expected).max())

    def _report_missed_step(self, steps: Steps) -> bool:
        """Report the first step in which the optimizer was not called. Returns if there is one."""
        for step in steps:
            if step.optimizer_called:
                continue
            if step.overflowed:
                message = f"Step {step.index + 1} was skipped: its gradient became inf or NaN."
                self.findings.append(mismatch("gradients", f"{message} {CORRUPTION_HINT}"))
            else:
                message = f"DeepSpeed did not call the optimizer in step {step.index + 1}."
                self.findings.append(mismatch("optimizer", message))
            return True
        return False

    def _judge_unclipped_step(
        self, index: int, optimizer_grads: Sequence[Tensor], terms: Sequence[Tensor]
    ) -> float | None:
        """Judge a step that is below the clipping limit. Returns as `judge_gradients` does."""
        optimizer_grad, expected_grad = optimizer_grads[index], terms[index].sum((0, 1))
        if not self._record_error("gradients", self._largest_error(optimizer_grad, expected_grad)):
            return None
        diagnosis = diagnose(
            self._reference,
            optimizer_grad,
            terms[index],
            previous_terms=terms[index - 1] if index else None,
            tolerance=self._tolerances["gradients"],
        )
        if isinstance(diagnosis, Finding):
            self.findings.append(diagnosis)
            return None
        # If the large gradient came out as large as this small one, both were clipped.
        if abs(optimizer_grads[CLIPPED_STEP].norm() / optimizer_grad.norm() - 1) < 0.1:
            self._report_wrong_clipping(optimizer_grad, expected_grad)
            return None
        return diagnosis

    def _judge_clipping(self, optimizer_grad: Tensor, unclipped_grad: Tensor) -> None:
        error = self._largest_error(optimizer_grad, clipped(unclipped_grad, self._clip))
        if self._record_error("clipping", error):
            self._report_wrong_clipping(optimizer_grad, unclipped_grad)

    def _report_wrong_clipping(self, optimizer_grad: Tensor, unclipped_grad: Tensor) -> None:
        norm_before, norm_after = float(unclipped_grad.norm()), float(optimizer_grad.norm())
        ratio, tolerance = norm_after / norm_before, self._tolerances["clipping"]
        if not self._largest_error(optimizer_grad, unclipped_grad * ratio) <= tolerance:
            outcome = "was scaled by different factors in different parts"
        elif abs(ratio - 1) <= tolerance:
            outcome = "was not clipped"
        else:
            outcome = f"was scaled to {norm_after:.3g}"
        limit = f"the limit is {self._clip:g}" if self._clip > 0 else "clipping is off"
        message = f"A gradient of norm {norm_before:.3g} {outcome}, though {limit}."
        if self._job.config.get("gradient_clipping") != self._job.clip:
            message += ' DeepSpeed ignores max_grad_norm unless "gradient_clipping" is "auto".'
        self.findings.append(mismatch("clipping", message))

    def _judge_replicas(self, steps: Steps) -> None:
        error = max(
            step.replica_spread / max(float(step.weights_after.abs().max()), 1e-30)
            for step in steps
        )
        if self._record_error("replicas", error) and not self.findings:
            message = "After a step, the ranks no longer hold the same weights."
            self.findings.append(mismatch("weights", message))

    def _update_error(self, steps: Steps, *, stepped_on_zeros: bool) -> float:
        """Replay the steps with the reference optimizer, and return the largest error."""
        reference, largest = self._reference, 0.0
        optimizer = reference_optimizer(self._job, reference.model)
        first_weights = steps[0].weights_before
        if stepped_on_zeros:
            reference.update(optimizer, first_weights, torch.zeros_like(first_weights))
        grad_squares = torch.zeros_like(first_weights)
        for step in steps:
            expected_grad = clipped(reference.gradient_terms(step).sum((0, 1)), self._clip)
            expected_update = reference.update(optimizer, step.weights_before, expected_grad)
            update = step.weights_after - step.weights_before
            # Adam divides by the gradient's size, so where that is tiny, rounding decides the
            # update's sign. Such elements are left out.
            grad_squares += expected_grad.square()
            mask = torch.cat([part > part.mean() / 16 for part in reference.split(grad_squares)])
            largest = max(largest, self._largest_error(update * mask, expected_update * mask))
        return largest

    def _wrong_class(self, name: str | None) -> str | None:
        """A message if another optimizer stepped than was requested, however close its updates."""
        job = self._job
        swap = f"{name} stepped, and not {job.requested}"
        if job.overruled:
            return f'{swap}: the config\'s "optimizer" section overrules it. Delete the section.'
        if job.algorithm in OPTIM_NAMES:
            expected_name = f"minimoment.{CLASS_NAMES[OPTIM_NAMES[job.algorithm]]}"
        elif job.algorithm == "sgd":
            expected_name = "torch.SGD"
        else:
            return None  # Several classes implement Adam.
        if name == expected_name:
            return None
        if name == "DeepSpeedCPUAdam":
            return (
                f"{swap}: Accelerate swaps it in when the optimizer is offloaded. Set "
                '"zero_force_ds_cpu_optimizer": false.'
            )
        return f"{swap}."

    def _wrong_setting(self, optimizer: Any, name: str | None) -> str | None:
        """A message if the optimizer stepped with other betas, eps or decay than were requested."""
        requested, group = self._job.options, optimizer.param_groups[0]
        for key in ("betas", "eps", "weight_decay"):
            if key not in requested or key not in group:
                continue
            if np.allclose(group[key], requested[key], atol=0):
                continue
            if key == "weight_decay":
                # The decay was scaled for the tiny run, so its value would mislead.
                setting = "another weight decay than yours" if group[key] else "no weight decay"
            else:
                value = list(group[key]) if key == "betas" else group[key]
                setting = f"{key} {value}, and not {requested[key]}"
            message = f"{name} stepped with {setting}."
            if "optimizer" in self._job.config:
                message += f' Set "optimizer.params.{key}" to "auto".'
            return message
        return None
