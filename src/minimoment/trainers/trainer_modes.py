"""Implements `layerwise=true` and `step_in_backward=true` in Hugging Face's Trainer.

`train` wraps `Trainer.train`. It refuses the set-ups that cannot work, turns the mode on when
training begins, and turns it off when training ends. That serves the trainers built on it too.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

from minimoment.core.errors import InputError
from minimoment.step.recipes import Recipe
from minimoment.trainers import backward, layerwise, modes
from minimoment.trainers.identify import unwrap_optimizer
from minimoment.trainers.modes import IN_BACKWARD, LAYERWISE, OFFLOAD, unsupported_error
from minimoment.trainers.offload import early
from minimoment.trainers.patching import temporary_attribute

_FSDP2 = "shard with FSDP2 (--fsdp with version 2 in --fsdp_config)"
#: What to do about an engine that a mode refuses.
_OTHER_ENGINES = {
    LAYERWISE: f"{modes.USE_ONE_GPU}, or use DDP (torchrun), or {_FSDP2}, or take layerwise out of "
    "optim_args",
    OFFLOAD: f"{modes.USE_ONE_GPU}, or use torchrun with no engine, and offload turns on FSDP2",
    IN_BACKWARD: f"{modes.USE_ONE_GPU}, or {_FSDP2}, or take step_in_backward out of optim_args",
}


class _Fixes(NamedTuple):
    """How to get 16-bit weights, and how to drop DPO's reference model."""

    fp32_weights: str
    reference_model: str


#: The fixes for each package that a Trainer's class may come from. The first that applies wins.
_FIXES = {
    "llamafactory": _Fixes(
        "Set pure_bf16: true, and start from a bf16 checkpoint: it is loaded as it was saved",
        "pref_loss: orpo or simpo needs none",
    ),
    "swift": _Fixes("Pass --torch_dtype bfloat16", "--rlhf_type orpo or simpo needs none"),
    "trl": _Fixes(
        'Set model_init_kwargs={"dtype": "bfloat16"} (--dtype bfloat16), or load the model so',
        "Set precompute_ref_log_probs=True, and pass no ref_model",
    ),
    "transformers": _Fixes(
        "Give minimoment run --dtype bfloat16, or load the model with dtype=torch.bfloat16: --bf16 "
        "alone does not cast it",
        "Compute its log-probabilities beforehand",
    ),
}


def check_arguments(args: Any, recipe: Recipe) -> None:
    """Refuse the conflicts that the arguments show, so that no model is loaded in vain."""
    mode = OFFLOAD if recipe.offload else modes.mode_of(recipe)
    if mode is None:
        return
    if recipe.in_backward and "max_grad_norm" in recipe.options:
        fix = "Take it out of optim_args, and use max_grad_ratio=2"
        raise unsupported_error(mode, "max_grad_norm, which needs all gradients at once", fix)
    if getattr(args, "auto_find_batch_size", False):
        cause = "auto_find_batch_size, whose failed tries would already have changed the weights"
        raise unsupported_error(mode, cause, "Turn it off, and set per_device_train_batch_size")
    if getattr(args, "deepspeed_plugin", None) is not None:
        raise _engine_error(mode, "DeepSpeed")
    if (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version") == 1:
        raise _engine_error(mode, "FSDP1")


def _check_engine(trainer: Any, recipe: Recipe) -> None:
    """Refuse the conflicts that depend on the model, which may be sharded or spread over GPUs."""
    from minimoment.torch.engines.dtensor import is_dtensor

    mode = OFFLOAD if recipe.offload else LAYERWISE if recipe.layerwise else IN_BACKWARD
    if trainer.is_deepspeed_enabled:
        raise _engine_error(mode, "DeepSpeed")
    if trainer.is_fsdp_enabled:
        if getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
            raise _engine_error(mode, "FSDP1")
    elif (
        mode == IN_BACKWARD
        and trainer.args.world_size > 1
        and not any(map(is_dtensor, trainer.model.parameters()))
    ):
        raise _engine_error(mode, "DDP")
    if trainer.args.n_gpu > 1:
        raise _engine_error(mode, "nn.DataParallel, which makes all gradients at once")


def _engine_error(mode: str, engine: str) -> InputError:
    return unsupported_error(mode, engine, _OTHER_ENGINES[mode])


def offload_models(trainer: Any, recipe: Recipe) -> None:
    """Do this as soon as the Trainer exists, since it may evaluate before it trains."""
    from minimoment.trainers.offload.trainer import take_over

    _check_engine(trainer, recipe)
    take_over(trainer)


def own_loop_error(mode: str) -> InputError:
    call = (
        "minimoment.layerwise(model, optimizer)"
        if mode == LAYERWISE
        else "optimizer.step_in_backward()"
    )
    fix = f"Take it out of optim_args, and call {call} there"
    return unsupported_error(mode, "a Trainer that has a train() loop of its own", fix)


def is_on(callback_handler: Any) -> bool:
    """Whether the Trainer with this callback handler is running inside this module's `train`."""
    return running_recipe(callback_handler) is not None


def running_recipe(callback_handler: Any) -> Recipe | None:
    return getattr(callback_handler, "_minimoment_recipe", None)


def train(
    recipe: Recipe, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Run `Trainer.train` in the recipe's mode. However it ends, our hooks leave the model."""
    from transformers import TrainerCallback

    check_arguments(trainer.args, recipe)
    _check_engine(trainer, recipe)
    begin = _begin_layerwise if recipe.layerwise else _begin_in_backward

    class TurnOnMode(TrainerCallback):
        # By now the model is wrapped, and a checkpoint is loaded.
        def on_train_begin(self, *_: Any, **kwargs: Any) -> None:
            begin(trainer, recipe, unwrap_optimizer(kwargs["optimizer"]), undo)

    trainer.add_callback(TurnOnMode)
    try:
        with (
            ExitStack() as undo,
            temporary_attribute(trainer.callback_handler, "_minimoment_recipe", recipe),
        ):
            if recipe.offload:
                from minimoment.trainers.offload.trainer import training

                undo.enter_context(training(trainer))
            return original(trainer, *args, **kwargs)
    finally:
        trainer.remove_callback(TurnOnMode)


def _begin_layerwise(trainer: Any, recipe: Recipe, optimizer: Any, undo: ExitStack) -> None:
    """Turn the mode on. Closing `undo` turns it off again."""
    from minimoment.torch.late_norm import LateNorm

    args, accelerator = trainer.args, trainer.accelerator

    def limit() -> float | None:
        if args.max_grad_norm and args.max_grad_norm > 0:
            return args.max_grad_norm
        # ms-swift skips a step whose norm is a NaN, even without a clip. So does an infinite limit:
        # https://github.com/modelscope/ms-swift/blob/v4.6.0/swift/trainers/mixin.py#L781
        return math.inf if "swift" in packages_of(trainer) else None

    options = {"clip": recipe.clip, "scaler": accelerator.scaler}
    if recipe.offload:
        undo.enter_context(early.others_released())
        options |= {"offload": True, "device": args.device}
    undo.enter_context(layerwise.stepping(trainer.model, optimizer, max_norm=limit(), **options))

    def read_norm() -> Any:
        if optimizer.grad_norm is None:
            cause = "code that reads the gradient norm before optimizer.step(), which computes it"
            raise unsupported_error(LAYERWISE, cause, "Read optimizer.grad_norm after the step")
        return optimizer.grad_norm

    def clip_grad_norm_(parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        is_the_trainers = max_norm in (args.max_grad_norm, math.inf) and norm_type == 2
        if not (is_the_trainers and accelerator.sync_gradients):
            fix = "Delete that call, and set the Trainer's max_grad_norm"
            raise unsupported_error(LAYERWISE, "a clip_grad_norm_ besides the Trainer's own", fix)
        layerwise.set_trainers_limit(optimizer, limit())  # A callback may have changed it.
        optimizer.grad_norm = None
        return LateNorm(read_norm)

    # The Trainer both clips and takes the norm for its log through this method:
    # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L2829-L2844
    undo.enter_context(temporary_attribute(accelerator, "clip_grad_norm_", clip_grad_norm_))
    # It has another way for gradients on several meshes, which would read them.
    undo.enter_context(temporary_attribute(trainer, "_mixed_mesh_grads", False))
    if trainer.is_world_process_zero():
        layerwise.announce(optimizer, device=args.device, costs=_costs(trainer, recipe))


def _begin_in_backward(trainer: Any, recipe: Recipe, optimizer: Any, undo: ExitStack) -> None:
    """Turn the mode on. Closing `undo` turns it off again."""
    args, accelerator = trainer.args, trainer.accelerator
    passes, max_norm = args.gradient_accumulation_steps, args.max_grad_norm
    undo.enter_context(
        backward.stepping(
            optimizer, recipe, passes=passes, max_norm=max_norm, scaler=accelerator.scaler
        )
    )
    # The Trainer logs what `clip_grad_norm_` returns, and that would find no gradients:
    # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L2835
    undo.enter_context(
        temporary_attribute(accelerator, "clip_grad_norm_", lambda *_, **__: optimizer.grad_norm)
    )
    # FSDP2 must reduce the gradients in every pass, but the Trainer enters `no_sync` while it
    # accumulates. `sync_each_batch` stops that, except in transformers 4, which does not read it:
    # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L1945-L1956
    undo.enter_context(temporary_attribute(accelerator, "no_sync", lambda model: nullcontext()))
    synced = {**accelerator.gradient_state.plugin_kwargs, "sync_each_batch": True}
    undo.enter_context(temporary_attribute(accelerator.gradient_state, "plugin_kwargs", synced))
    if trainer.is_world_process_zero():
        costs = list(_costs(trainer, recipe))
        if args.torch_compile:
            costs.append(
                "a compiled graph hands over all its gradients at once. Turn off torch_compile"
            )
        backward.announce(
            optimizer,
            passes=passes,
            clip_setting="max_grad_norm",
            max_norm=max_norm,
            costs=costs,
        )


def _costs(trainer: Any, recipe: Recipe) -> Iterator[str]:
    """The settings that undo some of the memory saving, each with its fix."""
    fixes = next(fixes for package, fixes in _FIXES.items() if package in packages_of(trainer))
    fp32_fix = fixes.fp32_weights
    if (
        trainer.is_fsdp_enabled
        and trainer.accelerator.mixed_precision != "no"
        and not recipe.offload
    ):
        fp32_fix = (
            "Under FSDP2, Accelerate casts them up for --bf16 or --fp16, so turn that off. "
            "Load the model in bf16"
        )
    yield from modes.fp32_costs(modes.torch_sizes(trainer.model), fp32_fix)
    if getattr(trainer, "ref_model", None) not in (None, trainer.model):
        yield f"the reference model is a second copy of the weights. {fixes.reference_model}"
    if recipe.offload and trainer.is_fsdp_enabled:
        from minimoment.trainers.offload import sharding

        if not sharding.is_ours(trainer):
            yield (
                "Accelerate's FSDP checkpoints take a second copy in host memory. Take FSDP out of "
                "the settings, and offload turns on its own"
            )


def packages_of(trainer: Any) -> set[str]:
    """The packages that the Trainer's class and its bases come from."""
    return {cls.__module__.partition(".")[0] for cls in type(trainer).__mro__}
