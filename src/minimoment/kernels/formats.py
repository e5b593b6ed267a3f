"""`Format`: which codec each buffer of one tensor has, and how many bytes its state takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from minimoment.core.blocks import Blocks
from minimoment.core.dtypes import WEIGHT_DTYPES, dtype_name
from minimoment.core.errors import check_choice
from minimoment.kernels.codecs.base import FLOATS, MOMENTS, Codec
from minimoment.kernels.codecs.remainder import PACKED, REMAINDERS, Remainder
from minimoment.kernels.device_ops import Arithmetic, Array

#: Every tensor also keeps an int64 step count and the three fp32 of `Entry.history`.
COUNTER_BYTES = 20
#: A relative momentum is stored as m / (root + UNIT_FLOOR). The floor prevents a division by zero.
UNIT_FLOOR = 2.0**-64


def moments_of(dtype: Any) -> str | None:
    """The value of `moments=` that stores m in this dtype, or None if there is none."""
    for moments, codec in MOMENTS.items():
        if codec.dtype == dtype_name(dtype):
            return moments
    return None


def master_bits_of(dtype: Any) -> int | None:
    """The first value of `master_bits=` that stores the remainder in this dtype, or None."""
    for master_bits, codec in [*REMAINDERS.items(), *PACKED.items()]:
        if codec and codec.dtype == dtype_name(dtype):
            return master_bits
    return None


@dataclass(frozen=True)
class Format:
    """How one tensor is stored: the dtype of its weight, and the optimizer's storage options.

    Attributes:
        packed: Whether one byte holds the remainders of two elements. `for_shape` decides this.
    """

    weight: str = "float32"
    moments: str = "bf16"
    master_bits: int = 32
    has_momentum: bool = True
    packed: bool = False

    def __post_init__(self) -> None:
        check_choice("dtype", self.weight, WEIGHT_DTYPES)
        check_choice("moments", self.moments, MOMENTS)
        check_choice("master_bits", self.master_bits, REMAINDERS)

    @property
    def m_codec(self) -> Codec | None:
        """The codec of m, or None if no momentum is kept."""
        return MOMENTS[self.moments] if self.has_momentum else None

    @property
    def relative(self) -> bool:
        """Whether m is stored relative to the root of v. Decoding it needs the previous root."""
        return self.has_momentum and MOMENTS[self.moments].relative

    @property
    def v_codec(self) -> Codec:
        """The codec of a per-element v."""
        return FLOATS[MOMENTS[self.moments].v_dtype]

    @property
    def remainder(self) -> Remainder | None:
        """The codec of the remainder, or None if none is kept."""
        if self.weight == "float32":
            return None
        return (PACKED if self.packed else REMAINDERS)[self.master_bits]

    def for_shape(self, shape: Sequence[int]) -> "Format":
        """This format, packed if possible, for a tensor whose last dimension is not sharded.

        A vector is never packed, so that its state has the same form under every sharding.
        """
        rows_hold_pairs = len(shape) > 1 and shape[-1] % 2 == 0
        has_packed_codec = self.weight != "float32" and self.master_bits in PACKED
        return replace(self, packed=rows_hold_pairs and has_packed_codec)

    def moment_bytes(self, blocks: Blocks, local_numel: int) -> int:
        """The bytes of m, v and the counters on a rank that holds `local_numel` elements."""
        bytes_per_element = self.m_codec.bytes if self.m_codec else 0
        if blocks.rule == "element":
            bytes_per_element += self.v_codec.bytes
        return local_numel * bytes_per_element + 4 * blocks.shared + COUNTER_BYTES

    def remainder_bytes(self, local_numel: int) -> int:
        return local_numel * self.remainder.width // 8 if self.remainder else 0

    def state_bytes(self, blocks: Blocks, local_numel: int) -> int:
        """The bytes of one tensor's whole state on a rank that holds `local_numel` elements."""
        return self.moment_bytes(blocks, local_numel) + self.remainder_bytes(local_numel)

    def decode_momentum(
        self, ops: Arithmetic, stored: Array, root: Array, times: Array, multiplier: Array = 1.0
    ) -> Array:
        """m * times, from m's stored word.

        Only a relative momentum needs `root * multiplier`, its sqrt(v_hat) when it was stored.
        """
        codec = MOMENTS[self.moments]
        if codec.relative:
            times = times * codec.decode_scale
            times = ops.multiply_add(root, multiplier * times, UNIT_FLOOR * times)
        return codec.decode(ops, stored) * times

    def momentum_for_codec(self, m: Array, root: Array) -> Array:
        """The value that m's codec encodes: m itself, or m relative to `root`."""
        if not self.relative:
            return m
        return m * (MOMENTS[self.moments].encode_scale / (root + UNIT_FLOOR))

    def decode_weight(self, ops: Arithmetic, weight: Array, remainder: Array) -> Array:
        """The full-precision weight, from the words of the weight and its remainder."""
        codec = FLOATS[self.weight]
        if self.remainder is None:
            return codec.decode(ops, weight)
        without_remainder = weight << 16
        fixed = without_remainder + self.remainder.decode(remainder)
        # If the user has set a weight to zero, a stale negative remainder borrows from the sign
        # bit and gives the bits of a NaN. The remainder is then ignored.
        as_float = ops.from_bits(fixed)
        return codec.from_fixed(ops, ops.where(as_float != as_float, without_remainder, fixed))

    def encode_weight(
        self, ops: Arithmetic, value: Array, random_bits: Array
    ) -> tuple[Array, Array]:
        """The words of the weight and of its remainder, which is None if none is kept."""
        if self.weight == "float32":
            return value, None
        codec = FLOATS[self.weight]
        if self.remainder is None:
            return codec.encode_weight(ops, value, random_bits), None
        return self.remainder.encode(codec.to_fixed(ops, value), random_bits)
