"""The 8-bit float with four bits of exponent and three of mantissa. It saturates at 448."""

from minimoment.kernels.arrays import MAGNITUDE, SIGN, Arithmetic, Array
from minimoment.kernels.codecs.base import Codec, to_places

#: The exponent of the smallest normal number, and 448.0 as the bits of a float32.
_NORMAL, _LARGEST_BITS = -6, 0x43E00000


class E4M3(Codec):
    dtype, moments, relative, unit = "uint8", "fp8", True, 256.0

    def decode(self, ops: Arithmetic, stored: Array) -> Array:
        """With a zero before its exponent, a code is the float16 of 1/256 of its value."""
        return ops.half((stored << 7) & ~0x4000)

    def encode(self, ops: Arithmetic, value: Array, draw: Array) -> Array:
        bits = ops.bits(value)
        places = to_places(ops, ops.real(ops.minimum(bits & MAGNITUDE, _LARGEST_BITS)), _NORMAL)
        return (((places << 4) + (draw << 8)) | (bits & SIGN)) >> 24
