"""The global norm of a step whose gradients are seen one bucket at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minimoment.step.kernel_cache import CachedKernel
from minimoment.step.update import total_squared_norm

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


class _SoFar(NamedTuple):
    """The blocks up to a stage: their sum of g², and the share of the whole that it usually is."""

    stage: int
    squares: Tensor
    share: float


class NormPredictor:
    """Predicts the global norm from one bucket's gradients and those of the blocks above it.

    What lies outside the blocks counts only for itself. FSDP2 reduces it last, and the prediction
    must be the same under any sharding.

    Args:
        shares: Each parameter's usual share of the squared norm, by its ordinal.
    """

    def __init__(self, shares: Mapping[int, float]) -> None:
        self._shares = shares
        self._so_far: list[_SoFar] = []

    def predict(self, kernels: Sequence[CachedKernel], *, stage: int, is_block: bool) -> Tensor:
        """`stage` is the one that completed these gradients."""
        squares = total_squared_norm(kernels)
        ordinals = (info.ordinal for each in kernels for info in each.parameters)
        share = sum(self._shares.get(ordinal, 0.0) for ordinal in ordinals)
        if above := next((each for each in reversed(self._so_far) if each.stage <= stage), None):
            squares, share = squares + above.squares.to(squares.device), share + above.share
        if is_block:
            self._so_far.append(_SoFar(stage, squares, share))
        return (squares / max(share, 1e-12)).sqrt()
