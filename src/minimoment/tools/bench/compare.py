"""`minimoment compare`: train one model with torch's AdamW and with ours, on the same batches."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from transformers.utils import logging

from minimoment.core.dtypes import dtype_name
from minimoment.core.errors import InputError
from minimoment.tools.bench import devices
from minimoment.tools.bench.batches import make_batches
from minimoment.tools.bench.data import builtin_documents, read_documents
from minimoment.tools.bench.flags import Report, check_ranges
from minimoment.tools.bench.models import ModelSource, find_model
from minimoment.tools.bench.optimizer_choice import OptimizerChoice, choose_optimizers
from minimoment.tools.bench.training import TrainingConfig, TrainingResult, train

# The defaults for the built-in model, and for one given with --model. On two cores, each takes a
# few minutes if the latter has 135M parameters.
_BUILTIN_STEPS, _BUILTIN_BATCH_SIZE = 300, 16
_MODEL_STEPS, _MODEL_BATCH_SIZE = 30, 2
_DEFAULT_LENGTH = 64
#: All batches of a run are made before it starts, so their total size is limited.
_MAX_TOKENS = 10**9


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
    passes = gradient_accumulation_steps
    check_ranges(
        lora_rank=lora_rank,
        learning_rate=learning_rate,
        steps=steps,
        batch_size=batch_size,
        sequence_length=sequence_length,
        gradient_accumulation_steps=passes,
    )
    choices, max_grad_norm = choose_optimizers(optim, optim_args)
    weight_dtype = devices.parse_dtype(dtype, allowed=("fp32", "bf16"))
    torch_device = devices.parse_device(device)
    for choice in choices:
        choice.check(weight_dtype, torch_device)

    documents = builtin_documents() if data is None else read_documents(data)
    source = find_model(model)
    copies = 1 if lora_rank else 4  # Without LoRA, gradients and two moments join the weights.
    devices.check_memory(
        torch_device,
        copies * source.count_parameters() * weight_dtype.itemsize,
        task=f"Training {model}",
        fix="Try --lora_rank 8, or a smaller model.",
    )

    steps = steps or (_MODEL_STEPS if model else _BUILTIN_STEPS)
    batch_size = batch_size or (_MODEL_BATCH_SIZE if model else _BUILTIN_BATCH_SIZE)
    length = _choose_length(sequence_length, source)
    if steps * passes * batch_size * length > _MAX_TOKENS:
        raise InputError(
            f"{steps:,} steps of {passes * batch_size:,} x {length:,} tokens are above the limit "
            f"of {_MAX_TOKENS:,} tokens. Lower --steps, --batch_size or --sequence_length."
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
    most_tokens = max(batch.inputs.numel() for batch in batches.training)
    devices.check_memory(
        torch_device,
        8 * source.vocab_size * most_tokens // passes,  # The logits and their log-softmax, in fp32.
        task="A batch",
        fix="Lower --batch_size or --sequence_length.",
    )
    config = TrainingConfig(
        learning_rate=learning_rate or default_learning_rate(source, lora_rank),
        max_grad_norm=max_grad_norm or TrainingConfig.max_grad_norm,
        seed=seed,
        accumulation=passes,
        evaluations=min(10, max(3, steps // 20)),
    )

    logging.disable_progress_bar()  # transformers would draw a bar over ours at each load.

    def train_with(choice: OptimizerChoice, steps_before: int) -> TrainingResult:
        def on_step(done: int) -> None:
            report(choice.name, steps_before + done, len(choices) * steps)

        on_step(0)
        gc.collect()  # Free the previous run's model and optimizer.
        fresh = source.build(
            dtype=weight_dtype, device=torch_device, lora_rank=lora_rank, seed=seed
        )
        try:
            return train(fresh, choice, batches, config, on_step)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{torch_device} ran out of memory with {choice.name}. Lower --batch_size or "
                "--sequence_length, or try --dtype bf16 or --lora_rank 8."
            ) from error

    results = [train_with(choice, index * steps) for index, choice in enumerate(choices)]
    return {
        "settings": {
            "model": model,
            "data": data,
            "pretrained": source.pretrained,
            "trained_parameters": results[0].parameters,
            "lora_rank": lora_rank,
            "steps": steps,
            "batch_size": batch_size,
            "gradient_accumulation_steps": passes,
            "sequence_length": length,
            "held_out_examples": sum(len(batch.inputs) for batch in batches.held_out),
            "learning_rate": config.learning_rate,
            "weight_decay": config.weight_decay,
            "max_grad_norm": config.max_grad_norm,
            "seed": seed,
            "dtype": dtype_name(weight_dtype),
        },
        "machine": devices.describe_machine(torch_device),
        "results": [
            _result_as_json(choice, result) for choice, result in zip(choices, results, strict=True)
        ],
    }


def _choose_length(requested: int | None, source: ModelSource) -> int:
    limit = source.max_positions
    if limit is None:
        return requested or _DEFAULT_LENGTH
    if requested and requested > limit:
        raise InputError(
            f"--sequence_length {requested} is more than the model's {limit} positions."
        )
    return requested or min(_DEFAULT_LENGTH, limit)


def default_learning_rate(source: ModelSource, lora_rank: int | None) -> float:
    """A peak learning rate that suits the kind of job, and at which no optimizer is unstable."""
    if source.pretrained:
        return 3e-4 if lora_rank else 3e-5
    width = getattr(source.config.get_text_config(), "hidden_size", 1024)
    if width <= 256:
        return 2e-3
    if width <= 1024:
        return 6e-4
    return 3e-4


def _result_as_json(choice: OptimizerChoice, result: TrainingResult) -> dict[str, Any]:
    return {
        "optimizer": choice.name,
        "options": choice.options,
        "backend": result.backend,
        "initial_loss": result.initial_loss,
        "final_loss": result.final_loss,
        "state_bytes": result.state_bytes,
        "peak_bytes": result.peak_bytes,
        "step_seconds": result.step_seconds,
        "curve": [{"step": step, "loss": loss} for step, loss in result.curve],
    }
