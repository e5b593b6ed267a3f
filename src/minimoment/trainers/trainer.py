"""Builds our optimizers for Hugging Face's Trainer, and checks that they are the ones that step.

`use_optimizer` and the patches in `transformers.py` share this code. It uses only the Trainer's
public API. The modes that keep no gradients need more, which is in `trainer_modes.py`.
"""

import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe, parse_recipe
from minimoment.trainers import first_step, modes, request, trainer_modes
from minimoment.trainers.clipping import clip_in_accelerate, finish_clip
from minimoment.trainers.deepspeed_config import prepare_deepspeed_config
from minimoment.trainers.identify import describe, is_ours, unwrap_optimizer
from minimoment.trainers.patching import temporary_attribute

# A child of the Trainer's logger, so that it follows `log_level` and is silent on other ranks.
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
    requested = request.current()
    if requested and (requested.optim is not None or requested.optim_args is not None):
        # The options of `minimoment run` override this choice, as they do any other.
        trainer.args.optim, trainer.args.optim_args = optim, optim_args
        request.override(trainer.args)
        if (chosen := recipe_of(trainer.args)) and chosen.offload:
            trainer_modes.offload_models(trainer, chosen)
        return
    if trainer.optimizer is not None:
        raise InputError(
            f"The Trainer already has an optimizer ({type(trainer.optimizer).__name__}). Leave "
            "out optimizers=, and call use_optimizer before train()."
        )
    prepare_arguments(trainer.args, recipe)
    if recipe.offload:
        trainer_modes.offload_models(trainer, recipe)
    trainer_ref, undo = weakref.ref(trainer), ExitStack()

    # Read the model and the arguments late: a hyperparameter search changes them for each train().
    def build(groups: Any) -> Any:
        current: Any = trainer_ref()
        cls, options = class_and_options(recipe, current.args, current.model)
        return cls(groups, **options)

    class UseOptimizer(TrainerCallback):
        def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            check_not_replaced(kwargs["optimizer"], optim)
            if not modes.mode_of(recipe):
                current: Any = trainer_ref()
                undo.enter_context(
                    temporary_attribute(current.accelerator, "clip_grad_norm_", clip_grad_norm_)
                )
                undo.callback(finish_clip, unwrap_optimizer(kwargs["optimizer"]))

        def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            undo.close()

    def train(*args: Any, **kwargs: Any) -> Any:
        current: Any = trainer_ref()
        return trainer_modes.train(recipe, type(current).train, current, *args, **kwargs)

    def clip_grad_norm_(*args: Any, **kwargs: Any) -> Any:
        current: Any = trainer_ref()
        original = type(current.accelerator).clip_grad_norm_
        return clip_in_accelerate(original, current.accelerator, *args, **kwargs)

    trainer.optimizer_cls_and_kwargs = _as_class(recipe, build), {}
    trainer.add_callback(UseOptimizer())
    if modes.mode_of(recipe):
        # Our hooks must be removed if training fails, and no callback is called then.
        trainer.train = train


def recipe_of(args: Any) -> Recipe | None:
    """The recipe of the optimizer that the arguments ask for, or None if it is not one of ours."""
    name = optim_name(args)
    return parse_recipe(name, args.optim_args) if name in OPTIM_NAMES else None


def optim_name(args: Any) -> str:
    return getattr(args.optim, "value", args.optim)


def prepare_arguments(args: Any, recipe: Recipe) -> None:
    """Refuse training arguments that conflict with the recipe, and adjust the DeepSpeed config."""
    trainer_modes.check_arguments(args, recipe)
    plugin = getattr(args, "deepspeed_plugin", None)
    if plugin is None:
        return
    if "max_grad_norm" in recipe.options:
        raise InputError(
            "DeepSpeed clips by itself. Take max_grad_norm out of optim_args, and give it to the "
            "Trainer as --max_grad_norm."
        )
    source = args.deepspeed if isinstance(args.deepspeed, str) else None
    prepare_deepspeed_config(plugin.deepspeed_config, recipe.class_name, source)


def class_and_options(recipe: Recipe, args: Any, model: Any) -> tuple[type, dict[str, Any]]:
    """What `Trainer.get_optimizer_cls_and_kwargs` returns for one of our optimizers."""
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
    model_ref = weakref.ref(model)

    def build(groups: Any, **kwargs: Any) -> Any:
        optimizer = cls(groups, model=model_ref(), **kwargs)
        if recipe.layerwise:
            _require_layerwise(optimizer)
        return optimizer

    return _as_class(recipe, build), options


def _require_layerwise(optimizer: Any) -> None:
    """Refuse the first step if the mode is off: a loop of a script's own may call no callback."""
    from minimoment.torch.engines import is_start_up_step

    has_stepped = False

    def check(optimizer: Any, *_: Any) -> None:
        nonlocal has_stepped
        if has_stepped or is_start_up_step():
            return
        if not optimizer._layerwise:
            raise trainer_modes.own_loop_error(modes.LAYERWISE)
        has_stepped = True

    optimizer.register_step_pre_hook(check)


def _as_class(recipe: Recipe, build: Callable[..., Any]) -> type:
    """A subclass of the recipe's optimizer, whose constructor returns what `build` returns.

    `Trainer.create_optimizer` passes its decay groups only to a subclass of torch's `Optimizer`,
    so a function will not do. Nor can `model` be among the options, because the Trainer would pass
    it in place of the groups:
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L1322-L1334
    """
    from minimoment.torch.optimizers import optimizer_class

    def new(cls: type, params: Any, **options: Any) -> Any:
        return build(params, **options)

    return type(recipe.class_name, (optimizer_class(recipe.algorithm),), {"__new__": new})


def check_optimizer(optimizer: Any, args: Any, model: Any) -> None:
    """Check a patched Trainer's optimizer just before its first step."""
    inner = unwrap_optimizer(optimizer)
    name, requested = optim_name(args), request.current()
    if name in OPTIM_NAMES:
        check_not_replaced(inner, name)
    elif requested and requested.optim and is_ours(inner) and not requested.fit:
        raise _replaced_error(inner, name)
    first_step.check_trainer_optimizer(
        inner, name, args.optim_args, model.parameters() if model else ()
    )


def check_not_replaced(optimizer: Any, optim: str) -> None:
    """Refuse to train with another optimizer than the one that was named."""
    inner = unwrap_optimizer(optimizer)
    if not is_ours(inner) or inner._algorithm != OPTIM_NAMES[optim]:
        raise _replaced_error(inner, optim)
    if not request.current():  # Under `minimoment run`, `first_step` logs this line.
        _logger.info("Optimizer: %s", describe(inner))


def _replaced_error(inner: Any, optim: str) -> InputError:
    return InputError(
        f"{optim} was asked for, but the Trainer is about to step with "
        f"{type(inner).__module__}.{type(inner).__name__}. Remove what builds that one "
        "(optimizers=, optimizer_cls_and_kwargs=, an override of create_optimizer, or the "
        f'DeepSpeed config\'s "optimizer" section), or do not ask for {optim}.'
    )
