"""float32, which is stored as it is."""

from minimoment.kernels.arrays import Arithmetic, Array
from minimoment.kernels.codecs.base import Codec


class Float32(Codec):
    dtype, moments, variance = "float32", "fp32", "float32"

    def decode(self, ops: Arithmetic, stored: Array) -> Array:
        return stored

    def encode(self, ops: Arithmetic, value: Array, draw: Array) -> Array:
        return value
