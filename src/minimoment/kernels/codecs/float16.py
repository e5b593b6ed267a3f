"""float16, for weights and gradients. It is not offered for m or v, which would underflow."""

from minimoment.kernels.codecs.base import HalfCodec, narrow_float_code
from minimoment.kernels.device_ops import MAGNITUDE, SIGN, Arithmetic, Array

#: The exponent of the smallest normal number.
_MIN_EXPONENT = -14
#: Infinity and a NaN as the bits of a float16.
_INFINITY, _NAN = 0x7C00, 0x7E00
#: 65536.0 and infinity as the bits of a float32.
_OVERFLOW_BITS, _INFINITY_BITS = 0x47800000, 0x7F800000


class Float16(HalfCodec):
    dtype = "float16"

    def decode(self, ops: Arithmetic, stored: Array) -> Array:
        return ops.half(stored)

    def to_fixed(self, ops: Arithmetic, value: Array) -> Array:
        bits = ops.bits(value)
        magnitude = ops.from_bits(ops.minimum(bits & MAGNITUDE, _OVERFLOW_BITS))
        fixed = narrow_float_code(ops, magnitude, _MIN_EXPONENT) << 3
        return ops.where(value != value, _NAN << 16, fixed | (bits & SIGN))

    def from_fixed(self, ops: Arithmetic, fixed: Array) -> Array:
        code = (fixed & MAGNITUDE) >> 3
        # This undoes `narrow_float_code`, which doubles a normal value and offsets a subnormal one.
        shifted = ops.from_bits(code + ((127 + _MIN_EXPONENT) << 23))
        finite = ops.bits(ops.minimum(shifted * 0.5, shifted - 2.0**_MIN_EXPONENT))
        magnitude = ops.where(code >= (_INFINITY << 13), code | _INFINITY_BITS, finite)
        return ops.from_bits(magnitude | (fixed & SIGN))
