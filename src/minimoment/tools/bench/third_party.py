"""Other projects' optimizers, which `bench` times when they are installed."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch


def _adam_mini_arguments(model: Any) -> dict[str, Any]:
    config = model.config
    return {"dim": config.hidden_size, "n_heads": config.num_attention_heads, "verbose": False}


def _flashoptim_arguments(model: Any) -> dict[str, Any]:
    # FlashAdamW refuses its default of 24-bit master weights when every weight is fp32.
    is_fp32 = next(model.parameters()).dtype == torch.float32
    return {"master_weight_bits": None if is_fp32 else 24}


@dataclass(frozen=True)
class ThirdPartyOptimizer:
    """How to import and build another project's optimizer.

    Attributes:
        distribution: Its name for `pip install`.
        path: The dotted path of its class.
        arguments: Gives the extra keywords that it needs for a model.
        only_on: The one type of device that it supports, or None if it supports any.
        takes_names: Whether it needs `named_parameters()`, and not `parameters()`.
    """

    distribution: str
    path: str
    arguments: Callable[[Any], dict[str, Any]] = lambda model: {}
    only_on: str | None = None
    takes_names: bool = False

    @property
    def class_name(self) -> str:
        return self.path.split(".")[-1]

    def why_unavailable(self, device: torch.device) -> str | None:
        """The reason to skip this optimizer without trying it, or None."""
        if self.only_on not in (None, device.type):
            return f"runs only on {self.only_on}"
        package, _, _ = self.path.partition(".")
        if find_spec(package) is None:
            return f"not installed (pip install {self.distribution})"
        return None

    def version(self) -> str | None:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    def build(self, model: torch.nn.Module, **adam: Any) -> torch.optim.Optimizer:
        module_name, _, _ = self.path.rpartition(".")
        module = import_module(module_name)
        params = list(model.named_parameters() if self.takes_names else model.parameters())
        return getattr(module, self.class_name)(params, **self.arguments(model), **adam)


THIRD_PARTY = {
    "adam-mini": ThirdPartyOptimizer(
        "adam-mini", "adam_mini.Adam_mini", arguments=_adam_mini_arguments, takes_names=True
    ),
    "optimi": ThirdPartyOptimizer("torch-optimi", "optimi.AdamW"),
    "torchao": ThirdPartyOptimizer("torchao", "torchao.optim.AdamW8bit"),
    "bitsandbytes": ThirdPartyOptimizer("bitsandbytes", "bitsandbytes.optim.AdamW8bit"),
    "flashoptim": ThirdPartyOptimizer(
        "flashoptim", "flashoptim.FlashAdamW", arguments=_flashoptim_arguments, only_on="cuda"
    ),
    "deepspeed": ThirdPartyOptimizer(
        "deepspeed", "deepspeed.ops.adam.DeepSpeedCPUAdam", only_on="cpu"
    ),
}
