"""Finds the cause of a wrong gradient, for judge.py.

The expected gradient is a sum with one term for each rank and micro-batch. `fit_weights` gives the
weight that each term really got. All are 1 in a sound run, and their pattern names the fault.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minimoment.core.errors import some_of
from minimoment.tools.findings import Finding
from minimoment.tools.gradient_fit import fit_weights
from minimoment.tools.verify.job import Cause, mismatch
from minimoment.tools.verify.reference import Reference

#: Two weights that differ by less than this count as equal.
_WEIGHT_TOLERANCE = 0.05
CORRUPTION_HINT = (
    "A buffer may have been overwritten or read too early: try overlap_comm false, or another "
    "DeepSpeed release."
)


@dataclass(frozen=True)
class _Weights:
    """The weights that explain a gradient.

    Attributes:
        current: Of this step's terms, as [band of ranks, micro-batch].
        leftover: The largest weight of any term of the previous step.
    """

    current: Tensor
    leftover: float

    @property
    def cause(self) -> Cause | None:
        """None if all terms have the same weight, which more than one fault can cause."""
        weights = self.current
        margin = _WEIGHT_TOLERANCE * float(weights.abs().max())
        if abs(self.leftover) > _WEIGHT_TOLERANCE:
            return "zeroing"
        if not weights.any():
            return "weights"
        if _spread(weights, dim=0).max() > margin:
            return "averaging"
        if _spread(weights, dim=1).max() > margin:
            return "accumulation"
        return None


def diagnose(
    reference: Reference,
    optimizer_grad: Tensor,
    terms: Tensor,
    *,
    previous_terms: Tensor | None,
    tolerance: float,
) -> Finding | float:
    """Explain a wrong gradient. If all of it is off by one factor, return that factor instead.

    Args:
        terms: This step's `Reference.gradient_terms`.
        previous_terms: Those of the previous step, if there was one.
    """
    expected_grad = terms.sum((0, 1))
    factor = best_factor(optimizer_grad, expected_grad)
    if 0 < factor < 1e-3 and factor * expected_grad.norm() > 0.7 * optimizer_grad.norm():
        return factor  # The gradient is so small that fp16 kept too few of its digits for a fit.
    is_wrong = reference.errors(optimizer_grad, expected_grad) > tolerance
    wrong_elements = is_wrong.repeat_interleave(torch.tensor(reference.numels)).nonzero().flatten()

    def fit(elements: Tensor) -> _Weights | None:
        previous = None if previous_terms is None else previous_terms[..., elements]
        return _fit(optimizer_grad[elements], terms[..., elements], previous, tolerance)

    weights = fit(wrong_elements)
    fits_everywhere = weights is not None
    if weights is None:
        # Under ZeRO each rank's partition can be wrong in its own way, so fit short segments.
        bands, micro_batches, _ = terms.shape
        fits = []
        for segment in wrong_elements.split(max(256, 8 * bands * micro_batches)):
            error = (optimizer_grad[segment] - expected_grad[segment]).norm()
            if not error <= tolerance * expected_grad[segment].norm():  # NaN counts as wrong
                fits.append(fit(segment))
        weights = _commonest(fits)

    names = [name for name, wrong in zip(reference.names, is_wrong, strict=True) if wrong]
    tensors = "every tensor" if is_wrong.all() else some_of(names, 3)
    if weights is None:
        is_finite = optimizer_grad.isfinite().all()
        problem = "is no sum of the ranks' gradients" if is_finite else "is not finite"
        message = f"What reached the optimizer {problem}, in {tensors}. {CORRUPTION_HINT}"
        return mismatch("gradients", message)
    if weights.cause is None and fits_everywhere and is_wrong.all():
        return float(weights.current.mean())
    place = f"In {tensors}" if fits_everywhere else f"In parts of {tensors}"
    return mismatch(weights.cause or "gradients", f"{place}, {_describe(weights, reference)}")


def best_factor(optimizer_grad: Tensor, expected_grad: Tensor) -> float:
    """The factor on `expected_grad` that comes nearest to `optimizer_grad`."""
    return float(optimizer_grad @ expected_grad / (expected_grad @ expected_grad))


def _fit(
    optimizer_grad: Tensor, terms: Tensor, previous_terms: Tensor | None, tolerance: float
) -> _Weights | None:
    """None if no weighted sum of the terms explains the gradient, or it is too short to tell."""
    all_terms = terms.flatten(0, 1)
    current_count = len(all_terms)
    if previous_terms is not None:
        all_terms = torch.cat([all_terms, previous_terms.flatten(0, 1)])
    if len(optimizer_grad) < 3 * len(all_terms):
        return None
    if not (optimizer_grad.isfinite().all() and all_terms.isfinite().all()):
        return None
    gradient = optimizer_grad.double().numpy()
    fit = fit_weights(gradient, all_terms.numpy())
    if np.linalg.norm(fit.residual) > max(tolerance, 0.01) * np.linalg.norm(gradient):
        return None
    return _Weights(
        current=torch.from_numpy(fit.weights[:current_count]).view(terms.shape[:2]),
        leftover=max(fit.weights[current_count:].tolist(), key=abs, default=0.0),
    )


def _spread(weights: Tensor, *, dim: int) -> Tensor:
    return weights.amax(dim) - weights.amin(dim)


def _commonest(fits: Sequence[_Weights | None]) -> _Weights | None:
    """A fit with the commonest cause. None unless more than half of the segments have a fit."""
    explained = [fit for fit in fits if fit is not None]
    if 2 * len(explained) <= len(fits):
        return None
    [(cause, _)] = Counter(fit.cause for fit in explained).most_common(1)
    return next(fit for fit in explained if fit.cause == cause)


def _describe(fit: _Weights, reference: Reference) -> str:
    """The second half of a sentence that begins with "In every tensor,"."""
    weights = fit.current
    if fit.cause == "zeroing":
        return (
            f"the previous step's gradient is still there, with weight {fit.leftover:.2f}: "
            "gradients are not zeroed between steps."
        )
    if fit.cause == "weights":
        return "the optimizer got no gradient, or its result never reached the model's weights."
    if fit.cause == "averaging":
        spreads = _spread(weights, dim=0)
        worst = int(spreads.argmax())
        when = f" in micro-batch {worst + 1}" if spreads.min() < spreads.max() / 2 else ""
        ranks = "ranks" if reference.bands == reference.ranks else "bands of neighbouring ranks"
        listed = _format_weights(weights[:, worst])
        return f"the {ranks} count with weights {listed}{when}, where each should be 1."
    if fit.cause == "accumulation":
        by_micro_batch = weights.mean(0)
        only_last = by_micro_batch[:-1].abs().max() < _WEIGHT_TOLERANCE * by_micro_batch[-1]
        ending = ": only the last one is kept." if only_last else "."
        listed = _format_weights(by_micro_batch)
        return f"the micro-batches count with weights {listed}, where each should be 1{ending}"
    return f"the gradient is {weights.mean():.3g} times what it should be."


def _format_weights(weights: Tensor) -> str:
    # `or 0` keeps -0.0 from being printed as "-0".
    return ", ".join(f"{round(weight, 2) or 0:g}" for weight in weights.tolist())


def explain_factor(
    factor: float, *, factor_without_accumulation: float, ranks: int, accumulation: int
) -> list[Finding]:
    """Split a factor on the whole gradient into a part from accumulation, and the rest."""
    base = factor_without_accumulation
    from_accumulation = factor / base if base else 1.0
    accumulation_is_wrong = abs(from_accumulation - 1) > _WEIGHT_TOLERANCE
    findings = []
    if abs(base - 1) > _WEIGHT_TOLERANCE or not accumulation_is_wrong:
        hint = _averaging_hint(base, ranks, "ranks")
        cause: Cause = "averaging" if hint else "gradients"
        if not hint and not 0.01 < abs(base) < 100:
            hint = ": a loss scale may be applied and not removed, or removed and not applied"
        message = f"The gradient is {base:.3g} times the mean of the ranks' gradients{hint}."
        findings.append(mismatch(cause, message))
    if accumulation_is_wrong:
        hint = _averaging_hint(from_accumulation, accumulation, "micro-batches")
        message = (
            f"With {accumulation} micro-batches a step, the gradient is {from_accumulation:.3g} "
            f"times what it is with one{hint}."
        )
        findings.append(mismatch("accumulation", message))
    return findings


def _averaging_hint(factor: float, count: int, things: str) -> str:
    """A clause for the message, if the factor is `count` or its inverse."""
    if count > 1 and abs(factor / count - 1) < _WEIGHT_TOLERANCE:
        return f": the {things} are summed, and not averaged"
    if count > 1 and abs(factor * count - 1) < _WEIGHT_TOLERANCE:
        return f": it is divided by the number of {things} twice"
    return ""
