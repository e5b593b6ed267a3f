"""The time of `minimoment plan` beyond its imports, for runs that do not fit a 24 GB card."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.markdown import table

#: The most seconds for each model.
LIMITS = {"Llama-3-8B": 3.0, "Qwen3-30B-A3B": 5.0}
_FLAGS = (
    "--gpu RTX4090 --host_memory 128 --max_length 4096 --gradient_checkpointing --bf16 "
    "--per_device_train_batch_size 1 --gradient_accumulation_steps 8"
)
_PROGRAM = """
import sys, time, peft, minimoment.tools.doctor, minimoment.tools.plan.changes
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM
from minimoment.cli import app
began = time.perf_counter()
app(sys.argv[1:], standalone_mode=False)
print(time.perf_counter() - began)
"""


def _seconds(model: object) -> float:
    command = [sys.executable, "-c", _PROGRAM, "plan", "--model", str(model), *_FLAGS.split()]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def measure() -> dict[str, float]:
    from tests.tools.plan.known import known_model

    with tempfile.TemporaryDirectory() as folder:
        models = {name: known_model(Path(folder), name) for name in LIMITS}
        return {name: median(_seconds(model) for _ in range(3)) for name, model in models.items()}


def as_table(figures: dict[str, float]) -> str:
    return table(["`plan` of", "Seconds"], ([key, f"{s:.1f}"] for key, s in figures.items()))


def below_floor(figures: dict[str, float]) -> Iterator[str]:
    for name, seconds in figures.items():
        if seconds > LIMITS[name]:
            yield f"the plan of {name} takes {seconds:.1f} s, not {LIMITS[name]:g}"
