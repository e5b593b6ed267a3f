"""The `--optim` names in the Trainers of paddlenlp and paddleformers."""

import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Optional

from minimoment.core.algorithms import NAMES, OPTIMIZERS
from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe, parse_recipe
from minimoment.trainers import first_step, paddle_backward, request
from minimoment.trainers.patching import extend_enum, need, replaced, wrap

#: The model of the Trainer that is now choosing its optimizer, which it does without the model.
_model: ContextVar[Any] = ContextVar("model", default=None)

#: Arguments whose code would reach into the state of Paddle's AdamW, and what to do about each.
_REFUSED = {
    "offload_optim": "Turn it off: the state is a fraction of AdamW's.",
    "tensorwise_offload_optimizer": "Turn it off: the state is a fraction of AdamW's.",
    "use_lowprecision_moment": "Turn it off: the moments are bf16 already.",
    "enable_zero_cost_checkpoint": "Turn it off.",
    "enable_auto_parallel": "Use sharding stage1 or stage2.",
}


@dataclasses.dataclass(kw_only=True)
class _Added:
    # Their parser does not know `str | None`.
    optim_args: Optional[str] = dataclasses.field(  # noqa: UP045
        default=None, metadata={"help": "minimoment's options, such as moments=fp8,master_bits=24"}
    )


def patch_optimizers(module: ModuleType) -> None:
    """Under `minimoment run`, look at an optimizer that no Trainer has built."""

    def step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        first_step.outside_trainer(optimizer, ())
        return original(optimizer, *args, **kwargs)

    if request.current():
        for name in ("Optimizer", "Adam", "AdamW"):
            wrap(need(module, name), "step", step)


def patch_arguments(module: ModuleType) -> None:
    """Accept our names, and an `optim_args` like that of Transformers."""
    extend_enum(need(module, "OptimizerNames"), NAMES)
    for cls in _family(need(module, "TrainingArguments")):
        if "optim_args" not in vars(cls).get("__dataclass_fields__", ["optim_args"]):
            cls.__dataclass_fields__["optim_args"] = dataclasses.fields(_Added)[0]
            cls.__annotations__["optim_args"] = _Added.__annotations__["optim_args"]
            cls.optim_args = None
            wrap(cls, "__init__", _keep_optim_args)


def patch_trainer(module: ModuleType) -> None:
    """Subclasses call `Trainer.get_optimizer_cls_and_kwargs` by name, so they are served too."""
    trainer = need(module, "Trainer")
    wrap(trainer, "get_optimizer_cls_and_kwargs", _choose)
    for name in ("create_optimizer", "create_optimizer_and_scheduler"):
        wrap(trainer, name, _with_model)

    def train(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        request.override(self.args)
        if recipe := _in_backward(self.args):
            base = need(module, "TrainerCallback")
            return paddle_backward.train(recipe, base, original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    wrap(trainer, "train", train)


def _in_backward(args: Any) -> Recipe | None:
    name = getattr(args.optim, "value", args.optim)
    recipe = parse_recipe(name, getattr(args, "optim_args", None)) if name in NAMES else None
    return recipe if recipe and recipe.in_backward else None


def _family(cls: Any) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)


def _keep_optim_args(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if "optim_args" in kwargs:
        self.optim_args = kwargs.pop("optim_args")
    original(self, *args, **kwargs)


def _with_model(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    first_step.seen.trainer = True
    request.override(trainer.args)
    token = _model.set(trainer.model)
    # In the backward pass there is no global norm, so the optimizer must get no `grad_clip`.
    max_norm = 0 if _in_backward(trainer.args) else trainer.args.max_grad_norm
    try:
        with replaced(trainer.args, "max_grad_norm", max_norm):
            result = original(trainer, *args, **kwargs)
    finally:
        _model.reset(token)
    if asked := request.current():
        _check_built(trainer, asked)
    return result


def _check_built(trainer: Any, asked: request.Request) -> None:
    args, built = trainer.args, trainer.optimizer
    while hasattr(built, "_inner_opt"):  # the wrappers for sharding and main gradients
        built = built._inner_opt
    name = getattr(args.optim, "value", args.optim)
    if asked.optim and NAMES.get(name) != getattr(built, "_algorithm", None):
        raise InputError(
            f"{name} was asked for, but the Trainer has {first_step.describe(built)}. Remove the "
            "optimizers= or the override of create_optimizer that builds it."
        )
    first_step.in_trainer(built, name, args.optim_args, trainer.model.parameters())


def _choose(original: Callable[[Any], Any], args: Any) -> Any:
    name, optim_args = getattr(args.optim, "value", args.optim), getattr(args, "optim_args", None)
    if name not in NAMES:
        if optim_args:
            raise InputError(f"optim_args is for {', '.join(NAMES)}, and optim is {name}.")
        return original(args)
    from minimoment.paddle.optimizers import optimizer_class

    recipe = parse_recipe(name, optim_args)
    if OPTIMIZERS[recipe.algorithm].muon:
        raise InputError(f"{name} is for PyTorch alone. In Paddle, use adamw_factored.")
    if "max_grad_norm" in recipe.options:
        raise InputError("Leave max_grad_norm out of optim_args: the Trainer's own is used.")
    for setting, fix in _conflicts(args):
        raise InputError(f"minimoment's {name} does not support {setting}. {fix}")
    rates = {"beta1": args.adam_beta1, "beta2": args.adam_beta2, "epsilon": args.adam_epsilon}
    options = {**rates, **recipe.arguments(), "model": _model.get()}
    return optimizer_class(recipe.algorithm), options


def _conflicts(args: Any) -> Iterator[tuple[str, str]]:
    """Each setting that would fail only at the first checkpoint, or do nothing, with its fix."""
    yield from ((key, fix) for key, fix in _REFUSED.items() if getattr(args, key, False))
    if getattr(args, "ckpt_quant_stage", "O0") != "O0":
        yield "ckpt_quant_stage", "Set it to O0, and use optim_args moments=fp8 for a small state."
    if hasattr(args, "save_checkpoint_format"):  # paddleformers
        formats, split = (
            (args.save_checkpoint_format, args.load_checkpoint_format),
            args.split_param,
        )
        by_rank = "ignore_merge_optimizer" in args.unified_checkpoint_config
        fix = "Add ignore_merge_optimizer to unified_checkpoint_config, or turn off split_param."
    else:
        formats = ("unified_checkpoint" if args.unified_checkpoint else None, None)
        split, by_rank = "split_param" in args.sharding_parallel_config, False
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
