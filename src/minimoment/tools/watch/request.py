"""`minimoment run --watch`: asking this process, and those that it starts, to watch themselves.

The request is in the environment. Nothing is imported for it until the script imports torch.
"""

import os
from importlib import import_module

import wrapt

from minimoment.tools.watch.records import check_request
from minimoment.trainers.children import call_in_children

FOLDER, EVERY = "MINIMOMENT_WATCH", "MINIMOMENT_WATCH_EVERY"


def request_watch(folder: str, every: int) -> None:
    os.environ.update({FOLDER: str(check_request(folder, every)), EVERY: str(every)})
    call_in_children(honour_request)
    honour_request()


def honour_request() -> None:
    wrapt.register_post_import_hook(
        lambda _: import_module(f"{__package__}.discovery").begin(), "torch"
    )
