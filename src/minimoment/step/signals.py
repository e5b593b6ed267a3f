"""Keep Ctrl-C, or a cluster's warning signal, from landing in the middle of a step."""

import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# `signal` turns each handler into an enum, which would take a tenth of a small step's time.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class DeferredSignals:
    """Python's signal handlers wait from `hold` to `release`. They run only in the main thread.

    Args:
        busy: Whether the work goes on. If it has failed without a `release`, nothing waits.
    """

    def __init__(self, busy: Callable[[], bool] = lambda: True) -> None:
        self._busy = busy
        self._handlers: dict[int, Any] = {}
        self._received: list[tuple[int, Any]] = []

    def hold(self) -> None:
        for number in _SIGNALS if _in_main_thread() else ():
            if callable(handler := signal.getsignal(number)) and handler != self._receive:
                self._handlers[number] = handler
                signal.signal(number, self._receive)

    def release(self) -> None:
        received, self._received = self._received, []
        if not _in_main_thread():
            for number, _ in received:
                signal.raise_signal(number)  # It comes to `_receive` again, in the main thread.
            return
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            if signal.getsignal(number) == self._receive:
                signal.signal(number, handler)
        for number, frame in received:
            handlers[number](number, frame)

    def _receive(self, number: int, frame: Any) -> None:
        self._received.append((number, frame))
        if not self._busy():
            self.release()


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Run Python's signal handlers after the block."""
    signals = DeferredSignals()
    try:
        signals.hold()
        yield
    finally:
        signals.release()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
