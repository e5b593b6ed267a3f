"""Python runs this at start-up in the children of `minimoment run`: see ../children.py."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        # This file shadows any `sitecustomize` that the environment has, so run that one too.
        this_module = sys.modules.pop(__name__)
        if find_spec(__name__):
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this_module)
        # A child may run in another environment, which has no minimoment.
        if find_spec("minimoment"):
            import_module("minimoment.trainers.children").start_child()
        elif "MINIMOMENT_DRY_RUN" in os.environ and find_spec("transformers"):
            print(
                f"error: {sys.executable} has no minimoment, so it would really train.",
                file=sys.stderr,
            )
            os._exit(2)


if __name__ == "sitecustomize":
    _start()
