"""bfloat16, the upper half of a float32."""

from minimoment.kernels.arrays import Arithmetic, Array
from minimoment.kernels.codecs.base import HalfCodec

_QUIET_NAN = 0x7FC00000


class BFloat16(HalfCodec):
    dtype, moments = "bfloat16", "bf16"

    def decode(self, ops: Arithmetic, stored: Array) -> Array:
        return ops.real(stored << 16)

    def encode(self, ops: Arithmetic, value: Array, draw: Array) -> Array:
        # NVIDIA's NaN has a full mantissa, and would carry into the sign.
        return (ops.bits(value) + ops.where(value != value, 0, draw)) >> 16

    encode_weight = encode

    def to_fixed(self, ops: Arithmetic, value: Array) -> Array:
        # A NaN with a full mantissa would carry into the sign when it is rounded.
        return ops.where(value != value, _QUIET_NAN, ops.bits(value))

    def from_fixed(self, ops: Arithmetic, fixed: Array) -> Array:
        return ops.real(fixed)
