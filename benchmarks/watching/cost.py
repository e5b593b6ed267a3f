"""The time and memory that `watch` adds to SmolLM2-135M's training: `make watch-cost`.

The times of two whole runs vary by more than the watch adds, so its hooks are timed in the step.
Only the first check and the step before it have sequences of full length.
The earlier steps warm up.
"""

import functools
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import transformers

import minimoment as mm
from benchmarks.markdown import table
from minimoment.tools.profiling.memory import PeakMeter
from minimoment.tools.watch.handle import Watch

MODEL, TOKENS, EVERY = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 10
OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "torch's fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), 1e-5, fused=True),
    "`mm.AdamFactored`": lambda model: mm.AdamFactored(model, lr=1e-5),
}
#: The methods of `Watch` that a step of one process enters. None of them calls another.
WATCH_HOOKS = (
    "_before_backward",
    "_on_gradient",
    "_after_backward",
    "_before_optimizer_step",
    "_on_update",
    "_after_optimizer_step",
)


class Clock(transformers.TrainerCallback):
    """The CPU seconds of each step, and the watch's part of them."""

    def __init__(self) -> None:
        self.step_seconds: list[float] = []
        self.watch_seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step_seconds.append(-time.process_time())
        self.watch_seconds.append(0.0)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_seconds[-1] += time.process_time()

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def timed(*args: Any) -> Any:
            start = time.process_time()
            result = method(*args)
            self.watch_seconds[-1] += time.process_time() - start
            return result

        return timed

    @contextmanager
    def timing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in WATCH_HOOKS:
                timed = self._timed(getattr(Watch, name))
                stack.enter_context(mock.patch.object(Watch, name, timed))
            yield


def load(dtype: torch.dtype = torch.float32) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def batch(length: int) -> dict[str, torch.Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.randint(40_000, (length,)))


class Batches(torch.utils.data.IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return map(batch, [8] * (EVERY - 2) + [TOKENS] * 2)


def time_row(name: str, folder: str) -> list[str]:
    model, clock = load(), Clock()
    optimizer = OPTIMIZERS[name](model)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=EVERY,
        per_device_train_batch_size=1,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=Batches(), optimizers=(optimizer, None), callbacks=[clock]
    )
    with clock.timing():
        handle = mm.watch(model, optimizer, folder)
        trainer.train()
    handle.remove()
    ordinary, check = clock.watch_seconds[-2:]
    step = (sum(clock.step_seconds[-2:]) - ordinary - check) / 2
    share = ((EVERY - 1) * ordinary + check) / (EVERY * step)
    return [name, f"{step:.1f} s", f"{ordinary:.2f} s", f"{check:.2f} s", f"{share:.2%}"]


def peak_bytes(model: Any, folder: str | None) -> int:
    """The peak memory of tensors, Python and NumPy in two steps, each of them a check.

    The optimizer is SGD, which has no temporaries whose peak could hide the watch's.
    """
    optimizer, inputs = torch.optim.SGD(model.parameters(), 1e-5), batch(4)
    with PeakMeter() as meter:
        tracemalloc.start()
        handle = mm.watch(model, optimizer, folder, every=1) if folder else None
        for _ in range(2):
            model(**{name: row[None] for name, row in inputs.items()}).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        heap = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    if handle:
        handle.remove()
    return meter.added_bytes + heap


def memory_row(dtype: torch.dtype, folder: str) -> list[str]:
    model = load(dtype)
    # Untie the embeddings: the peak where autograd adds their gradients would hide the watch's.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    added = peak_bytes(model, folder) - peak_bytes(model, None)
    return [str(dtype).removeprefix("torch."), f"{added / 2**20:.1f} MiB"]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = [memory_row(dtype, folder) for dtype in (torch.bfloat16, torch.float32)]
        print(table(["Weights", "Memory added"], rows), flush=True)
        header = ["Optimizer", "Step", "Watch, ordinary step", "Watch, at a check", "Added"]
        print(table(header, [time_row(name, folder) for name in OPTIMIZERS]))


if __name__ == "__main__":
    main()
