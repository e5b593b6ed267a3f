"""The step of one element, written once.

The portable back end runs it on a framework's arrays. The CPU back end traces it into vector
instructions, and the GPU back end into Triton source.
"""

from typing import NamedTuple

from minimoment.core.blocks import Sharing
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.device_ops import Arithmetic, Array
from minimoment.kernels.formats import Format
from minimoment.kernels.momentum import Roots, advance_momentum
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
        """Decode, step in fp32, and encode. Without `roots`, v is the element's own.

        A gradient that is not finite, or whose square is not, counts as zero.
        """
        form, scale, variance = self.form, c.unscale * c.clip, None
        if roots is None:
            scaled = gradient * scale
            scaled = ops.where(abs(scaled) < MAX_GRADIENT, scaled, 0.0)
            last = form.variance.decode(ops, old.variance)
            v = ops.multiply_add(scaled * c.one_minus_beta2, scaled, last * c.beta2)
            variance = form.variance.encode(ops, v, draws.variance)
            roots = Roots(ops.sqrt(v), last, c.correction, c.last_correction)
            root = roots.sqrt_v * c.correction
            if form.relative:  # The momentum's unit is the root of v as stored.
                kept = form.variance.decode(ops, variance)
                roots = roots._replace(
                    sqrt_v=ops.sqrt(kept), prev_sqrt_v=ops.sqrt(last), excess=v - kept
                )
            gradient, scale = scaled, 1.0
        else:
            # The mask has all bits set or none. Multiplying by zero would keep a NaN.
            mask = (ops.bits(c.clip) * -1) >> 31  # see `second_moment.tensor_clip`
            if self.sharing != "factored":  # see `second_moment.flag_overflow`
                mask = ((ops.bits(roots.sqrt_v) >> 31) ^ -1) & mask
                roots = roots._replace(sqrt_v=abs(roots.sqrt_v))
            gradient = ops.real(ops.bits(gradient) & mask)
            scaled, root = gradient * scale, roots.sqrt_v * roots.gain

        m = advance_momentum(ops, c, form, self.sharing, old.momentum, gradient, scale, roots)
        momentum = form.momentum and form.momentum.encode(ops, m.in_units, draws.momentum)
        factored, averaged = self.sharing == "factored", form.momentum is not None
        update = self.rule(ops, c, Moments(scaled, m.value, root, m.normalized, factored, averaged))
        weight = form.decode_weight(ops, old.weight, old.remainder)
        if form.weight == "float32" or form.remainder:
            value = weight * c.decay - update  # two roundings, as in torch and on every back end
        else:
            value = ops.multiply_add(weight, c.decay, -update)
        return Stored(*form.encode_weight(ops, value, draws.weight), momentum, variance)
