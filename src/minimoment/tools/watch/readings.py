"""What is known of one step once all ranks have been heard. Arrays have a row for each tensor."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Check:
    """What is measured at every `every`-th step. No loss scale is left in it.

    Attributes:
        terms: [backward pass, tensor, probe]: the mean over the ranks of each pass's signed sums.
            Of many passes, the late ones but for the last are added up as one.
        leftover: [tensor, probe]: those of a gradient that was there before the first pass.
        received: [tensor, probe]: those of what reached the optimizer.
        comparable: Whether both of these sides are known.
        extremes: [tensor, 2]: the size of its highest and its lowest element, as received.
        updates, weights: Sums of squares over a sample of elements.
        tried, lost: Of the sample, how many had a gradient, and how many of those did not move.
        checksums, shards: [rank, tensor]: of the weights held, and of which elements those are.
            A shard of 0 is nobody's replica.
        peak_memory: The most bytes that any rank has had.
    """

    terms: Array
    leftover: Array
    received: Array
    comparable: Array
    extremes: Array
    updates: Array
    weights: Array
    tried: Array
    lost: Array
    checksums: Array
    shards: Array
    peak_memory: int


@dataclass(frozen=True)
class Reading:
    """One step.

    Attributes:
        loss: The sum of what `backward()` was called on, as a mean over the ranks.
        made: The gradients' norms in the backward passes, before any engine or clip: the root of
            the sum of the passes' squares, which is a mean over the ranks.
        received: Their norms at the optimizer.
        order: The tensors in the order in which the backward pass came to them.
        in_fp16: Whether a gradient was ever in fp16, whose small values lose digits.
        scale_omitted: The engine divides the gradients by a loss scale that it never applied.
    """

    step: int
    passes: int
    ranks: int
    loss: float
    lr: float
    loss_scale: float | None
    skipped: bool
    made: Array
    received: Array
    order: Array
    in_fp16: bool
    check: Check | None
    scale_omitted: bool = False


@dataclass(frozen=True)
class Parameters:
    """The watched tensors, each with the dtype in which the optimizer steps it."""

    names: list[str]
    numels: Array
    dtypes: list[str]
