"""Names an optimizer object as `--optim` and `--optim_args` would."""

from typing import Any

import torch

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.tools.plan.from_trainer.subject import Subject, doubt
from minimoment.trainers.identify import describe, is_ours

_BY_CLASS = {"transformers.optimization.Adafactor": "adafactor", "torch.optim.sgd.SGD": "sgd"}


def add_optimizer(subject: Subject, optimizer: Any) -> None:
    name, settings = describe(optimizer), _settings(optimizer)
    subject.settings |= settings or {"optim": "adamw_torch"}
    if settings is None:
        subject.doubts.append(doubt(name, "is an optimizer that is counted as AdamW"))
    if getattr(optimizer, "_layerwise", None):
        subject.keeps_optimizer = "the script has turned on a mode itself"
    elif not (is_ours(optimizer) or _is_plain_adamw(optimizer)):
        subject.keeps_optimizer = f"{name} is not torch's AdamW"


def _is_plain_adamw(optimizer: Any) -> bool:
    """Whether `minimoment.AdamW` computes the same. Without weight decay, Adam is AdamW."""
    groups = optimizer.param_groups
    is_adamw = type(optimizer) is torch.optim.AdamW or (
        type(optimizer) is torch.optim.Adam and not any(each["weight_decay"] for each in groups)
    )
    return is_adamw and not any(each["amsgrad"] or each["maximize"] for each in groups)


def _settings(optimizer: Any) -> dict[str, Any] | None:
    """None if the planner does not know its class."""
    group = optimizer.param_groups[0]
    if is_ours(optimizer):
        options = [f"{key}={group[key]}" for key in ("moments", "master_bits")]
        options.append(f"momentum={optimizer._momentum}".lower())
        if handle := optimizer._layerwise:
            options += ["offload=true" if handle._offloading else "layerwise=true"]
            options += [f"clip={handle._clip}"]
        name = OPTIMIZERS[optimizer._algorithm].optim_names[0]
        return {"optim": name, "optim_args": ",".join(options)}
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW) and not group["amsgrad"]:
        return {"optim": "adamw_torch_fused" if group["fused"] else "adamw_torch"}
    name = _BY_CLASS.get(describe(optimizer), "")
    return {"optim": name} if name and not (group.get("momentum") or group.get("beta1")) else None
