"""Update rules. A rule computes, from one element's moments, what is subtracted from its weight.

`Formula.step` decodes the state, advances m and v, decays the weight, subtracts what the rule
returns, and rounds. A rule uses only operators and `ops`, so that every back end can run it.
Read `adam.py` first, then `muon.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.device_ops import Arithmetic, Array


class Moments(NamedTuple):
    """One element's values at this step, in float32.

    Attributes:
        gradient: g, after unscaling and clipping.
        m: m, without bias correction.
        sqrt_v_hat: The square root of the bias-corrected v.
        normalized: `normalized(factor)` is `factor * m / (sqrt_v_hat + eps)`, for a scalar factor.
            It is faster than that expression, because it shares a division with m's codec.
        is_factored: Whether v is estimated from v_row and v_col.
        has_momentum: Whether a momentum is kept. If not, m is g.
    """

    gradient: Array
    m: Array
    sqrt_v_hat: Array
    normalized: Callable[[Array], Array]
    is_factored: bool
    has_momentum: bool


UpdateRule = Callable[[Arithmetic, Coefficients, Moments], Array]
