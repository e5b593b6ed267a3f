"""Following torch's CPU allocator, which keeps no counters, through the profiler's private API."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

_MARK = "minimoment.mark"
_EVERY_THREAD = "FLAGS_caffe2_report_cpu_memory_usage"


class _Event(NamedTuple):
    """A block allocated (a positive size) or freed, and torch's total after it. A mark has none."""

    time: int
    address: int = 0
    size: int = 0
    total: int = 0


@contextmanager
def _counting_every_thread() -> Iterator[None]:
    """The profiler hears only of its own thread, but this flag puts the others in its totals.

    gloo's threads need it: whether they or the caller free a collective's tensors is a race.
    """
    try:
        flag = ctypes.c_bool.in_dll(ctypes.CDLL(torch._C.__file__), _EVERY_THREAD)
    except ValueError:  # This build does not export it. `PeakMeter` states the limit.
        flag = ctypes.c_bool()
    before, flag.value = flag.value, True
    try:
        yield
    finally:
        flag.value = before


class Recording:
    """The CPU allocations from its creation until `stop`."""

    def __init__(self) -> None:
        if torch.autograd._profiler_enabled():
            raise RuntimeError("A PeakMeter cannot run inside another, or inside a profiler.")
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs every start and stop.
        self._profile: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        with ExitStack() as stack:
            stack.enter_context(_counting_every_thread())
            stack.enter_context(self._profile)
            self.stop = stack.pop_all().close

    def mark(self) -> None:
        with torch.autograd.profiler.record_function(_MARK):
            pass

    def changes(self) -> Iterator[int | None]:
        """The bytes allocated or freed at each moment, in order, and None for each mark.

        torch's total cannot be used as it is: it also falls when a block from an earlier profile
        is freed, or any later block that happens to have the same address.
        """
        ours: set[int] = set()
        total, theirs = None, 0
        for event in sorted(self._events()):
            if not event.size:
                yield None
                continue
            elsewhere = 0 if total is None else event.total - event.size - total
            total, theirs = event.total, theirs + max(elsewhere, 0)
            yield elsewhere
            if event.size > 0:
                ours.add(event.address)
                yield event.size
            elif event.address in ours:
                ours.remove(event.address)
                yield event.size
            elif -event.size <= theirs:  # Another thread allocated it, and handed it over.
                theirs += event.size
                yield event.size

    def _events(self) -> Iterator[_Event]:
        pending = list(self._profile.kineto_results.experimental_event_tree())
        while pending:
            event = pending.pop()
            pending += event.children
            if event.name == _MARK:
                yield _Event(event.start_time_ns)
            elif event.name == "[memory]" and event.extra_fields.device.type == "cpu":
                block = event.extra_fields
                yield _Event(
                    event.start_time_ns, block.ptr, block.alloc_size, block.total_allocated
                )
