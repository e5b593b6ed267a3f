"""The patches for transformers, which `registration.py` applies.

transformers has no registry of optimizers. `TrainingArguments.__post_init__` accepts only the
members of the enum `OptimizerNames`, and `Trainer.get_optimizer_cls_and_kwargs` maps them to
classes:
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/training_args.py#L1563
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L1393
"""

from argparse import ArgumentTypeError
from collections.abc import Callable
from types import ModuleType
from typing import Any

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.core.errors import InputError, choices_hint
from minimoment.step.recipes import Recipe, asks_for_layerwise, asks_for_offload
from minimoment.trainers import first_step, layerwise, modes, request, trainer, trainer_modes
from minimoment.trainers.engines import uses_deepspeed, uses_fsdp
from minimoment.trainers.identify import is_ours, unwrap_optimizer
from minimoment.trainers.offload import early
from minimoment.trainers.patching import extend_enum, require_attribute, temporarily_wrapped, wrap

Original = Callable[..., Any]


def patch_arguments(module: ModuleType) -> None:
    """Accept our names, and check all that can be checked before a model is loaded."""
    extend_enum(require_attribute(module, "OptimizerNames"), OPTIM_NAMES)

    def post_init(original: Original, args: Any, *rest: Any, **kwargs: Any) -> None:
        request.override(args)
        # Look the enum up at each call, because other libraries replace it with their own.
        known = module.OptimizerNames
        try:
            known(args.optim)
        except ValueError:
            hint = choices_hint(args.optim, [name.value for name in known])
            raise InputError(f"optim={args.optim!r} is not known. {hint}") from None
        recipe = trainer.recipe_of(args)
        original(args, *rest, **kwargs)
        if recipe:
            trainer.prepare_arguments(args, recipe)
        early.expect(trainer.optim_name(args), args.optim_args)

    wrap(require_attribute(module, "TrainingArguments"), "__post_init__", post_init)


def patch_models(module: ModuleType) -> None:
    early.patch_models(module)
    _patch_dtype(module)


def _patch_dtype(module: ModuleType) -> None:
    """Make `from_pretrained` use the `--dtype` of `minimoment run`. Auto classes call it too."""
    requested = request.current()
    if requested is None or not requested.dtype:
        return
    dtype = requested.dtype

    def load(original: Original, *args: Any, **kwargs: Any) -> Any:
        import torch
        from packaging.version import Version
        from transformers import __version__

        keyword = "dtype" if Version(__version__).release >= (4, 56) else "torch_dtype"
        kwargs = {
            key: value for key, value in kwargs.items() if key not in ("dtype", "torch_dtype")
        }
        first_step.progress.dtype_applied = True
        return original(*args, **kwargs, **{keyword: getattr(torch, dtype)})

    wrap(require_attribute(module, "PreTrainedModel"), "from_pretrained", load)


def patch_parser(module: ModuleType) -> None:
    """Suggest the closest name for a misspelt `--optim`.

    argparse refuses it before `__post_init__` runs, so this wraps `make_choice_type_function`:
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/hf_argparser.py#L49
    """

    def converter(original: Original, choices: list[Any]) -> Original:
        def convert(word: str) -> str:
            if word not in choices:
                raise ArgumentTypeError(f"{word!r} is not known. {choices_hint(word, choices)}")
            return word

        return convert if all(name in choices for name in OPTIM_NAMES) else original(choices)

    # A release without that function is not refused: it only loses the suggestion.
    if hasattr(module, "make_choice_type_function"):
        wrap(module, "make_choice_type_function", converter)


def patch_trainer(module: ModuleType) -> None:
    """Build our optimizers. LLaMA-Factory and ms-swift call this method for their own groups."""

    def choose(original: Original, args: Any, model: Any = None) -> Any:
        _apply_request(args)
        recipe = trainer.recipe_of(args)
        if recipe is None:
            return original(args, model)
        # Check again, because `set_optimizer` and assignments bypass `__post_init__`:
        # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/training_args.py#L2600
        trainer.prepare_arguments(args, recipe)
        return trainer.class_and_options(recipe, args, model)

    def train(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
        _apply_request(self.args)
        recipe = _layerwise_by_hand(self) or trainer.recipe_of(self.args)
        if recipe and modes.mode_of(recipe) and not trainer_modes.is_on(self.callback_handler):
            return trainer_modes.train(recipe, original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    wrap(require_attribute(module, "Trainer"), "get_optimizer_cls_and_kwargs", choose)
    wrap(module.Trainer, "__init__", _init_trainer)
    wrap(module.Trainer, "train", train)


def _init_trainer(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """Offload the model where `Trainer.__init__` would move it to the GPU."""
    recipe, requested = None, request.current() or request.Request()
    early.expectation.undecided = False
    # Other libraries wrap this method too, so its signature may not name the training arguments.
    arguments = [each for each in (*args, *kwargs.values()) if hasattr(each, "optim_args")]
    for given in arguments:
        request.override(given)
        recipe = trainer.recipe_of(given)
    early.expectation.offload = recipe is not None and recipe.offload
    has_engine = any(uses_deepspeed(each) or uses_fsdp(each) for each in arguments)
    if requested.dry_run:
        original(self, *args, **kwargs)
    elif requested.fit and not (has_engine or early.expectation.offload):
        early.expectation.undecided = True
        with temporarily_wrapped(self, "_move_model_to_device", early.move_later):
            original(self, *args, **kwargs)
    elif recipe and recipe.offload:
        from minimoment.trainers.offload.trainer import placement_off

        with placement_off(self):
            original(self, *args, **kwargs)
        trainer_modes.offload_models(self, recipe)
    else:
        with early.others_released():
            original(self, *args, **kwargs)
        early.release(self.model)  # An earlier Trainer may have offloaded it.


def _layerwise_by_hand(self: Any) -> Recipe | None:
    """A recipe for the mode, if the script has called `layerwise()` on the Trainer's optimizer."""
    optimizer = unwrap_optimizer(self.optimizer)
    if not (is_ours(optimizer) and optimizer._layerwise):
        return None
    if self.is_fsdp_enabled:
        raise layerwise.unsupported_error(
            "a call of layerwise() before the Trainer shards the model",
            "Delete that call and optimizers=, and use --optim with --optim_args layerwise=true",
        )
    offloads = optimizer._layerwise._offloading is not None
    return Recipe(optimizer._algorithm, {"layerwise": True, "offload": offloads})


def _apply_request(args: Any) -> None:
    """Apply the request again: the script may have set `optim` since it made its arguments."""
    first_step.progress.has_trainer = True
    request.override(args)


def patch_callbacks(module: ModuleType) -> None:
    """Check the optimizer when training begins, because nothing can replace it after that."""

    def on_train_begin(
        original: Original, handler: Any, args: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        # TRL's trainers with a loop of their own may not tell the handler of their optimizer.
        if handler.optimizer is not None:
            trainer.check_optimizer(handler.optimizer, args, handler.model)
        if not trainer_modes.is_on(handler):
            _check_no_mode_is_asked(args)
        return original(handler, args, *rest, **kwargs)

    wrap(require_attribute(module, "CallbackHandler"), "on_train_begin", on_train_begin)


def _check_no_mode_is_asked(args: Any) -> None:
    """Training is about to begin with the ordinary step."""
    if mode := modes.mode_of(trainer.recipe_of(args)):
        raise trainer_modes.own_loop_error(mode)
    # transformers ignores the options that it does not know. `minimoment run --optim` may have
    # replaced the script's optimizer on purpose.
    if asks_for_layerwise(args.optim_args) and not (request.current() or request.Request()).optim:
        mode = modes.OFFLOAD if asks_for_offload(args.optim_args) else modes.LAYERWISE
        fix = f"Set optim to one of minimoment's, such as adamw_factored, or take {mode} out"
        raise modes.unsupported_error(mode, f"optim={trainer.optim_name(args)}", fix)
