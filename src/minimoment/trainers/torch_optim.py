"""The patches for `torch.optim`. torch is only partly imported when they are made."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from minimoment.core.errors import InputError
from minimoment.trainers import first_step, request
from minimoment.trainers.patching import need, wrap


def patch_optimizers(module: ModuleType) -> None:
    _check_loading(module)
    if request.current():
        need(module, "register_optimizer_step_pre_hook")(_before_step)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not first_step.seen.optimizer:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        first_step.outside_trainer(optimizer, weights)


def _check_loading(module: ModuleType) -> None:
    """torch's optimizers load any state without looking at it. Ours never reach this method."""

    def load(original: Callable[..., Any], optimizer: Any, state_dict: Any) -> Any:
        if isinstance(state_dict, Mapping) and not _is_plain(state_dict):
            raise InputError(
                f"This state was saved by minimoment, and {type(optimizer).__name__} cannot read "
                "its shared v, fp8 or missing momentum, small steps or flat buffers. Resume with "
                "the optimizer that saved it, or switch with `minimoment convert CHECKPOINT --to "
                "adamw_torch --output DIR` or optimizer.export_state_dict()."
            )
        return original(optimizer, state_dict)

    wrap(need(module, "Optimizer"), "load_state_dict", load)


def _is_plain(state_dict: Mapping[str, Any]) -> bool:
    """Whether all that we saved here means what it would if `torch.optim.AdamW` had saved it."""
    state = state_dict.get("state", {})
    ours = [group for group in state_dict.get("param_groups", ()) if "minimoment_version" in group]
    states = (state.get(key) or {} for group in ours for key in group["params"])
    return all(len(group.get("betas", ())) <= 2 for group in ours) and all(
        {"step", "exp_avg_sq"} <= values.keys() and values["exp_avg"].is_floating_point()
        for values in states
        if "exp_avg" in values
    )
