"""Combine `torch.optim.Muon` and fused AdamW into one optimizer, as a reference for our Muon."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from minimoment.core.errors import InputError
from minimoment.core.hidden_matrices import is_hidden
from minimoment.torch.muon import newton_schulz
from minimoment.torch.roles.preview import named_roles


class TorchMuon(torch.optim.Optimizer):
    """torch's Muon updates the two-dimensional hidden matrices, and AdamW all other parameters.

    Muon orthogonalises each matrix whole, in the dtype that our Muon would use on this device.
    """

    def __init__(self, model: nn.Module, groups: Sequence[dict[str, Any]], **adam: Any) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise InputError("--optim muon is torch.optim.Muon, which needs torch 2.9 or later.")
        roles = named_roles(model)
        hidden = {
            parameter
            for name, parameter in model.named_parameters()
            if parameter.ndim == 2 and is_hidden(name, roles[name])
        }
        muon_groups, adamw_groups = [], []
        for group in groups:
            muon_groups.append({**group, "params": [p for p in group["params"] if p in hidden]})
            adamw_groups.append(
                {**group, "params": [p for p in group["params"] if p not in hidden]}
            )
        rate = adam.get("lr", 1e-3)
        self._muon = torch.optim.Muon(muon_groups, lr=rate, adjust_lr_fn="match_rms_adamw")
        self._adamw = torch.optim.AdamW(adamw_groups, fused=True, **adam)
        super().__init__([*self._muon.param_groups, *self._adamw.param_groups], {"lr": rate})
        self._muon.state = self._adamw.state = self.state
        self._dtype = newton_schulz.working_dtype(next(model.parameters()).device)

    def step(self, closure: Any = None) -> Any:
        with _Float32ForBfloat16() if self._dtype == torch.float32 else nullcontext():
            self._muon.step()
        return self._adamw.step(closure)


class _Float32ForBfloat16(TorchFunctionMode):
    """Turn each `tensor.bfloat16()` into `tensor.float()`.

    torch's Muon always computes in bfloat16, which is slow on a device that only emulates it. See
    `_zeropower_via_newtonschulz`:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/_muon.py#L55
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bfloat16:
            func = Tensor.float
        return func(*args, **(kwargs or {}))
