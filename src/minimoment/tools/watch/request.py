"""Makes this process, and those that it starts, watch themselves: `minimoment run --watch`.

Environment variables carry the folder and the interval. Each process imports discovery.py only when
its script imports torch.
"""

import os
from importlib import import_module

import wrapt

from minimoment.tools.watch.records import check_arguments
from minimoment.trainers.children import call_in_children

FOLDER_VARIABLE = "MINIMOMENT_WATCH"
EVERY_VARIABLE = "MINIMOMENT_WATCH_EVERY"


def request_watch(folder: str, every: int) -> None:
    os.environ[FOLDER_VARIABLE] = str(check_arguments(folder, every))
    os.environ[EVERY_VARIABLE] = str(every)
    call_in_children(watch_once_torch_is_imported)
    watch_once_torch_is_imported()


def watch_once_torch_is_imported() -> None:
    def start(torch_module: object) -> None:
        folder, every = os.environ[FOLDER_VARIABLE], int(os.environ.get(EVERY_VARIABLE, 10))
        import_module(f"{__package__}.discovery").start_discovery(folder, every)

    wrapt.register_post_import_hook(start, "torch")
