"""A decode and an encode for each stored format.

Narrow values arrive and leave as int32 words, and all rounding is done with integer operations.
So every back end stores the same bits, and none needs hardware for e4m3. `draw` is 16
uniform random bits: adding it below the last place and truncating rounds without bias.
"""

from minimoment.core.formats import Format
from minimoment.kernels.arrays import MAGNITUDE, SIGN, Arithmetic, Array

INFINITY = 0x7F800000
QUIET_NAN = 0x7FC00000

#: `fp8` momentum is in units of the root of v plus this, so that a unit is never zero.
UNIT_FLOOR = 2.0**-64

# Each format's smallest normal number, as a value and as the bits of a float32.
HALF_NORMAL, HALF_NORMAL_BITS = 2.0**-14, 113 << 23
E4M3_NORMAL, E4M3_NORMAL_BITS = 2.0**-6, 121 << 23
HALF_INFINITY, HALF_NAN = 0x7C00, 0x7E00
HALF_OVERFLOW_BITS = 0x47800000  # 65536.0
E4M3_LARGEST_BITS = 0x43E00000  # 448.0


def _to_places(ops: Arithmetic, magnitude: Array, normal: float, normal_bits: int) -> Array:
    """A magnitude's code in a format of smaller range, with the 23 mantissa bits of a float32.

    Adding the smallest normal number lines a subnormal up with the mantissa. A normal number is
    doubled instead, which raises its exponent by the same one that is then subtracted.
    """
    return ops.bits(magnitude + ops.maximum(magnitude, normal)) - normal_bits


def _to_fixed(ops: Arithmetic, dtype: str, value: Array) -> Array:
    """A float32 as a 16-bit float's code, followed by 16 bits of fractions of its last place."""
    bits = ops.bits(value)
    if dtype == "bfloat16":
        # A NaN with a full mantissa would carry into the sign when it is rounded.
        return ops.where(value != value, QUIET_NAN, bits)
    magnitude = ops.real(ops.minimum(bits & MAGNITUDE, HALF_OVERFLOW_BITS))
    fixed = _to_places(ops, magnitude, HALF_NORMAL, HALF_NORMAL_BITS) << 3
    return ops.where(value != value, HALF_NAN << 16, fixed | (bits & SIGN))


def from_fixed(ops: Arithmetic, dtype: str, fixed: Array) -> Array:
    """The reverse of `_to_fixed`."""
    if dtype == "bfloat16":
        return ops.real(fixed)
    places = (fixed & MAGNITUDE) >> 3
    lifted = ops.real(places + HALF_NORMAL_BITS)
    finite = ops.bits(ops.minimum(lifted * 0.5, lifted - HALF_NORMAL))
    magnitude = ops.where(places >= HALF_INFINITY << 13, places | INFINITY, finite)
    return ops.real(magnitude | (fixed & SIGN))


def decode(ops: Arithmetic, dtype: str, stored: Array) -> Array:
    """A float32, bfloat16 or float16 buffer's values."""
    if dtype == "float32":
        return stored
    return ops.real(stored << 16) if dtype == "bfloat16" else ops.half(stored)


def encode_moment(ops: Arithmetic, dtype: str, value: Array, draw: Array) -> Array:
    """A moment as float32 or bfloat16."""
    return value if dtype == "float32" else (ops.bits(value) + draw) >> 16


def decode_momentum(
    ops: Arithmetic, form: Format, stored: Array, root: Array, factor: Array
) -> Array:
    """The momentum times `factor`. `root` is that of v, bias-corrected, when it was stored."""
    if form.moments != "fp8":
        return decode(ops, form.momentum, stored) * factor
    # With a zero before its exponent, an e4m3 code is the float16 of 1/256 of its value.
    return ops.half((stored << 7) & ~0x4000) * ((root + UNIT_FLOOR) * (factor * 256.0))


def encode_momentum(ops: Arithmetic, form: Format, value: Array, root: Array, draw: Array) -> Array:
    return encode_units(ops, form, in_units(form, value, root), draw)


def in_units(form: Format, momentum: Array, root: Array) -> Array:
    """The momentum in the units that its format stores."""
    return momentum * (1.0 / (root + UNIT_FLOOR)) if form.moments == "fp8" else momentum


def encode_units(ops: Arithmetic, form: Format, value: Array, draw: Array) -> Array:
    if form.moments != "fp8":
        return encode_moment(ops, form.momentum, value, draw)
    bits = ops.bits(value)
    magnitude = ops.real(ops.minimum(bits & MAGNITUDE, E4M3_LARGEST_BITS))
    places = _to_places(ops, magnitude, E4M3_NORMAL, E4M3_NORMAL_BITS)
    return (((places << 4) + (draw << 8)) | (bits & SIGN)) >> 24


def decode_weight(ops: Arithmetic, form: Format, weight: Array, remainder: Array) -> Array:
    """The full-precision weight."""
    if form.remainder is None:
        return decode(ops, form.weight, weight)
    coarse = weight << 16
    fixed = coarse + (remainder if form.master_bits == 32 else remainder << 8)
    # A negative remainder beside a weight that the user set to zero would borrow from the sign.
    return from_fixed(ops, form.weight, ops.where((fixed ^ coarse) < 0, coarse, fixed))


def encode_weight(ops: Arithmetic, form: Format, value: Array, draw: Array) -> tuple[Array, Array]:
    """The stored weight, and its remainder if the format keeps one."""
    if form.weight == "float32":
        return value, None
    fixed = _to_fixed(ops, form.weight, value)
    if form.master_bits == 16:
        return (fixed + draw) >> 16, None
    if form.master_bits == 32:
        return (fixed + 0x8000) >> 16, (fixed << 16) >> 16
    fixed = fixed + (draw >> 8)
    return (fixed + 0x8000) >> 16, (fixed << 16) >> 24
