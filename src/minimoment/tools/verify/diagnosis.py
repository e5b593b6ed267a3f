"""Name the cause of a wrong gradient.

The right gradient is a sum with one term for each rank and micro-batch, and the terms are nearly
orthogonal. Least squares gives the weight that each really got: all are 1 in a sound run, and each
kind of fault leaves its own pattern.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minimoment.core.errors import some_of
from minimoment.tools.verify.job import Cause, Mismatch
from minimoment.tools.verify.reference import Reference

#: Two weights that are closer than this are taken for the same.
_SAME = 0.05
CORRUPTION = (
    "A buffer may have been overwritten or read too early: try overlap_comm false, or another "
    "DeepSpeed release."
)


@dataclass(frozen=True)
class _Fit:
    """This step's weights as [band, micro-batch], and the largest weight of the step before."""

    weights: Tensor
    leftover: float

    @property
    def cause(self) -> Cause | None:
        """None where all terms have one weight, which more than one fault can do."""
        weights, margin = self.weights, _SAME * float(self.weights.abs().max())
        if abs(self.leftover) > _SAME:
            return "zeroing"
        if not weights.any():
            return "weights"
        if (weights.amax(0) - weights.amin(0)).max() > margin:
            return "averaging"
        if (weights.amax(1) - weights.amin(1)).max() > margin:
            return "accumulation"
        return None


def _fit(seen: Tensor, terms: Tensor, earlier: Tensor | None, tolerance: float) -> _Fit | None:
    """None if no sum of the terms explains what was seen."""
    columns = terms.flatten(0, 1)
    count = len(columns)
    if earlier is not None:
        columns = torch.cat([columns, earlier.flatten(0, 1)])
    if len(seen) < 3 * len(columns) or not (seen.isfinite().all() and columns.isfinite().all()):
        return None
    columns, seen = columns.double().T, seen.double()
    weights = torch.linalg.lstsq(columns, seen[:, None], driver="gelsd").solution[:, 0]
    if (columns @ weights - seen).norm() > max(tolerance, 0.01) * seen.norm():
        return None
    leftover = max(weights[count:].tolist(), key=abs, default=0.0)
    return _Fit(weights[:count].view(terms.shape[:2]), leftover)


def along(seen: Tensor, due: Tensor) -> float:
    """The factor on `due` that comes nearest to `seen`."""
    return float(seen @ due / (due @ due))


def diagnose(
    reference: Reference, seen: Tensor, terms: Tensor, earlier: Tensor | None, tolerance: float
) -> Mismatch | float:
    """Explain a wrong gradient, or return the one factor by which it is wrong.

    Args:
        terms: The step's contributions.
        earlier: Those of the step before, if there was one.
    """
    due = terms.sum((0, 1))
    factor = along(seen, due)
    if 0 < factor < 1e-3 and factor * due.norm() > 0.7 * seen.norm():
        return factor  # So small that fp16 kept too few of its digits for a fit.
    wrong = reference.errors(seen, due) > tolerance
    where = wrong.repeat_interleave(torch.tensor(reference.sizes)).nonzero()[:, 0]

    def fit(at: Tensor) -> _Fit | None:
        before = None if earlier is None else earlier[..., at]
        return _fit(seen[at], terms[..., at], before, tolerance)

    found = fit(where)
    everywhere = found is not None
    if found is None:
        # Under ZeRO each rank's partition can be wrong in its own way, so look at short stretches.
        stretches = where.split(max(256, 8 * terms.shape[0] * terms.shape[1]))
        off = [at for at in stretches if not (seen - due)[at].norm() <= tolerance * due[at].norm()]
        found = _commonest([fit(at) for at in off])
    names = [name for name, bad in zip(reference.names, wrong, strict=True) if bad]
    tensors = "every tensor" if wrong.all() else some_of(names, 3)
    if found is None:
        what = "is not finite" if not seen.isfinite().all() else "is no sum of the ranks' gradients"
        message = f"What reached the optimizer {what}, in {tensors}. {CORRUPTION}"
        return Mismatch("gradients", message)
    if found.cause is None and everywhere and wrong.all():
        return float(found.weights.mean())
    place = f"In {tensors}" if everywhere else f"In parts of {tensors}"
    return Mismatch(found.cause or "gradients", f"{place}, {_describe(found, reference)}")


def _commonest(fits: Sequence[_Fit | None]) -> _Fit | None:
    explained = [fit for fit in fits if fit is not None]
    if 2 * len(explained) <= len(fits):
        return None
    cause = Counter(fit.cause for fit in explained).most_common(1)[0][0]
    return next(fit for fit in explained if fit.cause == cause)


def _describe(fit: _Fit, reference: Reference) -> str:
    weights = fit.weights
    if fit.cause == "zeroing":
        return (
            f"the step before's gradient is still there, with weight {fit.leftover:.2f}: "
            "gradients are not zeroed between steps."
        )
    if fit.cause == "weights":
        return "the optimizer got no gradient, or its result never reached the model's weights."
    if fit.cause == "averaging":
        uneven = weights.amax(0) - weights.amin(0)
        micro = int(uneven.argmax())
        only = f" in micro-batch {micro + 1}" if uneven.min() < uneven.max() / 2 else ""
        who = "ranks" if reference.bands == reference.ranks else "bands of neighbouring ranks"
        return f"the {who} count with weights {_listed(weights[:, micro])}{only}, where 1 is due."
    if fit.cause == "accumulation":
        micro_batches = weights.mean(0)
        last = micro_batches[:-1].abs().max() < _SAME * micro_batches[-1]
        return (
            f"the micro-batches count with weights {_listed(micro_batches)}, where 1 is due"
            f"{': only the last one is kept' if last else ''}."
        )
    return f"the gradient is {weights.mean():.3g} times what is due."


def _listed(weights: Tensor) -> str:
    return ", ".join(f"{round(weight, 2) or 0:g}" for weight in weights.tolist())


def explain_factor(factor: float, alone: float, ranks: int, accumulation: int) -> list[Mismatch]:
    """Split a factor on the whole gradient, which is `alone` with one micro-batch a step."""
    findings = []
    rest = factor / alone if alone else 1.0
    accumulated = abs(rest - 1) > _SAME
    if abs(alone - 1) > _SAME or not accumulated:
        hint = _hint(alone, ranks, "ranks")
        cause: Cause = "averaging" if hint else "gradients"
        if not hint and not 0.01 < abs(alone) < 100:
            hint = ": a loss scale may be applied and not removed, or removed and not applied"
        message = f"The gradient is {alone:.3g} times the mean of the ranks' gradients{hint}."
        findings.append(Mismatch(cause, message))
    if accumulated:
        hint = _hint(rest, accumulation, "micro-batches")
        message = (
            f"With {accumulation} micro-batches a step, the gradient is {rest:.3g} times what it "
            f"is with one{hint}."
        )
        findings.append(Mismatch("accumulation", message))
    return findings


def _hint(factor: float, count: int, things: str) -> str:
    if count > 1 and abs(factor / count - 1) < _SAME:
        return f": the {things} are summed, and not averaged"
    if count > 1 and abs(factor * count - 1) < _SAME:
        return f": it is divided by the number of {things} twice"
    return ""
