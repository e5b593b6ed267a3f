"""Commands that run side by side, each in a process of its own, and none past a deadline."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_POLL_SECONDS = 0.1
_STATUSES = {0: "ok", os.EX_TEMPFAIL: "skipped"}


@dataclass
class Task:
    """A command, and what became of it.

    Attributes:
        log: Where its stderr goes. Its stdout goes beside it, with the suffix `.out`.
        limit: Its own most seconds.
    """

    name: str
    command: Sequence[str]
    log: Path
    limit: float = float("inf")
    environment: dict[str, str] = field(default_factory=dict)
    status: str = "not started"
    seconds: float = 0.0

    @property
    def output(self) -> Path:
        return self.log.with_suffix(".out")

    def start(self) -> None:
        self._began = time.monotonic()
        with self.output.open("wb") as output, self.log.open("wb") as log:
            self._process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                env=os.environ | self.environment,
                start_new_session=True,
            )
        self.status = "running"

    def poll(self, deadline: float) -> bool:
        """Whether the task is over. This also ends a task that has run out of time."""
        now, code = time.monotonic(), self._process.poll()
        self.seconds = round(now - self._began, 1)
        if code is not None:
            self.stop(_STATUSES.get(code, "failed" if code > 0 else f"crashed (signal {-code})"))
        elif now >= min(deadline, self._began + self.limit):
            self.stop("out of time")
        return self.status != "running"

    def stop(self, status: str) -> None:
        """End the process and its children. Do not wait for one that is stuck in a driver."""
        self.status = status
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_SECONDS)


def run(tasks: Iterable[Task], width: int, deadline: float, ended: Callable[[Task], None]) -> None:
    """Run `width` tasks at a time until `deadline`, on the clock of `time.monotonic`."""
    waiting, running = iter(tasks), []
    try:
        while True:
            while len(running) < width and time.monotonic() < deadline:
                if (task := next(waiting, None)) is None:
                    break
                task.start()
                running.append(task)
            if not running:
                return
            time.sleep(_POLL_SECONDS)
            for task in [task for task in running if task.poll(deadline)]:
                running.remove(task)
                ended(task)
    finally:
        for task in running:
            task.stop("interrupted")
