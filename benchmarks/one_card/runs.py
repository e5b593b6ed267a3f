"""One fine-tuning run, with the exact clip, a predicted one, or a small step for each sequence."""

import copy
import time
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.quality.sweep import SMOLLM, llama
from minimoment.tools.bench.batches import Tokenizer, make_batches
from minimoment.tools.bench.data import builtin_documents, read_documents
from minimoment.tools.bench.models import ModelSource, find_model
from minimoment.tools.bench.optimizer_choice import BASELINE, choose_optimizers
from minimoment.tools.bench.training import TrainingConfig, train

ACCUMULATION, TOKENS = 8, 32
STEPS = {"smollm": 300, "small": 3000}
#: The exact clip has the weights of the ordinary step, which is quicker on a CPU.
MODES = {"exact": "", "predicted": "layerwise=true,clip=predicted,"}


class Run(NamedTuple):
    """`weights` begins with "mixed" for torch's AdamW, and else is a dtype and master_bits.

    Ours take small steps, unless a key of `MODES` follows.
    """

    task: str
    weights: str
    rate: float
    seed: int


@cache
def _start(task: str, data: Path) -> tuple[torch.nn.Module, Tokenizer]:
    """The model that a task fine-tunes. The small one is first pre-trained on other text."""
    documents = read_documents(data)
    if task == "smollm":
        source = find_model(SMOLLM)
        return source.build(), source.tokenizer(documents)
    source = ModelSource(transformers.LlamaConfig(**llama(96, 2)))
    model, tokenizer = source.build(), source.tokenizer([*builtin_documents(), *documents])
    sizes = {"steps": 1000, "batch_size": 16, "sequence_length": TOKENS}
    batches = make_batches(builtin_documents(), tokenizer, **sizes)
    train(model, BASELINE, batches, TrainingConfig(3e-3, evaluations=1), measure_peak=False)
    return model.bfloat16().float(), tokenizer


def measure(run: Run, data: Path) -> dict[str, Any]:
    start, tokenizer = _start(run.task, data)
    sizes = {"steps": STEPS[run.task], "batch_size": ACCUMULATION, "sequence_length": TOKENS}
    batches = make_batches(
        read_documents(data), tokenizer, **sizes, seed=run.seed, held_out_batches=24
    )
    model, spec, ours = copy.deepcopy(start), BASELINE, not run.weights.startswith("mixed")
    small_steps = ours and not run.weights.endswith(tuple(MODES))
    if ours:
        dtype, bits, *mode = run.weights.split()
        options = "step_in_backward=true," if small_steps else MODES[mode[0]]
        options += f"momentum=false,master_bits={bits}"
        spec = choose_optimizers(["adamw_factored"], options)[0][1]
        for weight in model.parameters():
            weight.data = weight.data.to(getattr(torch, dtype))
    settings = TrainingConfig(
        run.rate,
        max_grad_norm=None if run.weights == "mixed unclipped" else 1.0,
        seed=run.seed,
        evaluations=1,
        upcast=run.task == "small",
        autocast=run.task == "smollm" and not ours,
        # One pass over all the sequences gives the gradient that accumulating them would.
        accumulation=ACCUMULATION if small_steps else 1,
    )
    began = time.process_time()
    result = train(model, spec, batches, settings, measure_peak=False)
    figures = {"initial_loss": round(result.initial_loss, 5), "loss": round(result.final_loss, 5)}
    if result.grad_norms and not small_steps:
        figures["clipped_steps"] = sum(norm > 1.0 for norm in result.grad_norms)
    return {**run._asdict(), **figures, "cpu_seconds": round(time.process_time() - began)}
