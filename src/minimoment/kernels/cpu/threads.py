"""Runs the driver on several threads. `kernel.py` calls this once for each phase.

It uses the framework's own OpenMP threads. Those spin for milliseconds after each of the
framework's operations, and so would take the cores from any other threads. Plain Python threads are
used if no OpenMP runtime is loaded, and in a forked child, where that runtime would hang.

Numba's threading layers are not used: they change the framework's OpenMP settings, abort after a
fork, or refuse concurrent callers.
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

_thread_local = threading.local()
#: Linux's flag for a process that was forked and has not run another program since.
_FORKED_WITHOUT_EXEC = 0x40


def scratches(threads: int) -> int:
    """The address of an array with the addresses of `threads` scratches.

    Each calling thread gets its own set, so that several optimizers can step at the same time.
    """
    if len(getattr(_thread_local, "memory", ())) < threads:
        _thread_local.memory = [aligned_floats(SCRATCH_BYTES // 4) for _ in range(threads)]
        _thread_local.addresses = np.array(
            [scratch.ctypes.data for scratch in _thread_local.memory], np.int64
        )
        _thread_local.list_address = _thread_local.addresses.ctypes.data
    return int(_thread_local.list_address)


def run_on_threads(driver: Any, call: int, threads: int, useful_threads: int) -> None:
    """Run the compiled `driver(call)` on at most `threads` threads, and wait for all of them.

    `useful_threads` is the number that the amount of work justifies.
    """
    useful_threads = min(threads, useful_threads)
    if useful_threads < 2:
        driver.ctypes(call)
        return
    parallel = None if _is_forked(os.getpid()) else _openmp()
    if parallel:
        # Use all the framework's threads. For a smaller team, libgomp would end the others.
        parallel(driver.address, call, threads, 0)
    else:
        _run_on_pool(driver, call, useful_threads)


@cache
def _is_forked(pid: int) -> bool:
    """Whether this process is a forked child. If that cannot be found out, the answer is yes.

    It asks Linux, because the fork may have come before this module was imported. `pid` is only
    the key of the cache.
    """
    try:
        _, _, fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")
    except OSError:
        return True
    flags = int(fields_after_name.split()[6])
    return bool(flags & _FORKED_WITHOUT_EXEC)


@cache
def _openmp() -> Any:
    """The entry point of `#pragma omp parallel`, if the process has loaded a runtime with it."""
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None
    if parallel is not None:
        parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        parallel.restype = None
    return parallel


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """This process's pool. It starts a new thread only when a task finds no idle one."""
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="minimoment")


def _run_on_pool(driver: Any, call: int, threads: int) -> None:
    helpers: list[Future[None]] = []
    try:
        helpers.extend(_pool(os.getpid()).submit(driver.ctypes, call) for _ in range(threads - 1))
        driver.ctypes(call)
    finally:
        # The helpers write through raw addresses, so not even Ctrl-C may leave them running.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
