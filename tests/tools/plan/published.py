"""Other people's GPU measurements, and the plan of each run.

Sources, in the order of the rows:
- Zhang et al., "Adam-mini", https://arxiv.org/abs/2406.16793, figure 1
- https://github.com/PaddlePaddle/PaddleNLP/issues/10413
- https://github.com/pytorch/torchtune, README, "Optimization flags"
- https://github.com/QwenLM/Qwen, README, "Profiling of Memory and Speed"
- https://github.com/pytorch/ao, README of the low-bit optimizers
- https://github.com/hiyouga/LLaMA-Factory/issues/7409
- https://github.com/deepspeedai/DeepSpeed/issues/1302
"""

from collections.abc import Callable
from typing import NamedTuple

from minimoment.tools.cards import find_card
from minimoment.tools.plan.allocator import peak_reserved, requests_of_two_steps
from minimoment.tools.plan.overhead import CUDA_CONTEXT_BYTES
from tests.tools.plan.cases import plan_of
from tests.tools.plan.known import known_model

GB, GIB, MIB = ("GB", 10**9), ("GiB", 2**30), ("MiB", 2**20)


def peak(plan):
    return plan.peak


def process(plan):
    """What nvidia-smi shows on a card with room to spare, where the allocator gives nothing back.

    It is the meter for the two sources that name none. Theirs cannot be a peak of tensors: Qwen's
    table has figures that fall as the length doubles, and the other's rise after several steps.
    """
    capacity = find_card("A100-80GB").memory
    return CUDA_CONTEXT_BYTES + peak_reserved(
        requests_of_two_steps(plan.timeline), capacity, expandable=False
    )


def state(plan):
    return plan.largest["optimizer_state"]


def between_steps(plan):
    return plan.between_steps


def backward(plan):
    return plan.phases["backward"]


class Row(NamedTuple):
    """A published figure. With `less`, it is the difference from the run with those flags too."""

    source: str
    label: str
    model: str
    flags: str
    figure: float
    unit: tuple[str, int] = GIB
    read: Callable = peak
    less: str = ""

    def plan(self, folder, more=""):
        return plan_of("--model", known_model(folder, self.model), self.flags, more)

    def planned(self, folder, read=None):
        """In the figure's unit, by its own meter or by `read`."""
        read = read or self.read
        other = read(self.plan(folder, self.less)) if self.less else 0
        return (read(self.plan(folder)) - other) / self.unit[1]


_PADDLE = (
    "--lora true --lora_rank 8 --fp16 true --fp16_opt_level O2 --recompute true --sharding stage1 "
    "--batch_size 1 --seq_len 2048"
)
_TUNE = "--dtype bfloat16 --batch_size 2 --seq_len 4096 --attn_implementation flash"
_TUNE_STEPS = [
    ("full, bf16, 2 x 4096 tokens", "", 60.0),
    ("+ compile", "", 51.0),
    ("+ chunked loss", "--chunked_loss true", 42.9),
    ("+ checkpointing", "--gradient_checkpointing true", 24.9),
    ("+ step in backward", "--step_in_backward true", 23.1),
]
_QWEN = (
    "--bf16 true --lora_rank 64 --lora_dropout 0.05 --optim adamw_torch "
    "--batch_size 1 --gradient_accumulation_steps 8 --attn_implementation flash "
    "--gradient_checkpointing true"
)
_QWEN_LENGTHS = 256, 512, 1024, 2048, 4096, 8192
_QWEN_FIGURES = {
    "Qwen-14B": (34.6, 35.1, 35.3, 37.4, 42.5, 55.2),
    "Qwen-7B": (20.1, 20.4, 21.5, 23.8, 29.7, 36.6),
    "Qwen-1.8B": (6.7, 7.4, 8.4, 11.0, 16.2, 21.8),
}
_FACTORY = "--finetuning_type lora --cutoff_len {} --lora_rank 8 --batch_size 1 --bf16 true"


def qwen_rows(model):
    for length, figure in zip(_QWEN_LENGTHS, _QWEN_FIGURES[model], strict=True):
        flags = f"{_QWEN} --seq_len {length}"
        yield Row("Qwen README", f"LoRA, {length} tokens", model, flags, figure, GIB, process)


def rows():
    for name, optim, figure in (
        ("AdamW", "adamw_torch", 53.92),
        ("Adam-mini", "adamw_mini --optim_args moments=fp32", 26.96),
    ):
        flags = f"--dtype float32 --optim {optim}"
        yield Row(
            "Adam-mini paper", f"fp32 state of {name}", "Llama-2-7B", flags, figure, GB, state
        )
    for label, figure, read in (
        ("LoRA, state of AdamW", 0.15625, state),
        ("between steps", 15.395, between_steps),
        ("peak, at most 2048 tokens", 16.186, peak),
    ):
        yield Row("PaddleNLP#10413", label, "Llama-3-8B", _PADDLE, figure, GIB, read)
    flags = _TUNE
    for label, more, figure in _TUNE_STEPS:
        flags += f" {more}"
        yield Row("torchtune README", label, "Llama-3.2-3B", flags, figure)
    yield from qwen_rows("Qwen-14B")
    yield Row(
        "torchao README",
        "bf16, fused AdamW less 8-bit AdamW",
        "Llama-2-7B",
        "--dtype bfloat16 --batch_size 1 --seq_len 512 --gradient_checkpointing true",
        51.6 - 39.3,
        less="--optim adamw_bnb_8bit",
    )
    for length, figure in ((1024, 17.9), (2048, 26.1)):
        label, flags = f"LoRA, {length} tokens", _FACTORY.format(length)
        yield Row("LLaMA-Factory#7409", label, "Qwen2-7B", flags, figure, GIB, process)
    yield Row(
        "DeepSpeed#1302",
        "ZeRO-2, `overlap_comm` on less off",
        "Llama-2-7B",
        "--bf16 true --zero_stage 2 --gpus 8 --batch_size 1 --overlap_comm true",
        954,
        MIB,
        backward,
        less="--overlap_comm false",
    )
