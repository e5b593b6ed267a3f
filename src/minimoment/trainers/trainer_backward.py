"""Implements `step_in_backward=true` in Hugging Face's Trainer and in those built on it.

`train` wraps `Trainer.train`. It refuses the set-ups that cannot work, turns the mode on when
training begins, and turns it off when training ends.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

from minimoment.step.recipes import Recipe
from minimoment.trainers import backward
from minimoment.trainers.identify import unwrap_optimizer
from minimoment.trainers.patching import temporary_attribute

_SUPPORTED_SET_UPS = (
    f"{backward.USE_ONE_GPU}, or shard with FSDP2 (--fsdp with version 2 in --fsdp_config), or "
    "take step_in_backward out of optim_args"
)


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
    if "max_grad_norm" in recipe.options:
        fix = "Take it out of optim_args, and use max_grad_ratio=2"
        raise backward.unsupported_error("max_grad_norm, which needs all gradients at once", fix)
    if getattr(args, "auto_find_batch_size", False):
        cause = "auto_find_batch_size, whose failed tries would already have changed the weights"
        raise backward.unsupported_error(cause, "Turn it off, and set per_device_train_batch_size")
    if getattr(args, "deepspeed_plugin", None) is not None:
        raise backward.unsupported_error("DeepSpeed", _SUPPORTED_SET_UPS)
    if (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version") == 1:
        raise backward.unsupported_error("FSDP1", _SUPPORTED_SET_UPS)


def _check_engine(trainer: Any) -> None:
    """Refuse the conflicts that depend on the model, which may be sharded or spread over GPUs."""
    from minimoment.torch.engines.dtensor import is_dtensor

    if trainer.is_deepspeed_enabled:
        raise backward.unsupported_error("DeepSpeed", _SUPPORTED_SET_UPS)
    if trainer.is_fsdp_enabled:
        if getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
            raise backward.unsupported_error("FSDP1", _SUPPORTED_SET_UPS)
    elif trainer.args.world_size > 1 and not any(is_dtensor(p) for p in trainer.model.parameters()):
        raise backward.unsupported_error("DDP", _SUPPORTED_SET_UPS)
    if trainer.args.n_gpu > 1:
        raise backward.unsupported_error(
            "nn.DataParallel, which makes all gradients at once", _SUPPORTED_SET_UPS
        )


def is_on(callback_handler: Any) -> bool:
    """Whether the Trainer with this callback handler is running inside this module's `train`."""
    return hasattr(callback_handler, "_minimoment_steps")


def train(
    recipe: Recipe, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Run `Trainer.train`. However it ends, the model is left without our hooks."""
    from transformers import TrainerCallback

    check_arguments(trainer.args, recipe)
    _check_engine(trainer)

    class StepInBackward(TrainerCallback):
        # By now the model is wrapped, and a checkpoint is loaded.
        def on_train_begin(self, *_: Any, **kwargs: Any) -> None:
            _begin(trainer, recipe, unwrap_optimizer(kwargs["optimizer"]), undo)

    trainer.add_callback(StepInBackward)
    try:
        with (
            ExitStack() as undo,
            temporary_attribute(trainer.callback_handler, "_minimoment_steps", True),
        ):
            return original(trainer, *args, **kwargs)
    finally:
        trainer.remove_callback(StepInBackward)


def _begin(trainer: Any, recipe: Recipe, optimizer: Any, undo: ExitStack) -> None:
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
        backward.announce(
            optimizer,
            passes=passes,
            clip_setting="max_grad_norm",
            max_norm=max_norm,
            costs=_costs(trainer),
        )


def _costs(trainer: Any) -> Iterator[str]:
    """The settings that undo some of the memory saving, each with its fix."""
    packages = {cls.__module__.partition(".")[0] for cls in type(trainer).__mro__}
    fixes = next(fixes for package, fixes in _FIXES.items() if package in packages)
    fp32_fix = fixes.fp32_weights
    if trainer.is_fsdp_enabled and trainer.accelerator.mixed_precision != "no":
        fp32_fix = (
            "Under FSDP2, Accelerate casts them up for --bf16 or --fp16, so turn that off. "
            "Load the model in bf16"
        )
    yield from backward.fp32_costs(backward.torch_sizes(trainer.model), fp32_fix)
    if getattr(trainer, "ref_model", None) not in (None, trainer.model):
        yield f"the reference model is a second copy of the weights. {fixes.reference_model}"
    if trainer.args.torch_compile:
        yield "a compiled graph hands over all its gradients at once. Turn off torch_compile"
