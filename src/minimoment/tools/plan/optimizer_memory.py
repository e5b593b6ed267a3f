"""What each optimizer keeps between steps, and what it allocates inside one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

from minimoment.core.algorithms import NAMES
from minimoment.core.blocks import Blocks, blocks_for
from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.errors import InputError, nearest
from minimoment.kernels.formats import Format
from minimoment.kernels.table import sum_offsets
from minimoment.step.recipes import Recipe, parse_recipe
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.scratch import scratch_bytes
from minimoment.tools.plan.skeleton import Weight


class SteppedTensor(NamedTuple):
    """A tensor as an optimizer gets it: a weight, a shard of one, or a flat slice of many.

    Attributes:
        parts: For a flat slice, the elements that it holds of each weight.
    """

    shape: tuple[int, ...]
    dtype: str
    weights: tuple[Weight, ...]
    parts: tuple[int, ...] = ()

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def size(self) -> int:
        return self.numel * ITEM_BYTES[self.dtype]


class OptimizerMemory:
    """The bytes that an optimizer needs, as the sizes of the blocks that it allocates."""

    #: The state that all tensors share.
    table_bytes = 0

    def state(self, held: SteppedTensor) -> list[int]:
        raise NotImplementedError

    def remainders(self, held: SteppedTensor) -> int:
        """What it keeps in the place of float32 master weights."""
        return 0

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        """The most that exists at once while one parameter group steps."""
        return []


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
        algorithm, factored = self.recipe.algorithm, self.recipe.factor_embeddings
        return [blocks_for(algorithm, w.role, factor_embeddings=factored) for w in held.weights]

    def state(self, held: SteppedTensor) -> list[int]:
        each = self._blocks(held)
        # The per-element state covers a flat slice whole, padding included, so it counts once.
        counts: Sequence[int] = [held.numel] + [0] * (len(each) - 1)
        if len({blocks.rule == "element" for blocks in each}) > 1:  # Only some have their own v.
            counts = held.parts
        return list(map(self._format(held).moment_bytes, each, counts))

    def remainders(self, held: SteppedTensor) -> int:
        return self._format(held).remainder_bytes(held.numel)

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        return [4 * sum_offsets([b.shared for held in group for b in self._blocks(held)])[-1]]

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

    def state(self, held: SteppedTensor) -> list[int]:
        moment = held.numel * (self.item_bytes or ITEM_BYTES[held.dtype])
        return [*[moment] * self.moments, self.counter_bytes]

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        sizes = [held.size for held in group]
        if self.roots == "loop":  # The last tensor's root lives until the next one's exists.
            rows = ([last, *[size] * self.loop_copies] for last, size in pairwise([0, *sizes]))
            return max(rows, key=sum, default=[])
        return sizes if self.roots == "foreach" else []


class EightBitMemory(OptimizerMemory):
    """bitsandbytes: a byte an element and a scale for 256 of them; float32 for small tensors."""

    def __init__(self, moments: int) -> None:
        self.moments, self.table_bytes = moments, moments * 256 * 4

    def state(self, held: SteppedTensor) -> list[int]:
        count = held.numel
        return self.moments * ([4 * count] if count < 4096 else [count, 4 * -(-count // 256)])


@dataclass(frozen=True)
class TorchaoMemory(OptimizerMemory):
    """torchao's AdamW: codes, a scale for each block and a table for each moment.

    A tensor that is small or no whole number of blocks keeps its dtype. The step is compiled.
    """

    bits: int
    block: int
    table: bool = True

    def state(self, held: SteppedTensor) -> list[int]:
        if held.numel < 4096 or held.numel % self.block:
            return [held.size] * 2
        codes, scales = held.numel * self.bits // 8, 4 * held.numel // self.block
        return [codes, scales, self.table * 4 * 2**self.bits] * 2


@dataclass(frozen=True)
class TorchMuon(OptimizerMemory):
    """`torch.optim.Muon` for the matrices in the layers, one at a time, and AdamW for the rest."""

    adamw: DenseMemory

    @staticmethod
    def _takes(held: SteppedTensor) -> bool:
        return held.weights[0].layer is not None and len(held.weights[0].role.shape) == 2

    def state(self, held: SteppedTensor) -> list[int]:
        return [held.size] if self._takes(held) else self.adamw.state(held)

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        def iteration(held: SteppedTensor) -> list[int]:
            """Nesterov's sum, and in bfloat16 two iterates and two squares of the shorter side."""
            role = held.weights[0].role
            return [held.size, *[2 * role.numel, 2 * min(role.shape) ** 2] * 2]

        rest = self.adamw.temporaries([held for held in group if not self._takes(held)])
        return max([rest, *map(iteration, filter(self._takes, group))], key=sum)


class Adafactor(OptimizerMemory):
    """transformers' Adafactor: float32 row and column means, and no momentum."""

    def state(self, held: SteppedTensor) -> list[int]:
        return [4 * prod(held.shape[:-2]) * sum(held.shape[-2:]) + 4]

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        # g², the last update or the new one, and float32 copies of a 16-bit weight and gradient.
        sizes = [(0, 0), *((4 * held.numel, 2 * (held.dtype != "float32")) for held in group)]
        rows = ([last, *[size] * (2 + copies)] for (last, _), (size, copies) in pairwise(sizes))
        return max(rows, key=sum)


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

    def state(self, held: SteppedTensor) -> list[int]:
        return [held.size, self._second_moments(held) * ITEM_BYTES[held.dtype]]

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        # The update and its negative, or the last tensor's update and this one's g².
        return 2 * [max(held.size for held in group)]


def _others(job: TrainingJob) -> dict[str, OptimizerMemory]:
    on_host = job.device == "cpu" or job.offload_optimizer != "none"
    roots, counter = ("loop", 4) if on_host else ("foreach", 0)
    half = job.bf16_optimizer_states
    adamw = DenseMemory(2, None, counter, roots)
    return {
        "adamw_torch": adamw,
        "adamw_torch_4bit": TorchaoMemory(4, 256),
        "adamw_torch_8bit": TorchaoMemory(8, 256),
        "adamw_torchao_fp8": TorchaoMemory(8, 256, table=False),
        "muon": TorchMuon(adamw),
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
