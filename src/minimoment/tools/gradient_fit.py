"""Finds the weight with which each micro-batch entered a gradient, for `verify` and `watch`.

A step's gradient should be the sum of one term for each micro-batch. The terms of different batches
are nearly orthogonal, so least squares recovers the weight that each one really got, and each kind
of fault leaves its own pattern:

    equal weights                            the accumulation is right
    0, 0, 0, 1                               only the last micro-batch was kept
    a weight on the previous step's term     the gradients were not zeroed
    a large residual                         no weights explain it: a buffer was overwritten

`verify` fits whole gradients, and `watch` fits random projections of them.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: Singular values below this share of the largest count as 0, so a term of zeros gets weight 0.
_RCOND = 1e-9


class GradientFit(NamedTuple):
    """`weights` has one entry for each term. `residual` is the fitted sum minus the gradient."""

    weights: NDArray[Any]
    residual: NDArray[Any]


def fit_weights(gradient: NDArray[Any], terms: NDArray[Any]) -> GradientFit:
    """The weights for which the weighted sum of `terms` is nearest to `gradient`, in float64.

    Args:
        gradient: Of any shape, with finite values.
        terms: Of shape [term, *gradient.shape], with finite values.
    """
    matrix = np.asarray(terms, np.float64).reshape(len(terms), -1).T
    target = np.asarray(gradient, np.float64).ravel()
    weights = np.linalg.lstsq(matrix, target, rcond=_RCOND)[0]
    return GradientFit(weights, matrix @ weights - target)
