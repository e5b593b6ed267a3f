"""The memory of each optimizer: its state, and the temporaries that it allocates in a step.

The engines call `optimizer_memory_for`, and ask the result about the tensors that they step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from typing import NamedTuple

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.blocks import Blocks, blocks_for
from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.errors import InputError, choices_hint
from minimoment.core.integers import ceil_div
from minimoment.kernels.formats import Format
from minimoment.kernels.table import sum_offsets
from minimoment.step.recipes import Recipe, parse_recipe
from minimoment.tools.plan.job import TrainingJob
from minimoment.tools.plan.kernel_scratch import scratch_bytes
from minimoment.tools.plan.tracing.meta_model import Weight


class SteppedTensor(NamedTuple):
    """A tensor as an optimizer gets it: a weight, a shard of one, or a flat slice of many.

    Attributes:
        weights: The model's weights that the tensor covers.
        numels: For a flat slice, how many elements of each weight it holds.
    """

    shape: tuple[int, ...]
    dtype: str
    weights: tuple[Weight, ...]
    numels: tuple[int, ...] = ()

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEM_BYTES[self.dtype]


class OptimizerMemory:
    """The bytes that an optimizer needs. A list has one size for each separate allocation."""

    #: State that belongs to no one tensor, such as a quantisation table.
    shared_state_bytes = 0

    def state(self, tensor: SteppedTensor) -> list[int]:
        """The state that the optimizer keeps for one tensor."""
        raise NotImplementedError

    def remainders(self, tensor: SteppedTensor) -> int:
        """The extra bits that the optimizer keeps instead of a float32 master weight."""
        return 0

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        """The temporaries that are alive at the peak of one parameter group's step."""
        return []


@dataclass(frozen=True)
class MinimomentMemory(OptimizerMemory):
    """minimoment's optimizers. The sizes come from the code that lays out their real state.

    Attributes:
        whole_tensors: Whether a rank's share consists of whole weights, as under Paddle's sharding.
    """

    recipe: Recipe
    whole_tensors: bool = False

    def _format(self, tensor: SteppedTensor) -> Format:
        shape = tensor.weights[0].role.shape if self.whole_tensors else tensor.shape
        return self.recipe.format_of(tensor.dtype).for_shape(shape)

    def _blocks(self, tensor: SteppedTensor) -> list[Blocks]:
        algorithm, factored = self.recipe.algorithm, self.recipe.factor_embeddings
        return [blocks_for(algorithm, w.role, factor_embeddings=factored) for w in tensor.weights]

    def state(self, tensor: SteppedTensor) -> list[int]:
        all_blocks = self._blocks(tensor)
        is_per_element = [blocks.rule == "element" for blocks in all_blocks]
        numels: Sequence[int]
        if any(is_per_element) and not all(is_per_element):
            numels = tensor.numels  # Only some of the weights have a v for each element.
        else:
            # The per-element state covers a flat slice whole, padding included, so it counts once.
            numels = [tensor.numel] + [0] * (len(all_blocks) - 1)
        state_format = self._format(tensor)
        return [
            state_format.moment_bytes(blocks, numel)
            for blocks, numel in zip(all_blocks, numels, strict=False)
        ]

    def remainders(self, tensor: SteppedTensor) -> int:
        return self._format(tensor).remainder_bytes(tensor.numel)

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        """One float32 buffer, for the sums of g² of all tensors."""
        sum_counts = [blocks.shared for tensor in group for blocks in self._blocks(tensor)]
        return [4 * sum_offsets(sum_counts)[-1]]

    def kernel_scratch(self, group: Sequence[SteppedTensor]) -> int:
        """The GPU kernels' scratch memory. Each tensor must be a weight, or a shard of one."""
        total = 0
        for tensor in group:
            blocks = self._blocks(tensor)[0]
            total += scratch_bytes(blocks, tensor.numel, relative=self._format(tensor).relative)
        return total


@dataclass(frozen=True)
class DenseMemory(OptimizerMemory):
    """An optimizer whose moments have the shape of the tensor.

    Attributes:
        moments: The number of such moments.
        item_bytes: The bytes of one element of a moment. None means the tensor's own dtype.
        counter_bytes: The bytes of each tensor's step count, if that is kept on the device.
        implementation: Decides the temporaries for sqrt(v). "fused" has none, "foreach" has them
            for a whole group at once, and "loop" for one tensor at a time.
        loop_copies: The temporaries of a tensor's size that one iteration of "loop" allocates.
    """

    moments: int
    item_bytes: int | None = None
    counter_bytes: int = 0
    implementation: str = "fused"
    loop_copies: int = 2

    def state(self, tensor: SteppedTensor) -> list[int]:
        moment = tensor.numel * (self.item_bytes or ITEM_BYTES[tensor.dtype])
        return [*[moment] * self.moments, self.counter_bytes]

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        sizes = [tensor.nbytes for tensor in group]
        if self.implementation == "foreach":
            return sizes
        if self.implementation == "loop":
            # The previous tensor's sqrt(v) stays alive until the next one's has been computed.
            iterations = [
                [previous] + [size] * self.loop_copies for previous, size in pairwise([0, *sizes])
            ]
            return max(iterations, key=sum, default=[])
        return []


class EightBitMemory(OptimizerMemory):
    """bitsandbytes: a byte an element and a scale for 256 of them; float32 for small tensors."""

    def __init__(self, moments: int) -> None:
        self.moments = moments
        self.shared_state_bytes = moments * 256 * 4  # a table of 256 float32 for each moment

    def state(self, tensor: SteppedTensor) -> list[int]:
        numel = tensor.numel
        if numel < 4096:
            return [4 * numel] * self.moments
        scales = 4 * ceil_div(numel, 256)
        return [numel, scales] * self.moments


@dataclass(frozen=True)
class TorchaoMemory(OptimizerMemory):
    """torchao's AdamW: codes, a scale for each block and a table for each moment.

    A tensor that is small, or not a whole number of blocks, has moments of its own dtype. The step
    is compiled, and is counted as having no temporaries.
    """

    bits: int
    block: int
    table: bool = True

    def state(self, tensor: SteppedTensor) -> list[int]:
        if tensor.numel < 4096 or tensor.numel % self.block:
            return [tensor.nbytes] * 2
        codes, scales = tensor.numel * self.bits // 8, 4 * tensor.numel // self.block
        table = 4 * 2**self.bits if self.table else 0
        return [codes, scales, table] * 2


@dataclass(frozen=True)
class TorchMuon(OptimizerMemory):
    """`torch.optim.Muon` for the matrices in the layers, one at a time, and AdamW for the rest."""

    adamw: DenseMemory

    @staticmethod
    def _uses_muon(tensor: SteppedTensor) -> bool:
        weight = tensor.weights[0]
        return weight.layer is not None and len(weight.role.shape) == 2

    def state(self, tensor: SteppedTensor) -> list[int]:
        return [tensor.nbytes] if self._uses_muon(tensor) else self.adamw.state(tensor)

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        adamw_tensors = [tensor for tensor in group if not self._uses_muon(tensor)]
        candidates = [self.adamw.temporaries(adamw_tensors)]
        for tensor in group:
            if self._uses_muon(tensor):
                # The Nesterov update, and two each of the bfloat16 iterate and its Gram matrix.
                role = tensor.weights[0].role
                iterate, gram = 2 * role.numel, 2 * min(role.shape) ** 2
                candidates.append([tensor.nbytes, iterate, gram, iterate, gram])
        return max(candidates, key=sum)


class Adafactor(OptimizerMemory):
    """transformers' Adafactor: float32 row and column means, and no momentum."""

    def state(self, tensor: SteppedTensor) -> list[int]:
        return [4 * prod(tensor.shape[:-2]) * sum(tensor.shape[-2:]) + 4]

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        iterations = []
        previous_update = 0
        for tensor in group:
            # g² and the update, and float32 copies of a 16-bit weight and its gradient.
            copies = 2 if tensor.dtype == "float32" else 4
            float32_size = 4 * tensor.numel
            iterations.append([previous_update] + [float32_size] * copies)
            previous_update = float32_size
        return max(iterations, key=sum)


class AdamMiniPackage(OptimizerMemory):
    """The adam-mini package, which chooses blocks by name and works with whole-tensor operators."""

    #: Parts of the names of the weights that have one v for each head, and one for each row.
    _HEADS = ("k_proj", "q_proj", "wq", "wk", "query", "key")
    _ROWS = (
        *("embed", "embd", "wte", "lm_head", "output", "final_layer", "v_proj", "wv", "value"),
        *("o_proj", "wo", "attn.proj", "feed_forward", "linear", "mlp"),
    )

    def _second_moments(self, tensor: SteppedTensor) -> int:
        weight = tensor.weights[0]
        name, role = weight.name.lower(), weight.role
        if len(tensor.weights) > 1:
            return 1
        if "bias" in name:
            return tensor.numel
        if any(part in name for part in self._HEADS):
            return max(tensor.shape[0] // (role.head or tensor.shape[0]), 1)
        return tensor.shape[0] if any(part in name for part in self._ROWS) else 1

    def state(self, tensor: SteppedTensor) -> list[int]:
        return [tensor.nbytes, self._second_moments(tensor) * ITEM_BYTES[tensor.dtype]]

    def temporaries(self, group: Sequence[SteppedTensor]) -> list[int]:
        # The update and its negative, or the previous tensor's update and this one's g².
        return 2 * [max(tensor.nbytes for tensor in group)]


def _other_optimizers(job: TrainingJob) -> dict[str, OptimizerMemory]:
    """The optimizers of other libraries, by their name for --optim."""
    if job.device == "cpu" or job.offload_optimizer != "none":
        torch_default = DenseMemory(moments=2, counter_bytes=4, implementation="loop")
    else:
        torch_default = DenseMemory(moments=2, implementation="foreach")
    torch_one_moment = replace(torch_default, moments=1, loop_copies=1)
    one_fp32_moment = DenseMemory(moments=1, item_bytes=4)
    two_fp32_moments = DenseMemory(moments=2, item_bytes=4)
    one_8bit_moment = EightBitMemory(moments=1)
    two_8bit_moments = EightBitMemory(moments=2)
    deepspeed_adam = DenseMemory(moments=2, item_bytes=2 if job.bf16_optimizer_states else 4)
    return {
        "adamw_torch": torch_default,
        "adamw_torch_4bit": TorchaoMemory(bits=4, block=256),
        "adamw_torch_8bit": TorchaoMemory(bits=8, block=256),
        "adamw_torchao_fp8": TorchaoMemory(bits=8, block=256, table=False),
        "muon": TorchMuon(adamw=torch_default),
        "adamw_torch_fused": DenseMemory(moments=2, counter_bytes=4),
        "sgd": DenseMemory(moments=0),
        "adagrad": torch_one_moment,
        "rmsprop": torch_one_moment,
        "adafactor": Adafactor(),
        "adamw_bnb_8bit": two_8bit_moments,
        "adamw_8bit": two_8bit_moments,
        "paged_adamw_8bit": two_8bit_moments,
        "lion_8bit": one_8bit_moment,
        "paged_lion_8bit": one_8bit_moment,
        "rmsprop_bnb_8bit": one_8bit_moment,
        "paged_adamw_32bit": two_fp32_moments,
        "paddle_adamw": two_fp32_moments,
        "lion_32bit": one_fp32_moment,
        "paged_lion_32bit": one_fp32_moment,
        "rmsprop_bnb": one_fp32_moment,
        "rmsprop_bnb_32bit": one_fp32_moment,
        "deepspeed_adam": deepspeed_adam,
        "deepspeed_lamb": deepspeed_adam,
        "deepspeed_lion": one_fp32_moment,
        "deepspeed_adagrad": one_fp32_moment,
        "adam_mini_package": AdamMiniPackage(),
    }


def optimizer_memory_for(job: TrainingJob) -> OptimizerMemory:
    if job.optim in OPTIM_NAMES:
        return MinimomentMemory(parse_recipe(job.optim, job.optim_args), whole_tensors=job.paddle)
    others = _other_optimizers(job)
    if job.optim not in others:
        raise InputError(
            f"A plan cannot count the optimizer {job.optim!r}. Choose another with --optim. "
            f"{choices_hint(job.optim, [*OPTIM_NAMES, *others])}"
        )
    return others[job.optim]
