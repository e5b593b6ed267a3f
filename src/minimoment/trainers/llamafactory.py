"""The patches for LLaMA-Factory. All that we assume of its internals is here."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from minimoment.core.algorithms import NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import parse_recipe
from minimoment.trainers import backward, request, trainer
from minimoment.trainers.patching import wrap

Original = Callable[..., Any]
_OTHER_OPTIMIZERS = ("use_galore", "use_apollo", "use_muon")


def patch_parser(module: ModuleType) -> None:
    """Read `use_adam_mini: true` as `optim: adamw_mini`, where it would ask for that package."""

    def check(original: Original, model_args: Any, tuning: Any, training_args: Any = None) -> Any:
        if training_args is not None:
            _choose(tuning, training_args)
        tuning.use_adam_mini = False
        return original(model_args, tuning, training_args)

    wrap(module, "_check_extra_dependencies", check)


def _choose(tuning: Any, args: Any) -> None:
    asked = request.current()
    if tuning.use_adam_mini and not (asked and asked.optim):
        name = trainer.optim_name(args)
        if NAMES.get(name, "mini") != "mini":
            raise InputError(f"use_adam_mini and optim: {name} are two optimizers. Keep one.")
        args.optim = type(args.optim)("adamw_mini")
    recipe = trainer.recipe_of(args)
    if recipe is None:
        return
    for switch in _OTHER_OPTIMIZERS:
        if getattr(tuning, switch, False):
            raise InputError(f"{switch} would replace minimoment's {recipe.class_name}. Keep one.")
    if recipe.in_backward and getattr(tuning, "use_badam", False):
        raise backward.refusal("use_badam, which steps copies of the weights", "Keep one")
    trainer.prepare_arguments(args, recipe)


def patch_optimizers(module: ModuleType) -> None:
    """Let a run that the adam-mini package began go on, with that package's groups and blocks."""

    def create(original: Original, model: Any, args: Any, tuning: Any) -> Any:
        if NAMES.get(trainer.optim_name(args)) != "mini" or not _began_with_the_package(args):
            return original(model, args, tuning)
        from minimoment.compat import Adam_mini

        return Adam_mini(
            model.named_parameters(),
            args.learning_rate,
            (args.adam_beta1, args.adam_beta2),
            args.adam_epsilon,
            args.weight_decay,
            dim=model.config.hidden_size,
            n_heads=model.config.num_attention_heads,
            verbose=False,
            **parse_recipe("adamw_mini", args.optim_args).arguments(),
        )

    wrap(module, "create_custom_optimizer", create)


def _began_with_the_package(args: Any) -> bool:
    import torch

    folder = args.resume_from_checkpoint
    if not isinstance(folder, str) or not (file := Path(folder, "optimizer.pt")).is_file():
        return False
    saved = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    return all("beta1" in group and "name" in group for group in saved["param_groups"])
