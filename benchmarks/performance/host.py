"""The host's time for a GPU step, with the launches stubbed out, beside torch's fused AdamW.

It needs no GPU. Torch loses all that it does in C++ before a launch, such as the checks of its
tensors, and we keep ours. The host's work does not depend on the tensors' sizes, so they are small.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.markdown import table
from minimoment.core.algorithms import CLASS_NAMES

#: For each case, each optimizer's milliseconds.
Figures = dict[str, dict[str, float]]

TORCH = "torch's fused AdamW"
#: The shapes, their size, and the share of the gradients that is missing at a step.
CASES = {
    "448 LoRA tensors": ("lora", None, 0.0),
    "The 291 tensors of an 8B model": ("llama", 1_760_000, 0.0),
    "The same, with another eighth of the gradients missing at each step": (
        "llama",
        1_760_000,
        1 / 8,
    ),
}
_OURS = [CLASS_NAMES[name] for name in ("adamw", "mini", "factored")]
_ROUNDS, _WARM_UP = 200, 5
#: The most that ours may take, as a multiple of torch's time.
_LIMIT = 1.5


def measure() -> Figures:
    """In a process of its own, where Triton's back end takes CPU tensors."""
    command, environment = [sys.executable, "-m", __name__], {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def as_table(figures: Figures) -> str:
    rows = ([case, *(f"{each:.2f}" for each in times.values())] for case, times in figures.items())
    return table(["Host time of a step, ms", TORCH, *(f"`{name}`" for name in _OURS)], rows)


def below_floor(figures: Figures) -> Iterator[str]:
    for case, times in figures.items():
        slower = (name for name in _OURS if times[name] > _LIMIT * times[TORCH])
        yield from (
            f"`{name}` takes over {_LIMIT} times torch's host time: {case}" for name in slower
        )


def _time(shapes: str, size: int | None, missing: float) -> dict[str, float]:
    """Medians of CPU time. As in training, each step has new gradients and another rate."""
    import torch

    import minimoment as mm
    from minimoment.kernels.gpu import compiler
    from minimoment.tools.bench.shapes import build_meta_model, materialize

    def launch(*arguments: object, **options: object) -> None:
        pass

    compiler.launcher = lambda variant, ops: launch
    torch._fused_adamw_ = torch._foreach_add_ = launch
    materialize(model := build_meta_model(shapes, size), torch.bfloat16, torch.device("cpu"))
    parameters, dice = list(model.parameters()), random.Random(0)
    optimizers = {TORCH: torch.optim.AdamW(parameters, fused=True)}
    optimizers |= {name: getattr(mm, name)(model, backend="triton") for name in _OURS}
    samples: dict[str, list[float]] = {name: [] for name in optimizers}
    for turn in range(_WARM_UP + _ROUNDS):
        present = [turn == 0 or dice.random() >= missing for _ in parameters]
        for name, optimizer in dice.sample(list(optimizers.items()), len(optimizers)):
            for parameter, has in zip(parameters, present, strict=True):
                parameter.grad = torch.empty_like(parameter) if has else None
            for group in optimizer.param_groups:
                group["lr"] *= 0.999
            began = time.thread_time()
            optimizer.step()
            samples[name].append(time.thread_time() - began)
    return {name: 1e3 * median(seconds[_WARM_UP:]) for name, seconds in samples.items()}


if __name__ == "__main__":
    print(json.dumps({case: _time(*arguments) for case, arguments in CASES.items()}))
