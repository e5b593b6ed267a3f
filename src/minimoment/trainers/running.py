"""Starts the user's program for `minimoment run`, with our optimizers' names registered.

A Python script or module runs in this process, as it would under `python`. Any other command
replaces this process, and the Python processes that it starts register through `children.py`.
"""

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
    """Do what `python -m name arguments` does."""
    _prepare_process(name, arguments, os.getcwd())

    def run() -> None:
        try:
            exists = not name.startswith(".") and find_spec(name) is not None
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # The parent package exists, and one of its own imports has failed.
            exists = False
        if not exists:
            raise InputError(f"There is no module named {name!r}. For a file, leave out -m.")
        runpy.run_module(name, run_name="__main__", alter_sys=True)

    _run_like_python(run)


def run_program(target: str, arguments: Sequence[str]) -> None:
    """Do what `python target arguments` does if there is such a file, or else run the command."""
    path = Path(target)
    if not path.is_file() and not (path / "__main__.py").is_file():
        scripts_folder = sysconfig.get_path("scripts")
        command = shutil.which(target, path=scripts_folder) or shutil.which(target)
        if command is None:
            hint = " For a module, add -m." if path.suffix != ".py" else ""
            raise InputError(f"There is no script or command named {target!r}.{hint}")
        path = Path(command)
        # Only a Python script of this environment can run in this process.
        if path.parent != Path(scripts_folder) or not _is_python(path):
            _exec_command([command, *arguments])
    elif path.suffix == ".sh":
        raise InputError(f"{target} is not Python. Use: minimoment run bash {target}")
    elif path.suffix != ".py" and path.is_file() and shutil.which(target) and not _is_python(path):
        _exec_command([os.path.abspath(target), *arguments])
    folder = path.resolve().parent if path.is_file() else path.resolve()
    _prepare_process(str(path), arguments, str(folder))
    _run_like_python(lambda: _run_file(os.path.abspath(path)))


def _run_file(file: str) -> None:
    if os.path.isdir(file):
        runpy.run_path(file, run_name="__main__")
        return
    # runpy would change sys.argv[0] and `__package__`, and remove `__main__` before atexit runs.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = file, SourceFileLoader("__main__", file)
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))


def _prepare_process(program: str, arguments: Sequence[str], folder: str) -> None:
    """Set `sys.argv` and `sys.path[0]` as Python would for this program, and register."""
    sys.argv = [program, *arguments]
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
    register_in_children()
    register()


def _is_python(path: Path) -> bool:
    """Whether an executable is a Python script.

    If the interpreter's path is long, pip writes a shell shebang and a second line that starts
    Python.
    """
    with path.open("rb") as file:
        first, second = file.readline(1024), file.readline(1024)
    return first.startswith(b"#!") and (b"python" in first or second.startswith(b"'''exec'"))


def _exec_command(command: list[str]) -> None:
    """Replace this process by a command, which then gets the signals and sets the exit status."""
    register_in_children()
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def _run_like_python(run: Callable[[], Any]) -> None:
    """Report a failure of `run` as Python would. Typer would show an EOFError as "Aborted"."""
    try:
        run()
    except (InputError, MissingExtraError):
        raise
    except Exception as error:
        trace = trim_traceback(error.__traceback__, modules=(__name__, "runpy"))
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)
