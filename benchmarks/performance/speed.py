"""Runs of `minimoment bench`, each in a process of its own."""

import json
import subprocess
import sys
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.markdown import table
from minimoment.core.optimizers import CLASS_NAMES, NAMES

Reports = dict[str, dict[str, Any]]

#: The flags of a run, and the least speed over torch's fused AdamW that we hold ourselves to.
FLOORS = {
    "--dtype fp32": {"adamw_mini": 1.4, "adamw_16bit_moment": 1.0},
    "--dtype bf16": {"adamw_mini": 1.3},
    "--dtype bf16 --optim_args moments=fp8,master_bits=24": {"adamw_factored": 1.0},
    "--max_grad_norm 1": {"adamw_factored": 1.6},
    "--shapes lora": {"adamw_mini": 1.0},
    "--shapes in_out": {},
}
#: The rounds of one process agree far better than processes do, so a step is timed in several.
_RUNS = 5
_SIZES = ("50M", "500M")


def _bench(flags: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "minimoment", "bench", "--json", *flags.split()]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    for result in report["results"]:
        del result["samples"]
    return report


def _repeated(flags: dict[str, str]) -> Reports:
    """The medians of several runs with each set of flags. The sets take turns."""
    passes = [list(map(_bench, flags.values())) for _ in range(_RUNS)]
    return {name: _medians(runs) for name, *runs in zip(flags, *passes, strict=True)}


def _medians(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """One report with the median of each timing, and with every run's speed."""
    results = []
    for same in zip(*(run["results"] for run in runs), strict=True):
        timings = ("step_seconds", "speedup", "bandwidth_share")
        middle = {key: median(each[key] for each in same) for key in timings}
        results.append({**same[0], **middle, "speedups": [each["speedup"] for each in same]})
    rate = median(run["bandwidth"]["bytes_per_second"] for run in runs)
    bandwidth = {**runs[0]["bandwidth"], "bytes_per_second": rate}
    return {**runs[0], "bandwidth": bandwidth, "results": results}


def measure_steps() -> Reports:
    return _repeated({flags: f"{flags} --peers none --rounds 25" for flags in FLOORS})


def measure_peers() -> Reports:
    return {"all": _bench("--optim adamw_mini --rounds 7")}


def measure_scale() -> Reports:
    return _repeated({size: f"--size {size} --optim adamw_mini --peers none" for size in _SIZES})


def below_floor(reports: Reports) -> Iterator[str]:
    for flags, report in reports.items():
        for result in report["results"]:
            if result["speedup"] < FLOORS[flags].get(result["optimizer"], 0):
                yield f"{_name(result)} with {flags}"


def _name(result: dict[str, Any]) -> str:
    optim = result["optimizer"]
    if optim in NAMES:
        return f"`{CLASS_NAMES[NAMES[optim]]}`"
    if optim == "adamw_torch":
        return "torch's fused AdamW"
    return f"{optim} {result['version']}, `{result['backend']}`"


def _time(result: dict[str, Any]) -> str:
    milliseconds = 1e3 * result["step_seconds"]
    return f"{milliseconds:.{1 if milliseconds >= 10 else 2}f}"


def _speed(result: dict[str, Any]) -> str:
    runs = result.get("speedups")
    spread = f" ({min(runs):.2f}-{max(runs):.2f})" if runs else ""
    return f"{result['speedup']:.2f}x{spread}, {result['bandwidth_share']:.0%}"


def steps_table(reports: Reports) -> str:
    rows = []
    for flags, report in reports.items():
        theirs, *ours = report["results"]
        rows.append([f"`{flags}`", _time(theirs), *map(_speed, ours)])
    return table(["`minimoment bench`", "torch, ms", *map(_name, ours)], rows)


def peers_table(reports: Reports) -> str:
    (report,) = reports.values()
    count = report["settings"]["parameters"]
    rows = (
        [_name(each), f"{each['state_bytes'] / count:.1f}", _time(each), f"{each['speedup']:.2f}x"]
        for each in sorted(report["results"], key=lambda result: result["step_seconds"])
    )
    return table(["Optimizer", "State, bytes a parameter", "Step, ms", "Speed"], rows)


def scale_table(reports: Reports) -> str:
    rows = []
    for report in reports.values():
        count = report["settings"]["parameters"]
        times = (f"{1e9 * each['step_seconds'] / count:.2f}" for each in report["results"])
        rows.append([f"{count:,}", *times])
    return table(["Parameters", *(f"{_name(each)}, ns each" for each in report["results"])], rows)
