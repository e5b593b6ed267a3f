"""The callback that turns on `step_in_backward()` in Lightning.

Lightning has no `optim_args` that could hold the option. Importing this module imports Lightning.
"""

import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.step.recipes import Recipe
from minimoment.trainers import backward, modes
from minimoment.trainers.identify import is_ours
from minimoment.trainers.patching import temporary_attribute

__all__ = ["StepInBackward"]

# Lightning is published under two names, and each package's Trainer takes only callbacks of its
# own. So the base class inherits from the `Callback` of every one that is installed.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_INSTALLED = [
    name for name in _PACKAGES if name in sys.modules or find_spec(name.partition(".")[0])
]
# If neither is installed, importing the first raises the usual ImportError.
_BASES = tuple(import_module(name).Callback for name in _INSTALLED or _PACKAGES)
_Callback: Any = type("Callback", _BASES, {})


class StepInBackward(_Callback):
    """Make the optimizer of `configure_optimizers` step in the backward pass.

        lightning.Trainer(accumulate_grad_batches=8, callbacks=[StepInBackward()])

    The accumulation and the loss scaler are the Trainer's. Its `gradient_clip_val` becomes
    `max_grad_ratio=2`, unless the optimizer has another ratio than its class's default. The last
    batch's gradient norm is logged as `grad_norm`.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._passes = 0  # The accumulation that is in force. 0 means that the mode is off.

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        strategies = [cls.__name__ for cls in type(trainer.strategy).__mro__]
        if not {"SingleDeviceStrategy", "ModelParallelStrategy"} & {*strategies}:
            fix = "Use devices=1, or FSDP2 through ModelParallelStrategy"
            raise backward.unsupported_error(strategies[0], fix)
        if not module.automatic_optimization:
            fix = "Call optimizer.step_in_backward(accumulate=N) yourself"
            raise backward.unsupported_error("manual optimization as a callback", fix)
        if not module.configure_gradient_clipping.__module__.startswith(_PACKAGES):
            fix = "Delete it, and give the optimizer max_grad_ratio=2"
            raise backward.unsupported_error(
                "configure_gradient_clipping, which finds no gradients", fix
            )

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        # This is checked at every batch, because another callback may change the accumulation.
        passes = trainer.accumulate_grad_batches
        if passes == self._passes:
            return
        self._undo.close()
        optimizer, max_norm = trainer.optimizers[0], trainer.gradient_clip_val
        if not is_ours(optimizer):
            fix = "Return one of minimoment's from configure_optimizers"
            raise backward.unsupported_error(type(optimizer).__name__, fix)
        options: dict[str, Any] = {"step_in_backward": True}
        if optimizer.max_grad_ratio != OPTIMIZERS[optimizer._algorithm].max_grad_ratio:
            options["max_grad_ratio"] = optimizer.max_grad_ratio
        recipe = Recipe(optimizer._algorithm, options)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._undo.enter_context(
            backward.stepping(optimizer, recipe, passes=passes, max_norm=max_norm, scaler=scaler)
        )
        self._undo.enter_context(temporary_attribute(trainer, "gradient_clip_val", None))
        self._undo.enter_context(temporary_attribute(self, "_passes", passes))
        if trainer.is_global_zero:
            costs = modes.fp32_costs(modes.torch_sizes(module), 'Set precision="bf16-true"')
            backward.announce(
                optimizer,
                passes=passes,
                clip_setting="gradient_clip_val",
                max_norm=max_norm,
                costs=costs,
            )

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if (norm := trainer.optimizers[0].grad_norm) is not None:
            module.log("grad_norm", norm)

    def on_train_end(self, *_: Any) -> None:
        self._undo.close()

    on_exception = on_train_end
