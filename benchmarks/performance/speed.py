"""Runs of `minimoment bench` in every format, with each instruction set."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any

from benchmarks.markdown import table
from minimoment.core.algorithms import CLASS_NAMES, OPTIM_NAMES

Reports = dict[str, dict[str, Any]]

_BF16 = "--dtype bf16 --optim_args"
#: The least speed of each Adam over torch's fused AdamW.
_FLOOR = 1.25
#: By the flags of a run, that floor with AVX-512.
FLOORS = {
    "--dtype fp32": _FLOOR,
    "--dtype fp32 --optim_args moments=fp32": _FLOOR,
    "--dtype fp32 --optim_args moments=fp8": _FLOOR,
    "--dtype bf16": _FLOOR,
    f"{_BF16} moments=fp8,master_bits=24": _FLOOR,
    f"{_BF16} moments=fp8,master_bits=16": 2.0,
    f"{_BF16} momentum=false,master_bits=20": 2.0,
    f"{_BF16} momentum=false,master_bits=16": 2.0,
    "--dtype fp16": _FLOOR,
    "--shapes lora": _FLOOR,
    "--shapes in_out": _FLOOR,
}
#: Makes our kernels and torch's those of a processor without AVX-512.
_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+64bit,+avx2,+f16c,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
}
#: The rounds of one process agree far better than processes do, so a step is timed in several.
_RUNS, _ROUNDS = 3, 9
_SIZES = ("50M", "500M")
_OURS = [CLASS_NAMES[name] for name in ("adamw", "mini", "factored")]


def _bench(flags: Iterable[str], environment: dict[str, str]) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "benchmarks.performance.runs", *flags]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def _repeated(flags: dict[str, str], **environment: str) -> Reports:
    """The medians of several runs with each set of flags. The sets take turns."""
    passes = [_bench(flags.values(), environment) for _ in range(_RUNS)]
    return {name: _medians(runs) for name, *runs in zip(flags, *passes, strict=True)}


def _medians(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """One report with the median of each timing, and with every run's speed."""
    results = []
    for same in zip(*(run["results"] for run in runs), strict=True):
        timings = "step_seconds", "speedup", "bandwidth_share"
        middle = {key: median(each[key] for each in same) for key in timings}
        results.append({**same[0], **middle, "speedups": [each["speedup"] for each in same]})
    rate = median(run["bandwidth"]["bytes_per_second"] for run in runs)
    bandwidth = {**runs[0]["bandwidth"], "bytes_per_second": rate}
    return {**runs[0], "bandwidth": bandwidth, "results": results}


def _every_format(**environment: str) -> Reports:
    runs = {flags: f"{flags} --rounds {_ROUNDS} --peers none" for flags in FLOORS}
    return _repeated(runs, **environment)


def measure_steps() -> Reports:
    return _every_format()


def measure_avx2() -> Reports:
    """On a processor with AVX-512, do without it. On any other, `measure_steps` has it all."""
    import torch

    return _every_format(**_AVX2) if torch.backends.cpu.get_cpu_capability() == "AVX512" else {}


def measure_peers() -> Reports:
    return {"all": _bench(["--optim adamw_mini --rounds 7"], {})[0]}


def measure_scale() -> Reports:
    return _repeated({size: f"--size {size} --optim adamw_mini --peers none" for size in _SIZES})


def below_floor(reports: Reports) -> Iterator[str]:
    for flags, report in reports.items():
        vectors = report["machine"]["vectors"]
        floor = FLOORS[flags] if vectors == "AVX512" else _FLOOR
        for name, result in _ours(report).items():
            if (speed := result["speedup"]) < floor:
                yield f"{name} with {flags} on {vectors}: {speed:.2f} times torch's, not {floor}"


def _ours(report: dict[str, Any]) -> dict[str, Any]:
    results = (result for result in report["results"] if result["optimizer"] in OPTIM_NAMES)
    return {CLASS_NAMES[OPTIM_NAMES[result["optimizer"]]]: result for result in results}


def _name(result: dict[str, Any]) -> str:
    optim = result["optimizer"]
    if optim in OPTIM_NAMES:
        return f"`{CLASS_NAMES[OPTIM_NAMES[optim]]}`"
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
    rows = (
        [f"`{flags}`", _time(report["results"][0]), *(_speed(_ours(report)[x]) for x in _OURS)]
        for flags, report in reports.items()
    )
    return table(["Over torch", "torch, ms", *(f"`{name}`" for name in _OURS)], rows)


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
