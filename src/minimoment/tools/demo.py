"""The same three optimizers twice: measured on a small model, and planned for an 8B one."""

import gc
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import transformers

from minimoment.tools.bench.batches import make_batches
from minimoment.tools.bench.contenders import Report, choose_optimizers
from minimoment.tools.bench.data import builtin_documents
from minimoment.tools.bench.models import ModelSource
from minimoment.tools.bench.training import TrainingConfig, TrainingResult, train
from minimoment.tools.plan.job import job_of
from minimoment.tools.plan.planner import MemoryPlan, make_plan
from minimoment.tools.runconfig import read_setup


class Contender(NamedTuple):
    label: str
    optim: str
    optim_args: str | None = None

    @property
    def flags(self) -> list[str]:
        options = ["--optim_args", self.optim_args] if self.optim_args else []
        return ["--optim", self.optim, *options]


CONTENDERS = (
    Contender("torch's AdamW", "adamw_torch_fused"),
    Contender("AdamFactored", "adamw_factored"),
    Contender(
        "AdamFactored in backward",
        "adamw_factored",
        "step_in_backward=true,momentum=false,master_bits=20",
    ),
)

#: The batch is so small that the parameters take most of the memory, as they do in a large model.
STEPS, BATCH_SIZE, LENGTH, RATE = 100, 2, 64, 1e-3
_SMALL = {
    "vocab_size": 512,
    "hidden_size": 320,
    "intermediate_size": 864,
    "num_hidden_layers": 3,
    "num_attention_heads": 5,
}

LARGE_LENGTH, CARD_GIB = 1024, 24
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
    """Pre-train a small Llama with each contender, from the same weights on the same batches."""
    documents, source = builtin_documents(), ModelSource(transformers.LlamaConfig(**_SMALL))
    sizes = {"steps": STEPS, "batch_size": BATCH_SIZE, "sequence_length": LENGTH}
    batches = make_batches(documents, source.tokenizer(documents), seed=0, **sizes)

    def run(place: int, each: Contender) -> TrainingResult:
        def on_step(done: int) -> None:
            report(each.label, place * STEPS + done, len(CONTENDERS) * STEPS)

        gc.collect()  # The model and optimizer of the run before.
        (*_, choice), _ = choose_optimizers([each.optim], each.optim_args)
        return train(source.build(), choice, batches, TrainingConfig(RATE, evaluations=1), on_step)

    return [run(place, each) for place, each in enumerate(CONTENDERS)]


def plan_large() -> list[MemoryPlan]:
    """Plan a full fine-tune of Llama-3-8B on one card with each contender.

    torch's AdamW gets fp32 weights and mixed precision. On bf16 weights it would lose the small
    updates, which ours keep.
    """
    flags = (
        f"--per_device_train_batch_size 1 --max_length {LARGE_LENGTH} --gradient_checkpointing "
        f"--gpu_memory {CARD_GIB} --model_name_or_path"
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_LLAMA_3_8B))
        runs = [[*flags.split(), folder, *each.flags] for each in CONTENDERS]
        runs[0] += ["--dtype", "float32", "--bf16"]
        return [make_plan(job_of(read_setup([], words))) for words in runs]
