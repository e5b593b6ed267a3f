"""The patches that add our `--optim` names to the Trainers of paddlenlp and paddleformers.

Those Trainers have a closed enum of optimizers, `OptimizerNames`, and no `--optim_args`:
https://github.com/PaddlePaddle/PaddleNLP/blob/v3.0.0-beta4/paddlenlp/trainer/trainer_utils.py#L316
https://github.com/PaddlePaddle/PaddleFormers/blob/v1.2.0/paddleformers/trainer/trainer_utils.py#L507
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Optional

from minimoment.core.algorithms import OPTIM_NAMES, OPTIMIZERS
from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe, parse_recipe
from minimoment.trainers import first_step, layerwise, paddle_backward, request
from minimoment.trainers.identify import describe, unwrap_paddle_optimizer
from minimoment.trainers.patching import extend_enum, require_attribute, temporary_attribute, wrap

#: The model of the Trainer that is building its optimizer. We need it for the roles, and
#: `create_optimizer` passes only the arguments to `get_optimizer_cls_and_kwargs`:
#: https://github.com/PaddlePaddle/PaddleNLP/blob/v3.0.0-beta4/paddlenlp/trainer/trainer.py#L1854
_model: ContextVar[Any] = ContextVar("model", default=None)

#: Arguments whose code would reach into the state of Paddle's AdamW, and what to do about each.
_REFUSED_ARGUMENTS = {
    "offload_optim": "Turn it off: the state is a fraction of AdamW's.",
    "tensorwise_offload_optimizer": "Turn it off: the state is a fraction of AdamW's.",
    "use_lowprecision_moment": "Turn it off: the moments are bf16 already.",
    "enable_zero_cost_checkpoint": "Turn it off.",
    "enable_auto_parallel": "Use sharding stage1 or stage2.",
}


@dataclasses.dataclass(kw_only=True)
class _ExtraArguments:
    """The field that `patch_arguments` copies into the framework's `TrainingArguments`."""

    # `PdArgumentParser` recognises only `typing.Union`, and so not `str | None`:
    # https://github.com/PaddlePaddle/PaddleNLP/blob/v3.0.0-beta4/paddlenlp/trainer/argparser.py#L109
    optim_args: Optional[str] = dataclasses.field(  # noqa: UP045
        default=None, metadata={"help": "minimoment's options, such as moments=fp8,master_bits=24"}
    )


def patch_optimizers(module: ModuleType) -> None:
    """Under `minimoment run`, check an optimizer that the program has built itself."""

    def step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        first_step.check_script_optimizer(optimizer, ())
        return original(optimizer, *args, **kwargs)

    if request.current():
        for name in ("Optimizer", "Adam", "AdamW"):
            wrap(require_attribute(module, name), "step", step)


def patch_arguments(module: ModuleType) -> None:
    """Accept our names, and an `optim_args` like that of Transformers."""
    extend_enum(require_attribute(module, "OptimizerNames"), OPTIM_NAMES)
    for cls in _class_and_subclasses(require_attribute(module, "TrainingArguments")):
        # A subclass that is not itself a dataclass inherits the fields, and needs no patch.
        fields = vars(cls).get("__dataclass_fields__")
        if fields is not None and "optim_args" not in fields:
            cls.__dataclass_fields__["optim_args"] = dataclasses.fields(_ExtraArguments)[0]
            cls.__annotations__["optim_args"] = _ExtraArguments.__annotations__["optim_args"]
            cls.optim_args = None
            wrap(cls, "__init__", _init_with_optim_args)


def patch_trainer(module: ModuleType) -> None:
    """Build our optimizers. This covers subclasses, which call the base class's method by name."""
    trainer = require_attribute(module, "Trainer")
    wrap(trainer, "get_optimizer_cls_and_kwargs", _class_and_options)
    for name in ("create_optimizer", "create_optimizer_and_scheduler"):
        wrap(trainer, name, _create_optimizer)

    def train(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        request.override(self.args)
        if recipe := _backward_recipe(self.args):
            base = require_attribute(module, "TrainerCallback")
            return paddle_backward.train(recipe, base, original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    wrap(trainer, "train", train)


def _backward_recipe(args: Any) -> Recipe | None:
    """The recipe of our optimizer if the arguments have `step_in_backward=true`, or else None."""
    name = getattr(args.optim, "value", args.optim)
    recipe = parse_recipe(name, getattr(args, "optim_args", None)) if name in OPTIM_NAMES else None
    return recipe if recipe and recipe.in_backward else None


def _class_and_subclasses(cls: Any) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _class_and_subclasses(subclass)


def _init_with_optim_args(
    original: Callable[..., None], self: Any, *args: Any, **kwargs: Any
) -> None:
    if "optim_args" in kwargs:
        self.optim_args = kwargs.pop("optim_args")
    original(self, *args, **kwargs)


def _create_optimizer(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the Trainer's own method, with its model made available to `_class_and_options`."""
    first_step.progress.has_trainer = True
    request.override(trainer.args)
    token = _model.set(trainer.model)
    # In the backward pass there is no global norm, so the optimizer must get no `grad_clip`.
    max_norm = 0 if _backward_recipe(trainer.args) else trainer.args.max_grad_norm
    try:
        with temporary_attribute(trainer.args, "max_grad_norm", max_norm):
            result = original(trainer, *args, **kwargs)
    finally:
        _model.reset(token)
    if requested := request.current():
        _check_built(trainer, requested)
    return result


def _check_built(trainer: Any, requested: request.Request) -> None:
    """Check that the Trainer has built the optimizer that `minimoment run` asked for."""
    args, built = trainer.args, unwrap_paddle_optimizer(trainer.optimizer)
    name = getattr(args.optim, "value", args.optim)
    if requested.optim and OPTIM_NAMES.get(name) != getattr(built, "_algorithm", None):
        raise InputError(
            f"{name} was asked for, but the Trainer has {describe(built)}. Remove the "
            "optimizers= or the override of create_optimizer that builds it."
        )
    first_step.check_trainer_optimizer(built, name, args.optim_args, trainer.model.parameters())


def _class_and_options(original: Callable[[Any], Any], args: Any) -> Any:
    """The patched `Trainer.get_optimizer_cls_and_kwargs`."""
    name, optim_args = getattr(args.optim, "value", args.optim), getattr(args, "optim_args", None)
    if name not in OPTIM_NAMES:
        if optim_args:
            raise InputError(f"optim_args is for {', '.join(OPTIM_NAMES)}, and optim is {name}.")
        return original(args)
    from minimoment.paddle.optimizers import optimizer_class

    recipe = parse_recipe(name, optim_args)
    if OPTIMIZERS[recipe.algorithm].muon:
        raise InputError(f"{name} is for PyTorch alone. In Paddle, use adamw_factored.")
    if recipe.layerwise:
        fix = "It is for PyTorch. In Paddle, use step_in_backward=true"
        raise layerwise.unsupported_error("Paddle's Trainers", fix)
    if "max_grad_norm" in recipe.options:
        raise InputError("Leave max_grad_norm out of optim_args: the Trainer's own is used.")
    for setting, fix in _conflicts(args):
        raise InputError(f"minimoment's {name} does not support {setting}. {fix}")
    rates = {"beta1": args.adam_beta1, "beta2": args.adam_beta2, "epsilon": args.adam_epsilon}
    options = {**rates, **recipe.arguments(), "model": _model.get()}
    return optimizer_class(recipe.algorithm), options


def _conflicts(args: Any) -> Iterator[tuple[str, str]]:
    """Each setting that would fail only at the first checkpoint, or do nothing, with its fix."""
    yield from ((key, fix) for key, fix in _REFUSED_ARGUMENTS.items() if getattr(args, key, False))
    if getattr(args, "ckpt_quant_stage", "O0") != "O0":
        yield "ckpt_quant_stage", "Set it to O0, and use optim_args moments=fp8 for a small state."
    if hasattr(args, "save_checkpoint_format"):  # paddleformers
        formats = (args.save_checkpoint_format, args.load_checkpoint_format)
        split = args.split_param
        by_rank = "ignore_merge_optimizer" in args.unified_checkpoint_config
        fix = "Add ignore_merge_optimizer to unified_checkpoint_config, or turn off split_param."
    else:  # paddlenlp
        formats = ("unified_checkpoint" if args.unified_checkpoint else None, None)
        split = "split_param" in args.sharding_parallel_config
        by_rank = False
        fix = "Turn off either of them."
    stages = [option.value for option in args.sharding]
    for option in ("stage3", "offload"):
        if option in stages:
            yield f"sharding {option}", "Use stage1 or stage2 alone."
    if "stage1" in stages and split and "flex_checkpoint" in formats:
        yield (
            "flex_checkpoint with split_param",
            "Turn off split_param. Or set save_checkpoint_format and load_checkpoint_format to "
            "unified_checkpoint, and add ignore_merge_optimizer to unified_checkpoint_config.",
        )
    if "stage1" in stages and split and "unified_checkpoint" in formats and not by_rank:
        yield "a unified checkpoint that merges the slices of split_param", fix
