"""`step_in_backward=true` in the Trainers of paddlenlp and paddleformers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from minimoment.step.recipes import Recipe
from minimoment.trainers import backward
from minimoment.trainers.patching import replaced


def train(
    recipe: Recipe, base: Any, original: Callable[..., Any], trainer: Any, *args: Any, **more: Any
) -> Any:
    """Run `Trainer.train`, with a callback of this base class."""
    if trainer.args.world_size > 1:
        fix = f"{backward.ONE_CARD}, or take step_in_backward out of optim_args"
        raise backward.refusal("several ranks of Paddle", fix)
    if getattr(trainer.args, "freeze_training", False):
        raise backward.refusal("freeze_training", "Turn off either of them")

    class StepInBackward(base):
        def on_train_begin(self, *_: Any, **given: Any) -> None:
            self.optimizer = _begin(trainer, recipe, undo)

        def on_epoch_end(self, *_: Any, **given: Any) -> None:
            # The Trainer would add an epoch's last few batches to the next epoch's first window.
            self.optimizer.step()

        def on_log(self, *_: Any, logs: dict[str, Any], **given: Any) -> None:
            if "loss" in logs and self.optimizer.grad_norm is not None:
                logs["grad_norm"] = self.optimizer.grad_norm.item()

    # First, so that those that print and record the logs see the norm.
    trainer.callback_handler.callbacks.insert(0, StepInBackward())
    try:
        with ExitStack() as undo:
            return original(trainer, *args, **more)
    finally:
        trainer.remove_callback(StepInBackward)


def _begin(trainer: Any, recipe: Recipe, undo: ExitStack) -> Any:
    args, optimizer = trainer.args, trainer.optimizer
    while hasattr(optimizer, "_inner_opt"):
        optimizer = optimizer._inner_opt
    if getattr(optimizer, "_algorithm", None) != recipe.algorithm:
        fix = "Leave out optimizers=, or the override of create_optimizer"
        raise backward.refusal(f"the {type(optimizer).__name__} that the Trainer was given", fix)
    passes, max_norm = args.gradient_accumulation_steps, max(args.max_grad_norm, 0)
    scaler = trainer.scaler if trainer.do_grad_scaling else None
    undo.enter_context(backward.stepping(optimizer, recipe, passes, max_norm, scaler))
    if passes > 1 and _divides_late(trainer):
        undo.enter_context(
            replaced(trainer, "compute_loss", _divided(trainer.compute_loss, passes))
        )
    backward.announce(optimizer, passes, "max_grad_norm", max_norm, _costs(trainer))
    return optimizer


def _divides_late(trainer: Any) -> bool:
    """paddleformers divides the sum of the gradients, where the others divide each loss."""
    return any(cls.__module__.startswith("paddleformers.") for cls in type(trainer).__mro__)


def _divided(compute_loss: Callable[..., Any], passes: int) -> Callable[..., Any]:
    """The same loss, with the gradient of its share. A saved v depends on that scale."""

    def compute(*args: Any, **more: Any) -> Any:
        loss = compute_loss(*args, **more)
        if not getattr(loss, "stop_gradient", True):
            loss.register_hook(lambda gradient: gradient / passes)
        return loss

    return compute


def _costs(trainer: Any) -> Iterator[str]:
    parameters = trainer.model.parameters()
    sizes = ((int(p.size), not p.stop_gradient and p.element_size() > 2) for p in parameters)
    yield from backward.fp32_weights(sizes, "Set bf16 or fp16, with fp16_opt_level O2")
    if trainer.args.amp_master_grad:
        yield "amp_master_grad copies each gradient to fp32, though none are summed. Turn it off"
    if getattr(trainer, "ref_model", None) is not None:
        yield "the reference model is a second copy of the weights. reference_free needs none"
