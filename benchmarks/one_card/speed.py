"""The time of a whole step under `layerwise`, against the ordinary one with checkpointing.

`python -m benchmarks.one_card.speed` trains SmolLM2-135M on random tokens. The modes take their
steps in turn, so that all meet the same load. It prints a table, and `--save` publishes the times.
"""

import argparse
import copy
import json
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

import minimoment as mm
from benchmarks.markdown import table
from benchmarks.quality.sweep import SMOLLM
from minimoment.tools.bench.devices import describe_machine, time_call
from minimoment.tools.bench.models import find_model

PUBLISHED = Path(__file__).with_name("published") / "speed.json"
#: The first is the ordinary step. On a CPU the exact clip always takes a second pass.
CLIPS = {"ordinary": None, "one pass": "predicted", "two passes": "exact"}
#: The micro-batches of a step, and the tokens in each.
SHAPES = ((8, 128), (2, 1024))


def stepper(model: Any, clip: str | None, batches: torch.Tensor) -> Callable[[], None]:
    optimizer = mm.AdamFactored(model, 1e-5, momentum=False, master_bits=20, max_grad_norm=1.0)
    if clip:
        mm.layerwise(model, optimizer, clip=clip)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def step() -> None:
        for tokens in batches:
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(model: Any, shape: tuple[int, int], rounds: int) -> dict[str, list[float]]:
    """Each mode's times in seconds, without its first step."""
    batches = torch.randint(model.config.vocab_size, (shape[0], 1, shape[1]), device=model.device)
    steps = {name: stepper(copy.deepcopy(model), clip, batches) for name, clip in CLIPS.items()}
    times = [[time_call(step, model.device) for step in steps.values()] for _ in range(1 + rounds)]
    return {name: [round(row[index], 3) for row in times[1:]] for index, name in enumerate(CLIPS)}


def speed_table(figures: dict[str, Any]) -> str:
    """A ratio is the median of the rounds' own."""
    rows = []
    for shape, times in figures["seconds"].items():
        ordinary, *ours = times.values()
        ratios = (median(map(float.__truediv__, each, ordinary)) for each in ours)
        rows.append([shape, f"{median(ordinary):.2f} s", *(f"{ratio:.2f}x" for ratio in ratios)])
    return table(["Tokens in a step", "The ordinary step", "One pass", "With a second pass"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.one_card.speed", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    # Most CPUs emulate bf16, and such slow products would hide our own costs.
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    model = find_model(SMOLLM).build(dtype=dtype, device=options.device).train()
    seconds = {"{} x {:,}".format(*each): measure(model, each, options.rounds) for each in SHAPES}
    machine = describe_machine(options.device)
    figures = {"machine": machine, "dtype": options.dtype, "seconds": seconds}
    print(speed_table(figures))
    if options.save:
        PUBLISHED.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
