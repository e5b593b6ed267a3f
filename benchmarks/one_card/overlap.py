"""How well offload overlaps computing, copying and stepping, on the simulated GPU.

`python -m benchmarks.one_card.overlap` gives each operation, copied byte and stepped parameter a
delay, and prints a window's time over that of its slowest part. It is a simulation of the order of
the work, and says nothing of any GPU's speed. `--save` publishes the figures.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers

import minimoment as mm
from benchmarks.markdown import table
from minimoment.torch.layerwise import bus
from tests.simulation import device
from tests.simulation.device.timing import delays

PUBLISHED = Path(__file__).with_name("published") / "overlap.json"
#: A block's weights are then 23 times its input. Llama-3-8B's are 26 times, at 2,048 tokens.
LAYERS, WIDTH, TOKENS = 32, 64, 36
#: It is well above what the simulation itself takes for an operation.
OPERATION_SECONDS = 1e-3


class Case(NamedTuple):
    """`copy` and `step` are a block's times, as multiples of that of its forward pass."""

    micro_batches: int
    copy: float
    step: float


CASES = {
    "computing is slowest": Case(4, copy=0.5, step=4),
    "computing and stepping are close": Case(4, copy=1, step=12),
    "one micro-batch": Case(1, copy=0.7, step=2),
    "copying is slowest": Case(4, copy=8, step=4),
    "copying forward, computing backward": Case(4, copy=3, step=4),
    "stepping is slowest": Case(1, copy=0.7, step=12),
}
PARTS = {"operations": "Computing", "to_device": "Copies up", "to_host": "Down", "steps": "Steps"}


def measure(case: Case, rounds: int) -> dict[str, float]:
    """The median seconds of a window, and of each of its parts."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    optimizer = mm.AdamFactored(model, momentum=False, master_bits=20, max_grad_norm=1.0)
    mm.layerwise(model, optimizer, clip="predicted", offload=True)
    tokens = torch.randint(config.vocab_size, (1, TOKENS), device=device.DEVICE)

    def window() -> dict[str, float]:
        delays.busy.clear()
        began = time.perf_counter()
        for _ in range(case.micro_batches):
            model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.accelerator.synchronize()
        return {"window": time.perf_counter() - began, **delays.busy}

    delays.operation = delays.copied_byte = 0
    window()
    delays.operation = OPERATION_SECONDS
    delays.busy.clear()
    with torch.no_grad():
        model.model(input_ids=tokens, use_cache=False)
    torch.accelerator.synchronize()
    forward = delays.busy["operations"] / LAYERS
    block_bytes = sum(each.nbytes for each in model.model.layers[0].parameters())
    delays.copied_byte = case.copy * forward / block_bytes

    def delay_step(inputs: Any, norms: Any) -> None:
        if inputs.tensors[0].is_cpu:
            time.sleep(case.step * forward)
            delays.busy["steps"] += case.step * forward

    optimizer.register_update_hook(delay_step)
    windows = [window() for _ in range(rounds)]
    return {key: round(median(each[key] for each in windows), 2) for key in ("window", *PARTS)}


def overlap_table(figures: dict[str, dict[str, float]]) -> str:
    rows = []
    for name, seconds in figures.items():
        ratio = seconds["window"] / max(seconds[part] for part in PARTS)
        times = (f"{seconds[key]:.1f} s" for key in (*PARTS, "window"))
        rows.append([name, *times, f"{ratio:.2f}"])
    return table(["Simulated case", *PARTS.values(), "Window", "Over the slowest"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.one_card.overlap", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    device.install()
    torch.set_num_threads(1)
    bus.BUFFER_BYTES = 16 << 10  # A block goes in several pieces, as a real one does.
    figures = {name: measure(case, options.rounds) for name, case in CASES.items()}
    print(overlap_table(figures))
    if options.save:
        PUBLISHED.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
