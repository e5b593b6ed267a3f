"""`minimoment demo`: train a small model with three optimizers, and plan an 8B model with them."""

import gc
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import transformers

from minimoment.tools.bench.batches import make_batches
from minimoment.tools.bench.data import builtin_documents
from minimoment.tools.bench.flags import Report
from minimoment.tools.bench.models import ModelSource
from minimoment.tools.bench.optimizer_choice import choose_optimizers
from minimoment.tools.bench.training import TrainingConfig, TrainingResult, train
from minimoment.tools.plan.job import build_job
from minimoment.tools.plan.planner import MemoryPlan, make_plan
from minimoment.tools.runconfig import read_setup


class DemoOptimizer(NamedTuple):
    """One row of the demo's tables, and the values of `--optim` and `--optim_args` for it."""

    label: str
    optim: str
    optim_args: str | None = None

    @property
    def flags(self) -> list[str]:
        options = ["--optim_args", self.optim_args] if self.optim_args else []
        return ["--optim", self.optim, *options]


DEMO_OPTIMIZERS = (
    DemoOptimizer("torch's AdamW", "adamw_torch_fused"),
    DemoOptimizer("AdamFactored", "adamw_factored"),
    DemoOptimizer(
        "AdamFactored in backward",
        "adamw_factored",
        "step_in_backward=true,momentum=false,master_bits=20",
    ),
)

#: The batch is so small that the parameters take most of the memory, as they do in a large model.
BATCH_SIZE = 2
LENGTH = 64
STEPS = 100
_LEARNING_RATE = 1e-3
_SMALL_LLAMA = {
    "vocab_size": 512,
    "hidden_size": 320,
    "intermediate_size": 864,
    "num_hidden_layers": 3,
    "num_attention_heads": 5,
}

LARGE_LENGTH = 1024
CARD_GIB = 24
_LLAMA_3_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def train_small(report: Report) -> list[TrainingResult]:
    """Pre-train a small Llama with each optimizer, from the same weights on the same batches."""
    documents = builtin_documents()
    source = ModelSource(transformers.LlamaConfig(**_SMALL_LLAMA))
    batches = make_batches(
        documents,
        source.tokenizer(documents),
        steps=STEPS,
        batch_size=BATCH_SIZE,
        sequence_length=LENGTH,
    )
    config = TrainingConfig(learning_rate=_LEARNING_RATE, evaluations=1)

    def train_with(optimizer: DemoOptimizer, steps_before: int) -> TrainingResult:
        def on_step(done: int) -> None:
            report(optimizer.label, steps_before + done, len(DEMO_OPTIMIZERS) * STEPS)

        gc.collect()  # Free the previous run's model and optimizer.
        choices, _ = choose_optimizers([optimizer.optim], optimizer.optim_args)
        named_choice = choices[-1]  # torch's AdamW is always the first.
        return train(source.build(), named_choice, batches, config, on_step)

    return [train_with(optimizer, index * STEPS) for index, optimizer in enumerate(DEMO_OPTIMIZERS)]


def plan_large() -> list[MemoryPlan]:
    """Plan a full fine-tune of Llama-3-8B on one card with each optimizer.

    torch's AdamW gets fp32 weights and mixed precision. On bf16 weights it would round small
    updates away, whereas our optimizers keep them.
    """
    flags = (
        f"--per_device_train_batch_size 1 --max_length {LARGE_LENGTH} --gradient_checkpointing "
        f"--gpu_memory {CARD_GIB} --model_name_or_path"
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_LLAMA_3_8B))
        runs = [[*flags.split(), folder, *optimizer.flags] for optimizer in DEMO_OPTIMIZERS]
        runs[0] += ["--dtype", "float32", "--bf16"]  # torch's AdamW comes first.
        return [make_plan(build_job(read_setup([], words))) for words in runs]
