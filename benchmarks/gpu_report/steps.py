"""Print what `minimoment bench` finds with each set of flags: `steps.py DEVICE FLAGS...`."""

import gc
import sys
from typing import Any

import torch

from benchmarks.performance import runs
from minimoment.cli._output import print_json, stdout_to_stderr


def bench(device: str, flags: str) -> dict[str, Any]:
    gc.collect()
    torch.cuda.empty_cache()  # On a GPU, the default size follows the memory that is free.
    size = "--size 200K" if device == "cpu" else ""
    return runs.run(f"--device {device} {size} --peers none {flags}")


if __name__ == "__main__":
    device, *formats = sys.argv[1:]
    with stdout_to_stderr():
        reports = {flags: bench(device, flags) for flags in formats}
    print_json(reports)
