"""What a parameter is for, in terms that no framework owns.

A front end reads a model and gives each parameter a `Role`; `blocks` turns it into a rule for
sharing v.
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
        return self.rows if axis == "rows" else self.columns


class Run(NamedTuple):
    """`number` consecutive blocks, each `width` rows or columns wide."""

    number: int
    width: int


@dataclass(frozen=True)
class Role:
    """A parameter's purpose and geometry.

    Attributes:
        kind: What `describe()` prints, such as "query" or "embedding". Only "bias" and "norm"
            change any behaviour.
        shape: The whole tensor's shape, however it is sharded.
        view: The same elements as a stack of matrices. A vector is one row.
        axis: Whether output neurons are the view's rows or its columns.
        neuron: The lines in one neuron: 1, but for transposed convolutions.
        head: The lines in one attention head, where the neurons form heads.
        runs: The default blocks of each matrix, where they are not simply its neurons.
        headless: This is a query or key whose heads could not be found.
        parts: The lines of each weight that is fused into this one, such as a query's, a key's and
            a value's. Where they are interleaved, the list repeats until the lines are used up.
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
        """Biases, norms, and anything else of fewer than two dimensions."""
        return self.kind in ("bias", "norm", "vector")

    @property
    def is_table(self) -> bool:
        """Whether it has a row for each token or position."""
        return self.kind in ("embedding", "output head")

    @property
    def decays(self) -> bool:
        """Whether an optimizer that was given a whole model decays this parameter."""
        return self.kind not in ("bias", "norm")


def vector(kind: Literal["bias", "norm", "vector"], shape: Sequence[int]) -> Role:
    """A bias, a norm or another vector, of any shape."""
    return Role(kind, tuple(shape), View(1, 1, prod(shape)), "columns")


def matrix(kind: str, shape: Sequence[int], axis: Axis = "rows", *, stacked: bool = False) -> Role:
    """A weight of shape `[out, ...]` (axis "rows") or `[..., out]` (axis "columns").

    With `stacked`, the first dimension counts separate matrices, as in a mixture of experts.
    """
    stacks, each = (shape[0], shape[1:]) if stacked else (1, shape)
    cut = 1 if axis == "rows" else len(each) - 1
    return Role(kind, tuple(shape), View(stacks, prod(each[:cut]), prod(each[cut:])), axis)


def table(shape: Sequence[int]) -> Role:
    """An embedding: a row for each token or position, whatever dimensions come before the last."""
    return Role("embedding", tuple(shape), View(1, prod(shape[:-1]), shape[-1]))


def transposed_convolution(shape: Sequence[int], groups: int) -> Role:
    """A weight of shape `[in, out / groups, *kernel]`: each group is a matrix of its own."""
    view = View(groups, shape[0] // groups, prod(shape[1:]))
    return Role("convolution", tuple(shape), view, "columns", neuron=prod(shape[2:]))


def by_shape(shape: Sequence[int]) -> Role:
    """The role of a tensor of which nothing is known but its shape."""
    return vector("vector", shape) if len(shape) < 2 else matrix("matrix", shape)


def is_flat(shape: Sequence[int]) -> bool:
    """Whether this is a vector, perhaps with dimensions of one added for broadcasting."""
    return sum(size != 1 for size in shape) < 2


def attention(role: Role, parts: Sequence[tuple[str, int]], head: int, repeat: int = 1) -> Role:
    """Divide a projection's neurons into heads of `head` lines.

    `parts` lists ("q" | "k" | "v", number of heads) in the order of the neurons, and the list
    occurs `repeat` times: `[("q", 1), ("k", 1), ("v", 1)]` once for each head is an interleaved
    QKV. Queries and keys get a block for each head, and values one for each neuron. If the parts
    do not add up to the tensor, it is marked as headless.
    """
    return divide(role, [(part, heads, head) for part, heads in parts], repeat)


def divide(role: Role, parts: Sequence[tuple[str, int, int]], repeat: int = 1) -> Role:
    """As `attention`, where heads differ in width: each part is (letter, heads, lines in each)."""
    total = repeat * sum(heads * width for _, heads, width in parts)
    widths = {width for _, _, width in parts}
    if min(widths) <= 0 or total != role.view.lines(role.axis):
        return replace(role, headless=any(part != "v" for part, _, _ in parts))
    runs = [Run(n * width, 1) if part == "v" else Run(n, width) for part, n, width in parts]
    head = widths.pop() if len(widths) == 1 else None
    fused = tuple(n * width for _, n, width in parts if n) if len(parts) > 1 else ()
    return replace(role, head=head, runs=merge_runs(runs * repeat), parts=fused)


def halves(role: Role, *, interleaved: bool = False) -> Role:
    """The role of a weight that fuses two of one size, if its lines allow that."""
    half, odd = divmod(role.view.lines(role.axis), 2)
    return role if odd else replace(role, parts=(1, 1) if interleaved else (half, half))


def merge_runs(runs: Sequence[Run]) -> tuple[Run, ...]:
    """The one spelling of a list of runs: neighbours of equal width are joined."""
    merged: list[Run] = []
    for run in runs:
        if merged and merged[-1].width == run.width:
            merged[-1] = Run(merged[-1].number + run.number, run.width)
        elif run.number:
            merged.append(run)
    return tuple(merged)
