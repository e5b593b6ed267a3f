"""Computes the expected gradients and updates in one plain process, in float32 on the CPU.

judge.py compares DeepSpeed's steps with these. Every step starts from the weights that DeepSpeed
had, so an error does not carry into the next. Weights and gradients are flat vectors, in the order
of the model's parameters.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from minimoment.tools.verify.model import TinyModel, batch

#: With more ranks than this, neighbouring ranks are grouped into this many bands, which are then
#: told apart in place of single ranks.
_MAX_BANDS = 8


@dataclass(frozen=True)
class ObservedStep:
    """One optimizer step as rank 0 saw it.

    Attributes:
        index: The step's number from 0, which also seeds its batches.
        loss_factor: What each micro-batch's loss was multiplied by.
        replica_spread: The largest difference between two ranks' copies of a weight afterwards.
        optimizer_called: Whether any rank called its optimizer.
        overflowed: Whether DeepSpeed skipped the step for a gradient that was not finite.
    """

    index: int
    accumulation: int
    loss_factor: float
    weights_before: Tensor
    weights_after: Tensor
    replica_spread: float
    optimizer_called: bool
    overflowed: bool


class Reference:
    """With `summed`, the ranks' gradients are expected to be added, and not averaged."""

    def __init__(self, ranks: int, *, summed: bool = False) -> None:
        self.model = TinyModel()
        self.ranks = ranks
        self.bands = min(ranks, _MAX_BANDS)
        self._divisor = 1 if summed else ranks
        self.names = [name for name, _ in self.model.named_parameters()]
        self.numels = [parameter.numel() for parameter in self.model.parameters()]
        self._typical_norm = float(self._gradient(0, 0, 0).norm())

    def loss_factor(self, norm: float, accumulation: int) -> float:
        """The factor on the loss that gives a step's gradient about this norm."""
        # The batches' gradients are uncorrelated, so their sum grows as the root of their number.
        return norm * self._divisor / (self._typical_norm * (self.ranks * accumulation) ** 0.5)

    def gradient_terms(self, step: ObservedStep) -> Tensor:
        """[band of ranks, micro-batch, element]. Their sum is the step's expected gradient."""
        self._load(step.weights_before)
        terms = torch.zeros(self.bands, step.accumulation, sum(self.numels))
        for rank in range(self.ranks):
            for micro in range(step.accumulation):
                band = rank * self.bands // self.ranks
                terms[band, micro] += self._gradient(step.index, rank, micro)
        return terms * (step.loss_factor / self._divisor)

    def update(self, optimizer: torch.optim.Optimizer, weights: Tensor, gradient: Tensor) -> Tensor:
        """Step an optimizer of `self.model` from these weights, and return their change."""
        self._load(weights)
        for parameter, part in zip(self.model.parameters(), self.split(gradient), strict=True):
            parameter.grad = part.view_as(parameter).clone()
        optimizer.step()
        return parameters_to_vector(self.model.parameters()).detach() - weights

    def split(self, vector: Tensor) -> tuple[Tensor, ...]:
        """One piece for each parameter."""
        return torch.split(vector, self.numels, dim=-1)

    def errors(self, observed: Tensor, expected: Tensor) -> Tensor:
        """Each tensor's relative error. It is infinite where a value is not finite."""
        pairs = zip(self.split(observed - expected), self.split(expected), strict=True)
        errors = torch.stack([diff.norm() / part.norm().clamp(min=1e-30) for diff, part in pairs])
        return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)

    def _load(self, weights: Tensor) -> None:
        vector_to_parameters(weights.clone(), self.model.parameters())

    def _gradient(self, step: int, rank: int, micro: int) -> Tensor:
        loss = self.model(*batch(step, rank, micro))
        return parameters_to_vector(torch.autograd.grad(loss, list(self.model.parameters())))


def clipped(gradient: Tensor, limit: float) -> Tensor:
    """The gradient clipped to a norm of `limit`. A limit of 0 turns clipping off."""
    norm = float(gradient.norm())
    return gradient * (limit / norm) if 0 < limit < norm else gradient
