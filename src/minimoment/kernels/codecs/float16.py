"""float16, for weights and gradients. A moment would underflow in it."""

from minimoment.kernels.codecs.base import HalfCodec, to_places
from minimoment.kernels.device_ops import MAGNITUDE, SIGN, Arithmetic, Array

#: The exponent of the smallest normal number, and the codes of infinity and of a NaN.
_NORMAL, _INFINITY, _NAN = -14, 0x7C00, 0x7E00
#: 65536.0 and infinity as the bits of a float32.
_OVERFLOW_BITS, _INFINITY_BITS = 0x47800000, 0x7F800000


class Float16(HalfCodec):
    dtype = "float16"

    def decode(self, ops: Arithmetic, stored: Array) -> Array:
        return ops.half(stored)

    def to_fixed(self, ops: Arithmetic, value: Array) -> Array:
        bits = ops.bits(value)
        magnitude = ops.real(ops.minimum(bits & MAGNITUDE, _OVERFLOW_BITS))
        fixed = to_places(ops, magnitude, _NORMAL) << 3
        return ops.where(value != value, _NAN << 16, fixed | (bits & SIGN))

    def from_fixed(self, ops: Arithmetic, fixed: Array) -> Array:
        places = (fixed & MAGNITUDE) >> 3
        lifted = ops.real(places + (127 + _NORMAL << 23))
        finite = ops.bits(ops.minimum(lifted * 0.5, lifted - 2.0**_NORMAL))
        magnitude = ops.where(places >= _INFINITY << 13, places | _INFINITY_BITS, finite)
        return ops.real(magnitude | (fixed & SIGN))
