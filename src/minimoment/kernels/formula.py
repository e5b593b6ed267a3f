"""The update of one element, written once.

The portable back end runs it on a framework's arrays, and the CPU back end traces it into vector
instructions.
"""

from typing import NamedTuple

from minimoment.core.formats import Format
from minimoment.kernels import codecs
from minimoment.kernels.arrays import Arithmetic, Array
from minimoment.kernels.noise import Draws

#: A factored v can be far too small for one element, so an update is at most this many times lr.
FACTORED_LIMIT = 10.0


class Coefficients(NamedTuple):
    """The float32 scalars of one tensor at step t."""

    keep: Array  # 1 - lr * weight_decay
    rate: Array  # lr / (1 - beta1 ** t)
    limit: Array  # the largest update of a factored matrix
    beta1: Array
    gain1: Array  # 1 - beta1
    beta2: Array
    gain2: Array  # 1 - beta2
    eps: Array
    scale: Array  # what a gradient is multiplied by: the clip factor over the loss scale
    correction: Array  # 1 / sqrt(1 - beta2 ** t)
    last_correction: Array  # the same at step t - 1, when beta2 may have been another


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


def update(
    ops: Arithmetic,
    form: Format,
    c: Coefficients,
    old: Stored,
    gradient: Array,
    roots: Roots | None,
    draws: Draws,
    *,
    clamp: bool,
) -> Stored:
    """Decode, take one AdamW step in fp32, and encode. Without `roots`, v is the element's own."""
    exact, variance = advance(ops, form, c, old, gradient, roots, draws, clamp=clamp)
    return encode(ops, form, exact, draws)._replace(variance=variance)


def advance(
    ops: Arithmetic,
    form: Format,
    c: Coefficients,
    old: Stored,
    gradient: Array,
    roots: Roots | None,
    draws: Draws,
    *,
    clamp: bool,
) -> tuple[Exact, Array]:
    """The first half of `update`. An element's own v is encoded here: `fp8` units depend on it."""
    variance = None
    if roots is None:
        last = codecs.decode(ops, form.variance, old.variance)
        scaled = gradient * c.scale
        v = ops.multiply_add(scaled * c.gain2, scaled, last * c.beta2)
        variance = codecs.encode_moment(ops, form.variance, v, draws.variance)
        root = unit = ops.sqrt(v) * c.correction
        last_unit = None
        if form.moments == "fp8":
            unit = ops.sqrt(codecs.decode(ops, form.variance, variance)) * c.correction
            last_unit = ops.sqrt(last) * c.last_correction
    else:
        root, unit, last_unit = roots.now, roots.now, roots.last

    decayed = codecs.decode_momentum(ops, form, old.momentum, last_unit, c.beta1)
    m = ops.multiply_add(gradient, c.scale * c.gain1, decayed)
    change = m * (c.rate / (root + c.eps))
    if clamp:
        change = ops.maximum(ops.minimum(change, c.limit), -c.limit)
    value = codecs.decode_weight(ops, form, old.weight, old.remainder) * c.keep - change
    return Exact(value, codecs.in_units(form, m, unit)), variance


def encode(ops: Arithmetic, form: Format, exact: Exact, draws: Draws) -> Stored:
    """The second half of `update`."""
    weight, remainder = codecs.encode_weight(ops, form, exact.weight, draws.weight)
    momentum = codecs.encode_units(ops, form, exact.momentum, draws.momentum)
    return Stored(weight, remainder, momentum, None)
