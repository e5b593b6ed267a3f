"""The threads that run the driver.

They are the framework's own OpenMP threads, which spin for milliseconds after each of its
operations and would take the cores from any others. Without such a runtime, and in a forked child,
where it would hang, they are plain Python threads. Numba's threading layers change the framework's
OpenMP settings, abort after a fork, or refuse concurrent callers.
"""

import ctypes
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from minimoment.kernels.cpu.records import SCRATCH_BYTES, aligned_floats

_own = threading.local()
#: Linux's mark of a process that was forked and has not run another program since.
_FORKED_WITHOUT_EXEC = 0x40


def scratches(threads: int) -> int:
    """The address of a list of addresses: a scratch for each thread that works for this caller."""
    if len(getattr(_own, "memory", ())) < threads:
        _own.memory = [aligned_floats(SCRATCH_BYTES // 4) for _ in range(threads)]
        _own.addresses = np.array([each.ctypes.data for each in _own.memory], np.int64)
    return int(_own.addresses.ctypes.data)


def run_on_threads(work: Any, call: int, threads: int, useful: int) -> None:
    """Run the compiled `work(call)` on the `useful` ones of `threads` at least, and wait."""
    useful = min(threads, useful)
    if useful < 2:
        work.ctypes(call)
    elif not _is_forked(os.getpid()) and (parallel := _openmp()):
        # With all of them: for a smaller team, libgomp would end the rest.
        parallel(work.address, call, threads, 0)
    else:
        _run_on_pool(work, call, useful)


@cache
def _is_forked(process: int) -> bool:
    """The fork may have come before we were imported, so only the system knows. Unknown is yes."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return True
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


@cache
def _openmp() -> Any:
    """The entry point of `#pragma omp parallel`, if the process has loaded a runtime with it."""
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None
    if parallel is not None:
        parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        parallel.restype = None
    return parallel


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """It starts a thread only when a task finds none idle."""
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="minimoment")


def _run_on_pool(work: Any, call: int, threads: int) -> None:
    helpers: list[Future[None]] = []
    try:
        helpers.extend(_pool(os.getpid()).submit(work.ctypes, call) for _ in range(threads - 1))
        work.ctypes(call)
    finally:
        # The helpers write through raw addresses, so not even Ctrl-C may leave them running.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
