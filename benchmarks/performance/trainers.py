"""Print as JSON how long real trainers take to clip and step: `trainers.py DEVICE`.

The time runs from the trainer's call of its clip to the end of `optimizer.step()`, with the device
idle at both ends. Short runs with torch's fused AdamW and with `AdamFactored` take turns.
"""

import json
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

from benchmarks.markdown import table

Figures = dict[str, Any]


class Case(NamedTuple):
    trainer: str
    dtype: str
    model: str = "full"
    #: The least speed over torch's.
    floor: float = 1.5


CASES = {
    "Trainer, fp32": Case("transformers", "float32", floor=1.8),
    "Trainer, bf16": Case("transformers", "bfloat16", floor=2.0),
    "Trainer, LoRA": Case("transformers", "float32", "lora", floor=1.2),
    "Trainer, a tiny model": Case("transformers", "float32", "tiny", floor=1.2),
    "Accelerate, fp32": Case("accelerate", "float32"),
    "Accelerate, bf16": Case("accelerate", "bfloat16"),
    "Lightning, fp32": Case("lightning", "float32"),
    "Lightning, bf16": Case("lightning", "bfloat16"),
}
#: The width, the layers and the vocabulary of a Llama.
_SHAPES = {"cpu": (640, 8, 5120), "cuda": (2048, 16, 32000), "tiny": (128, 3, 512)}
_TURNS, _STEPS, _WARM_UP = 3, 7, 2


def measure() -> Figures:
    """In a process of its own, since `register()` patches the trainers."""
    command = [sys.executable, "-m", __name__, "cpu"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def as_table(figures: Figures) -> str:
    rows = (
        [
            name,
            f"{run['parameters'] / 1e6:,.1f}M",
            *(f"{1e3 * run[key]:.2f}" for key in ("torch", "ours")),
            f"{run['torch'] / run['ours']:.2f}x",
        ]
        for name, run in figures["cases"].items()
    )
    return table(["Clip and step", "Trained", "torch, ms", "`AdamFactored`, ms", "Speed"], rows)


def below_floor(figures: Figures) -> Iterator[str]:
    for name, run in figures["cases"].items():
        if (speed := run["torch"] / run["ours"]) < CASES[name].floor:
            yield f"{name}: {speed:.2f} times torch's speed, not {CASES[name].floor}"


@contextmanager
def _timed(owner: Any, clip: str, device: str, seconds: list[float]) -> Iterator[None]:
    """Time each step, from the call of the method `clip` of the class `owner`."""
    from unittest import mock

    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    original = getattr(owner, clip)

    def now() -> float:
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def begin(*args: Any, **kwargs: Any) -> Any:
        seconds.append(now())
        return original(*args, **kwargs)

    def end(*_: Any) -> None:
        seconds[-1] = now() - seconds[-1]

    with mock.patch.object(owner, clip, begin), register_optimizer_step_post_hook(end):
        yield


def _build_model(case: Case, device: str) -> Any:
    import torch
    import transformers

    width, layers, vocabulary = _SHAPES["tiny" if case.model == "tiny" else device]
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        vocab_size=vocabulary,
    )
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config).to(getattr(torch, case.dtype))
    if case.model == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model


def _optimizer(model: Any, ours: bool) -> Any:
    import torch

    import minimoment as mm

    if ours:
        return mm.AdamFactored(model, 1e-5)
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def _in_transformers(model: Any, rows: Any, ours: bool, timed: Callable[..., Any]) -> None:
    import accelerate
    import transformers

    with tempfile.TemporaryDirectory() as folder, timed(accelerate.Accelerator, "clip_grad_norm_"):
        arguments = transformers.TrainingArguments(
            folder,
            optim="adamw_factored" if ours else "adamw_torch_fused",
            use_cpu=model.device.type == "cpu",
            per_device_train_batch_size=1,
            max_steps=len(rows),
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        transformers.Trainer(model, arguments, train_dataset=data).train()


def _in_accelerate(model: Any, rows: Any, ours: bool, timed: Callable[..., Any]) -> None:
    import accelerate

    accelerator = accelerate.Accelerator(cpu=model.device.type == "cpu")
    model, optimizer = accelerator.prepare(model, _optimizer(model, ours))
    with timed(accelerate.Accelerator, "clip_grad_norm_"):
        for batch in rows.to(model.device).split(1):
            accelerator.backward(model(batch, labels=batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def _in_lightning(model: Any, rows: Any, ours: bool, timed: Callable[..., Any]) -> None:
    import lightning.pytorch as pl
    from torch.utils.data import DataLoader

    class Module(pl.LightningModule):
        def training_step(self, batch: Any) -> Any:
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self) -> Any:
            return _optimizer(self.model, ours)

        def cpu(self) -> Any:  # Lightning would move the model off the GPU after each run.
            return self

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module = Module()
    module.model = model
    trainer = pl.Trainer(
        accelerator=model.device.type, devices=1, max_epochs=1, gradient_clip_val=1, barebones=True
    )
    with timed(pl.plugins.Precision, "clip_grad_by_norm"):
        trainer.fit(module, DataLoader(rows))


_TRAINERS = {
    "transformers": _in_transformers,
    "accelerate": _in_accelerate,
    "lightning": _in_lightning,
}


def _time(case: Case, device: str) -> dict[str, float]:
    import torch

    model, rows = _build_model(case, device), torch.randint(512, (_STEPS, 8))
    samples: dict[str, list[float]] = {"torch": [], "ours": []}
    for name in _TURNS * list(samples):
        seconds: list[float] = []
        _TRAINERS[case.trainer](
            model, rows, name == "ours", lambda *clip, to=seconds: _timed(*clip, device, to)
        )
        samples[name] += seconds[_WARM_UP:]
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    return {"parameters": trained, **{name: median(each) for name, each in samples.items()}}


def main(device: str) -> None:
    import torch

    import minimoment as mm
    from minimoment.cli._output import print_json, stdout_to_stderr
    from minimoment.tools.bench.devices import describe_machine

    mm.register()
    with stdout_to_stderr():
        cases = {name: _time(x, device) for name, x in CASES.items() if find_spec(x.trainer)}
    print_json({"machine": describe_machine(torch.device(device)), "cases": cases})


if __name__ == "__main__":
    main(sys.argv[1])
