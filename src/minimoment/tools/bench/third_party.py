"""Other projects' optimizers, which `bench` times when they are installed."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch


def _adam_mini(model: Any) -> dict[str, Any]:
    sizes = model.config
    return {"dim": sizes.hidden_size, "n_heads": sizes.num_attention_heads, "verbose": False}


def _flashoptim(model: Any) -> dict[str, Any]:
    # It refuses its default of 24-bit master weights when every weight is fp32.
    return {"master_weight_bits": None if next(model.parameters()).dtype == torch.float32 else 24}


@dataclass(frozen=True)
class ThirdPartyOptimizer:
    """An optimizer class, its distribution, and the keywords that it needs for a model."""

    distribution: str
    path: str
    arguments: Callable[[Any], dict[str, Any]] = lambda model: {}
    only_on: str | None = None
    takes_names: bool = False

    @property
    def class_name(self) -> str:
        return self.path.rpartition(".")[2]

    def obstacle(self, device: torch.device) -> str | None:
        """Why it cannot be tried, if that is known beforehand."""
        if self.only_on not in (None, device.type):
            return f"runs only on {self.only_on}"
        if find_spec(self.path.partition(".")[0]) is None:
            return f"not installed (pip install {self.distribution})"
        return None

    def version(self) -> str | None:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    def build(self, model: torch.nn.Module, **adam: Any) -> torch.optim.Optimizer:
        module = import_module(self.path.rpartition(".")[0])
        params = list(model.named_parameters() if self.takes_names else model.parameters())
        return getattr(module, self.class_name)(params, **self.arguments(model), **adam)


THIRD_PARTY = {
    "adam-mini": ThirdPartyOptimizer(
        "adam-mini", "adam_mini.Adam_mini", _adam_mini, takes_names=True
    ),
    "optimi": ThirdPartyOptimizer("torch-optimi", "optimi.AdamW"),
    "torchao": ThirdPartyOptimizer("torchao", "torchao.optim.AdamW8bit"),
    "bitsandbytes": ThirdPartyOptimizer("bitsandbytes", "bitsandbytes.optim.AdamW8bit"),
    "flashoptim": ThirdPartyOptimizer("flashoptim", "flashoptim.FlashAdamW", _flashoptim, "cuda"),
    "deepspeed": ThirdPartyOptimizer(
        "deepspeed", "deepspeed.ops.adam.DeepSpeedCPUAdam", only_on="cpu"
    ),
}
