"""`minimoment demo`: train a small model in three ways, and plan two large ones."""

import gc
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch.nn.utils import parameters_to_vector

from minimoment.tools.bench.batches import make_batches
from minimoment.tools.bench.data import builtin_documents
from minimoment.tools.bench.flags import Report
from minimoment.tools.bench.models import ModelSource
from minimoment.tools.bench.optimizer_choice import choose_optimizers
from minimoment.tools.bench.training import TrainingConfig, TrainingResult, train
from minimoment.tools.plan.job import build_job
from minimoment.tools.plan.planner import MemoryPlan, make_plan
from minimoment.tools.runconfig import read_setup

AS_IT_IS, FIT, LEAST = "the script as it is", "minimoment run --fit", "the smallest state"
LEAST_OPTIONS = "momentum=false,master_bits=20,clip=predicted"

#: The `--optim` and `--optim_args` of each run. The second is what `--fit` turns on for fp32.
_SMALL_RUNS = {
    AS_IT_IS: ("adamw_torch_fused", None),
    FIT: ("adamw_16bit_moment", "layerwise=true,moments=fp32"),
    LEAST: ("adamw_factored", f"layerwise=true,{LEAST_OPTIONS}"),
}
BATCH_SIZE, LENGTH, STEPS = 4, 256, 16
_LEARNING_RATE = 1e-3
_SMALL_LLAMA = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
}

LARGE_LENGTH, LARGE_ACCUMULATION = 2048, 8
#: The flags of `minimoment plan` for each run. The third is what `--fit` turns on for bf16.
LARGE_RUNS = {
    AS_IT_IS: "--optim adamw_torch_fused",
    "DeepSpeed's ZeRO-3 offload": "--zero_stage 3 --offload_optimizer cpu --offload_param cpu",
    FIT: "--optim adamw_16bit_moment --optim_args offload=true",
    LEAST: f"--optim adamw_factored --optim_args offload=true,{LEAST_OPTIONS}",
}
LARGE_MODELS = {
    "Llama-3-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    "Qwen2.5-32B": {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 5120,
        "intermediate_size": 27648,
        "num_hidden_layers": 64,
        "num_attention_heads": 40,
    },
}


class SmallRun(NamedTuple):
    """`difference` is its weights' distance from the first run's, over how far those moved."""

    result: TrainingResult
    difference: float


def train_small(report: Report) -> dict[str, SmallRun]:
    """Pre-train a small Llama in each way, from the same weights on the same batches."""
    documents = builtin_documents()
    source = ModelSource(transformers.LlamaConfig(**_SMALL_LLAMA))
    tokenizer = source.tokenizer(documents)
    batches = make_batches(
        documents, tokenizer, steps=STEPS, batch_size=BATCH_SIZE, sequence_length=LENGTH
    )
    config = TrainingConfig(learning_rate=_LEARNING_RATE, evaluations=1)

    def train_with(label: str, steps_before: int) -> tuple[TrainingResult, torch.Tensor]:
        def on_step(done: int) -> None:
            report(label, steps_before + done, len(_SMALL_RUNS) * STEPS)

        gc.collect()  # Free the previous run's model and optimizer.
        optim, optim_args = _SMALL_RUNS[label]
        choices, _ = choose_optimizers([optim], optim_args)
        named_choice, model = choices[-1], source.build()  # torch's AdamW is always the first.
        return train(model, named_choice, batches, config, on_step), _weights_of(model)

    runs = {label: train_with(label, index * STEPS) for index, label in enumerate(_SMALL_RUNS)}
    _, expected = runs[AS_IT_IS]
    moved = expected.dist(_weights_of(source.build()))
    return {
        label: SmallRun(result, float(weights.dist(expected) / moved))
        for label, (result, weights) in runs.items()
    }


def _weights_of(model: torch.nn.Module) -> torch.Tensor:
    return parameters_to_vector(model.parameters()).detach()


def plan_large() -> dict[str, list[MemoryPlan]]:
    """For each way, the plan of a full fine-tune of each model in bf16, on one GPU."""
    shared = (
        f"--per_device_train_batch_size 1 --gradient_accumulation_steps {LARGE_ACCUMULATION} "
        f"--max_length {LARGE_LENGTH} --gradient_checkpointing --bf16 --model_name_or_path"
    )
    plans: dict[str, list[MemoryPlan]] = {label: [] for label in LARGE_RUNS}
    for sizes in LARGE_MODELS.values():
        with tempfile.TemporaryDirectory() as folder:
            config = {"dtype": "bfloat16", "num_key_value_heads": 8, **sizes}
            Path(folder, "config.json").write_text(json.dumps(config))
            for label, flags in LARGE_RUNS.items():
                setup = read_setup([], [*shared.split(), folder, *flags.split()])
                plans[label].append(make_plan(build_job(setup)))
    return plans
