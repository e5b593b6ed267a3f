"""Run a script, a module or a command as it would run by itself, with our names registered."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from minimoment.core.errors import InputError
from minimoment.core.extras import MissingExtraError
from minimoment.core.introspection import trim_traceback
from minimoment.trainers.children import register_in_children
from minimoment.trainers.registration import register


def run_module(name: str, arguments: Sequence[str]) -> None:
    """As `python -m name arguments`."""
    _begin(name, arguments, os.getcwd())

    def run() -> None:
        try:
            found = not name.startswith(".") and find_spec(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            found = False
        if not found:
            raise InputError(f"There is no module named {name!r}. For a file, leave out -m.")
        runpy.run_module(name, run_name="__main__", alter_sys=True)

    _as_main(run)


def run_program(target: str, arguments: Sequence[str]) -> None:
    """As `python target arguments` if there is such a file, or else as the command `target`."""
    path, own = Path(target), sysconfig.get_path("scripts")
    if not path.is_file() and not (path / "__main__.py").is_file():
        command = shutil.which(target, path=own) or shutil.which(target)
        if command is None:
            hint = " For a module, add -m." if path.suffix != ".py" else ""
            raise InputError(f"There is no script or command named {target!r}.{hint}")
        path = Path(command)
        if path.parent != Path(own) or not _is_python(path):
            _hand_over([command, *arguments])
    elif path.suffix == ".sh":
        raise InputError(f"{target} is not Python. Use: minimoment run bash {target}")
    elif path.suffix != ".py" and path.is_file() and shutil.which(target) and not _is_python(path):
        _hand_over([os.path.abspath(target), *arguments])
    _begin(str(path), arguments, str(path.resolve().parent if path.is_file() else path.resolve()))
    _as_main(lambda: _run_file(os.path.abspath(path)))


def _run_file(file: str) -> None:
    if os.path.isdir(file):
        runpy.run_path(file, run_name="__main__")
        return
    # runpy would change sys.argv[0] and `__package__`, and remove `__main__` before atexit runs.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = file, SourceFileLoader("__main__", file)
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))


def _begin(program: str, arguments: Sequence[str], folder: str) -> None:
    sys.argv = [program, *arguments]
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
    register_in_children()
    register()


def _is_python(path: Path) -> bool:
    """Whether an executable is a Python script. pip's has a line of shell first if it is long."""
    with path.open("rb") as file:
        first, second = file.readline(1024), file.readline(1024)
    return first.startswith(b"#!") and (b"python" in first or second.startswith(b"'''exec'"))


def _hand_over(command: list[str]) -> None:
    """Become another program, so that signals and the exit status are its own."""
    register_in_children()
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def _as_main(run: Callable[[], Any]) -> None:
    """Report a failure as Python would. Typer would turn an EOFError into a bare "Aborted"."""
    try:
        run()
    except (InputError, MissingExtraError):
        raise
    except Exception as error:
        trace = trim_traceback(error.__traceback__, modules=(__name__, "runpy"))
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)
