"""Runs the user's command for a dry run, and stops all of it as soon as the plan is made.

The plan is made in some process that the command starts, whose output a shell script may redirect.
So that process writes to a folder, and the supervisor passes on what appears there. A shell script
never gets to its later lines, which may merge, upload or delete.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn, TextIO

import psutil

from minimoment.core.errors import InputError

_VARIABLE = "MINIMOMENT_DRY_RUN"
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Options:
    """What the user has asked of the dry run.

    Attributes:
        gpu, gpu_memory, host_memory: As typed, if they were given.
        gpus: The GPUs that the machine has, if that was given.
        folder: Where the result goes.
    """

    gpu: str | None = None
    gpu_memory: str | None = None
    host_memory: str | None = None
    gpus: int | None = None
    as_json: bool = False
    in_colour: bool = False
    folder: str = ""

    @property
    def flags(self) -> list[str]:
        """The hardware, as flags of `minimoment plan`."""
        names = ("gpu", "gpu_memory", "host_memory")
        return [f"--{name}={getattr(self, name)}" for name in names if getattr(self, name)]


def current() -> Options | None:
    """The options, if this process belongs to a dry run's command."""
    return Options(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None


def supervise(command: Sequence[str], options: Options) -> None:
    """Run the command with its output on stderr, and print its plan.

    Raises:
        InputError: If the plan could not be made, or the command ended without one.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the command ends too.
    with tempfile.TemporaryDirectory(prefix="minimoment-") as name:
        folder, token = Path(name), json.dumps(asdict(options) | {"folder": name})
        (folder / "plan").touch()
        process = subprocess.Popen(command, stdout=2, env={**os.environ, _VARIABLE: token})
        try:
            with (folder / "plan").open(encoding="utf-8") as plan:
                _relay(plan, folder, lambda: process.poll() is None)
                if not (folder / "done").exists() and _own(token):
                    print("Waiting for what the command left in the background.", file=sys.stderr)
                    _relay(plan, folder, lambda: bool(_own(token)))
        finally:
            process.kill()
            for each in _own(token):
                with suppress(psutil.Error):
                    each.kill()
            status = process.wait()
        if not (folder / "done").exists():
            raise _no_plan_error(status)
        if failure := (folder / "done").read_text(encoding="utf-8"):
            raise InputError(failure)


def _relay(plan: TextIO, folder: Path, is_running: Callable[[], bool]) -> None:
    while True:
        is_last = (folder / "done").exists() or not is_running()
        print(plan.read(), end="", flush=True)
        if is_last:
            return
        time.sleep(_POLL_SECONDS)


def _own(token: str) -> list[psutil.Process]:
    """The processes that the command has started, each before its children."""
    found = psutil.process_iter(["environ", "create_time"])
    own = [each for each in found if (each.info["environ"] or {}).get(_VARIABLE) == token]
    return sorted(own, key=lambda each: (each.info["create_time"], each.pid))


def _no_plan_error(status: int) -> InputError:
    if status:
        return InputError(
            f"The program failed (exit status {status}) before it reached a Trainer's train(), so "
            "there is no plan. Its own message is above. If it passes in a real run, see what a "
            "dry run stands in for, in docs/fitting.md."
        )
    return InputError(
        "The program ended without calling a Trainer's train(), so there is no plan. Check that "
        "it was told to train, as by --do_train, and that its Python has minimoment. For a loop "
        "of your own, give its settings to minimoment plan as flags."
    )


@contextmanager
def reporting() -> Iterator[Options]:
    """What the body prints is the result. Then the whole command ends, so this never returns."""
    options = current()
    assert options is not None
    folder = Path(options.folder)
    try:
        (folder / "claimed").touch(exist_ok=False)
    except FileExistsError:  # The command has started several runs at once.
        _wait_for_the_end(folder)
    if options.in_colour:
        os.environ["FORCE_COLOR"] = "1"
    failure = ""
    try:
        with (folder / "plan").open("a", 1, "utf-8") as file, redirect_stdout(file):
            yield options
    except InputError as error:
        failure = str(error)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        failure = "The plan failed with the exception above."
    sys.stdout.flush()
    (folder / "result").write_text(failure, encoding="utf-8")
    (folder / "result").rename(folder / "done")
    _wait_for_the_end(folder)


def stop(message: str) -> NoReturn:
    """End the dry run with this error, whatever the script would catch."""
    with reporting():
        raise InputError(message)
    raise AssertionError


def _wait_for_the_end(folder: Path) -> NoReturn:
    """If this process ended by itself, the shell script that started it would go on."""
    while folder.exists():
        time.sleep(_POLL_SECONDS)
    os._exit(1)
