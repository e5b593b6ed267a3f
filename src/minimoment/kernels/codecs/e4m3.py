"""The 8-bit float with four bits of exponent and three of mantissa. It saturates at 448."""

from minimoment.kernels.codecs.base import Codec, to_places
from minimoment.kernels.device_ops import SIGN, Arithmetic, Array

#: The smallest normal number's exponent and the largest number, both after the `gain`. With that,
#: the bias that `to_places` subtracts lies in the four bits that are shifted out.
_NORMAL, _LARGEST = 1, 448.0 * 128


class E4M3(Codec):
    dtype, moments, relative, unit, gain = "uint8", "fp8", True, 256.0, 128.0

    def decode(self, ops: Arithmetic, stored: Array) -> Array:
        """With a zero before its exponent, a code is the float16 of 1/256 of its value."""
        return ops.half((stored << 7) & ~0x4000)

    def encode(self, ops: Arithmetic, value: Array, draw: Array) -> Array:
        """A NaN gives some finite code. No gradient can bring one."""
        places = to_places(ops, ops.minimum(abs(value), _LARGEST), _NORMAL)
        return (((places << 4) + (draw << 8)) | (ops.bits(value) & SIGN)) >> 24
