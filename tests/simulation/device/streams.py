"""Streams and events. Copies wait in a stream's queue until something must see them done.

Each stream also keeps a vector clock: how much of every stream's work is sure to precede its own.
"""

import threading
from collections import Counter, deque
from contextlib import contextmanager

import torch

from tests.simulation.device import timing

#: The host and autograd's thread both use the device.
lock = threading.RLock()
streams = []
#: The reason for each time that the host has waited for the device.
waits = []
#: What the host has waited for. All that it queues from then on comes after that.
_host_clock = Counter()
_current = threading.local()


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        kind = int(torch._C._autograd.DeviceType.PrivateUse1)
        return super().__new__(cls, stream_id=len(streams), device_index=0, device_type=kind)

    def __init__(self, device=None, priority=0):
        self.clock, self._queue, self.ends_at = Counter(), deque(), 0.0
        streams.append(self)

    def tick(self):
        """Count one more piece of work, and return its time."""
        self.clock |= _host_clock
        self.clock[self.stream_id] += 1
        return self.clock[self.stream_id]

    def defer(self, work):
        """Queue the piece of work that was counted last."""
        self._queue.append((self.clock[self.stream_id], work))

    def is_behind(self, time):
        return bool(self._queue) and self._queue[0][0] <= time

    def catch_up(self, time=float("inf")):
        while self.is_behind(time):
            self._queue.popleft()[1]()

    def follows(self, stream_id, time):
        """Whether what is queued here next is sure to come after that work."""
        return max(self.clock[stream_id], _host_clock[stream_id]) >= time

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        self.record_event().synchronize()

    def __enter__(self):
        self._context = stream(self)
        self._context.__enter__()
        return self

    def __exit__(self, *error):
        self._context.__exit__(*error)


class Event:
    """Until it is recorded, nothing waits for it."""

    def __init__(self, enable_timing=False, blocking=False):
        self._stream, self._clock, self._ends_at = streams[0], Counter(), 0.0

    def record(self, stream=None):
        with lock:
            self._stream = current_stream() if stream is None else stream
            self._clock, self._ends_at = self._stream.clock.copy(), self._stream.ends_at

    def wait(self, stream=None):
        with lock:
            waiting, recorded, time = stream or current_stream(), self._stream, self._time
            waiting.tick()
            waiting.clock |= self._clock
            waiting.ends_at = max(waiting.ends_at, self._ends_at)
            waiting.defer(lambda: recorded.catch_up(time))

    def query(self):
        """Work that is still queued is not done the first time that the host asks."""
        with lock:
            if self._stream.is_behind(self._time):
                self._stream.catch_up(self._time)
                return False
            _host_clock.update(self._clock - _host_clock)
            return True

    def synchronize(self):
        self.finish("synchronize")
        timing.sleep()

    def finish(self, reason):
        """Wait as `synchronize` does, but leave the sleep to a caller that holds the lock."""
        waits.append(reason)
        while not self.query():
            pass
        timing.wait_later(self._ends_at)

    @property
    def _time(self):
        return self._clock[self._stream.stream_id]


def current_stream(device=None):
    return getattr(_current, "stream", streams[0])


def set_stream(chosen):
    _current.stream = chosen


@contextmanager
def stream(chosen):
    before = current_stream()
    set_stream(before if chosen is None else chosen)
    try:
        yield
    finally:
        set_stream(before)


def synchronize(device=None):
    count = len(waits)
    for each in streams:
        each.synchronize()
    del waits[count + 1 :]
