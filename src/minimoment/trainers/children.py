"""Run our start-up code in the Python processes that this one starts, however it starts them.

Launchers begin each rank in a new interpreter and offer no hook. They do hand on the environment,
and Python imports a `sitecustomize` from `PYTHONPATH` before anything else:
https://docs.python.org/3/library/site.html#module-sitecustomize
"""

import os
import pkgutil
from collections.abc import Callable
from pathlib import Path

from minimoment.trainers.registration import register

_STARTUP = str(Path(__file__).resolve().with_name("_startup"))
#: The environment variable that lists what `call_in_children` was given, as `module:function`.
_CALLS = "MINIMOMENT_STARTUP"


def register_in_children(launcher: object = None) -> None:
    """Put our `sitecustomize` first on `PYTHONPATH`. As a patch, this ignores its module."""
    path = os.environ.get("PYTHONPATH")
    others = [entry for entry in path.split(os.pathsep) if entry != _STARTUP] if path else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])


def call_in_children(function: Callable[[], None]) -> None:
    """Have each child that registers also call this module-level function as it starts."""
    names = {*os.environ.get(_CALLS, "").split(), f"{function.__module__}:{function.__name__}"}
    os.environ[_CALLS] = " ".join(sorted(names))


def start_child() -> None:
    """What our `sitecustomize` calls in a child."""
    register()
    for name in os.environ.get(_CALLS, "").split():
        pkgutil.resolve_name(name)()
