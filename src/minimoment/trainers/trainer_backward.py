"""`step_in_backward=true` in Hugging Face's Trainer, and in those that are built on it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

from minimoment.step.recipes import Recipe
from minimoment.trainers import backward
from minimoment.trainers.patching import replaced

_WORKS = (
    f"{backward.ONE_CARD}, or shard with FSDP2 (--fsdp with version 2 in --fsdp_config), or take "
    "step_in_backward out of optim_args"
)
#: By the package of a Trainer's class: how to get 16-bit weights, and how to drop DPO's reference.
_FIXES = {
    "llamafactory": (
        "Set pure_bf16: true, and start from a bf16 checkpoint: it is loaded as it was saved",
        "pref_loss: orpo or simpo needs none",
    ),
    "swift": ("Pass --torch_dtype bfloat16", "--rlhf_type orpo or simpo needs none"),
    "trl": (
        'Set model_init_kwargs={"dtype": "bfloat16"} (--dtype bfloat16), or load the model so',
        "Set precompute_ref_log_probs=True, and pass no ref_model",
    ),
    "transformers": (
        "Give minimoment run --dtype bfloat16, or load the model with dtype=torch.bfloat16: --bf16 "
        "alone does not cast it",
        "Compute its log-probabilities beforehand",
    ),
}


def check_arguments(args: Any, recipe: Recipe) -> None:
    """Refuse what is known before a model is loaded."""
    if "max_grad_norm" in recipe.options:
        fix = "Take it out of optim_args, and use max_grad_ratio=2"
        raise backward.refusal("max_grad_norm, which needs all gradients at once", fix)
    if getattr(args, "auto_find_batch_size", False):
        cause = "auto_find_batch_size, whose failed tries would already have changed the weights"
        raise backward.refusal(cause, "Turn it off, and set per_device_train_batch_size")
    if getattr(args, "deepspeed_plugin", None) is not None:
        raise backward.refusal("DeepSpeed", _WORKS)
    if (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version") == 1:
        raise backward.refusal("FSDP1", _WORKS)


def _check_engine(trainer: Any) -> None:
    """The rest depends on the model, which may come sharded or spread over the GPUs."""
    from minimoment.torch.engines.dtensor import is_dtensor

    if trainer.is_deepspeed_enabled:
        raise backward.refusal("DeepSpeed", _WORKS)
    if trainer.is_fsdp_enabled:
        if getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
            raise backward.refusal("FSDP1", _WORKS)
    elif trainer.args.world_size > 1 and not any(map(is_dtensor, trainer.model.parameters())):
        raise backward.refusal("DDP", _WORKS)
    if trainer.args.n_gpu > 1:
        raise backward.refusal("nn.DataParallel, which makes all gradients at once", _WORKS)


def is_on(callback_handler: Any) -> bool:
    """Whether its Trainer is inside `train`."""
    return hasattr(callback_handler, "_minimoment_steps")


def train(
    recipe: Recipe, original: Callable[..., Any], trainer: Any, *args: Any, **more: Any
) -> Any:
    """Run `Trainer.train`. However it ends, the model is left without our hooks."""
    from transformers import TrainerCallback

    check_arguments(trainer.args, recipe)
    _check_engine(trainer)

    class StepInBackward(TrainerCallback):
        # By now the model is wrapped, and a checkpoint is loaded.
        def on_train_begin(self, *_: Any, **given: Any) -> None:
            _begin(trainer, recipe, backward.innermost(given["optimizer"]), undo)

    trainer.add_callback(StepInBackward)
    try:
        with ExitStack() as undo, replaced(trainer.callback_handler, "_minimoment_steps", True):
            return original(trainer, *args, **more)
    finally:
        trainer.remove_callback(StepInBackward)


def _begin(trainer: Any, recipe: Recipe, optimizer: Any, undo: ExitStack) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    passes, max_norm = args.gradient_accumulation_steps, args.max_grad_norm
    undo.enter_context(backward.stepping(optimizer, recipe, passes, max_norm, accelerator.scaler))
    # The Trainer logs what its clipping returns, and that would find no gradients.
    undo.enter_context(
        replaced(accelerator, "clip_grad_norm_", lambda *_, **__: optimizer.grad_norm)
    )
    # FSDP2 must reduce every pass. Transformers 4 does not read `sync_each_batch`.
    undo.enter_context(replaced(accelerator, "no_sync", lambda model: nullcontext()))
    synced = {**accelerator.gradient_state.plugin_kwargs, "sync_each_batch": True}
    undo.enter_context(replaced(accelerator.gradient_state, "plugin_kwargs", synced))
    if trainer.is_world_process_zero():
        backward.announce(optimizer, passes, "max_grad_norm", max_norm, _costs(trainer))


def _costs(trainer: Any) -> Iterator[str]:
    packages = {cls.__module__.partition(".")[0] for cls in type(trainer).__mro__}
    narrow, no_reference = next(fixes for name, fixes in _FIXES.items() if name in packages)
    if trainer.is_fsdp_enabled and trainer.accelerator.mixed_precision != "no":
        narrow = "Under FSDP2, Accelerate casts them up for --bf16 or --fp16, so turn that off. "
        narrow += "Load the model in bf16"
    yield from backward.fp32_weights(backward.torch_sizes(trainer.model), narrow)
    if getattr(trainer, "ref_model", None) not in (None, trainer.model):
        yield f"the reference model is a second copy of the weights. {no_reference}"
    if trainer.args.torch_compile:
        yield "a compiled graph hands over all its gradients at once. Turn off torch_compile"
