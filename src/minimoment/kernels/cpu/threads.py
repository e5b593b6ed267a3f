"""The threads that run the driver.

They are plain Python threads, because Numba's threading layers change the framework's OpenMP
settings, abort after a fork, or refuse concurrent callers.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from minimoment.kernels.cpu.records import SCRATCH_BYTES

_own = threading.local()
_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    # It starts a thread only when a task finds none idle.
    _pool = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="minimoment")


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def _run(work: Callable[[int, int], None], call: int) -> None:
    if not hasattr(_own, "address"):
        _own.scratch = np.empty(SCRATCH_BYTES // 8, np.int64)
        _own.address = _own.scratch.ctypes.data
    work(call, _own.address)


def run_on_threads(work: Callable[[int, int], None], call: int, threads: int) -> None:
    """Run `work(call, scratch)` on this thread and `threads - 1` others, and wait for all."""
    helpers: list[Future[None]] = []
    try:
        helpers.extend(_pool.submit(_run, work, call) for _ in range(threads - 1))
        _run(work, call)
    finally:
        # The helpers write through raw addresses, so not even Ctrl-C may leave them running.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
