"""Hugging Face's Trainer, through its public API alone unless it steps in the backward pass."""

import logging
import sys
import weakref
from collections.abc import Callable
from typing import Any

from minimoment.core.algorithms import NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe, parse_recipe
from minimoment.trainers import first_step, request, trainer_backward
from minimoment.trainers.backward import innermost
from minimoment.trainers.deepspeed_config import admit_our_optimizer

# Below the Trainer's logger, so that its `log_level` and its silence on other ranks apply.
_logger = logging.getLogger("transformers.trainer.minimoment")


def use_optimizer(trainer: Any, optim: str, optim_args: str | None = None) -> None:
    """Make a `transformers.Trainer` train with one of our optimizers, and patch nothing.

        trainer = Trainer(model=model, args=args, train_dataset=dataset)
        use_optimizer(trainer, "adamw_mini", "moments=fp8")
        trainer.train()

    The learning rate, betas, eps, weight decay and decay groups are the Trainer's own.

    Args:
        trainer: A Trainer, or a subclass such as TRL's, that has not built an optimizer yet.
        optim: What `--optim` takes after `minimoment.register()`.
        optim_args: What `--optim_args` takes. By default, that of the Trainer's arguments.
    """
    from transformers import TrainerCallback

    optim_args = trainer.args.optim_args if optim_args is None else optim_args
    recipe = parse_recipe(optim, optim_args)
    if (asked := request.current()) and (asked.optim, asked.optim_args) != (None, None):
        # The options of `minimoment run` override this choice, as they do any other.
        trainer.args.optim, trainer.args.optim_args = optim, optim_args
        request.override(trainer.args)
        return
    if trainer.optimizer is not None:
        raise InputError(
            f"The Trainer already has an optimizer ({type(trainer.optimizer).__name__}). Leave "
            "out optimizers=, and call use_optimizer before train()."
        )
    prepare_arguments(trainer.args, recipe)
    alive = weakref.ref(trainer)

    # A search over hyperparameters changes the model and the arguments before each train().
    def build(groups: Any) -> Any:
        now: Any = alive()
        cls, options = class_and_options(recipe, now.args, now.model)
        return cls(groups, **options)

    class Check(TrainerCallback):
        def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            check_not_replaced(given["optimizer"], optim)

    def train(*args: Any, **more: Any) -> Any:
        now: Any = alive()
        return trainer_backward.train(recipe, type(now).train, now, *args, **more)

    trainer.optimizer_cls_and_kwargs = _as_class(recipe, build), {}
    trainer.add_callback(Check())
    if recipe.in_backward:
        trainer.train = train  # No callback is told when training fails.


def recipe_of(args: Any) -> Recipe | None:
    """Which of our optimizers the training arguments ask for, if any."""
    name = optim_name(args)
    return parse_recipe(name, args.optim_args) if name in NAMES else None


def optim_name(args: Any) -> str:
    return getattr(args.optim, "value", args.optim)


def prepare_arguments(args: Any, recipe: Recipe) -> None:
    """Make the arguments' DeepSpeed config, from whatever file, let our optimizer run."""
    if recipe.in_backward:
        trainer_backward.check_arguments(args, recipe)
    plugin = getattr(args, "deepspeed_plugin", None)
    if plugin is None:
        return
    if "max_grad_norm" in recipe.options:
        raise InputError(
            "DeepSpeed clips by itself. Take max_grad_norm out of optim_args, and give it to the "
            "Trainer as --max_grad_norm."
        )
    source = args.deepspeed if isinstance(args.deepspeed, str) else None
    admit_our_optimizer(plugin.deepspeed_config, recipe.class_name, source)


def class_and_options(recipe: Recipe, args: Any, model: Any) -> tuple[type, dict[str, Any]]:
    """An answer for `Trainer.get_optimizer_cls_and_kwargs`."""
    from minimoment.torch.optimizers import optimizer_class

    options = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
        **recipe.arguments(args.max_grad_norm),
    }
    cls = optimizer_class(recipe.algorithm)
    if model is None:
        return cls, options
    alive = weakref.ref(model)
    return _as_class(recipe, lambda groups, **given: cls(groups, model=alive(), **given)), options


def _as_class(recipe: Recipe, build: Callable[..., Any]) -> type:
    """A stand-in for the recipe's class, whose call returns what `build` does.

    The Trainer hands its decay groups only to a subclass of `torch.optim.Optimizer`, and takes a
    keyword named `model` to mean that the model should replace them.
    """
    from minimoment.torch.optimizers import optimizer_class

    def new(cls: type, params: Any, **options: Any) -> Any:
        return build(params, **options)

    return type(recipe.class_name, (optimizer_class(recipe.algorithm),), {"__new__": new})


def is_ours(optimizer: Any) -> bool:
    base = sys.modules.get("minimoment.torch.base")
    return base is not None and isinstance(optimizer, base.Optimizer)


def check_optimizer(optimizer: Any, args: Any, model: Any) -> None:
    """The last look at a registered Trainer's optimizer, before its first step."""
    found, name, asked = innermost(optimizer), optim_name(args), request.current()
    if name in NAMES:
        check_not_replaced(found, name)
    elif asked and asked.optim and is_ours(found):
        raise _replaced(found, name)
    first_step.in_trainer(found, name, args.optim_args, model.parameters() if model else ())


def check_not_replaced(optimizer: Any, optim: str) -> None:
    """Refuse to train with another optimizer than the one that was named."""
    found = innermost(optimizer)
    if not is_ours(found) or found._algorithm != NAMES[optim]:
        raise _replaced(found, optim)
    if not request.current():  # `minimoment run` says it at the default level.
        _logger.info("Optimizer: %s", first_step.describe(found))


def _replaced(found: Any, optim: str) -> InputError:
    return InputError(
        f"{optim} was asked for, but the Trainer is about to step with "
        f"{type(found).__module__}.{type(found).__name__}. Remove what builds that one "
        "(optimizers=, optimizer_cls_and_kwargs=, an override of create_optimizer, or the "
        f'DeepSpeed config\'s "optimizer" section), or do not ask for {optim}.'
    )
