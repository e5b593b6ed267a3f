"""`Subject`: what a plan needs of a live trainer, whichever framework it is of."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from minimoment.tools.runconfig import NotUnderstood, Origin


@dataclass
class Subject:
    """A trainer that is about to train.

    Attributes:
        device: Where this process will train. In a dry run it is the CPU.
        loader: That of the training data.
        step: Runs one micro-batch's forward and backward pass, of a model on a batch.
        state: The objects whose attributes that step may change, besides the models.
        settings: The flags of `minimoment plan` that the trainer's arguments amount to.
        enable_checkpointing: Does to the model what the trainer would, to checkpoint it.
        can_checkpoint: Whether the trainer has an option for that, which this model takes.
        autocast: Makes a model compute in this dtype, as the trainer would.
        helpers: The other models that the trainer holds, of which `reference` may be one.
        doubts: What the settings leave out.
        keeps_optimizer: Why `--fit` may not give it one of our optimizers, if it may not.
        generated_at_once: Under GRPO, the completions that one GPU generates in a batch.
    """

    model: nn.Module
    device: torch.device
    loader: Any
    epochs: int
    step: Callable[[nn.Module, Any], Any]
    state: Sequence[object]
    settings: dict[str, Any]
    enable_checkpointing: Callable[[], None]
    can_checkpoint: bool
    autocast: Callable[[nn.Module, str], None]
    can_offload: bool = True
    reference: nn.Module | None = None
    helpers: Sequence[nn.Module] = ()
    doubts: list[NotUnderstood] = field(default_factory=list)
    keeps_optimizer: str = ""
    generated_at_once: int = 0


def uses_expandable_segments() -> bool:
    options = [os.environ.get(f"PYTORCH_{name}ALLOC_CONF", "") for name in ("", "CUDA_")]
    return "expandable_segments:True" in "".join(options).replace(" ", "")


def doubt(name: str, why: str, *, only_saves: bool = False) -> NotUnderstood:
    return NotUnderstood(Origin("flag", key=name), why, only_saves=only_saves)
