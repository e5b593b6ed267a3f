"""The interface between the step and a back end.

A back end is a `Kernel`. It is built once from a *work table*, which is a list with one `Entry` for
each parameter. At each step it is called with `KernelArgs`.
"""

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
    """This rank's part of one parameter: its buffers, their format, and which elements it holds.

    The weight, its gradient, the momentum and the remainder may be flat buffers that hold many
    parameters; this one begins at row-major element `offset` of each. The weight and the gradient
    may have any strides. The state is contiguous.

    Attributes:
        slabs: The elements that this rank holds. Even with none, the shared v is updated.
        group: The index of the tensor's options in `KernelArgs.groups`.
        gradient_index: The index of its gradient in `KernelArgs.gradients`.
        has_weight_decay: False for a bias or norm that lies in a flat buffer of a decayed group.
        stream: The seed of its random bits: `noise.stream` of the optimizer's seed and its ordinal.
        v: The per-element v, from element `v_offset`, if the blocks have one.
        shared_v: The whole shared v in float32, if the blocks have one.
        step: The number of steps taken, as an int64 scalar.
        history: Three float32: the last step's 1 / sqrt(1 - beta2 ** step), then the RMS of the
            last gradient and of the one before it. Those that were zero or not finite are left out.
        label: What the kernels write to `KernelArgs.nonfinite` for this tensor. It is not 0.
        unsharded: No other rank has a shard, so without a gradient on this rank it does not step.
    """

    blocks: Blocks
    slabs: Sequence[Slab]
    format: Format
    gradient_dtype: str
    has_weight_decay: bool
    stream: int
    offset: int
    v_offset: int
    weight: Array
    remainder: Array | None
    m: Array | None
    v: Array | None
    shared_v: Array | None
    step: Array
    history: Array
    group: int = 0
    gradient_index: int = 0
    update_rule: UpdateRule = adam
    unsharded: bool = False
    label: int = 1

    @property
    def formula(self) -> Formula:
        return Formula(self.format, self.blocks.rule, self.update_rule)


class KernelArgs(NamedTuple):
    """What changes from step to step. The scalars are float32 arrays on the kernel's device.

    Attributes:
        groups: Each parameter group's hyperparameters.
        gradients: None where this rank has no gradient.
        clipping: The global norm is clipped, so `reduce` must not update anything.
        loss_scale: The gradients are divided by this.
        skip: If it is not zero, the step changes nothing.
        clip: The gradients are multiplied by this. It is given only to `apply`.
        need_norm: `reduce` must give each parameter's sum of g², even without `clipping`.
        skip_nonfinite: A parameter whose sum of g² is not finite is left alone. It needs
            `need_norm`.
        nonfinite: An output: the `label` of any one entry whose gradient is not finite.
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
    def need_totals(self) -> bool:
        """`need_norm`, or `clipping`, which needs the same sums of g²."""
        return self.clipping or self.need_norm

    @property
    def can_fuse(self) -> bool:
        """Whether `reduce` may update a block as soon as it has that block's own sum."""
        return not self.need_totals and all(each.max_grad_ratio == math.inf for each in self.groups)


class Kernel(Protocol):
    """A back end, built as `Kernel(entries, ops)` for one table on one device.

    `sums` is a float32 array, laid out as `sum_offsets` says. Between `reduce` and `apply` the
    caller adds it up over the ranks that hold other shards. A tensor then steps if any rank had
    its gradient; one that had none counts zeros.

    The Numba and Triton back ends keep only the entries' addresses, so that state which a user
    offloads is really freed. The caller builds a new kernel whenever an address has changed.
    """

    name: str
    sums: Array

    def reduce(self, args: KernelArgs) -> None:
        """Fill `sums`.

        Unless `args.clipping`, it may also take the whole step of a tensor that is wholly on this
        rank. If `args.can_fuse`, it may also update any block that it holds whole.
        """

    def apply(self, args: KernelArgs) -> None:
        """Advance each shared v and step count, and update the elements that `reduce` did not."""


def sum_offsets(shared: Sequence[int]) -> list[int]:
    """The layout of `Kernel.sums` for n entries whose shared v have these lengths.

        sums[:n]       1 where this rank has the entry's gradient, else 0
        sums[n:2 * n]  each entry's total of g², which is valid if `KernelArgs.need_totals`
        sums[2 * n:]   for each entry, one sum of g² for each value of its shared v

    Returns where each entry's part of the third section begins, followed by the whole length.
    """
    return list(accumulate(shared, initial=2 * len(shared)))


def gradient_addresses(
    gradients: Sequence[Array | None], ops: DeviceOps, missing: int
) -> np.ndarray:
    """Where a step's gradients lie, for the back ends that read them through raw addresses.

    Each gradient gets two int64 words. The first is its address, or `missing`. The second is 0 if
    it is contiguous, and otherwise the byte offset of its `pack_strides`, which follow the words.
    """
    address = ops.address
    words = np.zeros(2 * len(gradients), np.int64)
    words[::2] = [missing if gradient is None else address(gradient) for gradient in gradients]
    if all(map(ops.is_contiguous, [gradient for gradient in gradients if gradient is not None])):
        return words
    packed: list[int] = []
    for index, gradient in enumerate(gradients):
        if gradient is not None and (strides := ops.strides(gradient)):
            words[2 * index + 1] = 8 * (len(words) + len(packed))
            packed += pack_strides(strides)
    return np.append(words, packed)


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
