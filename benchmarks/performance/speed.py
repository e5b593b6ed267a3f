"""Runs of `minimoment bench`, with the first release's kernels in the same rounds."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any, NamedTuple

from benchmarks.markdown import table
from minimoment.core.algorithms import CLASS_NAMES, OPTIM_NAMES

Reports = dict[str, dict[str, Any]]


class Floors(NamedTuple):
    """The least speeds that we hold ourselves to.

    Attributes:
        torch: Those of `AdamW`, `AdamMini` and `AdamFactored` over torch's fused AdamW.
        release: That of each over the release's, where it is measured.
        epyc: What takes the place of `torch` on an EPYC with AVX-512.
    """

    torch: tuple[float, float, float] = (0, 0, 0)
    release: float | None = None
    epyc: tuple[float, float, float] | None = None


#: Two steps that are both bound by memory differ by a few percent from run to run.
_NO_SLOWER = 0.95
_BF16 = "--dtype bf16 --optim_args"
_FACTORED = "--optim adamw_factored"
#: By the flags of a run.
FLOORS = {
    "--dtype fp32": Floors((1.0, 1.4, 0), _NO_SLOWER),
    "--dtype bf16": Floors((0, 1.3, 0), _NO_SLOWER),
    f"{_BF16} moments=fp8,master_bits=24": Floors((0, 0, 1.3), 1.3),
    f"{_BF16} moments=fp8,master_bits=16": Floors((1.3, 2.0, 1.7), 1.3, (2.0, 2.6, 2.2)),
    f"{_FACTORED} {_BF16} momentum=false,master_bits=20": Floors((0, 0, 1.7)),
    f"{_FACTORED} {_BF16} momentum=false,master_bits=16": Floors((0, 0, 2.2)),
    "--shapes lora": Floors((1.5, 1.5, 1.5), _NO_SLOWER),
    "--max_grad_norm 1": Floors((0, 0, 1.6)),
    "--shapes in_out": Floors(),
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
        timings = {"step_seconds", "speedup", "bandwidth_share", "over_release"} & set(same[0])
        middle = {key: median(each[key] for each in same) for key in timings}
        results.append({**same[0], **middle, "speedups": [each["speedup"] for each in same]})
    rate = median(run["bandwidth"]["bytes_per_second"] for run in runs)
    bandwidth = {**runs[0]["bandwidth"], "bytes_per_second": rate}
    return {**runs[0], "bandwidth": bandwidth, "results": results}


def _with_peers(flags: str, peers: str) -> str:
    release = ",release" if FLOORS[flags].release else ""
    return f"{flags} --rounds {_ROUNDS} --peers {peers}{release}"


def measure_steps() -> Reports:
    return _repeated({flags: _with_peers(flags, "deepspeed,flashoptim") for flags in FLOORS})


def measure_avx2() -> Reports:
    """Time the rows that are limited by arithmetic and not by memory, without AVX-512."""
    import torch

    vectors = torch.backends.cpu.get_cpu_capability()
    if not vectors.startswith("AVX"):
        return {}
    narrow = {flags: _with_peers(flags, "none") for flags in FLOORS if "master_bits" in flags}
    return _repeated(narrow, **(_AVX2 if vectors == "AVX512" else {}))


def measure_peers() -> Reports:
    return {"all": _bench(["--optim adamw_mini --rounds 7"], {})[0]}


def measure_scale() -> Reports:
    return _repeated({size: f"--size {size} --optim adamw_mini --peers none" for size in _SIZES})


def below_floor(reports: Reports) -> Iterator[str]:
    for flags, report in reports.items():
        floors, machine = FLOORS[flags], report["machine"]
        epyc = "EPYC" in machine["name"] and machine["vectors"] == "AVX512"
        least = dict(zip(_OURS, (epyc and floors.epyc) or floors.torch, strict=True))
        for name, result in _ours(report).items():
            about = f"{name} with {flags} on {machine['vectors']}"
            if result["speedup"] < least[name]:
                yield f"{about}: {result['speedup']:.2f} times torch's speed, not {least[name]}"
            if floors.release and (gain := result["over_release"]) < floors.release:
                yield f"{about}: {gain:.2f} times the release's speed, not {floors.release}"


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
    """The speeds over torch's, and then over the release's if that was timed."""
    over_torch, over_release, names = [], [], [f"`{name}`" for name in _OURS]
    peers: dict[str, dict[str, str]] = {}
    for flags, report in reports.items():
        for result in report["results"][1 + len(_ours(report)) :]:
            peers.setdefault(f"`{result['backend']}`", {})[flags] = f"{result['speedup']:.2f}x"
    for flags, report in reports.items():
        label, ours = f"`{flags.removeprefix(_FACTORED).strip()}`", _ours(report)
        speeds = [_speed(ours[name]) if name in ours else "" for name in _OURS]
        others = [each.get(flags, "") for each in peers.values()]
        over_torch.append([label, _time(report["results"][0]), *speeds, *others])
        if "over_release" in ours.get(_OURS[0], ()):
            over_release.append([label, *(f"{ours[name]['over_release']:.2f}x" for name in _OURS)])
    first = table(["Over torch", "torch, ms", *names, *peers], over_torch)
    second = table(["Over the first release", *names], over_release)
    return f"{first}\n\n{second}" if over_release else first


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
