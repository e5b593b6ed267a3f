"""The patches for ms-swift, whose plugins add names to `--optimizer`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from minimoment.core.algorithms import NAMES
from minimoment.trainers.patching import need, wrap


def add_optimizers(module: ModuleType) -> None:
    """Its default callback leaves the building to the Trainer, which goes by `optim`."""
    known = need(module, "optimizers_map")
    for name in NAMES:
        known.setdefault(name, known["default"])


def patch_arguments(module: ModuleType) -> None:
    """Pass `--optimizer NAME` on as `optim`, whose choices were fixed before plugins loaded."""

    def post_init(original: Callable[..., None], args: Any) -> None:
        if getattr(args, "optimizer", None) in NAMES:
            # With no plugin named, `--vit_lr` and `--aligner_lr` still get their groups.
            args.optim, args.optimizer = args.optimizer, None
        original(args)

    wrap(need(module, "TrainArgumentsMixin"), "__post_init__", post_init)
