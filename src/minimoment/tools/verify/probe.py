"""What the ranks step with: a probe that shows the gradient, and the user's optimizer."""

from typing import Any

import torch
from torch import nn

from minimoment.core.algorithms import NAMES
from minimoment.tools.verify.job import VerifyJob

_TORCH: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
}


class Probe(torch.optim.Optimizer):
    """Overwrites each weight with its gradient, times `gain`.

    DeepSpeed then gathers the weights as always. So the model shows exactly what an optimizer is
    handed, after accumulation, averaging, unscaling and clipping, in any release and any layout.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(groups(model), {"lr": 1.0})
        self.gain = 1.0

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    weight.zero_()
                else:
                    weight.copy_(weight.grad * self.gain)


def groups(model: nn.Module) -> list[dict[str, Any]]:
    """The Trainer's two groups: biases and norms do not decay."""
    decayed: list[nn.Parameter] = []
    rest: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        (rest if "norm" in name or "bias" in name else decayed).append(parameter)
    return [{"params": decayed}, {"params": rest, "weight_decay": 0.0}]


def for_engine(job: VerifyJob, model: nn.Module) -> torch.optim.Optimizer:
    """What the Trainer builds when the config has no "optimizer" section."""
    fused = {"fused": True} if job.asked == "adamw_torch_fused" else {}
    return _build(job, model, groups(model), fused)


def for_reference(job: VerifyJob, model: nn.Module) -> torch.optim.Optimizer:
    # With an "optimizer" section the Trainer passes the parameters as one group, all decayed.
    parameters = list(model.parameters()) if "optimizer" in job.config else groups(model)
    return _build(job, model, parameters, {"backend": "portable"} if job.algorithm in NAMES else {})


def _build(job: VerifyJob, model: nn.Module, parameters: Any, more: dict[str, Any]) -> Any:
    options = {**job.options, **more}
    if "betas" in options:
        options["betas"] = tuple(options["betas"])
    if job.algorithm in NAMES:
        from minimoment.torch.optimizers import optimizer_class

        return optimizer_class(NAMES[job.algorithm])(parameters, model=model, **options)
    return _TORCH[str(job.algorithm)](parameters, **options)
