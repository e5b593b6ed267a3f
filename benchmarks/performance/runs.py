"""Print the reports of `minimoment bench` for each argument, which is one run's flags."""

import json
import sys
from typing import Any

import torch

from minimoment.cli._output import stdout_to_stderr
from minimoment.tools.bench.bench import bench

_TYPES = {"rounds": int, "max_grad_norm": float, "optim": str.split, "peers": str.split}


def run(flags: str) -> dict[str, Any]:
    words = flags.replace("--", "").split()
    pairs = zip(words[::2], words[1::2], strict=True)
    report = bench(**{flag: _TYPES.get(flag, str)(value) for flag, value in pairs})
    for result in report["results"]:
        del result["samples"]
    report["machine"]["vectors"] = torch.backends.cpu.get_cpu_capability()
    return report


if __name__ == "__main__":
    with stdout_to_stderr():
        reports = list(map(run, sys.argv[1:]))
    print(json.dumps(reports))
