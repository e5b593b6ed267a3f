"""The base classes of the codecs, and the two registries that they add themselves to."""

from typing import Any, ClassVar

from minimoment.core.dtypes import ITEM_BYTES, WEIGHT_DTYPES
from minimoment.kernels.device_ops import Arithmetic, Array

#: The codecs of m, by the value of `moments=`, widest first.
MOMENTS: dict[str, "Codec"] = {}
#: The codecs of weights, gradients and a per-element v, by dtype.
FLOATS: dict[str, Any] = {}


class Codec:
    """Converts float32 values to and from the words of one buffer.

    Attributes:
        dtype: The buffer's dtype. A checkpoint's format is recognized by the dtype of its m, so no
            two values of `moments` may share one.
        moments: The value of `moments=` that stores m with this codec, if there is one.
        v_dtype: The dtype of a per-element v when m has this codec.
        relative: Whether m is stored divided by the root of v, and so needs no scale factors.
        decode_scale: The caller must multiply the result of a relative codec's `decode` by this.
        encode_scale: The caller must multiply the argument of its `encode` by this. Both factors
            are left to the caller, which merges them into scalars at no cost for each element.
    """

    dtype: ClassVar[str]
    moments: ClassVar[str | None] = None
    v_dtype: ClassVar[str] = "bfloat16"
    relative: ClassVar[bool] = False
    decode_scale: ClassVar[float] = 1.0
    encode_scale: ClassVar[float] = 1.0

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
        """The float32 value of a stored word."""
        raise NotImplementedError

    def encode(self, ops: Arithmetic, value: Array, random_bits: Array) -> Array:
        """The word that stores `value`, rounded stochastically."""
        raise NotImplementedError


class HalfCodec(Codec):
    """The codec of a 16-bit float. Only a weight of such a type can have a remainder.

    `to_fixed` and `from_fixed` convert a float32 to and from a fixed-point int32. Its upper half is
    the 16-bit float's word, and its lower half counts 2 ** -16 of that float's last place.
    """

    def to_fixed(self, ops: Arithmetic, value: Array) -> Array:
        raise NotImplementedError

    def from_fixed(self, ops: Arithmetic, fixed: Array) -> Array:
        raise NotImplementedError

    def encode_weight(self, ops: Arithmetic, value: Array, random_bits: Array) -> Array:
        """Round a weight that has no remainder. A NaN stays a NaN."""
        return (self.to_fixed(ops, value) + random_bits) >> 16


def narrow_float_code(ops: Arithmetic, magnitude: Array, min_exponent: int) -> Array:
    """The exponent and mantissa bits of a non-negative value in a float type of smaller range.

    The type's smallest normal number is 2 ** min_exponent. All 23 mantissa bits are kept, for the
    caller to round.

    Adding the smallest normal number lines a subnormal value up with the mantissa. A normal value
    is doubled instead. Either way the exponent is one too high, and the subtraction corrects that.
    """
    return ops.bits(magnitude + ops.maximum(magnitude, 2.0**min_exponent)) - (
        (127 + min_exponent) << 23
    )
