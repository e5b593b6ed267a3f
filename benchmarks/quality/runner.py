"""Training the runs that a results file lacks, and appending each as it ends."""

import copy
import gc
import hashlib
import json
import platform
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.quality.results import Record, Results
from benchmarks.quality.sweep import BITSANDBYTES, FORMATS, Entrant, Run, Task, llama
from minimoment.core.algorithms import CLASS_NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe
from minimoment.tools.bench.batches import Batches, Tokenizer, make_batches
from minimoment.tools.bench.data import read_documents
from minimoment.tools.bench.devices import describe_machine, parse_device
from minimoment.tools.bench.models import ModelSource, find_model
from minimoment.tools.bench.optimizer_choice import OptimizerChoice, clip_then_step
from minimoment.tools.bench.training import TrainingConfig, held_out_loss, train
from minimoment.torch.catalog import decay_groups

_documents = cache(read_documents)


def complete(
    results: Results,
    tasks: Sequence[Task],
    data: Path,
    device: str = "cpu",
    compiled: bool = False,
) -> None:
    """Train every run of the tasks that the results lack."""
    where = parse_device(device)
    for task in tasks:
        wanted = job(task, data)
        for record in results.records.values():
            if record["task"] == task.name and record["job"] != wanted:
                raise InputError(
                    f"{results.path} holds runs of {task.name} on other text or at other sizes: "
                    f"{record['job']}, not {wanted}. Name a new file with --results."
                )
    results.path.parent.mkdir(parents=True, exist_ok=True)
    for task in tasks:
        torch.compiler.reset()  # Or the tasks together would pass its limit of recompilations.
        for run in results.missing(task):
            results.append(measure(run, data, where, compiled and not task.model))
            print(
                f"{task.name}, {run.entrant}, rate {run.rate:g}, seed {run.seed}: "
                f"loss {results.loss(run):.4f} in {results[run]['seconds']:.0f} s",
                file=sys.stderr,
            )


def measure(run: Run, data: Path, device: torch.device, compiled: bool) -> Record:
    """Train once."""
    task, entrant, rate, seed = run
    start, initial_loss = _start(task, data, seed, device)
    gc.collect()  # The model and optimizer of the run before.
    began = time.perf_counter()
    model = copy.deepcopy(start).to(device)
    if "master_bits" in FORMATS[entrant.format]:
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.bfloat16()
    if compiled:
        eager, fast = model.forward, torch.compile(model.forward, dynamic=False)
        model.forward = lambda **inputs: (fast if model.training else eager)(**inputs)
    outcome = train(
        model,
        _choice(entrant),
        _batches(task, data, seed),
        _settings(task, rate, seed),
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
        "seconds": round(time.perf_counter() - began, 1),
        "job": job(task, data),
        "machine": {**describe_machine(device), "python": platform.python_version()},
    }


def job(task: Task, data: Path) -> Record:
    """What must be the same in two runs of a task for their losses to compare."""
    sizes = ["steps", "batch_size", "sequence_length", "held_out_batches", "passes"]
    sizes += ["model", "lora_rank"] if task.model else ["width", "layers", "vocabulary"]
    return {**{name: getattr(task, name) for name in sizes}, "text": _digest(data)}


@cache
def _digest(data: Path) -> str:
    return hashlib.sha256(json.dumps(_documents(data)).encode()).hexdigest()[:12]


class _Bitsandbytes(OptimizerChoice):
    def build(
        self,
        model: torch.nn.Module,
        *,
        weight_decay: float,
        max_grad_norm: float | None,
        accumulation: int = 1,
        **adam: Any,
    ) -> tuple[torch.optim.Optimizer, Callable[[], object]]:
        from bitsandbytes.optim import AdamW8bit

        optimizer = AdamW8bit(decay_groups(model), weight_decay=weight_decay, **adam)
        return optimizer, clip_then_step(optimizer, list(model.parameters()), max_grad_norm)

    def backend(self, optimizer: Any) -> str:
        return "bitsandbytes"


def _choice(entrant: Entrant) -> OptimizerChoice:
    for algorithm, name in CLASS_NAMES.items():
        if name == entrant.optimizer:
            return OptimizerChoice(name, Recipe(algorithm, FORMATS[entrant.format]))
    return (_Bitsandbytes if entrant == BITSANDBYTES else OptimizerChoice)(entrant.optimizer)


def _settings(task: Task, rate: float, seed: int) -> TrainingConfig:
    return TrainingConfig(
        rate,
        seed=seed,
        evaluations=task.evaluations,
        upcast=task.passes == "fp32",
        autocast=task.passes == "bf16",
        accumulation=task.accumulation,
    )


@lru_cache(maxsize=1)
def _source(task: Task, data: Path) -> tuple[ModelSource, Tokenizer]:
    if task.model:
        source = find_model(task.model)
    else:
        shape = llama(task.width, task.layers, task.vocabulary)
        source = ModelSource(transformers.LlamaConfig(**shape))
    return source, source.tokenizer(_documents(data))


@lru_cache(maxsize=1)
def _batches(task: Task, data: Path, seed: int) -> Batches:
    return make_batches(
        _documents(data),
        _source(task, data)[1],
        steps=task.steps,
        batch_size=task.batch_size,
        sequence_length=task.sequence_length,
        held_out_batches=task.held_out_batches,
        held_out_batch_size=max(1, task.batch_size // task.accumulation),
        seed=seed,
    )


@lru_cache(maxsize=1)
def _start(
    task: Task, data: Path, seed: int, device: torch.device
) -> tuple[torch.nn.Module, float]:
    """The weights that every entrant starts from, exact in bf16, and their held-out loss."""
    model = _source(task, data)[0].build(lora_rank=task.lora_rank, seed=seed)
    for weight in model.parameters():
        weight.data.copy_(weight.data.bfloat16())
    held_out = _batches(task, data, seed).held_out
    loss = held_out_loss(model.to(device), held_out, _settings(task, 0.0, seed))
    return model.cpu(), loss
