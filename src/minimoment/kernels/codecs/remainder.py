"""The part of a 16-bit weight that lies below its last place."""

from typing import NamedTuple

from minimoment.kernels.device_ops import Array


class Remainder(NamedTuple):
    """A signed count of 2 ** -bits of the last place of the nearest 16-bit weight.

    It takes `width` bits of a buffer of `dtype`, and is the upper part of them.
    """

    bits: int
    width: int
    dtype: str

    @property
    def word(self) -> str:
        """The type of one element. Two "int4" share a byte, the first in its lower half."""
        return f"int{self.width}"

    def decode(self, stored: Array) -> Array:
        """In 2 ** -16 of that place, as the fixed-point form of `HalfCodec` counts."""
        return stored << 16 - self.width if self.width < 16 else stored

    def encode(self, fixed: Array, draw: Array) -> tuple[Array, Array]:
        """The weight and the remainder for a weight in fixed-point form."""
        if self.bits < 16:
            fixed = fixed + (draw >> self.bits)
        count, padding = (fixed << 16) >> 32 - self.bits, self.width - self.bits
        return (fixed + 0x8000) >> 16, count << padding if padding else count


#: By the value of `master_bits=`. With none, the weight itself rounds stochastically.
REMAINDERS = {
    32: Remainder(16, 16, "int16"),
    24: Remainder(8, 8, "int8"),
    20: Remainder(4, 8, "int8"),
    16: None,
}
#: What takes their place in a tensor whose rows and shards never split a pair of elements.
PACKED = {20: Remainder(4, 4, "uint8")}
