"""The step of one element, written once.

The portable back end runs it on a framework's arrays. The CPU back end traces it into vector
instructions, and the GPU back end into Triton source.
"""

from typing import NamedTuple

from minimoment.core.blocks import Sharing
from minimoment.core.formats import Format
from minimoment.kernels import codecs
from minimoment.kernels.arrays import MAGNITUDE, Arithmetic, Array
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.noise import Draws
from minimoment.kernels.rules import Moments, UpdateRule

#: A larger gradient would overflow its element's own v, and counts as zero.
MAX_GRADIENT = 2.0**63


class Stored(NamedTuple):
    """An element's buffers as they are stored; None for one that the format does not have."""

    weight: Array
    remainder: Array
    momentum: Array
    variance: Array


class Roots(NamedTuple):
    """The bias-corrected root of a shared v, now and (for `fp8`) one step ago."""

    now: Array
    last: Array


class Exact(NamedTuple):
    """An element after a step and before rounding. `fp8` momentum is in its own units."""

    weight: Array
    momentum: Array


class Formula(NamedTuple):
    """All that decides the instructions of an element's step."""

    form: Format
    sharing: Sharing
    rule: UpdateRule

    def step(
        self,
        ops: Arithmetic,
        c: Coefficients,
        old: Stored,
        gradient: Array,
        roots: Roots | None,
        draws: Draws,
    ) -> Stored:
        """Decode, step in fp32, and encode. Without `roots`, v is the element's own."""
        exact, variance = self.advance(ops, c, old, gradient, roots, draws)
        return self.encode(ops, exact, draws)._replace(variance=variance)

    def advance(
        self,
        ops: Arithmetic,
        c: Coefficients,
        old: Stored,
        gradient: Array,
        roots: Roots | None,
        draws: Draws,
    ) -> tuple[Exact, Array]:
        """The first half of `step`. An element's own v is encoded here: `fp8` units need it."""
        form, scale, variance = self.form, c.unscale * c.clip, None
        if roots is None:
            # Multiplied by zero, not replaced by it, so that a NaN still shows in its own weight.
            fits = _magnitude(ops, gradient) < MAX_GRADIENT / scale
            gradient = ops.where(fits, gradient, gradient * 0.0)
            last = codecs.decode(ops, form.variance, old.variance)
            scaled = gradient * scale
            v = ops.multiply_add(scaled * c.one_minus_beta2, scaled, last * c.beta2)
            variance = codecs.encode_moment(ops, form.variance, v, draws.variance)
            root = unit = ops.sqrt(v) * c.correction
            last_unit = None
            if form.moments == "fp8":
                unit = ops.sqrt(codecs.decode(ops, form.variance, variance)) * c.correction
                last_unit = ops.sqrt(last) * c.last_correction
        else:
            root, last_unit = roots
            if self.sharing != "factored":  # see `second_moment.flag_overflow`
                scale, root = ops.where(ops.bits(root) < 0, 0.0, scale), _magnitude(ops, root)
            unit = root

        decayed = codecs.decode_momentum(ops, form, old.momentum, last_unit, c.beta1)
        m = ops.multiply_add(gradient, scale * c.one_minus_beta1, decayed)
        update = self.rule(ops, c, Moments(gradient * scale, m, root, self.sharing == "factored"))
        value = codecs.decode_weight(ops, form, old.weight, old.remainder) * c.decay - update
        return Exact(value, codecs.in_units(form, m, unit)), variance

    def encode(self, ops: Arithmetic, exact: Exact, draws: Draws) -> Stored:
        """The second half of `step`."""
        weight, remainder = codecs.encode_weight(ops, self.form, exact.weight, draws.weight)
        momentum = codecs.encode_units(ops, self.form, exact.momentum, draws.momentum)
        return Stored(weight, remainder, momentum, None)


def _magnitude(ops: Arithmetic, x: Array) -> Array:
    return ops.real(ops.bits(x) & MAGNITUDE)
