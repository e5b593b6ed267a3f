"""The step of one element. It is written only here, and every back end runs it.

With the default rule, the step is AdamW's (Loshchilov and Hutter, arXiv 1711.05101):

    g      = gradient * clip / loss_scale
    m      = beta1 * m + (1 - beta1) * g
    v      = beta2 * v + (1 - beta2) * g²
    m_hat  = m / (1 - beta1 ** t)
    v_hat  = v / (1 - beta2 ** t)
    weight = weight * (1 - lr * weight_decay) - lr * m_hat / (sqrt(v_hat) + eps)

A per-element v is advanced here. A shared v is advanced beforehand (see `second_moment.py`), and
the back end passes in its roots.

The portable back end calls `Formula.step` on a framework's tensors. The CPU back end traces it into
vector instructions, and the GPU back end into Triton source. So an `if` may test the format, but
never an element's value, and the order of the operations here is the order of the generated code.
"""

from typing import NamedTuple

from minimoment.core.blocks import Sharing
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.device_ops import Arithmetic, Array
from minimoment.kernels.formats import Format
from minimoment.kernels.momentum import Roots, advance_momentum
from minimoment.kernels.noise import RandomBits
from minimoment.kernels.rules import Moments, UpdateRule

#: The square of a larger gradient would overflow a per-element v, so such a gradient counts as 0.
MAX_GRADIENT = 2.0**63


class Stored(NamedTuple):
    """One item for each per-element buffer, usually its words. None if there is no such buffer."""

    weight: Array
    remainder: Array
    m: Array
    v: Array


class Formula(NamedTuple):
    """The choices that decide which instructions an element's step has."""

    format: Format
    sharing: Sharing
    rule: UpdateRule

    @property
    def dtypes(self) -> Stored:
        """The name of the type of each buffer's elements."""
        fmt = self.format
        return Stored(
            weight=fmt.weight,
            remainder=fmt.remainder.word_dtype if fmt.remainder else None,
            m=fmt.m_codec.dtype if fmt.m_codec else None,
            v=fmt.v_codec.dtype if self.sharing == "element" else None,
        )

    def step(
        self,
        ops: Arithmetic,
        coef: Coefficients,
        old: Stored,
        gradient: Array,
        roots: Roots | None,
        random_bits: RandomBits,
    ) -> Stored:
        """Decode the `old` words, take the step in float32, and return the new words.

        `roots` are those of a shared v, or None for a per-element v. A gradient counts as zero if
        it or its square is not finite.
        """
        fmt = self.format
        gradient_scale = coef.unscale * coef.clip

        # 1. The second moment, as sqrt(v_hat).
        if roots is None:
            g = gradient * gradient_scale
            g = ops.where(abs(g) < MAX_GRADIENT, g, 0.0)
            stored_v, sqrt_v_hat, roots = self._advance_element_v(
                ops, coef, old.v, g, random_bits.v
            )
            gradient, gradient_scale = g, 1.0
        else:
            stored_v = None
            gradient, roots = self._zero_overflowed_gradient(ops, coef, gradient, roots)
            g = gradient * gradient_scale
            sqrt_v_hat = roots.sqrt_v * roots.multiplier

        # 2. The momentum.
        momentum = advance_momentum(
            ops,
            coef,
            fmt,
            self.sharing,
            stored_m=old.m,
            gradient=gradient,
            gradient_scale=gradient_scale,
            roots=roots,
        )
        stored_m = None
        if fmt.m_codec:
            stored_m = fmt.m_codec.encode(ops, momentum.for_codec, random_bits.m)

        # 3. The update.
        moments = Moments(
            gradient=g,
            m=momentum.m,
            sqrt_v_hat=sqrt_v_hat,
            normalized=momentum.normalized,
            is_factored=self.sharing == "factored",
            has_momentum=fmt.has_momentum,
        )
        update = self.rule(ops, coef, moments)

        # 4. The weight.
        weight = fmt.decode_weight(ops, old.weight, old.remainder)
        if fmt.weight == "float32" or fmt.remainder:
            # This rounds twice, as torch does, and so has the same bits on every back end.
            weight = weight * coef.decay - update
        else:
            weight = ops.multiply_add(weight, coef.decay, -update)
        stored_weight, remainder = fmt.encode_weight(ops, weight, random_bits.weight)
        return Stored(weight=stored_weight, remainder=remainder, m=stored_m, v=stored_v)

    def _advance_element_v(
        self, ops: Arithmetic, coef: Coefficients, stored_v: Array, g: Array, random_bits: Array
    ) -> tuple[Array, Array, Roots]:
        """Advance a per-element v. Returns its new word, sqrt(v_hat), and the momentum's roots."""
        fmt = self.format
        prev_v = fmt.v_codec.decode(ops, stored_v)
        v = ops.multiply_add(g * coef.one_minus_beta2, g, prev_v * coef.beta2)
        stored_v = fmt.v_codec.encode(ops, v, random_bits)
        roots = Roots(
            sqrt_v=ops.sqrt(v),
            prev_sqrt_v=None,
            multiplier=coef.bias_correction,
            prev_multiplier=coef.prev_bias_correction,
        )
        sqrt_v_hat = roots.sqrt_v * coef.bias_correction
        if fmt.relative:
            # The next step will know only the rounded v, so m is stored relative to that.
            rounded_v = fmt.v_codec.decode(ops, stored_v)
            roots = roots._replace(
                sqrt_v=ops.sqrt(rounded_v),
                prev_sqrt_v=ops.sqrt(prev_v),
                v_rounding_error=v - rounded_v,
            )
        return stored_v, sqrt_v_hat, roots

    def _zero_overflowed_gradient(
        self, ops: Arithmetic, coef: Coefficients, gradient: Array, roots: Roots
    ) -> tuple[Array, Roots]:
        """Zero the gradient if the sum of g² over its tensor or its block was not finite.

        For a tensor, `second_moment.tensor_clip` has then set `coef.clip` to 0. For a block,
        `second_moment.flag_overflow` has set the root's sign bit, which is cleared again here.
        """
        # The mask has all bits set or none. Multiplying by zero instead would keep a NaN.
        mask = (ops.bits(coef.clip) * -1) >> 31
        if self.sharing != "factored":
            mask = ((ops.bits(roots.sqrt_v) >> 31) ^ -1) & mask
            roots = roots._replace(sqrt_v=abs(roots.sqrt_v))
        return ops.from_bits(ops.bits(gradient) & mask), roots
