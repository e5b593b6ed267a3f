"""Python runs this at start-up in the children of `minimoment run`: see ../children.py."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        # This file hides the environment's own, which must still run.
        this = sys.modules.pop(__name__)
        if find_spec(__name__):
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)
        # A tool of another environment may be among the children.
        if find_spec("minimoment"):
            import_module("minimoment.trainers.children").start_child()


if __name__ == "sitecustomize":
    _start()
