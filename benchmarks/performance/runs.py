"""Print the reports of `minimoment bench` for each argument, which is one run's flags.

`--peers release` stands for the first release's optimizers. Each of ours is given its speed over
its own namesake's, as the median of the rounds.
"""

import json
import operator
import sys
from dataclasses import dataclass
from statistics import median
from typing import Any
from unittest import mock

import torch

from benchmarks.performance import release
from minimoment.cli._output import stdout_to_stderr
from minimoment.core.algorithms import CLASS_NAMES, DROP_IN_NAMES, OPTIM_NAMES
from minimoment.step.recipes import parse_options
from minimoment.tools.bench.bench import bench
from minimoment.tools.bench.third_party import THIRD_PARTY, ThirdPartyOptimizer

_TYPES = {"rounds": int, "max_grad_norm": float, "optim": str.split, "peers": str.split}


@dataclass(frozen=True)
class _Released(ThirdPartyOptimizer):
    def build(self, model: torch.nn.Module, **adam: Any) -> torch.optim.Optimizer:
        optimizers = release.module("torch.optimizers")
        return getattr(optimizers, self.class_name)(model, **self.arguments(model), **adam)


def run(flags: str) -> dict[str, Any]:
    namesakes = {name: f"released_{name}" for name in DROP_IN_NAMES if "release" in flags}
    words = flags.replace("release", ",".join(namesakes.values())).replace("--", "").split()
    pairs = zip(words[::2], words[1::2], strict=True)
    given: dict[str, Any] = {flag: _TYPES.get(flag, str)(value) for flag, value in pairs}
    options = parse_options(given.get("optim_args"))
    released = {
        theirs: _Released(
            "minimoment", f"minimoment.{CLASS_NAMES[OPTIM_NAMES[ours]]}", lambda _: options
        )
        for ours, theirs in namesakes.items()
    }
    with mock.patch.dict(THIRD_PARTY, released):
        report = bench(**given)
    results = {result["optimizer"]: result for result in report["results"]}
    for ours, theirs in namesakes.items():
        rounds = results.pop(theirs)["samples"], results[ours]["samples"]
        results[ours]["over_release"] = median(map(operator.truediv, *rounds))
    for result in results.values():
        del result["samples"]
    report["machine"]["vectors"] = torch.backends.cpu.get_cpu_capability()
    return {**report, "results": list(results.values())}


if __name__ == "__main__":
    with stdout_to_stderr():
        reports = list(map(run, sys.argv[1:]))
    print(json.dumps(reports))
