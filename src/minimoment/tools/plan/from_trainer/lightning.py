"""Makes a `Subject` of Lightning's Trainer, just before its strategy moves the module."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from minimoment.core.errors import InputError
from minimoment.tools.plan.from_trainer import weights
from minimoment.tools.plan.from_trainer.optimizers import add_optimizer
from minimoment.tools.plan.from_trainer.subject import Subject, uses_expandable_segments
from minimoment.torch.layerwise.blocks import inherits

_MIXED_PRECISIONS = {"bf16-mixed": "bf16", "16-mixed": "fp16"}


def check(trainer: Any) -> None:
    """Raise an `InputError` for a run that cannot be planned."""
    strategy = trainer.strategy
    is_ddp = inherits(strategy, "DDPStrategy") and not inherits(strategy, "DeepSpeedStrategy")
    if not (is_ddp or inherits(strategy, "SingleDeviceStrategy")):
        raise InputError(
            f"{type(strategy).__name__} shards the module itself. The Layerwise callback saves "
            "memory under ModelParallelStrategy."
        )
    if not trainer.lightning_module.automatic_optimization:
        raise InputError("With manual optimization, training_step would step the optimizer.")


def subject_of(trainer: Any, optimizer: Any) -> Subject:
    module, device = trainer.lightning_module, trainer.strategy.root_device
    subject = Subject(
        model=module,
        device=device,
        loader=(loader := _loader(trainer)),
        epochs=max(trainer.max_epochs or 1, 1),
        step=_step,
        state=[trainer],
        settings={
            "use_cpu": device.type == "cpu",
            "gpus": trainer.world_size,
            "objective": "sft",
            "batch_size": loader.batch_size or 1,
            "gradient_accumulation_steps": trainer.accumulate_grad_batches,
            "mixed_precision": _MIXED_PRECISIONS.get(trainer.precision, "no"),
            "max_grad_norm": trainer.gradient_clip_val or 0,
            "gradient_checkpointing": False,
            "expandable_segments": uses_expandable_segments(),
            **weights.settings_of(module),
        },
        enable_checkpointing=lambda: None,
        can_checkpoint=False,
        can_offload=trainer.world_size == 1,
        autocast=_autocast,
    )
    add_optimizer(subject, optimizer)
    for callback in trainer.callbacks:
        if inherits(callback, "_Mode"):
            subject.settings["optim_args"] = (
                f"{subject.settings.get('optim_args')},{callback.option}"
            )
            subject.keeps_optimizer = "the script has turned on a mode itself"
    return subject


def _loader(trainer: Any) -> Any:
    """https://github.com/Lightning-AI/pytorch-lightning/blob/2.6.6/src/lightning/pytorch/loops/fit_loop.py#L227"""
    loader = trainer.fit_loop._data_source.dataloader()
    if not isinstance(loader, DataLoader):
        raise InputError(f"Its training data is a {type(loader).__name__}, not one DataLoader.")
    return loader


def _autocast(module: Any, dtype: str) -> None:
    vars(module)["training_step"] = torch.autocast("cpu", getattr(torch, dtype))(
        module.training_step
    )


def _step(module: Any, batch: Any) -> None:
    vars(module).update(dict.fromkeys(("log", "log_dict"), lambda *_, **__: None))
    batch = module.on_after_batch_transfer(module.on_before_batch_transfer(batch, 0), 0)
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    output = module.training_step(*((batch, 0) if takes_index else (batch,)))
    loss = output["loss"] if isinstance(output, Mapping) else output
    del output
    loss.backward()
