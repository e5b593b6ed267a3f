"""Delay Ctrl-C, or a cluster's warning signal, until a step has finished."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class DeferredSignals:
    """Delays Python's signal handlers from `hold()` until `release()`.

    Python runs handlers only in the main thread, and only that thread may set them:
    https://docs.python.org/3/library/signal.html#signals-and-threads

    Args:
        is_busy: Whether the protected work is still running. If it has failed without calling
            `release()`, a signal is delivered at once.
    """

    def __init__(self, is_busy: Callable[[], bool] = lambda: True) -> None:
        self._is_busy = is_busy
        self._original_handlers: dict[int, Any] = {}
        self._received: list[tuple[int, Any]] = []

    def hold(self) -> None:
        if not _in_main_thread():
            return
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and handler != self._receive:
                self._original_handlers[number] = handler
                signal.signal(number, self._receive)

    def release(self) -> None:
        received, self._received = self._received, []
        if not _in_main_thread():
            for number, _ in received:
                signal.raise_signal(number)  # It comes to `_receive` again, in the main thread.
            return
        handlers, self._original_handlers = self._original_handlers, {}
        for number, handler in handlers.items():
            if signal.getsignal(number) == self._receive:
                signal.signal(number, handler)
        for number, frame in received:
            handlers[number](number, frame)

    def _receive(self, number: int, frame: Any) -> None:
        self._received.append((number, frame))
        if not self._is_busy():
            self.release()


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Run Python's signal handlers after the `with` block, and not inside it."""
    signals = DeferredSignals()
    try:
        signals.hold()
        yield
    finally:
        signals.release()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
