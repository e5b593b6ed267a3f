"""Calls `register()` in every Python process that this one starts, however it starts them.

Launchers start each rank in a new interpreter and offer no hook. Examples are LLaMA-Factory's
launcher and ms-swift's command line:
https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/launcher.py#L117
https://github.com/modelscope/ms-swift/blob/v4.6.0/swift/cli/main.py#L100

They do pass on the environment, and Python imports a `sitecustomize` module from `PYTHONPATH`
before anything else. Ours is in `_startup/`, and calls `start_child`.
https://docs.python.org/3/library/site.html#module-sitecustomize

Where a launch script has overwritten `PYTHONPATH`, the installed `minimoment.pth` calls it instead.
"""

import os
import pkgutil
from collections.abc import Callable
from functools import cache
from pathlib import Path

from minimoment.trainers.registration import register

_STARTUP_FOLDER = str(Path(__file__).resolve().with_name("_startup"))
#: The environment variable that lists what `call_in_children` was given, as `module:function`.
_CALLS_VARIABLE = "MINIMOMENT_STARTUP"


def register_in_children(launcher: object = None) -> None:
    """Put our `sitecustomize` first on `PYTHONPATH`.

    `registration.PATCHES` calls this with the launcher's module, which is not needed.
    """
    path = os.environ.get("PYTHONPATH")
    others = [entry for entry in path.split(os.pathsep) if entry != _STARTUP_FOLDER] if path else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *others])


def call_in_children(function: Callable[[], None]) -> None:
    """Have each child that registers also call this module-level function as it starts."""
    names = set(os.environ.get(_CALLS_VARIABLE, "").split())
    names.add(f"{function.__module__}:{function.__name__}")
    os.environ[_CALLS_VARIABLE] = " ".join(sorted(names))


@cache
def start_child() -> None:
    """Register, and call what the parent asked for. Our `sitecustomize` runs this in a child."""
    register_in_children()
    register()
    for name in os.environ.get(_CALLS_VARIABLE, "").split():
        pkgutil.resolve_name(name)()
