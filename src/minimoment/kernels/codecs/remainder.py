"""The codec of a remainder: the part of a full-precision weight that its 16-bit value lacks."""

from typing import NamedTuple

from minimoment.kernels.device_ops import Array


class Remainder(NamedTuple):
    """Stores the full weight minus the nearest 16-bit weight, as a signed integer.

    Attributes:
        bits: The precision. The integer counts 2 ** -bits of the 16-bit weight's last place.
        width: The bits of storage for one element. The integer is in the upper `bits` of them.
        dtype: The buffer's dtype.
    """

    bits: int
    width: int
    dtype: str

    @property
    def word_dtype(self) -> str:
        """The type of one element. Two "int4" share a byte, the first in its lower half."""
        return f"int{self.width}"

    def decode(self, stored: Array) -> Array:
        """The remainder in 2 ** -16 of the last place, the unit of `HalfCodec.to_fixed`."""
        if self.width == 16:
            return stored
        return stored << (16 - self.width)

    def encode(self, fixed: Array, random_bits: Array) -> tuple[Array, Array]:
        """Split a result of `HalfCodec.to_fixed` into the words of the weight and the remainder."""
        if self.bits < 16:
            fixed = fixed + (random_bits >> self.bits)
        remainder = (fixed << 16) >> (32 - self.bits)
        nearest_weight = (fixed + 0x8000) >> 16
        if self.width > self.bits:
            remainder = remainder << (self.width - self.bits)
        return nearest_weight, remainder


#: The codec for each value of `master_bits=`. With None, the weight itself rounds stochastically.
REMAINDERS = {
    32: Remainder(bits=16, width=16, dtype="int16"),
    24: Remainder(bits=8, width=8, dtype="int8"),
    20: Remainder(bits=4, width=8, dtype="int8"),
    16: None,
}
#: The codecs that store two elements in a byte, for tensors whose rows and shards split no pair.
PACKED = {20: Remainder(bits=4, width=4, dtype="uint8")}
