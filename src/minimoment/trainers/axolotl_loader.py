"""The patch for axolotl, which loads its model before it makes the Trainer's arguments."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from minimoment.trainers.offload import early
from minimoment.trainers.patching import require_attribute, wrap


def patch_loader(module: ModuleType) -> None:
    """Learn from the config whether the model is to be offloaded, in `ModelLoader.load`.

    https://github.com/axolotl-ai-cloud/axolotl/blob/v0.19.0/src/axolotl/loaders/model.py#L180
    """

    def load(original: Callable[..., Any], loader: Any) -> Any:
        optim, options = loader.cfg.optimizer, loader.cfg.optim_args
        if isinstance(options, Mapping):
            options = ",".join(f"{key}={value}" for key, value in options.items())
        early.expect(getattr(optim, "value", optim), options)
        return original(loader)

    wrap(require_attribute(module, "ModelLoader"), "load", load)
