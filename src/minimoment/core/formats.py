"""How the per-element state is stored, and what that costs."""

from dataclasses import dataclass

from minimoment.core.blocks import Blocks
from minimoment.core.errors import check_choice

MOMENTS = ("fp32", "bf16", "fp8")
MASTER_BITS = (32, 24, 16)
BACKENDS = ("auto", "numba", "triton", "portable")
WEIGHT_DTYPES = ("float32", "bfloat16", "float16")
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int16": 2, "int8": 1, "uint8": 1}

#: Every tensor also keeps an int64 step count and its last bias correction in fp32.
COUNTER_BYTES = 12


@dataclass(frozen=True)
class Format:
    """The storage of one tensor. Dtypes are spelt as torch, Paddle and NumPy spell them."""

    weight: str = "float32"
    moments: str = "bf16"
    master_bits: int = 32

    def __post_init__(self) -> None:
        check_choice("dtype", self.weight, WEIGHT_DTYPES)
        check_choice("moments", self.moments, MOMENTS)
        check_choice("master_bits", self.master_bits, MASTER_BITS)

    @property
    def momentum(self) -> str:
        return {"fp32": "float32", "bf16": "bfloat16", "fp8": "uint8"}[self.moments]

    @property
    def variance(self) -> str:
        """The dtype of a per-element v."""
        return "float32" if self.moments == "fp32" else "bfloat16"

    @property
    def remainder(self) -> str | None:
        """The dtype of the part of a weight that lies below its last place, if it is kept."""
        if self.weight == "float32":
            return None
        return {32: "int16", 24: "int8", 16: None}[self.master_bits]

    def moment_bytes(self, blocks: Blocks, held: int) -> int:
        """The bytes of m, v and the counters on a rank that holds `held` of the elements."""
        each = ITEM_BYTES[self.momentum]
        if blocks.rule == "element":
            each += ITEM_BYTES[self.variance]
        return held * each + 4 * blocks.shared + COUNTER_BYTES

    def remainder_bytes(self, held: int) -> int:
        return held * ITEM_BYTES[self.remainder] if self.remainder else 0

    def state_bytes(self, blocks: Blocks, held: int) -> int:
        """All the optimizer's state for one tensor, on a rank that holds `held` elements."""
        return self.moment_bytes(blocks, held) + self.remainder_bytes(held)
