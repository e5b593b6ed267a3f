"""Lightning, which has no `optim_args`. Importing this module imports Lightning."""

import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.step.recipes import Recipe
from minimoment.trainers import backward
from minimoment.trainers.patching import replaced
from minimoment.trainers.trainer import is_ours

__all__ = ["StepInBackward"]

# It is published under two names, and each Trainer takes only callbacks of its own.
_NAMES = ("lightning.pytorch", "pytorch_lightning")
_FOUND = [name for name in _NAMES if name in sys.modules or find_spec(name.partition(".")[0])]
_Callback: Any = type("Callback", tuple(import_module(n).Callback for n in _FOUND or _NAMES), {})


class StepInBackward(_Callback):
    """Make the optimizer of `configure_optimizers` step in the backward pass.

        lightning.Trainer(accumulate_grad_batches=8, callbacks=[StepInBackward()])

    The accumulation and the loss scaler are the Trainer's. Its `gradient_clip_val` becomes
    `max_grad_ratio=2`, unless the optimizer has another ratio than its class's default. The last
    batch's gradient norm is logged as `grad_norm`.
    """

    def __init__(self) -> None:
        self._undo, self._passes = ExitStack(), 0

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        strategies = [cls.__name__ for cls in type(trainer.strategy).__mro__]
        if not {"SingleDeviceStrategy", "ModelParallelStrategy"} & {*strategies}:
            fix = "Use devices=1, or FSDP2 through ModelParallelStrategy"
            raise backward.refusal(strategies[0], fix)
        if not module.automatic_optimization:
            fix = "Call optimizer.step_in_backward(accumulate=N) yourself"
            raise backward.refusal("manual optimization as a callback", fix)
        if not module.configure_gradient_clipping.__module__.startswith(_NAMES):
            fix = "Delete it, and give the optimizer max_grad_ratio=2"
            raise backward.refusal("configure_gradient_clipping, which finds no gradients", fix)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        # Not at the start of training, because a callback may change the accumulation.
        if (passes := trainer.accumulate_grad_batches) == self._passes:
            return
        self._undo.close()
        optimizer, max_norm = trainer.optimizers[0], trainer.gradient_clip_val
        if not is_ours(optimizer):
            fix = "Return one of minimoment's from configure_optimizers"
            raise backward.refusal(type(optimizer).__name__, fix)
        options: dict[str, Any] = {"step_in_backward": True}
        if optimizer.max_grad_ratio != OPTIMIZERS[optimizer._algorithm].max_grad_ratio:
            options["max_grad_ratio"] = optimizer.max_grad_ratio
        recipe = Recipe(optimizer._algorithm, options)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._undo.enter_context(backward.stepping(optimizer, recipe, passes, max_norm, scaler))
        self._undo.enter_context(replaced(trainer, "gradient_clip_val", None))
        self._undo.enter_context(replaced(self, "_passes", passes))
        if trainer.is_global_zero:
            costs = backward.fp32_weights(backward.torch_sizes(module), 'Set precision="bf16-true"')
            backward.announce(optimizer, passes, "gradient_clip_val", max_norm, costs)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if (norm := trainer.optimizers[0].grad_norm) is not None:
            module.log("grad_norm", norm)

    def on_train_end(self, *_: Any) -> None:
        self._undo.close()

    on_exception = on_train_end
