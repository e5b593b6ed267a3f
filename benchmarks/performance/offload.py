"""The host's step under offload, beside the DeepSpeedCPUAdam that ZeRO's offload runs.

Ours steps one block of bf16 weights, and takes its norm and clips as it does under offload.
DeepSpeed's steps that block's fp32 masters. Its own clip and its copy back to bf16 are left out.
"""

import random
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.markdown import table

DEEPSPEED = "`DeepSpeedCPUAdam`"
#: Each one's class, its options, and its least speed over DeepSpeed's.
CASES = {
    "`AdamW`": ("AdamW", {}, 1.5),
    "`AdamFactored`": ("AdamFactored", {}, 1.5),
    "`AdamFactored`, no momentum, 20 bits": (
        "AdamFactored",
        {"momentum": False, "master_bits": 20},
        2.0,
    ),
}
#: The Llama of this size has blocks of 51M parameters.
_SIZE, _ROUNDS, _WARM_UP = 500_000_000, 15, 2


def measure() -> dict[str, float]:
    """Each one's median milliseconds."""
    import torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    import minimoment as mm
    from minimoment.tools.bench.shapes import build_meta_model, materialize

    block, masters = build_meta_model("llama", _SIZE).layers[:2]
    materialize(block, torch.bfloat16, torch.device("cpu"))
    materialize(masters, torch.float32, torch.device("cpu"))
    optimizers = {DEEPSPEED: DeepSpeedCPUAdam(list(masters.parameters()), 1e-5, weight_decay=0.01)}
    for name, (cls, options, _) in CASES.items():
        optimizers[name] = getattr(mm, cls)(block, 1e-5, max_grad_norm=1.0, **options)
    samples: dict[str, list[float]] = {name: [] for name in optimizers}
    for turn in range(_WARM_UP + _ROUNDS):
        for name in random.Random(turn).sample(list(optimizers), len(optimizers)):
            began = time.perf_counter()
            optimizers[name].step()
            samples[name].append(time.perf_counter() - began)
    return {name: 1e3 * median(seconds[_WARM_UP:]) for name, seconds in samples.items()}


def as_table(figures: dict[str, float]) -> str:
    rows = ([name, f"{ms:.1f}", f"{figures[DEEPSPEED] / ms:.2f}x"] for name, ms in figures.items())
    return table(["A block's step on the host", "ms", "Speed"], rows)


def below_floor(figures: dict[str, float]) -> Iterator[str]:
    for name, (*_, floor) in CASES.items():
        if (speed := figures[DEEPSPEED] / figures[name]) < floor:
            yield f"{name} on the host: {speed:.2f} times DeepSpeed's speed, not {floor}"
