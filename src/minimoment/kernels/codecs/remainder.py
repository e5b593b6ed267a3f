"""The part of a 16-bit weight that lies below its last place."""

from typing import NamedTuple

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.kernels.arrays import Array


class Remainder(NamedTuple):
    """A signed count of 2 ** -bits of the last place of the nearest 16-bit weight."""

    bits: int
    dtype: str

    @property
    def bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    def decode(self, stored: Array) -> Array:
        """In 2 ** -16 of that place, as the fixed-point form of `HalfCodec` counts."""
        return stored << 16 - self.bits if self.bits < 16 else stored

    def encode(self, fixed: Array, draw: Array) -> tuple[Array, Array]:
        """The weight and the remainder for a weight in fixed-point form."""
        if self.bits < 16:
            fixed = fixed + (draw >> self.bits)
        return (fixed + 0x8000) >> 16, (fixed << 16) >> 32 - self.bits


#: By the value of `master_bits=`. With none, the weight itself rounds stochastically.
REMAINDERS = {32: Remainder(16, "int16"), 24: Remainder(8, "int8"), 16: None}
