"""Finds the model and the optimizer of a script that does not call `watch`, and calls it for them.

request.py starts this in each process of `minimoment run --watch`. Most imports are inside the
functions, because launchers and data workers import torch too, and never train.
"""

import atexit
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import wrapt
from torch import nn

from minimoment.core.introspection import live_instances
from minimoment.core.listeners import patch_call

_discovery: "Discovery | None" = None


class Target(NamedTuple):
    model: nn.Module
    optimizer: Any


def start_discovery(folder: str, every: int) -> None:
    """Start the one `Discovery` of this process. Later calls do nothing."""
    global _discovery
    if _discovery is None:
        _discovery = Discovery(folder, every)


class Discovery:
    """Looks for a target at each `backward()`.

    A Trainer's model and optimizer are taken as they are. Without a Trainer it searches the live
    objects, and searches again once the optimizer that it found has been freed.
    """

    def __init__(self, folder: str, every: int) -> None:
        self._folder = folder
        self._every = every
        self._passes_without_target = 0
        self._watched_optimizer: weakref.ref[Any] | None = None
        self._unpatch = patch_call(torch.autograd, "backward", self._around_backward)
        atexit.register(self._warn_if_nothing_was_found)
        wrapt.register_post_import_hook(self._follow_trainers, "transformers.trainer")

    def _follow_trainers(self, module: Any) -> None:
        """A watch begins at the first backward pass, too late to see the first epoch's rows."""
        from minimoment.tools.watch.measuring.trainer_batches import follow_trainers

        self._trainer_batches = follow_trainers(module.Trainer)

    @contextmanager
    def _around_backward(self, *_: Any, **__: Any) -> Iterator[None]:
        try:
            self._watch_new_target()
        except Exception as error:
            self._unpatch()
            message = f"minimoment run --watch has stopped ({error!r}). The run goes on."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        yield

    def _watch_new_target(self) -> None:
        from minimoment.tools.watch.handle import watch
        from minimoment.torch.callers.trainers import calling_trainer
        from minimoment.trainers.identify import unwrap_optimizer

        watched = self._watched_optimizer() if self._watched_optimizer else None
        trainer = calling_trainer()
        target = None
        if trainer and trainer.optimizer is not None:
            target = Target(trainer.model, unwrap_optimizer(trainer.optimizer))
        elif watched is None:
            # A search is slow, so it runs only at passes 1, 2, 4, 8 and so on.
            self._passes_without_target += 1
            if self._passes_without_target.bit_count() == 1:
                target = _search_live_objects()
        if target and target.optimizer is not watched:
            self._watched_optimizer = weakref.ref(target.optimizer)
            self._passes_without_target = 0
            watch(target.model, target.optimizer, self._folder, every=self._every)

    def _warn_if_nothing_was_found(self) -> None:
        if self._passes_without_target and not self._watched_optimizer:
            warnings.warn(
                "minimoment run --watch saw backward passes, but found no torch optimizer with its "
                "model. Call minimoment.watch(model, optimizer, folder) in the script.",
                RuntimeWarning,
                stacklevel=1,
            )


def _search_live_objects() -> Target | None:
    """The top-level module and the optimizer that have the most weights in common.

    The script passes neither of them to us, and neither refers to the other, so the only way to
    find them is to go through all live objects.
    """
    from minimoment.tools.watch.measuring.watched_model import named_uses, optimizer_params
    from minimoment.torch.engines.deepspeed import RunningEngine

    engine = next(RunningEngine.alive(), None)
    if engine:
        return Target(engine.model, engine.optimizer)

    # An object whose `__init__` has not run lacks these attributes.
    optimizers = [x for x in live_instances(torch.optim.Optimizer) if "param_groups" in vars(x)]
    if not optimizers:
        return None
    modules = [module for module in live_instances(nn.Module) if "_modules" in vars(module)]
    child_ids = {id(child) for module in modules for child in module.children()}
    top_level = [module for module in modules if id(module) not in child_ids]

    best, most_shared = None, 0
    for model in top_level:
        uses = [use for _, use in named_uses(model)]
        for optimizer in optimizers:
            ids = {id(tensor) for tensor in optimizer_params(optimizer)}
            shared = sum(torch.Size(use.shape).numel() for use in uses if id(use.tensor) in ids)
            if shared > most_shared:
                best, most_shared = Target(model, optimizer), shared
    return best
