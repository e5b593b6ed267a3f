"""Translate the state of `torch.optim.Muon` into a state dict of AdamW's form.

torch's Muon trains only the hidden matrices, so an AdamW usually trains the other parameters. A
checkpoint here is Muon's state dict, or a list of both optimizers' state dicts. Our
`Muon.load_state_dict` calls `as_adamw`, and then loads the result in the ordinary way.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minimoment.core.errors import InputError, some_of
from minimoment.step.parameters import ParameterInfo
from minimoment.step.state import State
from minimoment.torch.checkpoints.loading import split_state_dict
from minimoment.torch.checkpoints.matching import group_parameters, match_subset
from minimoment.torch.registry import Group, Registry


class _SavedParameter(NamedTuple):
    values: State
    group: Group


def is_torch_muon(checkpoint: Any) -> bool:
    """Whether the checkpoint is a state dict of torch's Muon, or a list that contains one."""
    if isinstance(checkpoint, list | tuple):
        return any(is_torch_muon(item) for item in checkpoint)
    groups = checkpoint.get("param_groups") if isinstance(checkpoint, Mapping) else None
    if not isinstance(groups, list):
        return False
    return any(isinstance(group, dict) and "ns_steps" in group for group in groups)


def as_adamw(checkpoint: Any, groups: Sequence[Group], registry: Registry) -> dict[str, Any]:
    """Build a state dict with the saved moments, keyed by name, and the live groups' options."""
    state_dicts = checkpoint if isinstance(checkpoint, list | tuple) else [checkpoint]
    saved = _match_state_dicts(state_dicts, registry)
    state, new_groups, missing = {}, [], []
    for group in groups:
        infos = group_parameters(group, registry)
        new_groups.append(
            {
                "betas": group["betas"],
                "weight_decay": group["weight_decay"],
                "amsgrad": False,  # `loading.py` knows a group of torch's AdamW by this key.
                "params": [info.name for info in infos],
            }
        )
        for info in infos:
            if info in saved:
                state[info.name] = _adamw_values(saved[info], beta2=group["betas"][1])
            else:
                missing.append(info.name)
    if missing:
        warnings.warn(
            f"The saved state has no moments for {some_of(missing)}, which start at zero. If AdamW "
            "trained them, load a list of both optimizers' state dicts.",
            stacklevel=3,
        )
    return {"state": state, "param_groups": new_groups}


def _match_state_dicts(
    state_dicts: Sequence[Any], registry: Registry
) -> dict[ParameterInfo, _SavedParameter]:
    saved: dict[ParameterInfo, _SavedParameter] = {}
    for state_dict in state_dicts:
        saved_groups, state = split_state_dict(state_dict)
        is_muon = is_torch_muon(state_dict)
        moment_key = "momentum_buffer" if is_muon else "exp_avg"
        group_of_key = {key: group for group in saved_groups for key in group["params"]}
        matches = match_subset(
            saved_groups=saved_groups,
            shapes={key: _moment_shape(state, key, moment_key) for key in group_of_key},
            parameters=registry.parameters,
            candidates=[info for info in registry.in_model_order() if info.muon == is_muon],
        )
        for info, key in matches.items():
            if info in saved:
                raise InputError(f"Two of the state dicts have moments for {info.name}.")
            saved[info] = _SavedParameter(state[key], group_of_key[key])
    return saved


def _moment_shape(state: Mapping[Any, State], key: Any, moment_key: str) -> tuple[int, ...] | None:
    values = state.get(key)
    if not values:
        return None
    if not isinstance(values.get(moment_key), Tensor):
        raise InputError(f"The saved state of parameter {key} has no tensor under {moment_key}.")
    return tuple(values[moment_key].shape)


def _adamw_values(saved: _SavedParameter, beta2: float) -> State:
    """Return a parameter's state under AdamW's keys. torch's Muon has no v, so it is estimated.

    If the gradients g are pure noise, a momentum m with decay beta has
    E[g²] = E[m²] (1 + beta) / (1 - beta). The estimate is the v after one step with that g².
    """
    if "ns_steps" not in saved.group:
        return saved.values
    momentum, beta = saved.values["momentum_buffer"], saved.group.get("momentum")
    if not isinstance(beta, int | float) or not 0 <= beta < 1:
        raise InputError(f"The saved momentum is {beta!r}, where a number below 1 is needed.")
    factor = (1 - float(beta2)) * (1 + beta) / (1 - beta)
    variance = momentum.to(torch.bfloat16).square().mul_(factor)
    return {"step": 1, "exp_avg": momentum, "exp_avg_sq": variance}
