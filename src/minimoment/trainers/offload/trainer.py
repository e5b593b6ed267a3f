"""Places the models of Hugging Face's Trainer for `offload=true`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from minimoment.trainers.offload import early, resuming, saving, sharding
from minimoment.trainers.patching import temporarily_wrapped, wrap

Original = Callable[..., Any]


def placement_off(trainer: Any) -> AbstractContextManager[None]:
    """Keep `__init__` or `train` from moving the model. `take_over` places it.

    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/trainer.py#L4806
    """
    return temporarily_wrapped(trainer, "_move_model_to_device", lambda *_, **__: None)


def take_over(trainer: Any) -> None:
    """Offload a Trainer's models, for good. A second call only finds those that are new."""
    if not hasattr(trainer, "_minimoment_offloads"):
        if trainer.args.world_size > 1:
            sharding.turn_on(trainer)
        saving.install(trainer)
        wrap(trainer.accelerator, "prepare_optimizer", _without_placement)
        trainer._minimoment_offloads = True
    _place(trainer, trainer.model)
    reference = getattr(trainer, "ref_model", None)
    if reference not in (None, trainer.model) and not sharding.is_sharded(reference):
        early.claim(reference, trainer.args.device)


def _place(trainer: Any, model: nn.Module) -> nn.Module:
    if trainer.args.world_size == 1:
        early.claim(model, trainer.args.device)
    else:
        early.return_to_host(model)  # FSDP2 takes it from there, a block at a time.
    return model


def _without_placement(original: Original, optimizer: Any, *_: Any, **__: Any) -> Any:
    """Accelerate's wrapper would copy all of the optimizer's state to the GPU, and load it back.

    https://github.com/huggingface/accelerate/blob/v1.16.0/src/accelerate/optimizer.py#L69-L75
    """
    return original(optimizer, device_placement=False)


@contextmanager
def training(trainer: Any) -> Iterator[None]:
    """The context of `train()`, which may make a new model, and reads and writes checkpoints."""

    def new_model(original: Original, *args: Any, **kwargs: Any) -> nn.Module:
        return _place(trainer, original(*args, **kwargs))

    take_over(trainer)
    with ExitStack() as stack:
        stack.enter_context(placement_off(trainer))
        stack.enter_context(temporarily_wrapped(trainer, "call_model_init", new_model))
        stack.enter_context(resuming.in_place(trainer))
        if sharding.is_ours(trainer):
            stack.enter_context(saving.ordinary_checkpoints(trainer))
            stack.enter_context(resuming.from_ordinary_checkpoints(trainer))
        yield
