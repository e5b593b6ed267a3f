"""Other projects' optimizers, which `bench` times when they are installed."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch


def _parameters(model: Any) -> dict[str, Any]:
    return {"params": list(model.parameters())}


def _adam_mini(model: Any) -> dict[str, Any]:
    return {
        "named_parameters": list(model.named_parameters()),
        "dim": model.config.hidden_size,
        "n_heads": model.config.num_attention_heads,
        "verbose": False,
    }


def _flashoptim(model: Any) -> dict[str, Any]:
    # It refuses its default of 24-bit master weights when every weight is fp32.
    narrow = next(model.parameters()).dtype != torch.float32
    return {**_parameters(model), "master_weight_bits": 24 if narrow else None}


def _deepspeed(model: Any) -> dict[str, Any]:
    return {"model_params": list(model.parameters())}


@dataclass(frozen=True)
class Peer:
    """An optimizer class, its distribution, and the arguments that hand it a model."""

    distribution: str
    path: str
    arguments: Callable[[Any], dict[str, Any]] = _parameters
    only_on: str | None = None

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
        return getattr(module, self.class_name)(**self.arguments(model), **adam)


PEERS = {
    "adam-mini": Peer("adam-mini", "adam_mini.Adam_mini", _adam_mini),
    "optimi": Peer("torch-optimi", "optimi.AdamW"),
    "torchao": Peer("torchao", "torchao.optim.AdamW8bit"),
    "bitsandbytes": Peer("bitsandbytes", "bitsandbytes.optim.AdamW8bit"),
    "flashoptim": Peer("flashoptim", "flashoptim.FlashAdamW", _flashoptim, only_on="cuda"),
    "deepspeed": Peer(
        "deepspeed", "deepspeed.ops.adam.DeepSpeedCPUAdam", _deepspeed, only_on="cpu"
    ),
}
