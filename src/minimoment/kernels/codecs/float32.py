"""float32, which is stored as it is."""

from minimoment.kernels.codecs.base import Codec
from minimoment.kernels.device_ops import Arithmetic, Array


class Float32(Codec):
    dtype = "float32"
    moments = "fp32"
    v_dtype = "float32"

    def decode(self, ops: Arithmetic, stored: Array) -> Array:
        return stored

    def encode(self, ops: Arithmetic, value: Array, random_bits: Array) -> Array:
        return value
