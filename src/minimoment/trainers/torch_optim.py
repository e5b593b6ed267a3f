"""The patches for `torch.optim`. torch is only partly imported when they are applied.

One stops torch's optimizers from loading a state of ours that they would misread. The other, under
`minimoment run`, checks the first optimizer that steps.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from minimoment.core.errors import InputError
from minimoment.trainers import first_step, request
from minimoment.trainers.patching import require_attribute, wrap

_MOMENTS = ("exp_avg", "exp_avg_sq")


def patch_optimizers(module: ModuleType) -> None:
    _patch_load_state_dict(module)
    if request.current():
        require_attribute(module, "register_optimizer_step_pre_hook")(_before_step)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not first_step.progress.announced:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        first_step.check_script_optimizer(optimizer, weights)


def _patch_load_state_dict(module: ModuleType) -> None:
    """`Optimizer.load_state_dict` does not check a state's keys or shapes, so add that check.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/optimizer.py#L881

    Our own optimizers never reach the patched method.
    """

    def load(original: Callable[..., Any], optimizer: Any, state_dict: Any) -> Any:
        if isinstance(state_dict, Mapping) and not _is_adamw_compatible(state_dict):
            raise InputError(
                f"This state was saved by minimoment, and {type(optimizer).__name__} cannot read "
                "its shared v, fp8 or missing momentum, small steps or flat buffers. Resume with "
                "the optimizer that saved it, or switch with `minimoment convert CHECKPOINT --to "
                "adamw_torch --output DIR` or optimizer.export_state_dict()."
            )
        if isinstance(state_dict, Mapping) and "amsgrad" in optimizer.defaults:
            state_dict = _as_torchs(state_dict, optimizer.param_groups)
        return original(optimizer, state_dict)

    wrap(require_attribute(module, "Optimizer"), "load_state_dict", load)


def _as_torchs(state_dict: Mapping[str, Any], own_groups: list[Any]) -> Mapping[str, Any]:
    """Our AdamW's state as torch's would have saved it, whose GPU kernels need a float32 step."""
    groups = state_dict.get("param_groups", ())
    if len(groups) != len(own_groups) or not any("minimoment_version" in each for each in groups):
        return state_dict
    ours = ("minimoment_version", "moments", "master_bits", "seed")
    return {
        "state": {
            key: {"step": each["step"].float(), **{name: each[name] for name in _MOMENTS}}
            for key, each in state_dict["state"].items()
            if "exp_avg" in each
        },
        "param_groups": [
            {**own, **{key: value for key, value in saved.items() if key not in ours}}
            for own, saved in zip(own_groups, groups, strict=True)
        ],
    }


def _is_adamw_compatible(state_dict: Mapping[str, Any]) -> bool:
    """Whether the groups that minimoment saved mean the same to `torch.optim.AdamW`."""
    state = state_dict.get("state", {})
    for group in state_dict.get("param_groups", ()):
        if "minimoment_version" not in group:
            continue
        # `torch/checkpoints/saving.py` appends to `betas` to mark a state that AdamW must not load.
        if len(group.get("betas", ())) > 2:
            return False
        for key in group["params"]:
            values = state.get(key) or {}
            if "exp_avg" not in values:
                continue
            if not {"step", "exp_avg_sq"} <= values.keys():
                return False
            if not values["exp_avg"].is_floating_point():
                return False
    return True
