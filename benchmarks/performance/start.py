"""The time from importing minimoment to the end of a Llama's first step, in new processes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.markdown import table

# Any optimizer makes torch import its compiler, which takes longer than all of ours.
_PROGRAM = """
import time, torch, torch._dynamo
from minimoment.tools.bench.shapes import materialize, build_meta_model
model = build_meta_model("llama", 10**6)
materialize(model, torch.bfloat16, torch.device("cpu"))
began = time.perf_counter()
import minimoment as mm
mm.AdamMini(model).step()
print(time.perf_counter() - began)
"""
#: The most seconds with an empty cache.
_LIMIT = 4


def _start(cache: str, processes: int = 1) -> float:
    """The seconds that the slowest of these processes takes."""
    environment = {**os.environ, "MINIMOMENT_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "error::UserWarning", "-c", _PROGRAM]
    started = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(processes)
    ]
    return max([float(process.communicate()[0]) for process in started])


def measure() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        figures = {"empty": _start(cache)}
        for label, processes in (("filled", 1), ("filled, and shared by two ranks", 2)):
            figures[label] = median(_start(cache, processes) for _ in range(3))
        files = {path: path.stat().st_mtime_ns for path in (Path(cache), *Path(cache).iterdir())}
        os.chmod(cache, 0o555)
        figures["filled and read-only"] = median(_start(cache) for _ in range(3))
        # The root user could write there all the same.
        if any(path.stat().st_mtime_ns != changed for path, changed in files.items()):
            raise RuntimeError("A warm start wrote to the cache.")
    return figures


def as_table(figures: dict[str, float]) -> str:
    return table(["The cache is", "Seconds"], ([key, f"{s:.1f}"] for key, s in figures.items()))


def below_floor(figures: dict[str, float]) -> Iterator[str]:
    if figures["empty"] > _LIMIT:
        yield f"the first step with an empty cache takes {figures['empty']:.1f} s, not {_LIMIT}"
