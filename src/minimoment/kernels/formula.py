"""The step of one element, written once.

The portable back end runs it on a framework's arrays. The CPU back end traces it into vector
instructions, and the GPU back end into Triton source.
"""

from typing import NamedTuple

from minimoment.core.blocks import Sharing
from minimoment.kernels.arrays import MAGNITUDE, Arithmetic, Array
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.formats import Format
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
    """The bias-corrected root of a shared v, now and (for a relative momentum) one step ago."""

    now: Array
    last: Array


class Exact(NamedTuple):
    """An element after a step and before rounding. The momentum is in its codec's units."""

    weight: Array
    momentum: Array


class Formula(NamedTuple):
    """All that decides the instructions of an element's step."""

    form: Format
    sharing: Sharing
    rule: UpdateRule

    @property
    def dtypes(self) -> Stored:
        form = self.form
        variance = form.variance.dtype if self.sharing == "element" else None
        remainder = form.remainder and form.remainder.word
        return Stored(form.weight, remainder, form.momentum and form.momentum.dtype, variance)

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
        """The first half of `step`. An element's own v is encoded here: m's unit needs it."""
        form, scale, variance = self.form, c.unscale * c.clip, None
        if roots is None:
            # Multiplied by zero, not replaced by it, so that a NaN still shows in its own weight.
            fits = _magnitude(ops, gradient) < MAX_GRADIENT / scale
            gradient = ops.where(fits, gradient, gradient * 0.0)
            last = form.variance.decode(ops, old.variance)
            scaled = gradient * scale
            v = ops.multiply_add(scaled * c.one_minus_beta2, scaled, last * c.beta2)
            variance = form.variance.encode(ops, v, draws.variance)
            root = unit = ops.sqrt(v) * c.correction
            last_unit = None
            if form.relative:
                unit = ops.sqrt(form.variance.decode(ops, variance)) * c.correction
                last_unit = ops.sqrt(last) * c.last_correction
        else:
            root, last_unit = roots
            if self.sharing != "factored":  # see `second_moment.flag_overflow`
                scale, root = ops.where(ops.bits(root) < 0, 0.0, scale), _magnitude(ops, root)
            unit = root

        m = scaled = gradient * scale
        if form.momentum:
            decayed = form.decode_momentum(ops, old.momentum, last_unit, c.beta1)
            m = ops.multiply_add(gradient, scale * c.one_minus_beta1, decayed)
        update = self.rule(ops, c, Moments(scaled, m, root, self.sharing == "factored"))
        value = form.decode_weight(ops, old.weight, old.remainder) * c.decay - update
        return Exact(value, form.in_units(m, unit)), variance

    def encode(self, ops: Arithmetic, exact: Exact, draws: Draws) -> Stored:
        """The second half of `step`."""
        weight, remainder = self.form.encode_weight(ops, exact.weight, draws.weight)
        codec = self.form.momentum
        momentum = codec and codec.encode(ops, exact.momentum, draws.momentum)
        return Stored(weight, remainder, momentum, None)


def _magnitude(ops: Arithmetic, x: Array) -> Array:
    return ops.real(ops.bits(x) & MAGNITUDE)
