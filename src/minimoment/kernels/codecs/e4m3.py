"""fp8 as e4m3: a float with four bits of exponent and three of mantissa. It saturates at 448."""

from minimoment.kernels.codecs.base import Codec, narrow_float_code
from minimoment.kernels.device_ops import SIGN, Arithmetic, Array

#: The exponent of the smallest normal number, and the largest number, after `encode_scale`. With
#: that scale, the bias that `narrow_float_code` subtracts lies in the four bits that `encode`
#: shifts out, so the subtraction compiles to nothing.
_MIN_EXPONENT = 1
_LARGEST = 448.0 * 128


class E4M3(Codec):
    dtype = "uint8"
    moments = "fp8"
    relative = True
    decode_scale = 256.0
    encode_scale = 128.0

    def decode(self, ops: Arithmetic, stored: Array) -> Array:
        """With a zero put before its exponent, an e4m3 is the float16 of 1/256 of its value."""
        return ops.half((stored << 7) & ~0x4000)

    def encode(self, ops: Arithmetic, value: Array, random_bits: Array) -> Array:
        """A NaN would become a finite word, but non-finite gradients are zeroed before this."""
        code = narrow_float_code(ops, ops.minimum(abs(value), _LARGEST), _MIN_EXPONENT)
        return (((code << 4) + (random_bits << 8)) | (ops.bits(value) & SIGN)) >> 24
