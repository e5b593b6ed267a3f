"""Patches for transformers, which has no registry of optimizers. All that we assume is here."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from types import ModuleType
from typing import Any

from minimoment.core.algorithms import NAMES
from minimoment.core.errors import InputError, nearest
from minimoment.trainers import backward, first_step, request, trainer, trainer_backward
from minimoment.trainers.patching import extend_enum, need, wrap

Original = Callable[..., Any]


def patch_arguments(module: ModuleType) -> None:
    """Accept the names, and check all that can be checked before a model is loaded."""
    extend_enum(need(module, "OptimizerNames"), NAMES)

    def post_init(original: Original, args: Any, *rest: Any, **more: Any) -> None:
        request.override(args)
        # Looked up again, because other libraries put an enum of their own in its place.
        known = module.OptimizerNames
        try:
            known(args.optim)
        except ValueError:
            hint = nearest(args.optim, [name.value for name in known])
            raise InputError(f"optim={args.optim!r} is not known. {hint}") from None
        recipe = trainer.recipe_of(args)
        original(args, *rest, **more)
        if recipe:
            trainer.prepare_arguments(args, recipe)

    wrap(need(module, "TrainingArguments"), "__post_init__", post_init)


def patch_models(module: ModuleType) -> None:
    """Load weights in the dtype that `minimoment run` was given. The auto classes end here too."""
    if not (asked := request.current()) or not asked.dtype:
        return
    dtype = asked.dtype

    def load(original: Original, *args: Any, **more: Any) -> Any:
        import torch
        from packaging.version import Version
        from transformers import __version__

        keyword = "dtype" if Version(__version__).release >= (4, 56) else "torch_dtype"
        more = {key: value for key, value in more.items() if key not in ("dtype", "torch_dtype")}
        first_step.seen.loading = True
        return original(*args, **more, **{keyword: getattr(torch, dtype)})

    wrap(need(module, "PreTrainedModel"), "from_pretrained", load)


def patch_parser(module: ModuleType) -> None:
    """Name the nearest choice for a misspelt `--optim`, which argparse refuses before we see it."""

    def converter(original: Original, choices: list[Any]) -> Original:
        def convert(word: str) -> str:
            if word not in choices:
                raise ArgumentTypeError(f"{word!r} is not known. {nearest(word, choices)}")
            return word

        return convert if all(name in choices for name in NAMES) else original(choices)

    # Only a better message depends on it.
    if hasattr(module, "make_choice_type_function"):
        wrap(module, "make_choice_type_function", converter)


def patch_trainer(module: ModuleType) -> None:
    """Build our optimizers. LLaMA-Factory and ms-swift call this method for their own groups."""

    def choose(original: Original, args: Any, model: Any = None) -> Any:
        _take_charge(args)
        recipe = trainer.recipe_of(args)
        if recipe is None:
            return original(args, model)
        # Again, because `set_optimizer` and assignments get past `__post_init__`.
        trainer.prepare_arguments(args, recipe)
        return trainer.class_and_options(recipe, args, model)

    def train(original: Original, self: Any, *args: Any, **more: Any) -> Any:
        _take_charge(self.args)
        recipe = trainer.recipe_of(self.args)
        if recipe and recipe.in_backward and not trainer_backward.is_on(self.callback_handler):
            return trainer_backward.train(recipe, original, self, *args, **more)
        return original(self, *args, **more)

    wrap(need(module, "Trainer"), "get_optimizer_cls_and_kwargs", choose)
    wrap(module.Trainer, "train", train)


def _take_charge(args: Any) -> None:
    """The script may have assigned another optimizer since its arguments were made."""
    first_step.seen.trainer = True
    request.override(args)


def patch_callbacks(module: ModuleType) -> None:
    """Look at the optimizer last of all, when nothing can replace it any more."""

    def on_train_begin(original: Original, handler: Any, args: Any, *rest: Any, **more: Any) -> Any:
        # TRL's trainers with a loop of their own may not tell the handler of their optimizer.
        if handler.optimizer is not None:
            trainer.check_optimizer(handler.optimizer, args, handler.model)
        recipe = trainer.recipe_of(args)
        if recipe and recipe.in_backward and not trainer_backward.is_on(handler):
            fix = "Take it out of optim_args, and call optimizer.step_in_backward() there"
            raise backward.refusal("a Trainer that has a train() loop of its own", fix)
        return original(handler, args, *rest, **more)

    wrap(need(module, "CallbackHandler"), "on_train_begin", on_train_begin)
