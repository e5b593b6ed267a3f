"""The patches for LLaMA-Factory's usual trainer, which is built on Hugging Face's.

`optim: NAME` works through `transformers.py`. This module adds `use_adam_mini: true`, and refuses
the settings that would replace our optimizer.
"""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import parse_recipe
from minimoment.trainers import modes, request, trainer
from minimoment.trainers.patching import wrap

Original = Callable[..., Any]
_OTHER_OPTIMIZERS = ("use_galore", "use_apollo", "use_muon")


def patch_parser(module: ModuleType) -> None:
    """Treat `use_adam_mini: true` as `optim: adamw_mini`.

    The patch goes on `_check_extra_dependencies`, which would demand the adam-mini package:
    https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/hparams/parser.py#L240
    """

    def check(
        original: Original, model_args: Any, finetuning: Any, training_args: Any = None
    ) -> Any:
        if training_args is not None:
            _choose_optimizer(finetuning, training_args)
        finetuning.use_adam_mini = False
        return original(model_args, finetuning, training_args)

    wrap(module, "_check_extra_dependencies", check)


def _choose_optimizer(finetuning: Any, args: Any) -> None:
    requested = request.current()
    if finetuning.use_adam_mini and not (requested and requested.optim):
        name = trainer.optim_name(args)
        if OPTIM_NAMES.get(name, "mini") != "mini":
            raise InputError(f"use_adam_mini and optim: {name} are two optimizers. Keep one.")
        args.optim = type(args.optim)("adamw_mini")
    recipe = trainer.recipe_of(args)
    if recipe is None:
        return
    for switch in _OTHER_OPTIMIZERS:
        if getattr(finetuning, switch, False):
            raise InputError(f"{switch} would replace minimoment's {recipe.class_name}. Keep one.")
    if (mode := modes.mode_of(recipe)) and getattr(finetuning, "use_badam", False):
        cause = "use_badam, which steps copies of the weights"
        raise modes.unsupported_error(mode, cause, "Keep one")
    trainer.prepare_arguments(args, recipe)


def patch_optimizers(module: ModuleType) -> None:
    """Resume a run that began with the adam-mini package, using that package's groups and blocks.

    LLaMA-Factory builds that package's optimizer in `_create_adam_mini_optimizer`:
    https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/train/trainer_utils.py#L473
    """

    def create(original: Original, model: Any, args: Any, finetuning: Any) -> Any:
        if OPTIM_NAMES.get(trainer.optim_name(args)) != "mini" or not _resumes_from_adam_mini(args):
            return original(model, args, finetuning)
        from minimoment.compat import Adam_mini

        return Adam_mini(
            model.named_parameters(),
            lr=args.learning_rate,
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
            weight_decay=args.weight_decay,
            dim=model.config.hidden_size,
            n_heads=model.config.num_attention_heads,
            verbose=False,
            **parse_recipe("adamw_mini", args.optim_args).arguments(),
        )

    wrap(module, "create_custom_optimizer", create)


def _resumes_from_adam_mini(args: Any) -> bool:
    """Whether the run resumes from a checkpoint whose groups have that package's keys."""
    import torch

    folder = args.resume_from_checkpoint
    if not isinstance(folder, str) or not (file := Path(folder, "optimizer.pt")).is_file():
        return False
    saved = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    return all("beta1" in group and "name" in group for group in saved["param_groups"])
