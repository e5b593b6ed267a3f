"""What a codec must say, and the codecs that are known."""

from typing import Any, ClassVar

from minimoment.core.dtypes import ITEM_BYTES, WEIGHT_DTYPES
from minimoment.kernels.device_ops import Arithmetic, Array

#: By the value of `moments=`, widest first.
MOMENTS: dict[str, "Codec"] = {}
#: By dtype, for weights, gradients and a per-element v.
FLOATS: dict[str, Any] = {}


class Codec:
    """How one buffer stores float32 values.

    Attributes:
        dtype: The buffer's. A saved state is known by it, so no two `moments` may share one.
        moments: The value of `moments=` that stores the momentum like this, if any.
        variance: The dtype of a per-element v beside such a momentum.
        relative: The momentum is stored in units of the root of v, and so needs no scales.
        unit: What a relative codec's `decode` has yet to be multiplied by, which costs nothing.
        gain: What the value that its `encode` takes has been multiplied by, likewise.
    """

    dtype: ClassVar[str]
    moments: ClassVar[str | None] = None
    variance: ClassVar[str] = "bfloat16"
    relative: ClassVar[bool] = False
    unit: ClassVar[float] = 1.0
    gain: ClassVar[float] = 1.0

    def __init_subclass__(cls) -> None:
        if getattr(cls, "dtype", None) in WEIGHT_DTYPES:
            FLOATS.setdefault(cls.dtype, cls())
        if cls.moments:
            others = [codec for name, codec in MOMENTS.items() if name != cls.moments]
            if any(codec.dtype == cls.dtype for codec in others):
                raise TypeError(f"Another format of moments is stored as {cls.dtype} already.")
            MOMENTS.clear()
            for codec in sorted([*others, cls()], key=lambda codec: -codec.bytes):
                MOMENTS[str(codec.moments)] = codec

    @property
    def bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    def decode(self, ops: Arithmetic, stored: Array) -> Array:
        raise NotImplementedError

    def encode(self, ops: Arithmetic, value: Array, draw: Array) -> Array:
        raise NotImplementedError


class HalfCodec(Codec):
    """A 16-bit float, which a weight with a remainder may be.

    Its fixed-point form is its code, followed by 16 bits of fractions of its last place.
    """

    def to_fixed(self, ops: Arithmetic, value: Array) -> Array:
        raise NotImplementedError

    def from_fixed(self, ops: Arithmetic, fixed: Array) -> Array:
        raise NotImplementedError

    def encode_weight(self, ops: Arithmetic, value: Array, draw: Array) -> Array:
        """For a weight without a remainder. A NaN stays one."""
        return (self.to_fixed(ops, value) + draw) >> 16


def to_places(ops: Arithmetic, magnitude: Array, exponent: int) -> Array:
    """A magnitude's code where the smallest normal number is 2 ** exponent, with 23 mantissa bits.

    Adding the smallest normal number lines a subnormal up with the mantissa. A normal number is
    doubled instead, which raises its exponent by the same one that is then subtracted.
    """
    return ops.bits(magnitude + ops.maximum(magnitude, 2.0**exponent)) - (127 + exponent << 23)
