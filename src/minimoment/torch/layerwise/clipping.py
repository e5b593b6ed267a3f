"""The global norm of a step whose gradients are seen one bucket at a time."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from minimoment.step.kernel_cache import CachedKernel

#: Each step keeps this much of a parameter's usual share, and takes the rest from its own.
SHARE_DECAY = 0.9


class GradientNorms:
    """Collects each parameter's sum of g², unscaled and summed over the ranks."""

    def __init__(self) -> None:
        self._ordinals: list[int] = []
        self._squares: list[Tensor] = []

    def add(self, kernels: Sequence[CachedKernel]) -> None:
        for each in kernels:
            device = (self._squares[0] if self._squares else each.squared_norms).device
            self._squares.append(each.squared_norms.to(device, copy=True))
            self._ordinals += [info.ordinal for info in each.parameters]

    def norm(self) -> Tensor:
        """The norm of the gradients so far."""
        return torch.cat(self._squares).sum().sqrt() if self._squares else torch.zeros(())

    def predicted_norm(self, shares: Mapping[int, float]) -> Tensor:
        """The norm so far, scaled up by the share of the squared norm that it usually has."""
        share = sum(shares.get(ordinal, 0.0) for ordinal in self._ordinals)
        return self.norm() / math.sqrt(max(share, 1e-12))

    def next_shares(self, shares: Mapping[int, float], ordinals: Sequence[int]) -> dict[int, float]:
        """The usual shares after this step. They start afresh if a trained parameter had none."""
        values = torch.cat(self._squares).tolist() if self._squares else []
        total = sum(values)
        if not 0 < total < math.inf:
            return dict(shares)
        now = dict(zip(self._ordinals, values, strict=True))
        decay = SHARE_DECAY if shares.keys() == set(ordinals) else 0.0
        return {
            ordinal: decay * shares.get(ordinal, 0.0) + (1 - decay) * now.get(ordinal, 0.0) / total
            for ordinal in ordinals
        }
