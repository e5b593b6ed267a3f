"""The measurements of one step, on the host and combined over the ranks. judging/ reads them.

Each gradient is measured in two places. `backward_grad` is the gradient as autograd produces it,
before an engine reduces it or a clip scales it. `optimizer_grad` is what the optimizer steps with.
The loss scale has been divided out of both. The axis "row" has one entry for each trained tensor.
"""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class MicroBatch:
    """Where to find one micro-batch, and what it was like. None is not known.

    Attributes:
        number: Its place among the step's micro-batches on its rank, from 1.
        size, length: Its number of sequences or images, and the sequences' length with padding.
        loss: Its own loss, on the scale of the step's. None unless it is finite.
        rows: The first rows of the data set that it was made from, of `row_count` in all.
        fp16: Its forward pass ran under fp16 autocast.
    """

    rank: int
    number: int
    size: int | None = None
    length: int | None = None
    labels: int | None = None
    loss: float | None = None
    rows: list[int] = field(default_factory=list)
    row_count: int = 0
    non_finite_input: bool = False
    fp16: bool = False

    def describe(self, passes: float) -> str:
        """Such as "micro-batch 2 of 4 on rank 0 (1 sequence of length 48; 47 labels)"."""
        facts = []
        if self.size is not None:
            kind = "example" if self.length is None else "sequence"
            length = "" if self.length is None else f" of length {self.length:,}"
            facts.append(f"{_count(self.size, kind)}{length}")
        if self.labels is not None:
            facts.append(_count(self.labels, "label"))
        if self.rows:
            rows = list(map(str, self.rows))
            if self.row_count > len(rows):
                rows.append(f"{self.row_count - len(rows)} more")
            listed = f"rows {', '.join(rows[:-1])} and {rows[-1]}" if rows[1:] else f"row {rows[0]}"
            facts.append(f"{listed} of the data set")
        of = f" of {passes:.0f}" if passes > 1 else ""
        details = f" ({'; '.join(facts)})" if facts else ""
        return f"micro-batch {self.number}{of} on rank {self.rank}{details}"


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


@dataclass(frozen=True)
class Check:
    """What is measured only at a check. Gradients are given by a few random projections of each.

    Attributes:
        backward_grad: [backward pass, row, projection], as a mean over the ranks. If a step has
            more than `MAX_PASSES` passes, the surplus is added to the second to last entry.
        side_passes: [backward pass]: whether it served something else than this optimizer too.
        clip_factors: [row]: what the script's calls of `clip_grad_norm_` multiplied it by.
        leftover_grad: [row, projection], of a `.grad` that was there before the first pass.
        optimizer_grad: [row, projection].
        comparable: [row]: whether `backward_grad` and `optimizer_grad` are both known in full.
        extremes: [row, 2]: the absolute values of the highest and the lowest element of the
            gradient at the optimizer.
        attempted_updates: [row]: how many sampled elements had a gradient other than 0.
        lost_updates: [row]: how many of those did not change.
        checksums: [rank, row]: of the weights that each rank holds.
        shard_ids: [rank, row]: equal where two ranks hold the same elements. 0 is not compared.
        peak_memory: The most bytes that any rank has held.
    """

    backward_grad: Array
    side_passes: Array
    clip_factors: Array
    leftover_grad: Array
    optimizer_grad: Array
    comparable: Array
    extremes: Array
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
            None if there was no pass, or one began at something else than a scalar.
        backward_grad_norms: [row]: the square root of the sum of the passes' squared norms, where
            that sum is a mean over the ranks.
        optimizer_grad_norms: [row].
        update_ratios: [row]: the size of the update over that of the weights, from a sample of
            the elements. It is inf where the weights were all 0, and NaN where they are not finite.
        weights_are_finite: Whether the sampled weights were, before the update.
        backward_order: The rows, in the order in which the backward pass reached them.
        in_fp16: Whether any gradient was in fp16, whose small values lose digits.
        check: None unless this step is a check.
        scale_omitted: The engine divides the gradients by a loss scale that it never applied.
        labels: The number of labels on all ranks, if every micro-batch's is known.
        drops_non_finite: The optimizer counts a NaN or inf in a gradient as zero.
        highest_loss: The micro-batch with the highest loss for each label, or the first NaN.
        largest_gradient: The micro-batch that gave most of the gradient, if one did.
        weights_before, weights, data: Fingerprints of rank 0's weights before and after the
            update, and of its first micro-batch.
        adversarial: The loop trains two models against each other.
        fresh_optimizer: This step began the optimizer's state.
    """

    step: int
    passes: int
    ranks: int
    loss: float | None
    lr: float
    loss_scale: float | None
    skipped: bool
    backward_grad_norms: Array
    optimizer_grad_norms: Array
    update_ratios: Array
    backward_order: Array
    in_fp16: bool
    check: Check | None
    scale_omitted: bool = False
    weights_are_finite: bool = True
    labels: int | None = None
    drops_non_finite: bool = False
    highest_loss: MicroBatch | None = None
    largest_gradient: MicroBatch | None = None
    weights_before: str | None = None
    weights: str | None = None
    data: str | None = None
    adversarial: bool = False
    fresh_optimizer: bool = False

    @property
    def uses_fp16(self) -> bool:
        """Under autocast the gradients are in fp32, but the activations are not."""
        return bool(
            self.in_fp16 or self.loss_scale or (self.highest_loss and self.highest_loss.fp16)
        )


@dataclass(frozen=True)
class Parameters:
    """The watched tensors, by row. A dtype is the one in which the optimizer steps the tensor."""

    names: list[str]
    numels: Array
    dtypes: list[str]
