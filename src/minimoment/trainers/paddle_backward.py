"""Implements `step_in_backward=true` in the Trainers of paddlenlp and paddleformers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from minimoment.step.recipes import Recipe
from minimoment.trainers import backward, modes
from minimoment.trainers.identify import unwrap_paddle_optimizer
from minimoment.trainers.patching import temporary_attribute


def train(
    recipe: Recipe,
    callback_class: Any,
    original: Callable[..., Any],
    trainer: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run `Trainer.train`, with a subclass of `callback_class` that turns the mode on."""
    if trainer.args.world_size > 1:
        fix = f"{modes.USE_ONE_GPU}, or take step_in_backward out of optim_args"
        raise backward.unsupported_error("several ranks of Paddle", fix)
    if getattr(trainer.args, "freeze_training", False):
        raise backward.unsupported_error("freeze_training", "Turn off either of them")

    class StepInBackward(callback_class):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.optimizer = _begin(trainer, recipe, undo)

        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            # End the step here. `Trainer.train` calls `step()` only after a full set of batches, so
            # an epoch's last few batches would count towards the next epoch's first step:
            # https://github.com/PaddlePaddle/PaddleNLP/blob/v3.0.0-beta4/paddlenlp/trainer/trainer.py#L1155
            self.optimizer.step()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs and self.optimizer.grad_norm is not None:
                logs["grad_norm"] = self.optimizer.grad_norm.item()

    # Insert it first, so that the callbacks which print and record the logs see the norm.
    trainer.callback_handler.callbacks.insert(0, StepInBackward())
    try:
        with ExitStack() as undo:
            return original(trainer, *args, **kwargs)
    finally:
        trainer.remove_callback(StepInBackward)


def _begin(trainer: Any, recipe: Recipe, undo: ExitStack) -> Any:
    """Turn the mode on, and return the optimizer. Closing `undo` turns it off again."""
    args, optimizer = trainer.args, unwrap_paddle_optimizer(trainer.optimizer)
    if getattr(optimizer, "_algorithm", None) != recipe.algorithm:
        fix = "Leave out optimizers=, or the override of create_optimizer"
        raise backward.unsupported_error(
            f"the {type(optimizer).__name__} that the Trainer was given", fix
        )
    passes, max_norm = args.gradient_accumulation_steps, max(args.max_grad_norm, 0)
    scaler = trainer.scaler if trainer.do_grad_scaling else None
    undo.enter_context(
        backward.stepping(optimizer, recipe, passes=passes, max_norm=max_norm, scaler=scaler)
    )
    if passes > 1 and _divides_summed_gradients(trainer):
        undo.enter_context(
            temporary_attribute(
                trainer, "compute_loss", _with_divided_gradient(trainer.compute_loss, passes)
            )
        )
    backward.announce(
        optimizer,
        passes=passes,
        clip_setting="max_grad_norm",
        max_norm=max_norm,
        costs=_costs(trainer),
    )
    return optimizer


def _divides_summed_gradients(trainer: Any) -> bool:
    """Whether the Trainer divides by the accumulation only after it has summed the gradients.

    paddleformers does, which is too late for this mode. The other Trainers divide each loss.
    https://github.com/PaddlePaddle/PaddleFormers/blob/v1.2.0/paddleformers/trainer/trainer.py#L2473
    """
    return any(cls.__module__.startswith("paddleformers.") for cls in type(trainer).__mro__)


def _with_divided_gradient(compute_loss: Callable[..., Any], passes: int) -> Callable[..., Any]:
    """Wrap `compute_loss` so that the loss keeps its value and its gradient is divided by `passes`.

    The scale of the gradients matters because a saved v depends on it.
    """

    def compute(*args: Any, **kwargs: Any) -> Any:
        loss = compute_loss(*args, **kwargs)
        if not getattr(loss, "stop_gradient", True):
            loss.register_hook(lambda gradient: gradient / passes)
        return loss

    return compute


def _costs(trainer: Any) -> Iterator[str]:
    """The settings that undo some of the memory saving, each with its fix."""
    sizes = [
        modes.WeightSize(int(p.size), not p.stop_gradient and p.element_size() > 2)
        for p in trainer.model.parameters()
    ]
    yield from modes.fp32_costs(sizes, "Set bf16 or fp16, with fp16_opt_level O2")
    if trainer.args.amp_master_grad:
        yield "amp_master_grad copies each gradient to fp32, though none are summed. Turn it off"
    if getattr(trainer, "ref_model", None) is not None:
        yield "the reference model is a second copy of the weights. reference_free needs none"
