"""The patches that make ms-swift's `--optimizer` accept our names.

ms-swift checks `--optim` before it loads plugins, so a plugin can add names only to `--optimizer`.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.trainers.patching import require_attribute, wrap


def add_optimizers(module: ModuleType) -> None:
    """Map our names to the default callback in `optimizers_map`, which lets the Trainer build them.

    https://github.com/modelscope/ms-swift/blob/v4.6.0/swift/optimizers/mapping.py#L9
    """
    callbacks = require_attribute(module, "optimizers_map")
    for name in OPTIM_NAMES:
        callbacks.setdefault(name, callbacks["default"])


def patch_arguments(module: ModuleType) -> None:
    """Turn `--optimizer NAME` into `optim`, which the Trainer reads."""

    def post_init(original: Callable[..., None], args: Any) -> None:
        if getattr(args, "optimizer", None) in OPTIM_NAMES:
            # `__post_init__` makes groups for `--vit_lr` and `--aligner_lr` only without a name:
            # https://github.com/modelscope/ms-swift/blob/v4.6.0/swift/trainers/arguments.py#L286
            args.optim, args.optimizer = args.optimizer, None
        original(args)

    wrap(require_attribute(module, "TrainArgumentsMixin"), "__post_init__", post_init)
