"""Update rules: what an element's moments do to its weight. Each file has one.

The step decodes the state, advances both moments, decays the weight, subtracts what the rule
returns, and rounds. A rule is written with operators and `ops` alone, so every back end runs it.
"""

from collections.abc import Callable
from typing import NamedTuple

from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.device_ops import Arithmetic, Array


class Moments(NamedTuple):
    """One element at this step, in float32.

    Attributes:
        gradient: Unscaled and clipped.
        momentum: Its moving average, not yet corrected for bias.
        root: The bias-corrected root of v.
        normalized: The function that gives `factor * momentum / (root + eps)` for a scalar factor.
            It is faster than that expression, because it shares a division with the codec.
        factored: Whether v is a product of a row's and a column's. A Python bool.
        averaged: Whether a momentum is kept. If not, `momentum` is the gradient. A Python bool.
    """

    gradient: Array
    momentum: Array
    root: Array
    normalized: Callable[[Array], Array]
    factored: bool
    averaged: bool


UpdateRule = Callable[[Arithmetic, Coefficients, Moments], Array]
