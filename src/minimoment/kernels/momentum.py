"""Advances one element's momentum, and divides it by the root of v. `formula.py` calls this.

    m = beta1 * m + (1 - beta1) * g

Adam's update needs m / (root + eps). A relative momentum is also stored as m / unit, where
unit = root + `UNIT_FLOOR`. Division is the slowest instruction of a step, so the code below is
arranged to get both quotients from at most one division for each element.
"""

from collections.abc import Callable
from typing import NamedTuple

from minimoment.core.blocks import Sharing
from minimoment.kernels.codecs.base import Codec
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.device_ops import Arithmetic, Array
from minimoment.kernels.formats import UNIT_FLOOR, Format

#: Added to eps if the momentum is relative, so that unit * (root + eps) cannot underflow.
EPS_FLOOR = 2.0**-62


class Roots(NamedTuple):
    """One element's sqrt(v_hat) at this step and at the previous one, each as two factors.

    The roots are `sqrt_v * multiplier` and `prev_sqrt_v * prev_multiplier`. A multiplier is the
    same along a row. It is kept apart so that it is combined with the other scalars once for each
    row, not once for each element. Only a relative momentum reads the previous root.

        v is          sqrt_v                       multiplier
        per element   sqrt(v)                      the bias correction
        per block     sqrt(v_hat)                  1
        factored      sqrt(v_col / mean(v_col))    sqrt(v_row) times the bias correction

    Attributes:
        inverse_unit: `inverse_unit(sqrt_v)`, if the back end has computed it once for each column.
        v_rounding_error: The exact v minus the stored v, if `sqrt_v` is from the stored one.
    """

    sqrt_v: Array
    prev_sqrt_v: Array
    multiplier: Array = 1.0
    prev_multiplier: Array = 1.0
    inverse_unit: Array = None
    v_rounding_error: Array = None

    def plus(self, ops: Arithmetic, floor: Array, times: float = 1.0) -> Array:
        """(sqrt(v_hat) + floor) * times."""
        return ops.multiply_add(self.sqrt_v, self.multiplier * times, floor * times)


class Momentum(NamedTuple):
    """One element's momentum after the step.

    Attributes:
        m: Its value, without bias correction.
        for_codec: What `Codec.encode` takes: m, or m / unit * `Codec.encode_scale` if relative.
        normalized: The function that rules get as `Moments.normalized`.
    """

    m: Array
    for_codec: Array
    normalized: Callable[[Array], Array]


def inverse_unit(root: Array) -> Array:
    """The reciprocal of the unit in which a relative momentum is stored."""
    return 1.0 / (root + UNIT_FLOOR)


def advance_momentum(
    ops: Arithmetic,
    coef: Coefficients,
    fmt: Format,
    sharing: Sharing,
    *,
    stored_m: Array,
    gradient: Array,
    gradient_scale: Array,
    roots: Roots,
) -> Momentum:
    """Advance m with g = `gradient * gradient_scale`. If the format keeps no momentum, m is g."""
    codec = fmt.m_codec
    m = gradient * gradient_scale
    gradient_weight = gradient_scale * coef.one_minus_beta1
    if codec and codec.relative and sharing in ("rows", "factored"):
        return _advance_in_row_units(
            ops, coef, codec, sharing, stored_m, gradient, gradient_weight, roots
        )
    if codec:
        decayed_m = fmt.decode_momentum(
            ops, stored_m, roots.prev_sqrt_v, times=coef.beta1, multiplier=roots.prev_multiplier
        )
        m = ops.multiply_add(gradient, gradient_weight, decayed_m)
    if codec and codec.relative:
        return _with_one_division(ops, coef, codec, m, roots)

    def normalized(factor: Array) -> Array:
        return m * (factor / roots.plus(ops, coef.eps))

    return Momentum(m=m, for_codec=m, normalized=normalized)


def _with_one_division(
    ops: Arithmetic, coef: Coefficients, codec: Codec, m: Array, roots: Roots
) -> Momentum:
    """Get both m / unit and m / denominator from the quotient m / (unit * denominator)."""
    scale = codec.encode_scale
    unit = roots.plus(ops, UNIT_FLOOR, times=1 / scale)
    denominator = roots.plus(ops, coef.eps + EPS_FLOOR, times=scale)
    inverse = 1.0 / (unit * denominator)
    quotient = m * inverse

    def normalized(factor: Array) -> Array:
        factor = factor * scale
        if roots.v_rounding_error is not None:
            # The update needs the root of the exact v. Correcting the stored v's root by the
            # first term of a Taylor series saves a third square root, and is right to 3e-5.
            slope = roots.multiplier * roots.multiplier * factor * -0.5
            factor = ops.multiply_add(roots.v_rounding_error * inverse, slope, factor)
        return quotient * unit * factor

    return Momentum(m=m, for_codec=quotient * denominator, normalized=normalized)


def _advance_in_row_units(
    ops: Arithmetic,
    coef: Coefficients,
    codec: Codec,
    sharing: Sharing,
    stored_m: Array,
    gradient: Array,
    gradient_weight: Array,
    roots: Roots,
) -> Momentum:
    """Advance a relative momentum as m / row_unit, which takes one division for a whole row.

    If v is factored, an element's unit is its row's unit times its column's.
    """
    prev_relative_m = codec.decode(ops, stored_m)
    if sharing == "factored":
        prev_relative_m = prev_relative_m * roots.prev_sqrt_v
        row_root, prev_row_root = roots.multiplier, roots.prev_multiplier
    else:
        row_root, prev_row_root = roots.sqrt_v, roots.prev_sqrt_v
    inverse_row_unit = inverse_unit(row_root) * codec.encode_scale
    row_unit = (row_root + UNIT_FLOOR) * (1 / codec.encode_scale)
    # One factor both decays the previous momentum and converts it to this step's unit.
    decay = (prev_row_root + UNIT_FLOOR) * inverse_row_unit * (coef.beta1 * codec.decode_scale)
    relative_m = ops.multiply_add(
        gradient, gradient_weight * inverse_row_unit, prev_relative_m * decay
    )
    if sharing != "factored":
        for_codec = relative_m
    elif roots.inverse_unit is None:
        for_codec = relative_m * inverse_unit(roots.sqrt_v)
    else:
        for_codec = relative_m * roots.inverse_unit
    denominator = roots.plus(ops, coef.eps + EPS_FLOOR)

    def normalized(factor: Array) -> Array:
        return relative_m * (factor * row_unit / denominator)

    return Momentum(m=relative_m * row_unit, for_codec=for_codec, normalized=normalized)
