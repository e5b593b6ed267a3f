"""The work table: what a back end is told about the tensors, and about each step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from minimoment.core.blocks import Blocks
from minimoment.core.shards import Slab
from minimoment.kernels.coefficients import Hyperparameters
from minimoment.kernels.device_ops import Array, DeviceOps, pack_strides
from minimoment.kernels.formats import Format
from minimoment.kernels.formula import Formula
from minimoment.kernels.rules import UpdateRule
from minimoment.kernels.rules.adam import adam


@dataclass(frozen=True)
class Entry:
    """What this process holds of one tensor.

    The weight, its gradient, the momentum and the remainder may be flat buffers that hold many
    tensors; this one begins at row-major element `offset` of each. The weight and the gradient
    may have any strides. The state is contiguous.

    Attributes:
        slabs: The elements held. There may be none: the shared v is still updated.
        group: The index of the tensor's options in `KernelArgs.groups`.
        source: The index of its gradient in `KernelArgs.gradients`.
        decays: False for a bias or norm that lies in a flat buffer of a decayed group.
        stream: `noise.stream` of its seed and ordinal.
        variance: The per-element v, from element `variance_offset`, if the blocks have one.
        shared: The whole shared v in float32, if the blocks have one.
        step: The number of steps taken, as an int64 scalar.
        history: Three float32: the last step's 1 / sqrt(1 - beta2 ** step), then the RMS of the
            last gradient and of the one before it. Those that were zero or not finite are left out.
        label: What the kernels write to `KernelArgs.nonfinite` for this tensor. It is not 0.
        unsharded: No other rank adds to its sums, so it never steps without a gradient here.
    """

    blocks: Blocks
    slabs: Sequence[Slab]
    format: Format
    gradient_dtype: str
    decays: bool
    stream: int
    offset: int
    variance_offset: int
    weight: Array
    remainder: Array | None
    momentum: Array | None
    variance: Array | None
    shared: Array | None
    step: Array
    history: Array
    group: int = 0
    source: int = 0
    update_rule: UpdateRule = adam
    unsharded: bool = False
    label: int = 1

    @property
    def formula(self) -> Formula:
        return Formula(self.format, self.blocks.rule, self.update_rule)


class KernelArgs(NamedTuple):
    """What changes from step to step. The scalars are float32 arrays on the kernel's device.

    Attributes:
        gradients: None where this rank has no gradient.
        clipping: The norm is needed, so nothing may be applied before the sums are known.
        loss_scale: What the gradients must be divided by.
        need_norm: Each tensor's total is needed, though nothing waits for it.
        skip_nonfinite: A tensor whose total is not finite is left alone. It needs `need_norm`.
        skip: Unless it is zero, the step changes nothing.
        clip: What the gradients must be multiplied by. Known only to `apply`.
        nonfinite: Takes the `label` of any one tensor whose gradient is not finite.
    """

    groups: Sequence[Hyperparameters]
    gradients: Sequence[Array | None]
    clipping: bool = False
    loss_scale: Array | None = None
    skip: Array | None = None
    clip: Array | None = None
    need_norm: bool = False
    skip_nonfinite: bool = False
    nonfinite: Array | None = None

    @property
    def totals(self) -> bool:
        return self.clipping or self.need_norm

    @property
    def fuses(self) -> bool:
        """Whether a block may be updated from its own sum, before its tensor's is known."""
        return not self.totals and all(each.max_grad_ratio == math.inf for each in self.groups)


class Kernel(Protocol):
    """A back end, built as `Kernel(entries, ops)` for one table on one device.

    `sums` is a float32 array, laid out as `sum_offsets` says. Between `reduce` and `apply` the
    caller adds it up over the ranks that hold other shards. A tensor then steps if any rank had
    its gradient; one that had none counts zeros.

    A fused back end keeps the entries' addresses and not their arrays, so that state which a user
    moves away is really freed. The caller builds a new kernel whenever an address has changed.
    """

    name: str
    sums: Array

    def reduce(self, step: KernelArgs) -> None:
        """Fill `sums`. Unless clipping, it may also apply the update to blocks that it holds."""

    def apply(self, step: KernelArgs) -> None:
        """Update each shared v and step count from `sums`, and all that `reduce` left."""


def sum_offsets(shared: Sequence[int]) -> list[int]:
    """The layout of `Kernel.sums` for n tensors whose shared v have these lengths.

    First come n flags (this rank has the gradient), then n totals of g² (valid if
    the step has `totals`), then each tensor's sums of g², one for each value of its shared v.
    Returns where each tensor's sums begin and, last, the length of the whole.
    """
    return list(accumulate(shared, initial=2 * len(shared)))


def gradient_addresses(
    gradients: Sequence[Array | None], ops: DeviceOps, missing: int
) -> np.ndarray:
    """Where a step's gradients lie, for the back ends that read them through raw addresses.

    Each gradient gets two int64 words. The first is its address, or `missing`. The second is 0 if
    it is contiguous, and otherwise the byte offset of its `pack_strides`, which follow the words.
    """
    words, packed = [missing, 0] * len(gradients), list[int]()
    for index, gradient in enumerate(gradients):
        if gradient is not None:
            words[2 * index] = ops.address(gradient)
            if strides := ops.strides(gradient):
                words[2 * index + 1] = 8 * (len(words) + len(packed))
                packed += pack_strides(strides)
    return np.array(words + packed, np.int64)


def split(slab: Slab, rows: int, columns: int) -> Iterator[Slab]:
    """A slab in tiles of at most this size. A tile's rows stay `slab.columns` elements apart."""
    for row in range(0, slab.rows, rows):
        for column in range(0, slab.columns, columns):
            yield Slab(
                slab.offset + row * slab.columns + column,
                slab.stack,
                slab.row + row,
                min(rows, slab.rows - row),
                slab.column + column,
                min(columns, slab.columns - column),
            )


def first_index(blocks: Blocks, slab: Slab) -> int:
    """The row-major index, in the whole tensor, of a slab's first element."""
    return (slab.stack * blocks.view.rows + slab.row) * blocks.view.columns + slab.column
