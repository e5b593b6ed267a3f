"""Turns torch's AdamW into ours, for a mode that only our optimizers have."""

from functools import partial
from typing import Any

from torch import nn

from minimoment.step.recipes import Recipe
from minimoment.torch.optimizers import AdamW
from minimoment.trainers.identify import is_ours, unwrap_optimizer

#: The keys of a group that choose among torch's implementations.
_TORCH_ONLY = (
    *("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused"),
    "decoupled_weight_decay",
)


def convert_in_place(optimizer: Any, recipe: Recipe, model: nn.Module) -> None:
    """The object stays the same, since the script and its scheduler may hold it already."""
    optimizer = unwrap_optimizer(optimizer)
    if optimizer is None or is_ours(optimizer):
        return
    state = optimizer.state_dict() if optimizer.state else None
    defaults = {key: optimizer.defaults[key] for key in ("lr", "betas", "eps", "weight_decay")}
    groups = [
        {key: value for key, value in group.items() if key not in _TORCH_ONLY}
        for group in optimizer.param_groups
    ]
    has_scheduler = "step" in vars(optimizer)
    vars(optimizer).clear()
    optimizer.__class__ = AdamW
    optimizer.__init__(groups, model=model, **defaults, **recipe.arguments())
    if state:
        optimizer.load_state_dict(state)
    if has_scheduler:
        _mark_for_scheduler(optimizer)


def _mark_for_scheduler(optimizer: Any) -> None:
    """A scheduler warns unless it finds the marks of its own wrapper around `step`.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/lr_scheduler.py#L146
    """
    step = optimizer.step = partial(type(optimizer).step, optimizer)
    vars(step)["_wrapped_by_lr_sched"] = optimizer._opt_called = True
