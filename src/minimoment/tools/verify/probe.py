"""The optimizers that verify steps with: a probe that reveals the gradient, and the user's own."""

from typing import Any

import torch
from torch import nn

from minimoment.core.algorithms import OPTIM_NAMES
from minimoment.tools.verify.job import VerifyJob

_TORCH_OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
}


class Probe(torch.optim.Optimizer):
    """Overwrites each weight with its gradient, times `gain`.

    DeepSpeed then gathers the weights as usual. So the weights show exactly what an optimizer is
    given, after accumulation, averaging, unscaling and clipping, in any release and any layout.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(_param_groups(model), {"lr": 1.0})
        self.gain = 1.0

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    weight.zero_()
                else:
                    weight.copy_(weight.grad * self.gain)


def _param_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The Trainer's two groups: biases and norms do not decay."""
    decayed: list[nn.Parameter] = []
    not_decayed: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            not_decayed.append(parameter)
        else:
            decayed.append(parameter)
    return [{"params": decayed}, {"params": not_decayed, "weight_decay": 0.0}]


def engine_optimizer(job: VerifyJob, model: nn.Module) -> torch.optim.Optimizer:
    """The optimizer that the Trainer builds when the config has no "optimizer" section."""
    fused = {"fused": True} if job.requested == "adamw_torch_fused" else {}
    return _build(job, model, _param_groups(model), fused)


def reference_optimizer(job: VerifyJob, model: nn.Module) -> torch.optim.Optimizer:
    """The optimizer whose updates DeepSpeed's are compared with."""
    # With an "optimizer" section the Trainer passes the parameters as one group, all decayed.
    parameters = list(model.parameters()) if "optimizer" in job.config else _param_groups(model)
    return _build(
        job, model, parameters, {"backend": "portable"} if job.algorithm in OPTIM_NAMES else {}
    )


def _build(job: VerifyJob, model: nn.Module, parameters: Any, extra_options: dict[str, Any]) -> Any:
    options = {**job.options, **extra_options}
    if "betas" in options:
        options["betas"] = tuple(options["betas"])
    if job.algorithm in OPTIM_NAMES:
        from minimoment.torch.optimizers import optimizer_class

        return optimizer_class(OPTIM_NAMES[job.algorithm])(parameters, model=model, **options)
    return _TORCH_OPTIMIZERS[str(job.algorithm)](parameters, **options)
