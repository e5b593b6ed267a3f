"""Checks that the optimizer's gradients are those of the backward passes, summed and averaged.

Both are known by a few random projections of each tensor. They may differ by one factor that all
tensors share, which a clip by norm causes, and by the script's clips of single modules. Where they
differ by more, `fit_weights` finds the weight that each pass really got. The rule
engine-gradients-wrong puts the result into words.
"""

from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from minimoment.tools.gradient_fit import GradientFit, fit_weights
from minimoment.tools.watch.readings import Array, Check, Reading

#: At most this many tensors have their own factor tried as the common one.
_MAX_CANDIDATES = 64
_SMALLEST_FP16 = 2.0**-24


@dataclass(frozen=True)
class Audit:
    """The result of one check.

    Attributes:
        rows: The tensors that could be compared.
        errors: For each of `rows`, the relative error of its gradient at the optimizer.
        common_factor: The factor between the two gradients that most tensors share.
        wrong_rows: The tensors whose error is above the tolerance, the worst first.
        weights: The weights that explain the wrong tensors: one for each pass, and last one for
            the gradient left over from the previous step. None if no weights explain them.
    """

    rows: Array
    errors: Array
    common_factor: float
    wrong_rows: Array
    weights: Array | None


@dataclass(frozen=True)
class _Comparison:
    """The two gradients of the compared tensors, as [tensor, projection].

    Attributes:
        norms: The exact norms of `optimizer_grad`.
        error_floor: The least norm that a tensor's error is taken relative to.
    """

    optimizer_grad: Array
    expected_grad: Array
    norms: Array
    error_floor: Array

    def errors(self, factor: float) -> Array:
        """Each tensor's relative error, if `optimizer_grad` should be `factor * expected_grad`."""
        difference = _estimated_norm(self.optimizer_grad - factor * self.expected_grad)
        return difference / np.maximum(factor * self.error_floor, self.norms)


def audit(reading: Reading, check: Check, numels: Array) -> Audit | None:
    """None if the step was skipped, is not finite, or has no tensor that can be compared."""
    factors = check.clip_factors[:, None]
    check = replace(
        check,
        backward_grad=check.backward_grad * factors,
        leftover_grad=check.leftover_grad * factors,
    )
    # The script may have discarded the gradients of its first passes, if they were side passes.
    discardable = len(list(takewhile(bool, check.side_passes[:-1])))
    audits = [
        _audit(reading, replace(check, backward_grad=check.backward_grad[count:]), numels)
        for count in range(discardable + 1)
    ]
    passed = [each for each in audits if each and len(each.wrong_rows) == 0]
    return min(passed, key=lambda each: each.errors.max(), default=audits[0])


def _audit(reading: Reading, check: Check, numels: Array) -> Audit | None:
    backward_norms, optimizer_norms = reading.backward_grad_norms, reading.optimizer_grad_norms
    finite = np.isfinite(backward_norms).all() and np.isfinite(optimizer_norms).all()
    rows = np.flatnonzero(check.comparable & (backward_norms + optimizer_norms > 0))
    if reading.skipped or not finite or reading.passes == 0 or len(rows) == 0:
        return None

    # Engines add in 16 bits even for a model in fp32, and each addition rounds.
    additions = reading.passes + reading.ranks
    tolerance = 0.02 + 0.006 * additions**0.5
    # Terms that cancel leave their rounding errors behind, so their own size is the floor.
    error_floor = backward_norms[rows] * check.clip_factors[rows] / reading.ranks**0.5
    error_floor = np.maximum(error_floor, 1e-7 * error_floor.max())
    if reading.in_fp16:
        underflow = _SMALLEST_FP16 * additions * np.sqrt(numels[rows]) / (reading.loss_scale or 1)
        error_floor = np.maximum(error_floor, underflow / tolerance)
    comparison = _Comparison(
        optimizer_grad=check.optimizer_grad[rows],
        expected_grad=check.backward_grad[:, rows].sum(0),
        norms=optimizer_norms[rows],
        error_floor=error_floor,
    )

    common_factor = _find_common_factor(comparison, tolerance)
    errors = comparison.errors(common_factor)
    is_wrong = (errors > tolerance) & ~_is_clipped_by_value(comparison, check.extremes[rows])
    wrong_rows = rows[is_wrong]
    weights = _fit_passes(reading, check, wrong_rows, tolerance) if len(wrong_rows) else None
    worst_first = np.argsort(-errors[is_wrong], kind="stable")
    return Audit(
        rows=rows,
        errors=errors,
        common_factor=common_factor,
        wrong_rows=wrong_rows[worst_first],
        weights=weights,
    )


def _estimated_norm(projections: Array) -> Array:
    """The mean square of a random ±1 projection is the squared norm of the tensor."""
    return np.sqrt(np.square(projections).mean(-1))


def _find_common_factor(comparison: _Comparison, tolerance: float) -> float:
    """The factor that most tensors agree on, so that a few wrong tensors cannot distort it."""
    optimizer_grad, expected_grad = comparison.optimizer_grad, comparison.expected_grad
    factors = (optimizer_grad * expected_grad).sum(1) / np.square(expected_grad).sum(1)
    factors = np.sort(factors[np.isfinite(factors) & (factors > 0)])
    candidates = [1.0, *factors[:: len(factors) // _MAX_CANDIDATES + 1]]
    agreeing = max((comparison.errors(factor) <= tolerance for factor in candidates), key=np.sum)
    if not agreeing.any():
        agreeing = np.ones_like(agreeing)
    fit = _normalised_fit(
        optimizer_grad[agreeing], expected_grad[None, agreeing], comparison.norms[agreeing]
    )
    (factor,) = fit.weights
    return float(factor) if factor > 0 else 1.0


def _is_clipped_by_value(comparison: _Comparison, extremes: Array) -> Array:
    """`clip_grad_value_` shrinks tensors, and leaves several extremes at exactly the same bound."""
    at_bound = (extremes == extremes.max()) & (extremes > 0)
    expected_norms = _estimated_norm(comparison.expected_grad)
    not_grown = _estimated_norm(comparison.optimizer_grad) <= 1.5 * expected_norms
    return at_bound.any(1) & not_grown & (at_bound.sum() > 1)


def _fit_passes(reading: Reading, check: Check, rows: Array, tolerance: float) -> Array | None:
    """`Audit.weights` for these rows."""
    terms = np.concatenate([check.backward_grad, check.leftover_grad[None]])[:, rows]
    optimizer_grad = check.optimizer_grad[rows]
    fit = _normalised_fit(optimizer_grad, terms, reading.optimizer_grad_norms[rows])
    # With few more numbers than weights, any gradient would fit.
    overdetermined = optimizer_grad.size >= 2 * len(terms)
    return fit.weights if overdetermined and _estimated_norm(fit.residual) <= tolerance else None


def _normalised_fit(gradient: Array, terms: Array, norms: Array) -> GradientFit:
    """Fit with each tensor divided by its norm, so that all count alike. A norm of 0 drops it."""
    divisors = np.where(norms > 0, norms, np.inf)[:, None]
    return fit_weights(gradient / divisors, terms / divisors)
