"""bfloat16, the upper half of a float32."""

from minimoment.kernels.codecs.base import HalfCodec
from minimoment.kernels.device_ops import Arithmetic, Array

_QUIET_NAN = 0x7FC00000


class BFloat16(HalfCodec):
    dtype = "bfloat16"
    moments = "bf16"

    def decode(self, ops: Arithmetic, stored: Array) -> Array:
        return ops.from_bits(stored << 16)

    def encode(self, ops: Arithmetic, value: Array, random_bits: Array) -> Array:
        # The NaN of NVIDIA's arithmetic is 0x7FFFFFFF. Adding to it would carry into the sign.
        return (ops.minimum(ops.bits(value), _QUIET_NAN) + random_bits) >> 16

    def encode_weight(self, ops: Arithmetic, value: Array, random_bits: Array) -> Array:
        """Unlike `encode`, this also keeps a NaN with all bits set, which a weight may hold."""
        return (ops.bits(value) + ops.where(value != value, 0, random_bits)) >> 16

    def to_fixed(self, ops: Arithmetic, value: Array) -> Array:
        # A NaN with a full mantissa would carry into the sign when it is rounded.
        return ops.where(value != value, _QUIET_NAN, ops.bits(value))

    def from_fixed(self, ops: Arithmetic, fixed: Array) -> Array:
        return ops.from_bits(fixed)
