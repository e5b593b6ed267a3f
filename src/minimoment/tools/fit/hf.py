"""Puts the choice of `--fit` into effect in Hugging Face's Trainer, when `train()` is called."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from minimoment.tools.fit.adamw import convert_in_place
from minimoment.tools.fit.choice import Decide, Way
from minimoment.tools.plan.from_trainer.hf import checkpointing_argument, subject_of
from minimoment.trainers import first_step, trainer_modes
from minimoment.trainers.offload import early
from minimoment.trainers.patching import (
    require_attribute,
    temporarily_wrapped,
    temporary_attribute,
    wrap,
)

Original = Callable[..., Any]


def patch_trainer(module: ModuleType, decide: Decide) -> None:
    def train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        gpus = 0 if trainer.args.device.type == "cpu" else max(trainer.args.n_gpu, 1)
        way = decide(lambda: subject_of(trainer, visible_gpus=gpus))
        first_step.progress.is_planned, early.expectation.undecided = True, False
        with ExitStack() as stack:
            _apply(way, trainer, stack)
            if recipe := way.recipe:
                return trainer_modes.train(recipe, original, trainer, *args, **kwargs)
            return original(trainer, *args, **kwargs)

    wrap(require_attribute(module, "Trainer"), "train", train)


def _apply(way: Way, trainer: Any, stack: ExitStack) -> None:
    recipe = way.recipe
    if recipe and recipe.offload:
        early.expectation.offload = True
    elif not early.is_expected():
        early.release_unclaimed()
    if way.checkpointing:
        name = checkpointing_argument()
        stack.enter_context(temporary_attribute(trainer.args, name, True))
        options = {"use_reentrant": False}
        stack.enter_context(temporary_attribute(trainer.args, f"{name}_kwargs", options))
    if recipe is None:
        return

    def create(original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        convert_in_place(trainer.optimizer, recipe, trainer.model)
        return result

    convert_in_place(trainer.optimizer, recipe, trainer.model)
    for name in ("create_optimizer", "create_optimizer_and_scheduler"):
        stack.enter_context(temporarily_wrapped(trainer, name, create))
