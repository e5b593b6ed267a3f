"""Training one model with torch's AdamW and with ours, on the same batches."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from transformers.utils import logging

from minimoment.core.dtypes import dtype_name
from minimoment.core.errors import InputError
from minimoment.tools.bench import devices
from minimoment.tools.bench.batches import make_batches
from minimoment.tools.bench.contenders import (
    OptimizerChoice,
    Report,
    check_ranges,
    choose_optimizers,
)
from minimoment.tools.bench.data import builtin_documents, read_documents
from minimoment.tools.bench.models import ModelSource, find_model
from minimoment.tools.bench.training import TrainingConfig, TrainingResult, train

# Steps and batch size. On two cores, the built-in model and one of 135M take a few minutes.
_BUILTIN_JOB = (300, 16)
_MODEL_JOB = (30, 2)
_LENGTH = 64
#: All batches of a run are made before it starts.
_MOST_TOKENS = 10**9


def compare(
    *,
    model: str | None = None,
    data: str | None = None,
    optim: Iterable[str] = (),
    optim_args: str | None = None,
    lora_rank: int | None = None,
    learning_rate: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    gradient_accumulation_steps: int = 1,
    seed: int = 0,
    dtype: str = "fp32",
    device: str = "auto",
    report: Report = lambda *_: None,
) -> dict[str, Any]:
    """Run `minimoment compare` with its flags, and return what `--json` prints."""
    check_ranges(lora_rank=lora_rank, learning_rate=learning_rate, steps=steps)
    check_ranges(batch_size=batch_size, sequence_length=sequence_length)
    check_ranges(gradient_accumulation_steps=(passes := gradient_accumulation_steps))
    specs, max_grad_norm = choose_optimizers(optim, optim_args)
    weights, where = devices.parse_dtype(dtype, ("fp32", "bf16")), devices.parse_device(device)
    for spec in specs:
        spec.check(weights, where)
    documents = builtin_documents() if data is None else read_documents(data)
    source = find_model(model)
    # Weights, and without LoRA also gradients and AdamW's two moments.
    needed = source.count_parameters() * weights.itemsize * (1 if lora_rank else 4)
    devices.check_room(where, needed, f"Training {model}", "Try --lora_rank 8, or a smaller model.")

    default_steps, default_batch = _MODEL_JOB if model else _BUILTIN_JOB
    steps, batch_size = steps or default_steps, batch_size or default_batch
    length = sequence_length or min(_LENGTH, source.positions or _LENGTH)
    if length > (source.positions or length):
        raise InputError(
            f"--sequence_length {length} is more than the model's {source.positions} positions."
        )
    if steps * passes * batch_size * length > _MOST_TOKENS:
        raise InputError(
            f"{steps:,} steps of {passes * batch_size:,} x {length:,} tokens are above the limit "
            f"of {_MOST_TOKENS:,} tokens. Lower --steps, --batch_size or --sequence_length."
        )
    batches = make_batches(
        documents,
        source.tokenizer(documents),
        steps=steps,
        batch_size=passes * batch_size,
        sequence_length=length,
        seed=seed,
        held_out_batch_size=batch_size,
    )
    # The logits of the largest batch and their log-softmax, in fp32.
    needed = (
        8 * source.vocabulary * max(batch.inputs.numel() for batch in batches.training) // passes
    )
    devices.check_room(where, needed, "A batch", "Lower --batch_size or --sequence_length.")
    settings = TrainingConfig(
        learning_rate or default_rate(source, lora_rank),
        max_grad_norm=max_grad_norm or TrainingConfig.max_grad_norm,
        seed=seed,
        accumulation=passes,
        evaluations=min(10, max(3, steps // 20)),
    )

    logging.disable_progress_bar()  # Or each reading of the weights draws a bar over ours.

    def run(position: int, spec: OptimizerChoice) -> TrainingResult:
        def on_step(done: int) -> None:
            report(spec.name, position * steps + done, len(specs) * steps)

        on_step(0)
        gc.collect()  # The model and optimizer of the run before.
        fresh = source.build(dtype=weights, device=where, lora_rank=lora_rank, seed=seed)
        try:
            return train(fresh, spec, batches, settings, on_step)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{where} ran out of memory with {spec.name}. Lower --batch_size or "
                "--sequence_length, or try --dtype bf16 or --lora_rank 8."
            ) from error

    outcomes = [run(position, spec) for position, spec in enumerate(specs)]
    return {
        "settings": {
            "model": model,
            "data": data,
            "pretrained": source.pretrained,
            "trained_parameters": outcomes[0].parameters,
            "lora_rank": lora_rank,
            "steps": steps,
            "batch_size": batch_size,
            "gradient_accumulation_steps": passes,
            "sequence_length": length,
            "held_out_examples": sum(len(batch.inputs) for batch in batches.held_out),
            "learning_rate": settings.learning_rate,
            "weight_decay": settings.weight_decay,
            "max_grad_norm": settings.max_grad_norm,
            "seed": seed,
            "dtype": dtype_name(weights),
        },
        "machine": devices.describe_machine(where),
        "results": [_result(*pair) for pair in zip(specs, outcomes, strict=True)],
    }


def default_rate(source: ModelSource, lora_rank: int | None) -> float:
    """A peak learning rate that suits the kind of job, and at which no optimizer is unstable."""
    if source.pretrained:
        return 3e-4 if lora_rank else 3e-5
    width = getattr(source.config.get_text_config(), "hidden_size", 1024)
    return 2e-3 if width <= 256 else 6e-4 if width <= 1024 else 3e-4


def _result(spec: OptimizerChoice, outcome: TrainingResult) -> dict[str, Any]:
    return {
        "optimizer": spec.name,
        "options": spec.options,
        "backend": outcome.backend,
        "initial_loss": outcome.curve[0][1],
        "final_loss": outcome.curve[-1][1],
        "state_bytes": outcome.state_bytes,
        "peak_bytes": outcome.peak_bytes,
        "step_seconds": outcome.step_seconds,
        "curve": [{"step": step, "loss": loss} for step, loss in outcome.curve],
    }
