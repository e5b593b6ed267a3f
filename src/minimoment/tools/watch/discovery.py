"""Finding the model and the optimizer of a script that does not call `watch` itself."""

import atexit
import gc
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from minimoment.tools.watch.request import EVERY, FOLDER
from minimoment.tools.watch.taps import tap


@cache
def begin() -> "Discovery":
    return Discovery(os.environ[FOLDER], int(os.environ.get(EVERY, 10)))


class Discovery:
    """It looks at a `backward()`, and again once the optimizer that it found is gone."""

    def __init__(self, folder: str, every: int) -> None:
        self._folder, self._every, self._misses = folder, every, 0
        self._watched: weakref.ref[Any] | None = None
        self._untap = tap(torch.autograd, "backward", self._around_backward)
        atexit.register(self._warn_if_blind)

    @contextmanager
    def _around_backward(self, *_: Any, **__: Any) -> Iterator[None]:
        try:
            self._look()
        except Exception as error:
            self._untap()
            message = f"minimoment run --watch has stopped ({error!r}). The run goes on."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        yield

    def _look(self) -> None:
        # Not at the top: launchers and data workers import torch too, and never train.
        from minimoment.tools.watch.handle import watch
        from minimoment.torch.callers.trainers import calling_trainer
        from minimoment.trainers.backward import innermost

        watched, trainer = self._watched and self._watched(), calling_trainer()
        if trainer and trainer.optimizer is not None:
            found = trainer.model, innermost(trainer.optimizer)
        elif watched is not None:
            return
        else:
            # A search is slow, so it is made after 1, 2, 4 ... passes.
            self._misses += 1
            if self._misses.bit_count() > 1 or not (found := _search()):
                return
        if found[1] is not watched:
            self._watched, self._misses = weakref.ref(found[1]), 0
            watch(*found, self._folder, every=self._every)

    def _warn_if_blind(self) -> None:
        if self._misses and not self._watched:
            warnings.warn(
                "minimoment run --watch saw backward passes, but found no torch optimizer with its "
                "model. Call minimoment.watch(model, optimizer, folder) in the script.",
                RuntimeWarning,
                stacklevel=1,
            )


def _search() -> Any:
    """The outermost module and the optimizer that have most weights in common, or None.

    Neither has a link to the other, so only the garbage collector can name them.
    """
    from minimoment.tools.watch.measuring.model import places
    from minimoment.tools.watch.session import tensors_of
    from minimoment.torch.engines.deepspeed import RunningEngine

    if engine := next(RunningEngine.alive(), None):
        return engine.model, engine.optimizer
    objects = gc.get_objects()
    modules = [x for x in objects if issubclass(type(x), nn.Module) and "_modules" in vars(x)]
    inner = {id(child) for module in modules for child in module.children()}
    optimizers = [x for x in objects if issubclass(type(x), torch.optim.Optimizer)]
    optimizers = [x for x in optimizers if "param_groups" in vars(x)]
    best, most = None, 0
    for model in (module for module in modules if optimizers and id(module) not in inner):
        sizes = [(id(use.tensor), torch.Size(use.shape).numel()) for _, use in places(model)]
        for optimizer in optimizers:
            stepped = set(map(id, tensors_of(optimizer)))
            if (common := sum(size for key, size in sizes if key in stepped)) > most:
                best, most = (model, optimizer), common
    return best
