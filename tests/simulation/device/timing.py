"""Optional delays, which make the device's work take time as a GPU's does.

The host queues work and goes on. Each stream knows when its work will have ended, and only a host
that waits for the stream sleeps. Copies in one direction share one bus.
"""

import threading
import time
from bisect import insort
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Delays:
    """All times are in seconds. `busy` sums those of "operations", "to_device" and "to_host"."""

    operation: float = 0.0
    copied_byte: float = 0.0
    busy: Counter = field(default_factory=Counter)


delays = Delays()
#: By direction: the start and the end of each copy that has not ended.
_reserved = {"to_device": [], "to_host": []}
_host = threading.local()


def add_operation(stream):
    stream.ends_at = max(stream.ends_at, time.perf_counter()) + delays.operation
    delays.busy["operations"] += delays.operation


def add_copy(stream, direction, size):
    """The copy takes the first gap on the bus that is long enough."""
    now, seconds = time.perf_counter(), size * delays.copied_byte
    others = _reserved[direction] = [each for each in _reserved[direction] if each[1] > now]
    start = max(stream.ends_at, now)
    for other_start, other_end in others:
        if other_start < start + seconds:
            start = max(start, other_end)
    stream.ends_at = start + seconds
    insort(others, (start, stream.ends_at))
    delays.busy[direction] += seconds


def wait_later(until):
    """This thread must sleep, but not while it keeps the others from the device."""
    _host.until = max(until, getattr(_host, "until", 0))


def sleep():
    if (seconds := getattr(_host, "until", 0) - time.perf_counter()) > 0:
        time.sleep(seconds)
