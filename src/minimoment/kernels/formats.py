"""The codecs of one tensor's buffers together, and what they cost."""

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
#: A relative momentum is in units of the root of v plus this, so that a unit is never zero.
UNIT_FLOOR = 2.0**-64


def moments_of(dtype: Any) -> str | None:
    """The `moments` whose momentum has this dtype."""
    return next((name for name, c in MOMENTS.items() if c.dtype == dtype_name(dtype)), None)


def master_bits_of(dtype: Any) -> int | None:
    """The `master_bits` whose remainder has this dtype."""
    known = [*REMAINDERS.items(), *PACKED.items()]
    return next((n for n, c in known if c and c.dtype == dtype_name(dtype)), None)


@dataclass(frozen=True)
class Format:
    """The storage of one tensor: the dtype of its weight, and the user's options.

    Attributes:
        packed: Whether a byte may hold the remainders of two elements. See `for_shape`.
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
    def momentum(self) -> Codec | None:
        return MOMENTS[self.moments] if self.has_momentum else None

    @property
    def relative(self) -> bool:
        """Whether a step needs the last step's roots too, to decode the momentum."""
        return self.has_momentum and MOMENTS[self.moments].relative

    @property
    def variance(self) -> Codec:
        """The codec of a per-element v."""
        return FLOATS[MOMENTS[self.moments].variance]

    @property
    def remainder(self) -> Remainder | None:
        if self.weight == "float32":
            return None
        return (PACKED if self.packed else REMAINDERS)[self.master_bits]

    def for_shape(self, shape: Sequence[int]) -> "Format":
        """The format of a tensor of this shape, which no shard cuts along its last dimension.

        A vector is never packed, so that its state has one form under every sharding.
        """
        pairs = len(shape) > 1 and shape[-1] % 2 == 0 and self.weight != "float32"
        return replace(self, packed=pairs and self.master_bits in PACKED)

    def moment_bytes(self, blocks: Blocks, held: int) -> int:
        """The bytes of m, v and the counters on a rank that holds `held` of the elements."""
        each = self.momentum.bytes if self.momentum else 0
        each += self.variance.bytes * (blocks.rule == "element")
        return held * each + 4 * blocks.shared + COUNTER_BYTES

    def remainder_bytes(self, held: int) -> int:
        return held * self.remainder.width // 8 if self.remainder else 0

    def state_bytes(self, blocks: Blocks, held: int) -> int:
        """All the optimizer's state for one tensor, on a rank that holds `held` elements."""
        return self.moment_bytes(blocks, held) + self.remainder_bytes(held)

    def decode_momentum(
        self, ops: Arithmetic, stored: Array, root: Array, factor: Array, gain: Array = 1.0
    ) -> Array:
        """The momentum times `factor`. When it was stored, v's corrected root was `root * gain`."""
        codec = MOMENTS[self.moments]
        if codec.relative:
            factor = factor * codec.unit
            factor = ops.multiply_add(root, gain * factor, UNIT_FLOOR * factor)
        return codec.decode(ops, stored) * factor

    def in_units(self, momentum: Array, root: Array) -> Array:
        """The momentum as its codec takes it."""
        if not self.relative:
            return momentum
        return momentum * (MOMENTS[self.moments].gain / (root + UNIT_FLOOR))

    def decode_weight(self, ops: Arithmetic, weight: Array, remainder: Array) -> Array:
        """The full-precision weight."""
        codec = FLOATS[self.weight]
        if self.remainder is None:
            return codec.decode(ops, weight)
        coarse = weight << 16
        fixed = coarse + self.remainder.decode(remainder)
        # A negative remainder beside a weight that the user set to zero borrows from the sign, and
        # leaves the bits of a NaN.
        as_float = ops.real(fixed)
        return codec.from_fixed(ops, ops.where(as_float != as_float, coarse, fixed))

    def encode_weight(self, ops: Arithmetic, value: Array, draw: Array) -> tuple[Array, Array]:
        """The stored weight, and its remainder if the format keeps one."""
        if self.weight == "float32":
            return value, None
        codec = FLOATS[self.weight]
        if self.remainder is None:
            return codec.encode_weight(ops, value, draw), None
        return self.remainder.encode(codec.to_fixed(ops, value), draw)
