"""The plain run: one process, float32, on the CPU.

Every step starts from the weights that DeepSpeed had, so an error does not carry into the next.
Weights and gradients are flat vectors, in the order of the model's parameters.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from minimoment.tools.verify.model import TinyModel, batch

#: More ranks than this are judged in as many bands of neighbours.
_MOST_BANDS = 8


@dataclass(frozen=True)
class ObservedStep:
    """One optimizer step as rank 0 saw it.

    Attributes:
        index: Chooses the data.
        factor: What each micro-batch's loss was multiplied by.
        before, after: The weights.
        spread: The largest difference between two ranks' copies of a weight afterwards.
        stepped: Whether the optimizer was called.
        overflowed: Whether DeepSpeed skipped the step for a gradient that was not finite.
    """

    index: int
    accumulation: int
    factor: float
    before: Tensor
    after: Tensor
    spread: float
    stepped: bool
    overflowed: bool


class Reference:
    def __init__(self, ranks: int, *, summed: bool = False) -> None:
        self.model = TinyModel()
        self.ranks = ranks
        self.bands = min(ranks, _MOST_BANDS)
        self.divisor = 1 if summed else ranks
        self.names = [name for name, _ in self.model.named_parameters()]
        self.sizes = [parameter.numel() for parameter in self.model.parameters()]
        self._unit = float(self._gradient(0, 0, 0).norm())

    def factor(self, norm: float, accumulation: int) -> float:
        """The factor on the loss that gives a step's gradient about this norm."""
        return norm * self.divisor / (self._unit * (self.ranks * accumulation) ** 0.5)

    def contributions(self, step: ObservedStep) -> Tensor:
        """[band of ranks, micro-batch, element]. Their sum is the step's right gradient."""
        self._load(step.before)
        parts = torch.zeros(self.bands, step.accumulation, sum(self.sizes))
        for rank in range(self.ranks):
            for micro in range(step.accumulation):
                band = rank * self.bands // self.ranks
                parts[band, micro] += self._gradient(step.index, rank, micro)
        return parts * (step.factor / self.divisor)

    def update(self, optimizer: torch.optim.Optimizer, weights: Tensor, gradient: Tensor) -> Tensor:
        """What an optimizer of this model adds to the weights."""
        self._load(weights)
        for parameter, part in zip(self.model.parameters(), self.split(gradient), strict=True):
            parameter.grad = part.view_as(parameter).clone()
        optimizer.step()
        return parameters_to_vector(self.model.parameters()).detach() - weights

    def split(self, vector: Tensor) -> tuple[Tensor, ...]:
        return torch.split(vector, self.sizes, dim=-1)

    def errors(self, seen: Tensor, due: Tensor) -> Tensor:
        """Each tensor's relative error. It is infinite where a value is not finite."""
        pairs = zip(self.split(seen - due), self.split(due), strict=True)
        errors = torch.stack([off.norm() / right.norm().clamp(min=1e-30) for off, right in pairs])
        return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)

    def _load(self, weights: Tensor) -> None:
        vector_to_parameters(weights.clone(), self.model.parameters())

    def _gradient(self, step: int, rank: int, micro: int) -> Tensor:
        loss = self.model(*batch(step, rank, micro))
        return parameters_to_vector(torch.autograd.grad(loss, list(self.model.parameters())))


def clipped(gradient: Tensor, limit: float) -> Tensor:
    norm = float(gradient.norm())
    return gradient * (limit / norm) if 0 < limit < norm else gradient
