"""What each optimizer keeps between steps, and what it allocates inside one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

from minimoment.core.blocks import Blocks, blocks_for
from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.errors import InputError, nearest
from minimoment.core.optimizers import NAMES
from minimoment.kernels.formats import Format
from minimoment.kernels.table import sum_offsets
from minimoment.planner.job import TrainingJob
from minimoment.planner.scratch import scratch_bytes
from minimoment.planner.skeleton import Weight
from minimoment.step.recipes import Recipe, parse_recipe


class SteppedTensor(NamedTuple):
    """A tensor as an optimizer gets it: a weight, a shard of one, or a flat slice of many."""

    shape: tuple[int, ...]
    dtype: str
    weights: tuple[Weight, ...]

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def size(self) -> int:
        return self.numel * ITEM_BYTES[self.dtype]


class OptimizerMemory:
    """The bytes that an optimizer needs. The methods take the tensors of one parameter group."""

    #: The state that all tensors share.
    table_bytes = 0

    def state(self, group: Sequence[SteppedTensor]) -> int:
        raise NotImplementedError

    def remainders(self, group: Sequence[SteppedTensor]) -> int:
        """What it keeps in the place of float32 master weights."""
        return 0

    def temporaries(self, group: Sequence[SteppedTensor]) -> int:
        return 0


@dataclass(frozen=True)
class MinimomentMemory(OptimizerMemory):
    """Ours.

    Attributes:
        whole_tensors: Whether a rank's share stands for whole weights, as Paddle deals them out.
    """

    recipe: Recipe
    whole_tensors: bool = False

    def _format(self, held: SteppedTensor) -> Format:
        shape = held.weights[0].role.shape if self.whole_tensors else held.shape
        return self.recipe.format_of(held.dtype).for_shape(shape)

    def _blocks(self, held: SteppedTensor) -> list[Blocks]:
        return [blocks_for(self.recipe.algorithm, weight.role) for weight in held.weights]

    def state(self, group: Sequence[SteppedTensor]) -> int:
        # The per-element state covers a flat slice whole, padding included, so it counts once.
        return sum(
            self._format(held).moment_bytes(blocks, 0 if index else held.numel)
            for held in group
            for index, blocks in enumerate(self._blocks(held))
        )

    def remainders(self, group: Sequence[SteppedTensor]) -> int:
        return sum(self._format(held).remainder_bytes(held.numel) for held in group)

    def temporaries(self, group: Sequence[SteppedTensor]) -> int:
        return 4 * sum_offsets([b.shared for held in group for b in self._blocks(held)])[-1]

    def scratch(self, group: Sequence[SteppedTensor]) -> int:
        """What a GPU's kernels keep for tensors that are each a weight, or a shard of one."""
        return sum(
            scratch_bytes(self._blocks(held)[0], held.numel, self._format(held).relative)
            for held in group
        )


@dataclass(frozen=True)
class DenseMemory(OptimizerMemory):
    """An optimizer whose moments have the shape of the tensor.

    Attributes:
        item_bytes: Of a moment. None is that of the tensor.
        counter_bytes: Of each tensor's step count, if that lies on the device.
        roots: How the root of v is taken: "fused", "foreach" for a whole group at once, or "loop".
    """

    moments: int
    item_bytes: int | None = None
    counter_bytes: int = 0
    roots: str = "fused"
    loop_copies: int = 2

    def state(self, group: Sequence[SteppedTensor]) -> int:
        return sum(
            self.moments * held.numel * (self.item_bytes or ITEM_BYTES[held.dtype])
            + self.counter_bytes
            for held in group
        )

    def temporaries(self, group: Sequence[SteppedTensor]) -> int:
        sizes = [held.size for held in group]
        if self.roots == "loop":  # The last tensor's root lives until the next one's exists.
            return max(last + self.loop_copies * size for last, size in pairwise([0, *sizes]))
        return sum(sizes) if self.roots == "foreach" else 0


class EightBitMemory(OptimizerMemory):
    """bitsandbytes: a byte an element and a scale for 256 of them; float32 for small tensors."""

    def __init__(self, moments: int) -> None:
        self.moments, self.table_bytes = moments, moments * 256 * 4

    def state(self, group: Sequence[SteppedTensor]) -> int:
        counts = [held.numel for held in group]
        return self.moments * sum(4 * n if n < 4096 else n + 4 * -(-n // 256) for n in counts)


class Adafactor(OptimizerMemory):
    """transformers' Adafactor: float32 row and column means, and no momentum."""

    def state(self, group: Sequence[SteppedTensor]) -> int:
        return sum(4 * prod(held.shape[:-2]) * sum(held.shape[-2:]) + 4 for held in group)

    def temporaries(self, group: Sequence[SteppedTensor]) -> int:
        # g², the last update or the new one, and float32 copies of a 16-bit weight and gradient.
        sizes = [(0, 0), *((4 * held.numel, 2 * (held.dtype != "float32")) for held in group)]
        return max(last + (2 + copies) * size for (last, _), (size, copies) in pairwise(sizes))


class AdamMiniPackage(OptimizerMemory):
    """The adam-mini package, which chooses blocks by name and works with whole-tensor operators."""

    _HEADS = ("k_proj", "q_proj", "wq", "wk", "query", "key")
    _ROWS = (
        *("embed", "embd", "wte", "lm_head", "output", "final_layer", "v_proj", "wv", "value"),
        *("o_proj", "wo", "attn.proj", "feed_forward", "linear", "mlp"),
    )

    def _second_moments(self, held: SteppedTensor) -> int:
        weight = held.weights[0]
        name, role = weight.name.lower(), weight.role
        if len(held.weights) > 1:
            return 1
        if "bias" in name:
            return held.numel
        if any(part in name for part in self._HEADS):
            return max(held.shape[0] // (role.head or held.shape[0]), 1)
        return held.shape[0] if any(part in name for part in self._ROWS) else 1

    def state(self, group: Sequence[SteppedTensor]) -> int:
        return sum(h.size + self._second_moments(h) * ITEM_BYTES[h.dtype] for h in group)

    def temporaries(self, group: Sequence[SteppedTensor]) -> int:
        # The update and its negative, or the last tensor's update and this one's g².
        return 2 * max(held.size for held in group)


def _others(job: TrainingJob) -> dict[str, OptimizerMemory]:
    on_host = job.device == "cpu" or job.offload_optimizer != "none"
    roots, counter = ("loop", 4) if on_host else ("foreach", 0)
    half = job.bf16_optimizer_states
    return {
        "adamw_torch": DenseMemory(2, None, counter, roots),
        "adamw_torch_fused": DenseMemory(2, None, 4),
        "sgd": DenseMemory(0),
        "adagrad": DenseMemory(1, None, counter, roots, loop_copies=1),
        "rmsprop": DenseMemory(1, None, counter, roots, loop_copies=1),
        "adafactor": Adafactor(),
        **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit"), EightBitMemory(2)),
        **dict.fromkeys(("lion_8bit", "paged_lion_8bit", "rmsprop_bnb_8bit"), EightBitMemory(1)),
        **dict.fromkeys(("paged_adamw_32bit", "paddle_adamw"), DenseMemory(2, 4)),
        **dict.fromkeys(
            ("lion_32bit", "paged_lion_32bit", "rmsprop_bnb", "rmsprop_bnb_32bit"),
            DenseMemory(1, 4),
        ),
        **dict.fromkeys(("deepspeed_adam", "deepspeed_lamb"), DenseMemory(2, 2 if half else 4)),
        **dict.fromkeys(("deepspeed_lion", "deepspeed_adagrad"), DenseMemory(1, 4)),
        "adam_mini_package": AdamMiniPackage(),
    }


def optimizer_of(job: TrainingJob) -> OptimizerMemory:
    if job.optim in NAMES:
        return MinimomentMemory(parse_recipe(job.optim, job.optim_args), job.paddle)
    others = _others(job)
    if job.optim not in others:
        raise InputError(
            f"A plan cannot count the optimizer {job.optim!r}. Give --optim another. "
            f"{nearest(job.optim, [*NAMES, *others])}"
        )
    return others[job.optim]
