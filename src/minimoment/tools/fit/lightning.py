"""Puts the choice of `--fit` into effect in Lightning's Trainer, before it moves the module.

`_run` calls the strategy's `setup` once the module and its data are set up:
https://github.com/Lightning-AI/pytorch-lightning/blob/2.6.6/src/lightning/pytorch/trainer/trainer.py#L1043
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from minimoment.core.errors import InputError
from minimoment.tools.fit.adamw import convert_in_place
from minimoment.tools.fit.choice import Decide
from minimoment.tools.plan.from_trainer import lightning
from minimoment.tools.plan.from_trainer.subject import Subject
from minimoment.torch.dispatch import leaves_of
from minimoment.trainers import first_step
from minimoment.trainers.offload import early
from minimoment.trainers.patching import temporarily_wrapped, temporary_attribute, wrap

Original = Callable[..., Any]


def patch_trainer(module: ModuleType, decide: Decide) -> None:
    def run(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        def setup(original: Original, *args: Any) -> None:
            _fit(trainer, decide, stack)
            original(*args)

        with ExitStack() as stack:
            if trainer.state.fn == "fit":
                stack.enter_context(temporarily_wrapped(trainer.strategy, "setup", setup))
            return original(trainer, *args, **kwargs)

    wrap(module.Trainer, "_run", run)


def _fit(trainer: Any, decide: Decide, stack: ExitStack) -> None:
    from minimoment.trainers.lightning import Layerwise

    module, optimizers = trainer.lightning_module, list[Any]()
    first_step.progress.is_planned = True
    early.expectation.undecided = False
    early.return_to_host(module)
    early.release_unclaimed()

    def make_subject() -> Subject:
        lightning.check(trainer)
        trainer.precision_plugin.convert_module(module)
        # Lightning gets this same result, since the hook may have effects of its own.
        configured = module.configure_optimizers()
        stack.enter_context(temporary_attribute(module, "configure_optimizers", lambda: configured))
        optimizers.extend(x for x in leaves_of(configured) if isinstance(x, torch.optim.Optimizer))
        if len(optimizers) != 1:
            raise InputError(f"It has {len(optimizers)} optimizers, and a plan counts one.")
        return lightning.subject_of(trainer, optimizers[0])

    if recipe := decide(make_subject).recipe:
        convert_in_place(optimizers[0], recipe, module)
        callback = Layerwise(recipe.clip, offload=recipe.offload)
        trainer.callbacks.append(callback)
        stack.callback(trainer.callbacks.remove, callback)
        callback.setup(trainer, module, "fit")
