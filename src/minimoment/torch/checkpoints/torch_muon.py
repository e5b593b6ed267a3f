"""The state of `torch.optim.Muon`, and of the AdamW that ran beside it, as one of AdamW's kind."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from minimoment.core.errors import InputError, some_of
from minimoment.step.parameters import ParameterInfo
from minimoment.step.state import State
from minimoment.torch.checkpoints.loading import unpack
from minimoment.torch.checkpoints.matching import match_some
from minimoment.torch.registry import Group, Registry


def is_torch_muon(checkpoint: Any) -> bool:
    """Whether this is such a state dict, or a list of it and AdamW's."""
    if isinstance(checkpoint, list | tuple):
        return any(map(is_torch_muon, checkpoint))
    groups = checkpoint.get("param_groups") if isinstance(checkpoint, Mapping) else None
    return isinstance(groups, list) and any(isinstance(g, dict) and "ns_steps" in g for g in groups)


def as_adamw(checkpoint: Any, groups: Sequence[Group], registry: Registry) -> dict[str, Any]:
    """The moments by name, in groups that have the options of `groups`, as those are now."""
    found: dict[ParameterInfo, tuple[State, Group]] = {}
    for each in checkpoint if isinstance(checkpoint, list | tuple) else [checkpoint]:
        (saved, state), muon = unpack(each), is_torch_muon(each)
        home = {key: group for group in saved for key in group["params"]}
        moment = "momentum_buffer" if muon else "exp_avg"
        shapes = {key: _shape(state.get(key), moment, key) for key in home}
        likely = [info for info in registry.in_model_order() if info.muon == muon]
        for info, key in match_some(saved, shapes, registry.parameters, likely).items():
            if info in found:
                raise InputError(f"Two of the state dicts have moments for {info.name}.")
            found[info] = state[key], home[key]
    state, packed, fresh = {}, [], []
    records = {id(record.group): record for record in registry.groups}
    for group in groups:
        infos = [info for member in records[id(group)].members for info in member.parameters]
        options = {key: group[key] for key in ("betas", "weight_decay")}
        packed.append({**options, "amsgrad": False, "params": [info.name for info in infos]})
        fresh += [info.name for info in infos if info not in found]
        state |= {i.name: _moments(*found[i], group["betas"][1]) for i in infos if i in found}
    if fresh:
        warnings.warn(
            f"The saved state has no moments for {some_of(fresh)}, which start at zero. If AdamW "
            "trained them, load a list of both optimizers' state dicts.",
            stacklevel=3,
        )
    return {"state": state, "param_groups": packed}


def _shape(values: State | None, moment: str, key: Any) -> tuple[int, ...] | None:
    if not values:
        return None
    if not isinstance(values.get(moment), Tensor):
        raise InputError(f"The saved state of parameter {key} has no tensor under {moment}.")
    return tuple(values[moment].shape)


def _moments(values: State, group: Group, beta2: float) -> State:
    """Muon has no v. It gets that of one step, at the size that m has where gradients are noise."""
    if "ns_steps" not in group:
        return values
    m, beta = values["momentum_buffer"], group.get("momentum")
    if not isinstance(beta, int | float) or not 0 <= beta < 1:
        raise InputError(f"The saved momentum is {beta!r}, where a number below 1 is needed.")
    gain = (1 - float(beta2)) * (1 + beta) / (1 - beta)
    return {"step": 1, "exp_avg": m, "exp_avg_sq": m.to(torch.bfloat16).square().mul_(gain)}
