"""One element's momentum after a step, and its quotients by the root of v.

A relative momentum is stored over root + `UNIT_FLOOR`, and Adam wants it over root + eps. Division
is the slowest instruction in a step, so each way of sharing v gets by with one at most.
"""

from collections.abc import Callable
from typing import NamedTuple

from minimoment.core.blocks import Sharing
from minimoment.kernels.codecs.base import Codec
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.device_ops import Arithmetic, Array
from minimoment.kernels.formats import UNIT_FLOOR, Format

#: Added to eps beside a relative momentum, so that a product of the two divisors cannot underflow.
EPS_FLOOR = 2.0**-62


class Roots(NamedTuple):
    """The bias-corrected root of v, now and (for a relative momentum) one step ago.

    They are `sqrt_v * gain` and `prev_sqrt_v * last_gain`. A gain, such as a factored row's part,
    is the same along a row. It is given apart, so that it meets the other scalars once a row.
    `inverse` is `inverse_unit(sqrt_v)`, from a back end that works it out once for each column.
    `excess` is what rounding took from an element's own v before `sqrt_v` became its root.
    """

    sqrt_v: Array
    prev_sqrt_v: Array
    gain: Array = 1.0
    last_gain: Array = 1.0
    inverse: Array = None
    excess: Array = None

    def plus(self, ops: Arithmetic, floor: Array, factor: float = 1.0) -> Array:
        """(root + floor) * factor."""
        return ops.multiply_add(self.sqrt_v, self.gain * factor, floor * factor)


class Momentum(NamedTuple):
    """Its value, the same as its codec takes it, and `Moments.normalized`."""

    value: Array
    in_units: Array
    normalized: Callable[[Array], Array]


def inverse_unit(root: Array) -> Array:
    return 1.0 / (root + UNIT_FLOOR)


def advance_momentum(
    ops: Arithmetic,
    c: Coefficients,
    form: Format,
    sharing: Sharing,
    stored: Array,
    gradient: Array,
    scale: Array,
    roots: Roots,
) -> Momentum:
    """The moving average of `gradient * scale`, or that product if the format keeps none."""
    codec, m, share = form.momentum, gradient * scale, scale * c.one_minus_beta1
    if codec and codec.relative and sharing in ("rows", "factored"):
        return _in_units_of_rows(ops, c, codec, sharing, stored, gradient, share, roots)
    if codec:
        decayed = form.decode_momentum(ops, stored, roots.prev_sqrt_v, c.beta1, roots.last_gain)
        m = ops.multiply_add(gradient, share, decayed)
    if not (codec and codec.relative):
        return Momentum(m, m, lambda factor: m * (factor / roots.plus(ops, c.eps)))
    gain = codec.gain
    unit, divisor = roots.plus(ops, UNIT_FLOOR, 1 / gain), roots.plus(ops, c.eps + EPS_FLOOR, gain)
    inverse = 1.0 / (unit * divisor)
    quotient = m * inverse

    def normalized(factor: Array) -> Array:
        factor = factor * gain
        if roots.excess is not None:
            # The first term of the series in `excess` saves a third root, and is right to 3e-5.
            slope = roots.gain * roots.gain * factor * -0.5
            factor = ops.multiply_add(roots.excess * inverse, slope, factor)
        return quotient * unit * factor

    return Momentum(m, quotient * divisor, normalized)


def _in_units_of_rows(
    ops: Arithmetic,
    c: Coefficients,
    codec: Codec,
    sharing: Sharing,
    stored: Array,
    gradient: Array,
    share: Array,
    roots: Roots,
) -> Momentum:
    """Average m over its row's unit. A factored unit is that times its column's."""
    old, row, last_row = codec.decode(ops, stored), roots.sqrt_v, roots.prev_sqrt_v
    if sharing == "factored":
        old, row, last_row = old * roots.prev_sqrt_v, roots.gain, roots.last_gain
    inverse, unit = inverse_unit(row) * codec.gain, (row + UNIT_FLOOR) * (1 / codec.gain)
    kept = (last_row + UNIT_FLOOR) * inverse * (c.beta1 * codec.unit)
    in_units = m = ops.multiply_add(gradient, share * inverse, old * kept)
    if sharing == "factored":
        in_units = m * (inverse_unit(roots.sqrt_v) if roots.inverse is None else roots.inverse)
    divisor = roots.plus(ops, c.eps + EPS_FLOOR)
    return Momentum(m * unit, in_units, lambda factor: m * (factor * unit / divisor))
