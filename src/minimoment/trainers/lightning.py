"""The callbacks that turn on `layerwise()` and `step_in_backward()` in Lightning.

Lightning has no `optim_args` that could hold the options. Importing this module imports Lightning.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.core.errors import InputError, check_choice
from minimoment.step.recipes import CLIPS, Recipe
from minimoment.trainers import backward, layerwise, modes
from minimoment.trainers.identify import is_ours
from minimoment.trainers.patching import temporary_attribute

__all__ = ["Layerwise", "StepInBackward"]

# Lightning is published under two names, and each package's Trainer takes only callbacks of its
# own. So the base class inherits from the `Callback` of every one that is installed.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_INSTALLED = [
    name for name in _PACKAGES if name in sys.modules or find_spec(name.partition(".")[0])
]
# If neither is installed, importing the first raises the usual ImportError.
_BASES = tuple(import_module(name).Callback for name in _INSTALLED or _PACKAGES)
_Callback: Any = type("Callback", _BASES, {})


class _Mode(_Callback):
    """What both callbacks do: log the gradient norm, and turn the mode off however `fit` ends."""

    #: The mode as `optim_args` would spell it.
    option = "step_in_backward=true"

    def __init__(self) -> None:
        self._undo = ExitStack()

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if (norm := trainer.optimizers[0].grad_norm) is not None:
            module.log("grad_norm", norm)

    def on_train_end(self, *_: Any) -> None:
        self._undo.close()

    on_exception = on_train_end


class Layerwise(_Mode):
    """Train with the gradients of only one block alive, to the weights of the ordinary step.

        lightning.Trainer(accumulate_grad_batches=8, gradient_clip_val=1.0, callbacks=[Layerwise()])

    The accumulation, the clip and the loss scaler are the Trainer's. Each step's gradient norm is
    logged as `grad_norm`. `clip` and `offload` are as for `minimoment.layerwise`.
    """

    def __init__(self, clip: str = CLIPS[0], *, offload: bool = False) -> None:
        super().__init__()
        check_choice("clip", clip, CLIPS)
        if not isinstance(offload, bool):
            raise InputError(f"offload must be True or False, not {offload!r}.")
        self._clip, self._offload = clip, offload
        self.option = f"{'offload' if offload else 'layerwise'}=true,clip={clip}"

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            self._check(trainer, module)
        if self._offload:
            from minimoment.trainers.offload.lightning import placement, stream_checkpoints

            _check_one_device_or_fsdp2(modes.OFFLOAD, trainer)
            stream_checkpoints(trainer.strategy)
            self._undo.enter_context(placement(trainer.strategy))

    def teardown(self, *_: Any, **__: Any) -> None:
        self._undo.close()  # `validate`, `test` and `predict` do not reach `on_train_end`.

    def _check(self, trainer: Any, module: Any) -> None:
        for strategy, engine in [("DeepSpeedStrategy", "DeepSpeed"), ("FSDPStrategy", "FSDP1")]:
            if strategy in _strategies(trainer):
                fix = 'Use devices=1, strategy="ddp", or FSDP2 through ModelParallelStrategy'
                raise layerwise.unsupported_error(f"{engine} ({strategy})", fix)
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
            fix = "Clip by norm, or take out the Layerwise callback"
            raise layerwise.unsupported_error('gradient_clip_algorithm="value"', fix)
        _check_no_own_clipping(modes.LAYERWISE, module, "give the Trainer gradient_clip_val")

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if len(trainer.optimizers) > 1:
            fix = "Return one from configure_optimizers, with a parameter group for each"
            raise layerwise.unsupported_error("several optimizers", fix)
        optimizer, undo = _our_optimizer(modes.LAYERWISE, trainer), self._undo
        max_norm, scaler = trainer.gradient_clip_val, _scaler(trainer)
        options, device = {"clip": self._clip, "scaler": scaler}, trainer.strategy.root_device
        if self._offload:
            options |= {"offload": True, "device": device}
        undo.enter_context(layerwise.stepping(module, optimizer, max_norm=max_norm, **options))
        undo.enter_context(temporary_attribute(trainer, "gradient_clip_val", None))
        if scaler:
            # The step unscales. Lightning would try first, which fails for weights in fp16:
            # https://github.com/Lightning-AI/pytorch-lightning/blob/2.6.6/src/lightning/pytorch/plugins/precision/amp.py#L88
            undo.enter_context(temporary_attribute(scaler, "unscale_", lambda optimizer: None))
        if trainer.is_global_zero:
            layerwise.announce(optimizer, device=device, costs=_costs(module))


class StepInBackward(_Mode):
    """Make the optimizer of `configure_optimizers` step in the backward pass.

        lightning.Trainer(accumulate_grad_batches=8, callbacks=[StepInBackward()])

    The accumulation and the loss scaler are the Trainer's. Its `gradient_clip_val` becomes
    `max_grad_ratio=2`, unless the optimizer has another ratio than its class's default. The last
    batch's gradient norm is logged as `grad_norm`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._passes = 0  # The accumulation that is in force. 0 means that the mode is off.

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        _check_one_device_or_fsdp2(modes.IN_BACKWARD, trainer)
        if not module.automatic_optimization:
            fix = "Call optimizer.step_in_backward(accumulate=N) yourself"
            raise backward.unsupported_error("manual optimization as a callback", fix)
        _check_no_own_clipping(modes.IN_BACKWARD, module, "give the optimizer max_grad_ratio=2")

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        # This is checked at every batch, because another callback may change the accumulation.
        passes = trainer.accumulate_grad_batches
        if passes == self._passes:
            return
        self._undo.close()
        optimizer, max_norm = _our_optimizer(modes.IN_BACKWARD, trainer), trainer.gradient_clip_val
        options: dict[str, Any] = {"step_in_backward": True}
        if optimizer.max_grad_ratio != OPTIMIZERS[optimizer._algorithm].max_grad_ratio:
            options["max_grad_ratio"] = optimizer.max_grad_ratio
        recipe, scaler = Recipe(optimizer._algorithm, options), _scaler(trainer)
        self._undo.enter_context(
            backward.stepping(optimizer, recipe, passes=passes, max_norm=max_norm, scaler=scaler)
        )
        self._undo.enter_context(temporary_attribute(trainer, "gradient_clip_val", None))
        self._undo.enter_context(temporary_attribute(self, "_passes", passes))
        if trainer.is_global_zero:
            backward.announce(
                optimizer,
                passes=passes,
                clip_setting="gradient_clip_val",
                max_norm=max_norm,
                costs=_costs(module),
            )


def _strategies(trainer: Any) -> list[str]:
    """The names of the strategy's class and of its bases."""
    return [cls.__name__ for cls in type(trainer.strategy).__mro__]


def _check_one_device_or_fsdp2(mode: str, trainer: Any) -> None:
    strategies = _strategies(trainer)
    if not {"SingleDeviceStrategy", "ModelParallelStrategy"} & {*strategies}:
        fix = "Use devices=1, or FSDP2 through ModelParallelStrategy"
        raise modes.unsupported_error(mode, strategies[0], fix)


def _check_no_own_clipping(mode: str, module: Any, instead: str) -> None:
    if not module.configure_gradient_clipping.__module__.startswith(_PACKAGES):
        cause = "configure_gradient_clipping, which finds no gradients"
        raise modes.unsupported_error(mode, cause, f"Delete it, and {instead}")


def _our_optimizer(mode: str, trainer: Any) -> Any:
    optimizer = trainer.optimizers[0]
    if not is_ours(optimizer):
        fix = "Return one of minimoment's from configure_optimizers"
        raise modes.unsupported_error(mode, type(optimizer).__name__, fix)
    return optimizer


def _scaler(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _costs(module: Any) -> Iterator[str]:
    return modes.fp32_costs(modes.torch_sizes(module), 'Set precision="bf16-true"')
