"""Training the runs that a results file lacks, and appending each as it ends."""

import copy
import gc
import hashlib
import json
import platform
import sys
import sysconfig
import time
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import torch
import transformers

from benchmarks.quality.results import Record, Results
from benchmarks.quality.sweep import LLAMA, Run, Task
from minimoment.benchmark.batches import Batches, Tokenizer, make_batches
from minimoment.benchmark.data import Document, Segment, read_documents
from minimoment.benchmark.devices import describe_machine
from minimoment.benchmark.models import ModelSource, find_model
from minimoment.benchmark.optimizers import OptimizerChoice
from minimoment.benchmark.training import TrainingConfig, held_out_loss, train
from minimoment.core.errors import InputError


def complete(results: Results, tasks: Sequence[Task], data: Path | None) -> None:
    """Train every run of the tasks that the results lack."""
    for task in tasks:
        if task.model and data is None:
            raise InputError(
                f"The task {task.name} fine-tunes, so it needs --data FILE. To pre-train only, "
                "give --tasks pretrain long."
            )
        wanted = job(task, data)
        for record in results.records.values():
            if record["task"] == task.name and record["job"] != wanted:
                raise InputError(
                    f"{results.path} holds runs of {task.name} on other text or at other sizes: "
                    f"{record['job']}, not {wanted}. Name a new file with --results."
                )
    results.path.parent.mkdir(parents=True, exist_ok=True)
    todo = [run for task in tasks for run in results.missing(task)]
    for number, run in enumerate(todo, 1):
        record = measure(run, data)
        results.append(record)
        print(
            f"{number}/{len(todo)} {run.task.name}, {' '.join(run.entrant)}, rate {run.rate:g}, "
            f"seed {run.seed}: loss {record['curve'][-1][1]:.4f}",
            file=sys.stderr,
        )


def measure(run: Run, data: Path | None) -> Record:
    """Train once. `data` is what a pretrained model is fine-tuned on."""
    task, entrant, rate, seed = run
    data = data if task.model else None
    batches = _batches(task, data, seed)
    start, initial_loss = _start(task, data, seed)
    gc.collect()  # The model and optimizer of the run before.
    began = time.process_time()
    model = copy.deepcopy(start)
    if entrant.format == "fp8":
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.bfloat16()
    outcome = train(
        model,
        OptimizerChoice(entrant.optimizer, entrant.recipe),
        batches,
        TrainingConfig(rate, seed=seed, evaluations=task.evaluations, upcast=True),
        initial_loss=initial_loss,
        measure_peak=False,
    )
    return {
        "task": task.name,
        **entrant._asdict(),
        "rate": rate,
        "seed": seed,
        "curve": [[step, round(loss, 5)] for step, loss in outcome.curve],
        "parameters": outcome.parameters,
        "state_bytes": outcome.state_bytes,
        "backend": outcome.backend,
        "cpu_seconds": round(time.process_time() - began, 1),
        "job": job(task, data),
        "machine": {**describe_machine(torch.device("cpu")), "python": platform.python_version()},
    }


def job(task: Task, data: Path | None) -> Record:
    """What must be the same in two runs of a task for their losses to compare."""
    sizes = ("model", "lora_rank", "steps", "batch_size", "sequence_length", "held_out_batches")
    text = json.dumps(_documents(data if task.model else None))
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return {**{name: getattr(task, name) for name in sizes}, "text": digest}


@cache
def _documents(data: Path | None) -> list[Document]:
    """A file's documents, or the top-level modules of Python's standard library."""
    if data:
        return read_documents(data)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [(Segment(module.read_text("utf-8"), True),) for module in modules]


@cache
def _source(model: str | None, data: Path | None) -> tuple[ModelSource, Tokenizer]:
    source = find_model(model) if model else ModelSource(transformers.LlamaConfig(**LLAMA))
    return source, source.tokenizer(_documents(data))


@lru_cache(maxsize=1)
def _batches(task: Task, data: Path | None, seed: int) -> Batches:
    return make_batches(
        _documents(data),
        _source(task.model, data)[1],
        steps=task.steps,
        batch_size=task.batch_size,
        sequence_length=task.sequence_length,
        held_out_batches=task.held_out_batches,
        seed=seed,
    )


@lru_cache(maxsize=1)
def _start(task: Task, data: Path | None, seed: int) -> tuple[torch.nn.Module, float]:
    """The weights that every entrant starts from, exact in bf16, and their held-out loss."""
    model = _source(task.model, data)[0].build(lora_rank=task.lora_rank, seed=seed)
    for weight in model.parameters():
        weight.data.copy_(weight.data.bfloat16())
    return model, held_out_loss(model, _batches(task, data, seed).held_out)
