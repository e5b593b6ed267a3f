"""Whether what reached the optimizer is the mean of what the backward passes made.

Both are known by a few signed sums for each tensor. They may differ by one common factor, which is
the clip's. Where they differ by more, least squares gives the weight that each pass really got.
"""

from dataclasses import dataclass

import numpy as np

from minimoment.tools.watch.readings import Array, Check, Reading

#: The tensors whose own factor is tried as the common one.
_CANDIDATES = 64
#: fp16's smallest step.
_FP16_STEP = 2.0**-24


@dataclass(frozen=True)
class Audit:
    """The outcome, for the tensors in `rows`.

    Attributes:
        errors: The size of each one's difference, as a share of its gradient.
        wrong: The rows beyond the tolerance, the worst first.
        weights: If they explain those: each pass's, and last that of an earlier step's gradient.
    """

    rows: Array
    errors: Array
    tolerance: float
    factor: float
    wrong: Array
    weights: Array | None


def _size(probes: Array) -> Array:
    """A signed sum's mean square is the square of the tensor's norm."""
    return np.sqrt(np.square(probes).mean(-1))


def audit(reading: Reading, check: Check, numels: Array) -> Audit | None:
    """None if the step allows no verdict."""
    finite = np.isfinite(reading.made).all() and np.isfinite(reading.received).all()
    rows = np.flatnonzero(check.comparable & (reading.made + reading.received > 0))
    if reading.skipped or not (finite and reading.passes and len(rows)):
        return None
    terms, received, norms = check.terms[:, rows], check.received[rows], reading.received[rows]
    due, additions = terms.sum(0), reading.passes + reading.ranks
    # Engines add in 16 bits even for a model in fp32, and each addition rounds.
    tolerance = 0.02 + 0.006 * additions**0.5
    # Terms that cancel leave their rounding behind, so the unit is never less than their size.
    least = reading.made[rows] / reading.ranks**0.5
    least = np.maximum(least, 1e-7 * least.max())
    if reading.in_fp16:
        underflow = _FP16_STEP * additions * np.sqrt(numels[rows]) / (reading.loss_scale or 1)
        least = np.maximum(least, underflow / tolerance)

    def errors_at(factor: float) -> Array:
        return _size(received - factor * due) / np.maximum(factor * least, norms)

    own = (received * due).sum(1) / np.square(due).sum(1)
    own = np.sort(own[np.isfinite(own) & (own > 0)])
    candidates = [1.0, *own[:: len(own) // _CANDIDATES + 1]]
    agreeing = max((errors_at(each) <= tolerance for each in candidates), key=np.sum)
    fitted = agreeing if agreeing.any() else ~agreeing
    factor = _fit(due[None, fitted], received[fitted], norms[fitted])[0][0]
    errors = errors_at(factor := float(factor) if factor > 0 else 1.0)
    is_wrong = (errors > tolerance) & ~_clipped_by_value(check.extremes[rows], received, due)
    wrong, weights = np.flatnonzero(is_wrong), None
    if len(wrong):
        columns = np.concatenate([terms, check.leftover[None, rows]])[:, wrong]
        weights, residual = _fit(columns, received[wrong], norms[wrong])
        explained = residual <= tolerance and received[wrong].size >= 2 * len(columns)
        weights = weights if explained else None
    worst_first = rows[wrong[np.argsort(-errors[wrong], kind="stable")]]
    return Audit(rows, errors, tolerance, factor, worst_first, weights)


def _fit(columns: Array, received: Array, norms: Array) -> tuple[Array, float]:
    """The columns' weights that come nearest, with every tensor counting alike, and the rest."""
    units = np.where(norms > 0, norms, np.inf)[:, None]
    matrix, target = (columns / units).reshape(len(columns), -1).T, (received / units).ravel()
    weights = np.linalg.lstsq(matrix, target, rcond=1e-9)[0]
    return weights, float(_size(matrix @ weights - target))


def _clipped_by_value(extremes: Array, received: Array, due: Array) -> Array:
    """`clip_grad_value_` shrinks tensors, and leaves several ends at exactly the largest size."""
    at_bound = (extremes == extremes.max()) & (extremes > 0)
    shrunk = _size(received) <= 1.5 * _size(due)
    return at_bound.any(1) & shrunk & (at_bound.sum() > 1)
