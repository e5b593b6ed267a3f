"""Training one model with torch's AdamW and with ours, on the same batches."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.utils import logging

from minimoment.benchmark.batches import make_batches
from minimoment.benchmark.contenders import (
    Contender,
    Report,
    check_positive,
    choose_contenders,
    report_nothing,
)
from minimoment.benchmark.data import builtin_documents, read_documents
from minimoment.benchmark.devices import (
    check_room,
    describe_machine,
    dtype_name,
    parse_device,
    parse_dtype,
)
from minimoment.benchmark.subjects import Subject, find_subject
from minimoment.benchmark.training import Outcome, Settings, train
from minimoment.core.errors import InputError

# Steps and batch size. On two cores, the built-in model and one of 135M take a few minutes.
_BUILTIN_JOB = (300, 16)
_MODEL_JOB = (30, 2)
_LENGTH = 64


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
    seed: int = 0,
    dtype: str = "fp32",
    device: str = "auto",
    report: Report = report_nothing,
) -> dict[str, Any]:
    """Run `minimoment compare` with its flags, and return what `--json` prints."""
    check_positive(
        lora_rank=lora_rank,
        learning_rate=learning_rate,
        steps=steps,
        batch_size=batch_size,
        sequence_length=sequence_length,
    )
    contenders, max_grad_norm = choose_contenders(optim, optim_args)
    weights, where = parse_dtype(dtype, ("fp32", "bf16")), parse_device(device)
    for contender in contenders:
        contender.check(weights, where)
    documents = builtin_documents() if data is None else read_documents(data)
    subject = find_subject(model)
    # Weights, and without LoRA also gradients and AdamW's two moments.
    needed = subject.count_parameters() * weights.itemsize * (1 if lora_rank else 4)
    check_room(where, needed, f"Training {model}", "Try --lora_rank 8, or a smaller model.")

    default_steps, default_batch = _MODEL_JOB if model else _BUILTIN_JOB
    steps, batch_size = steps or default_steps, batch_size or default_batch
    length = sequence_length or min(_LENGTH, subject.positions or _LENGTH)
    if length > (subject.positions or length):
        raise InputError(
            f"--sequence_length {length} is more than the model's {subject.positions} positions."
        )
    batches = make_batches(
        documents,
        subject.tokenizer(documents),
        steps=steps,
        batch_size=batch_size,
        sequence_length=length,
        seed=seed,
    )
    settings = Settings(
        learning_rate or default_rate(subject, lora_rank),
        max_grad_norm=max_grad_norm or Settings.max_grad_norm,
        seed=seed,
        evaluations=min(10, max(3, steps // 20)),
    )

    def run(position: int, contender: Contender) -> Outcome:
        def on_step(done: int) -> None:
            report(contender.name, position * steps + done, len(contenders) * steps)

        on_step(0)
        gc.collect()  # The model and optimizer of the run before.
        with _without_loading_bars():
            fresh = subject.build(dtype=weights, device=where, lora_rank=lora_rank, seed=seed)
        try:
            return train(fresh, contender, batches, settings, on_step)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{where} ran out of memory with {contender.name}. Lower --batch_size or "
                "--sequence_length, or try --dtype bf16 or --lora_rank 8."
            ) from error

    outcomes = [run(position, contender) for position, contender in enumerate(contenders)]
    return {
        "settings": {
            "model": model,
            "data": data,
            "pretrained": subject.pretrained,
            "trained_parameters": outcomes[0].parameters,
            "lora_rank": lora_rank,
            "steps": steps,
            "batch_size": batch_size,
            "sequence_length": length,
            "held_out_examples": sum(len(batch.inputs) for batch in batches.held_out),
            "learning_rate": settings.learning_rate,
            "weight_decay": settings.weight_decay,
            "max_grad_norm": settings.max_grad_norm,
            "seed": seed,
            "dtype": dtype_name(weights),
        },
        "machine": describe_machine(where),
        "results": [_result(*pair) for pair in zip(contenders, outcomes, strict=True)],
    }


def default_rate(subject: Subject, lora_rank: int | None) -> float:
    """A peak learning rate that suits the kind of job, and at which no optimizer is unstable."""
    if subject.pretrained:
        return 3e-4 if lora_rank else 3e-5
    width = getattr(subject.config.get_text_config(), "hidden_size", 1024)
    return 2e-3 if width <= 256 else 6e-4 if width <= 1024 else 3e-4


def _result(contender: Contender, outcome: Outcome) -> dict[str, Any]:
    return {
        "optimizer": contender.name,
        "options": contender.options,
        "backend": outcome.backend,
        "initial_loss": outcome.curve[0][1],
        "final_loss": outcome.curve[-1][1],
        "state_bytes": outcome.state_bytes,
        "peak_bytes": outcome.peak_bytes,
        "step_seconds": outcome.step_seconds,
        "curve": [{"step": step, "loss": loss} for step, loss in outcome.curve],
    }


@contextmanager
def _without_loading_bars() -> Iterator[None]:
    """transformers would draw its own bar over ours each time that it reads the weights."""
    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()
