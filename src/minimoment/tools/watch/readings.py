"""The measurements of one step, on the host and combined over the ranks. judging/ reads them.

Each gradient is measured in two places. `backward_grad` is the gradient as autograd produces it,
before an engine reduces it or a clip scales it. `optimizer_grad` is what the optimizer steps with.
The loss scale has been divided out of both. The axis "row" has one entry for each trained tensor.
"""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Check:
    """What is measured only at a check. Gradients are given by a few random projections of each.

    Attributes:
        backward_grad: [backward pass, row, projection], as a mean over the ranks. If a step has
            more than `MAX_PASSES` passes, the surplus is added to the second to last entry.
        leftover_grad: [row, projection], of a `.grad` that was there before the first pass.
        optimizer_grad: [row, projection].
        comparable: [row]: whether `backward_grad` and `optimizer_grad` are both known in full.
        extremes: [row, 2]: the absolute values of the highest and the lowest element of the
            gradient at the optimizer.
        update_squares, weight_squares: [row]: sums of squares over a sample of the elements.
        attempted_updates: [row]: how many sampled elements had a gradient other than 0.
        lost_updates: [row]: how many of those did not change.
        checksums: [rank, row]: of the weights that each rank holds.
        shard_ids: [rank, row]: equal where two ranks hold the same elements. 0 is not compared.
        peak_memory: The most bytes that any rank has held.
    """

    backward_grad: Array
    leftover_grad: Array
    optimizer_grad: Array
    comparable: Array
    extremes: Array
    update_squares: Array
    weight_squares: Array
    attempted_updates: Array
    lost_updates: Array
    checksums: Array
    shard_ids: Array
    peak_memory: int


@dataclass(frozen=True)
class Reading:
    """What is measured at every step.

    Attributes:
        passes: The number of backward passes, which is that of the micro-batches.
        loss: The sum of the scalars that `backward()` was called on, as a mean over the ranks.
        backward_grad_norms: [row]: the square root of the sum of the passes' squared norms, where
            that sum is a mean over the ranks.
        optimizer_grad_norms: [row].
        backward_order: The rows, in the order in which the backward pass reached them.
        in_fp16: Whether any gradient was in fp16, whose small values lose digits.
        check: None unless this step is a check.
        scale_omitted: The engine divides the gradients by a loss scale that it never applied.
    """

    step: int
    passes: int
    ranks: int
    loss: float
    lr: float
    loss_scale: float | None
    skipped: bool
    backward_grad_norms: Array
    optimizer_grad_norms: Array
    backward_order: Array
    in_fp16: bool
    check: Check | None
    scale_omitted: bool = False


@dataclass(frozen=True)
class Parameters:
    """The watched tensors, by row. A dtype is the one in which the optimizer steps the tensor."""

    names: list[str]
    numels: Array
    dtypes: list[str]
