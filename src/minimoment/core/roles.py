"""Roles: what a parameter is for, and how its elements are arranged, in any framework.

`role_reader.py` gives each parameter of a model a `Role`, and `blocks.py` decides from the role
which elements share a second moment v.

A role sees its tensor through a *view*, as a stack of matrices. A *line* is a row or a column of
such a matrix, whichever lies along the output neurons: a row in PyTorch's `[out, in]` weights, and
a column in Paddle's `[in, out]` weights. For example, a query with 4 heads of 16 neurons:

>>> linear = matrix("query", shape=(64, 32))
>>> linear.view, linear.axis
(View(stacks=1, rows=64, columns=32), 'rows')
>>> attention(linear, [("q", 4)], head=16).runs
(Run(number=4, width=16),)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, NamedTuple

Axis = Literal["rows", "columns"]


class View(NamedTuple):
    """A tensor's elements, in row-major order, read as a stack of matrices."""

    stacks: int
    rows: int
    columns: int

    def lines(self, axis: Axis) -> int:
        """The number of rows or of columns in one matrix."""
        return self.rows if axis == "rows" else self.columns


class Run(NamedTuple):
    """A run of equal blocks: `number` of them in succession, each `width` lines wide."""

    number: int
    width: int


@dataclass(frozen=True)
class Role:
    """A parameter's purpose and geometry.

    Attributes:
        kind: What `describe()` prints, such as "query" or "embedding". Vectors and tables get
            other blocks than the rest, and "bias" and "norm" are exempt from weight decay.
        shape: The whole tensor's shape, however it is sharded.
        view: The same elements as a stack of matrices. A vector is one row.
        axis: Whether output neurons are the view's rows or its columns.
        neuron: The lines in one output neuron. That is 1, except in a transposed convolution.
        head: The lines in one attention head, or None if there are no heads of a single width.
        runs: AdamMini's default blocks in each matrix, or None for one block for each neuron.
        headless: Whether this is a query or key whose heads could not be found.
        parts: The lines of each weight that is fused into this one, such as a query's, a key's and
            a value's. If they are interleaved, the list repeats until the lines are used up. Muon
            orthogonalises the parts separately.
    """

    kind: str
    shape: tuple[int, ...]
    view: View
    axis: Axis = "rows"
    neuron: int = 1
    head: int | None = None
    runs: tuple[Run, ...] | None = None
    headless: bool = False
    parts: tuple[int, ...] = ()

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def is_vector(self) -> bool:
        """Whether this is a bias, a norm or another vector."""
        return self.kind in ("bias", "norm", "vector")

    @property
    def is_table(self) -> bool:
        """Whether the parameter has a line for each token or position."""
        return self.kind in ("embedding", "output head")

    @property
    def decays(self) -> bool:
        """Whether an optimizer that was given a whole model decays this parameter."""
        return self.kind not in ("bias", "norm")


def vector(kind: Literal["bias", "norm", "vector"], shape: Sequence[int]) -> Role:
    """The role of a bias, a norm or another vector, of any shape."""
    return Role(kind, tuple(shape), View(1, 1, prod(shape)), "columns")


def matrix(kind: str, shape: Sequence[int], axis: Axis = "rows", *, stacked: bool = False) -> Role:
    """The role of a weight of shape `[out, ...]` (axis "rows") or `[..., out]` (axis "columns").

    With `stacked`, the first dimension counts separate matrices, as in a mixture of experts.
    """
    stacks, dims = (shape[0], shape[1:]) if stacked else (1, shape)
    split = 1 if axis == "rows" else len(dims) - 1
    view = View(stacks, rows=prod(dims[:split]), columns=prod(dims[split:]))
    return Role(kind, tuple(shape), view, axis)


def table(shape: Sequence[int]) -> Role:
    """The role of an embedding. All dimensions but the last count tokens or positions."""
    return Role("embedding", tuple(shape), View(1, prod(shape[:-1]), shape[-1]))


def transposed_convolution(shape: Sequence[int], groups: int) -> Role:
    """The role of a weight of shape `[in, out / groups, *kernel]`. Each group is one matrix."""
    view = View(groups, shape[0] // groups, prod(shape[1:]))
    return Role("convolution", tuple(shape), view, "columns", neuron=prod(shape[2:]))


def by_shape(shape: Sequence[int]) -> Role:
    """The role of a tensor of which nothing is known but its shape."""
    return vector("vector", shape) if len(shape) < 2 else matrix("matrix", shape)


def is_vector_shape(shape: Sequence[int]) -> bool:
    """Whether this is a vector, perhaps with dimensions of one added for broadcasting."""
    return sum(size != 1 for size in shape) < 2


def attention(role: Role, parts: Sequence[tuple[str, int]], head: int, repeat: int = 1) -> Role:
    """Divide a projection's neurons into heads of `head` lines.

    `parts` lists ("q" | "k" | "v", number of heads) in the order of the neurons, and the list
    occurs `repeat` times: `[("q", 1), ("k", 1), ("v", 1)]` once for each head is an interleaved
    QKV. Queries and keys get a block for each head, and values one for each neuron. If the parts
    do not add up to the tensor, it is marked as headless.
    """
    return divide_neurons(role, [(letter, heads, head) for letter, heads in parts], repeat)


def divide_neurons(role: Role, parts: Sequence[tuple[str, int, int]], repeat: int = 1) -> Role:
    """Like `attention`, for heads that differ in width. A part is (letter, heads, lines a head)."""
    total = repeat * sum(heads * width for _, heads, width in parts)
    widths = {width for _, _, width in parts}
    if min(widths) <= 0 or total != role.view.lines(role.axis):
        # Values need no heads, so a weight that holds only values is never headless.
        return replace(role, headless=any(letter != "v" for letter, _, _ in parts))
    runs, part_lines = [], []
    for letter, heads, width in parts:
        runs.append(Run(heads * width, width=1) if letter == "v" else Run(heads, width))
        if heads:
            part_lines.append(heads * width)
    return replace(
        role,
        head=widths.pop() if len(widths) == 1 else None,
        runs=merge_runs(runs * repeat),
        parts=tuple(part_lines) if len(parts) > 1 else (),
    )


def with_two_parts(role: Role, *, interleaved: bool = False) -> Role:
    """Mark a weight as two of equal size fused together, unless it has an odd number of lines."""
    half, odd = divmod(role.view.lines(role.axis), 2)
    if odd:
        return role
    return replace(role, parts=(1, 1) if interleaved else (half, half))


def merge_runs(runs: Sequence[Run]) -> tuple[Run, ...]:
    """Join neighbouring runs of equal width and drop empty ones, so equal blocks compare equal."""
    merged: list[Run] = []
    for run in runs:
        if merged and merged[-1].width == run.width:
            merged[-1] = Run(merged[-1].number + run.number, run.width)
        elif run.number:
            merged.append(run)
    return tuple(merged)
