"""Register in the Python processes that this one starts, however it starts them.

Launchers begin each rank in a new interpreter and offer no hook. They do hand on the environment,
and Python imports a `sitecustomize` from `PYTHONPATH` before anything else.
"""

import os
from pathlib import Path

_STARTUP = str(Path(__file__).resolve().with_name("_startup"))


def register_in_children(launcher: object = None) -> None:
    """Put our `sitecustomize` first on `PYTHONPATH`. As a patch, this ignores its module."""
    path = os.environ.get("PYTHONPATH")
    others = [entry for entry in path.split(os.pathsep) if entry != _STARTUP] if path else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])
