"""Keep Ctrl-C, or a cluster's warning signal, from landing in the middle of a step."""

import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# `signal` turns each handler into an enum, which would take a tenth of a small step's time.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Run Python's signal handlers after the block. They only ever run in the main thread."""
    handlers: dict[int, Any] = {}
    received: list[tuple[int, Any]] = []
    try:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, lambda *arguments: received.append(arguments))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in received:
            handlers[number](number, frame)
