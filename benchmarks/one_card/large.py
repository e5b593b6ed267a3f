"""Train a large model's shape for a few steps, and print its peak beside the plan's, as JSON.

It runs `minimoment run train.py ...` in this process, under a meter. By default it takes the CPU,
Llama-3-8B's shape and about 22 GiB. `--save` publishes the figures. Where it cannot run, the exit
status is 75.
"""

import argparse
import json
import math
import os
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from benchmarks.one_card import train
from minimoment.cli import app
from minimoment.cli._output import print_json, stdout_to_stderr
from minimoment.core.sizes import format_bytes
from minimoment.tools.bench.devices import describe_machine
from minimoment.tools.plan.job import build_job
from minimoment.tools.plan.planner import make_plan
from minimoment.tools.profiling.memory import PeakMeter
from minimoment.tools.runconfig import read_setup

PUBLISHED = {
    "layerwise": Path(__file__).with_name("published") / "layerwise.json",
    "step_in_backward": Path(__file__).with_name("published") / "large.json",
    "offload": Path(__file__).with_name("published") / "offload.json",
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers")
_SIZES += ("num_attention_heads", "num_key_value_heads", "vocab_size")
#: The model type and the `_SIZES` of Llama-3-8B, of Qwen2.5-32B, and of a tiny model.
_SHAPES = {
    "8b": ("llama", 4096, 14336, 32, 32, 8, 128256),
    "32b": ("qwen2", 5120, 27648, 64, 40, 8, 152064),
    "tiny": ("llama", 128, 448, 4, 4, 1, 4008),
}
#: What must be free beyond the planned tensors, for the libraries and the allocator's slack.
_ROOM = {"cpu": 4 << 30, "cuda": 1 << 29}


class CannotRun(Exception):
    """This machine cannot do the run, for example because it has too little memory."""


def flags_of(options: argparse.Namespace) -> list[str]:
    """The flags that the script and `minimoment plan` both get, other than their folders."""
    clip = ",clip=predicted" if options.mode == "offload" else ""
    least = f"momentum=false,master_bits={options.master_bits}{clip}"
    if options.mode == "ordinary":
        optim = "adamw_torch_fused"
    elif options.adamw:
        optim = f"adamw_16bit_moment --optim_args {options.mode}=true"
    else:
        optim = f"adamw_factored --optim_args {options.mode}=true,{least}"
    return (
        f"--optim {optim} "
        f"--gradient_accumulation_steps {options.accumulation} --gradient_checkpointing "
        f"--per_device_train_batch_size 1 --max_length {options.tokens} "
        f"--max_steps {options.steps} --use_cpu {str(options.device == 'cpu').lower()} "
        "--save_strategy no --report_to none --logging_steps 1 --logging_nan_inf_filter false "
        "--disable_tqdm true"
    ).split()


def check_machine(device: str, planned: int) -> None:
    if device == "cuda" and torch.cuda.device_count() != 1:
        raise CannotRun("It needs one GPU, and no other in CUDA_VISIBLE_DEVICES.")
    free = psutil.virtual_memory().available if device == "cpu" else torch.cuda.mem_get_info()[0]
    if free < (needed := planned + _ROOM[device]):
        raise CannotRun(f"It needs {format_bytes(needed)}, and {format_bytes(free)} are free.")


def limit_gpu(card_gib: float) -> None:
    """Leave torch what a card of this size would, beside this process's CUDA context."""
    free, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(
        min((card_gib * 2**30 - (total - free)) / total, 1.0)
    )


def gpu_bytes() -> tuple[int, int]:
    """The most that torch's allocator has held, and what CUDA holds besides."""
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_reserved(), total - free - torch.cuda.memory_reserved()


def has_moved(number: int, weight: torch.Tensor) -> bool:
    first, parts = train.first_values(number, weight), weight.data.view(-1).split(train.PERIOD)
    return any(not torch.equal(part, first[: len(part)]) for part in parts)


def check_training(trainer: Any) -> dict[str, Any]:
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    losses, norms = ([float(entry[key]) for entry in logs] for key in ("loss", "grad_norm"))
    if len(losses) != trainer.args.max_steps or not all(
        0 < each < math.inf for each in (*losses, *norms)
    ):
        raise ArithmeticError(f"The losses are {losses}, and the gradients' norms {norms}.")
    # A norm's weights are near 1, where a few steps seldom reach the next bf16 value.
    weights = enumerate(trainer.model.named_parameters())
    moved = {name: has_moved(number, w) for number, (name, w) in weights if w.dim() > 1}
    if still := [name for name in moved if not moved[name]]:
        raise ArithmeticError(f"These weights have not moved: {', '.join(still)}.")
    return {"losses": losses, "grad_norms": norms, "matrices_moved": len(moved)}


def measure(options: argparse.Namespace) -> dict[str, Any]:
    device, flags = options.device, flags_of(options)
    with tempfile.TemporaryDirectory() as folder:
        kind, *sizes = _SHAPES["tiny" if options.tiny else options.shape]
        config = {"model_type": kind, "dtype": "bfloat16", **dict(zip(_SIZES, sizes, strict=True))}
        Path(folder, "config.json").write_text(json.dumps(config))
        words = [*flags, "--model_name_or_path", folder, "--output_dir", folder]
        plan = make_plan(build_job(read_setup([], words)))
        check_machine(device, plan.peak)
        if device == "cuda":
            check_machine("cpu", plan.host_peak)
        if options.mode == "offload":
            words.append("--build_on_cpu")
        if options.card and device == "cuda":
            limit_gpu(options.card)
        began, ours = time.monotonic(), sys.modules["__main__"]
        with mock.patch.object(sys, "path", [*sys.path]), PeakMeter(device) as meter:
            app(["run", train.__file__, *words], standalone_mode=False)
            seconds = time.monotonic() - began
            reserved, context = gpu_bytes() if device == "cuda" else (None, None)
        script, sys.modules["__main__"] = sys.modules["__main__"], ours
    return {
        "command": " ".join(["minimoment run train.py", *flags]),
        "machine": describe_machine(torch.device(device)),
        "parameters": plan.parameters,
        "tokens": options.tokens,
        "backend": "+".join(getattr(script.trainer.optimizer.optimizer, "backends", ["torch"])),
        **check_training(script.trainer),
        "seconds": round(seconds),
        "tokens_per_second": options.tokens * options.accumulation / script.timer.last_step_seconds,
        "phase": plan.peak_phase,
        "planned_bytes": plan.peak + (plan.host_peak if device == "cpu" else 0),
        "planned_at_peak": plan.at_peak,
        "planned_host_bytes": plan.host_needed,
        "measured_bytes": meter.added_bytes,
        "reserved_bytes": reserved,
        "context_bytes": context,
        "peak_rss_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.one_card.large", description=__doc__)
    parser.add_argument("--device", choices=list(_ROOM), default="cpu")
    parser.add_argument("--mode", choices=[*PUBLISHED, "ordinary"], default="layerwise")
    parser.add_argument("--adamw", action="store_true", help="our AdamW, not the least state")
    parser.add_argument("--steps", type=int, choices=range(2, 9), default=2, metavar="2-8")
    parser.add_argument("--shape", choices=("8b", "32b"), default="8b")
    parser.add_argument("--card", type=float, metavar="GIB", help="use no more of the GPU")
    parser.add_argument("--master_bits", type=int, choices=(16, 20, 24, 32), default=16)
    parser.add_argument("--tokens", type=int, default=32, help="in a micro-batch")
    parser.add_argument("--accumulation", type=int, default=2, help="micro-batches in a step")
    parser.add_argument("--tiny", action="store_true", help="try the script on a tiny model")
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args(words)
    if options.tokens < 2 or not 1 <= options.accumulation <= 64:
        parser.error("--tokens must be 2 or more, and --accumulation from 1 to 64.")
    if options.save and options.mode not in PUBLISHED:
        parser.error(f"--save is for the modes {', '.join(PUBLISHED)}.")
    try:
        with stdout_to_stderr():
            figures = measure(options)
    except CannotRun as cause:
        print(f"Nothing was run. {cause}", file=sys.stderr)
        return os.EX_TEMPFAIL
    print_json(figures)
    if options.save:
        PUBLISHED[options.mode].write_text(json.dumps(figures, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
