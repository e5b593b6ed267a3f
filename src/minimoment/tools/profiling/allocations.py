"""Record the allocations of torch's CPU allocator, for `PeakMeter`.

That allocator has no counters like `torch.cuda.max_memory_allocated`, so this module reads its
events from the profiler's private API. `ProfiledCPUMemoryReporter` is what reports them:
https://github.com/pytorch/pytorch/blob/0466cac00b9992749c2c314dac8b3a0cfcb79aee/c10/core/CPUAllocator.cpp
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

_MARK_NAME = "minimoment.mark"
_ALL_THREADS_FLAG = "FLAGS_caffe2_report_cpu_memory_usage"


class _Event(NamedTuple):
    """An allocation, a release or a mark.

    Attributes:
        size: Positive for an allocation, negative for a release, and 0 for a mark.
        total: The bytes that torch counted as allocated after the event, over all threads.
    """

    time: int
    address: int = 0
    size: int = 0
    total: int = 0


@contextmanager
def _counting_all_threads() -> Iterator[None]:
    """Set a C++ flag of torch's that makes each event's `total` include the other threads.

    The profiler gets events only from its own thread. That is not enough under gloo, where either
    a worker thread or the caller may free a collective's tensors.
    """
    try:
        flag = ctypes.c_bool.in_dll(ctypes.CDLL(torch._C.__file__), _ALL_THREADS_FLAG)
    except ValueError:  # This build does not export the flag, so other threads are missed.
        flag = ctypes.c_bool()
    previous = flag.value
    flag.value = True
    try:
        yield
    finally:
        flag.value = previous


class AllocationRecorder:
    """Records the CPU allocations from its construction until `stop` is called."""

    def __init__(self) -> None:
        if torch.autograd._profiler_enabled():
            raise RuntimeError("A PeakMeter cannot run inside another, or inside a profiler.")
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Kineto logs each start and stop otherwise.
        self._profile: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        with ExitStack() as stack:
            stack.enter_context(_counting_all_threads())
            stack.enter_context(self._profile)
            self._contexts = stack.pop_all()

    def stop(self) -> None:
        self._contexts.close()

    def mark(self) -> None:
        with torch.autograd.profiler.record_function(_MARK_NAME):
            pass

    def changes(self) -> Iterator[int | None]:
        """Yield each change in the allocated bytes, in order, and None for each mark.

        torch's total cannot be used directly. It also falls when a block from an earlier profile
        is freed, or any later block that happens to have such a block's address. So a release
        counts only if this recording has seen the allocation.
        """
        live_addresses: set[int] = set()
        previous_total = None
        other_threads_bytes = 0
        for event in sorted(self._events()):
            if not event.size:
                yield None
                continue
            # Any change in the total that this event does not explain comes from another thread.
            if previous_total is not None:
                unexplained = event.total - event.size - previous_total
                other_threads_bytes += max(unexplained, 0)
                yield unexplained
            previous_total = event.total
            if event.size > 0:
                live_addresses.add(event.address)
                yield event.size
            elif event.address in live_addresses:
                live_addresses.remove(event.address)
                yield event.size
            elif -event.size <= other_threads_bytes:  # Another thread allocated this block.
                other_threads_bytes += event.size
                yield event.size

    def _events(self) -> Iterator[_Event]:
        pending = list(self._profile.kineto_results.experimental_event_tree())
        while pending:
            event = pending.pop()
            pending += event.children
            if event.name == _MARK_NAME:
                yield _Event(time=event.start_time_ns)
            elif event.name == "[memory]" and event.extra_fields.device.type == "cpu":
                fields = event.extra_fields
                yield _Event(
                    time=event.start_time_ns,
                    address=fields.ptr,
                    size=fields.alloc_size,
                    total=fields.total_allocated,
                )
