"""`torch.optim.Muon` and fused AdamW as one optimizer, to measure ours against."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from minimoment.core.errors import InputError
from minimoment.core.hidden_matrices import is_hidden
from minimoment.torch.muon import newton_schulz
from minimoment.torch.roles.partition import named_roles


class TorchMuon(torch.optim.Optimizer):
    """Muon takes the hidden matrices that have two dimensions, each whole, at our precision."""

    def __init__(self, model: nn.Module, groups: Sequence[dict[str, Any]], **adam: Any) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise InputError("--optim muon is torch.optim.Muon, which needs torch 2.9 or later.")
        roles = named_roles(model)
        hidden = {p for n, p in model.named_parameters() if p.ndim == 2 and is_hidden(n, roles[n])}
        matrices, others = (
            [{**g, "params": [p for p in g["params"] if (p in hidden) == is_muon]} for g in groups]
            for is_muon in (True, False)
        )
        rate = adam.get("lr", 1e-3)
        self._muon = torch.optim.Muon(matrices, lr=rate, adjust_lr_fn="match_rms_adamw")
        self._adamw = torch.optim.AdamW(others, fused=True, **adam)
        super().__init__([*self._muon.param_groups, *self._adamw.param_groups], {"lr": rate})
        self._muon.state = self._adamw.state = self.state
        self._dtype = newton_schulz.working_dtype(next(model.parameters()).device)

    def step(self, closure: Any = None) -> Any:
        with _WithoutBfloat16() if self._dtype == torch.float32 else nullcontext():
            self._muon.step()
        return self._adamw.step(closure)


class _WithoutBfloat16(TorchFunctionMode):
    """torch's Newton-Schulz casts to bfloat16, also on a device that only emulates it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.float if func is Tensor.bfloat16 else func)(*args, **(kwargs or {}))
