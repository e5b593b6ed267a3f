"""Blocks: the sets of elements that share one second moment v.

`blocks_for` turns an optimizer and a parameter's role into `Blocks`. For a query of 64 x 32 with 4
heads, AdamW keeps a v for each element, AdamMini one for each head, and AdamFactored one for each
row and one for each column:

>>> from minimoment.core.roles import attention, matrix
>>> query = attention(matrix("query", shape=(64, 32)), [("q", 4)], head=16)
>>> [blocks_for(algorithm, query).count for algorithm in ("adamw", "mini", "factored")]
[2048, 4, 96]

Blocks always describe the whole tensor, however it is sharded. `step/parameters.py` chooses them
when a parameter is added to an optimizer.
"""

import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.core.errors import InputError, check_choice, some_of
from minimoment.core.roles import Role, Run, View

Sharing = Literal["element", "rows", "columns", "factored"]
#: The values that the `blocks=` argument takes.
OVERRIDES = ("element", "neuron", "head", "tensor")


@dataclass(frozen=True)
class Blocks:
    """Which elements of one whole tensor share a v.

    Attributes:
        rule: How v is shared. The kernels call this `sharing`, to tell it from an update rule.
            With "element", nothing is shared, and v is stored and sharded like the momentum.
            The other rules keep a *shared v*: an fp32 vector that every rank holds whole. With
            "rows" or "columns", it has one value for each block of rows or of columns. With
            "factored", it has one for each row and then one for each column.
        view: The tensor as a stack of matrices. Each matrix has its own part of the shared v.
        runs: The blocks of one matrix, for "rows" and "columns".
        label: What `describe()` prints for the rule, such as "head" or "neuron". A bias is labelled
            "element" although its rule is "columns": its v is a shared one, with blocks of one.
    """

    rule: Sharing
    view: View
    runs: tuple[Run, ...]
    label: str

    @cached_property
    def per_matrix(self) -> int:
        """The number of values in the shared v for each matrix of the stack."""
        if self.rule == "factored":
            return self.view.rows + self.view.columns
        return sum(run.number for run in self.runs)

    @property
    def shared(self) -> int:
        """The length of the shared v, which is 0 if nothing is shared."""
        return self.view.stacks * self.per_matrix

    @property
    def count(self) -> int:
        """The number of second moments, shared or not."""
        stacks, rows, columns = self.view
        return stacks * rows * columns if self.rule == "element" else self.shared

    @cached_property
    def fingerprint(self) -> int:
        """A checksum, saved with a shared v so that it is never loaded into other blocks."""
        if self.rule == "element":
            return 0
        numbers = [*self.view, *(n for run in self.runs for n in run)]
        return zlib.crc32(" ".join([self.rule, *map(str, numbers)]).encode())


def blocks_for(
    algorithm: str, role: Role, override: str | None = None, *, factor_embeddings: bool = True
) -> Blocks:
    """The blocks that an optimizer gives a parameter. `override` is its rule from `blocks=`."""
    view, second_moment = role.view, OPTIMIZERS[algorithm].second_moment
    if second_moment == "adamw" or role.numel == 0 or (role.is_table and not factor_embeddings):
        return Blocks("element", view, (), label="element")
    if role.is_vector:
        if override in ("element", "neuron") or (override is None and role.kind == "bias"):
            # One v for each element, but kept as a shared v: in fp32, and whole on every rank.
            return Blocks("columns", view, (Run(view.columns, 1),), label="element")
        return _one_block(role)
    if second_moment == "factored":
        return Blocks("factored", view, (), label="row and column")
    if override == "element":
        return Blocks("element", view, (), label="element")
    if override == "tensor":
        return _one_block(role)
    lines = view.lines(role.axis)
    if override == "head" and role.head:
        return Blocks(role.axis, view, (Run(lines // role.head, role.head),), label="head")
    if override is None and role.runs and any(run.width > 1 for run in role.runs):
        label = "head" if len(role.runs) == 1 else "head and neuron"
        return Blocks(role.axis, view, role.runs, label)
    label = "token" if role.is_table else "neuron"
    return Blocks(role.axis, view, (Run(lines // role.neuron, role.neuron),), label)


def _one_block(role: Role) -> Blocks:
    rows = role.view.stacks * role.view.rows
    return Blocks("rows", View(1, rows, role.view.columns), (Run(1, rows),), label="tensor")


def choose_blocks(
    algorithm: str,
    parameters: Sequence[tuple[Sequence[str], Role]],
    overrides: Mapping[str, str] | None = None,
    factor_embeddings: bool = True,
) -> list[Blocks]:
    """The blocks of several parameters, each given as (its names, its role).

    A tied parameter has several names. The first pattern of `overrides` that matches any of them
    wins. Queries and keys whose heads were not found are named in one warning.
    """
    for pattern, rule in (overrides or {}).items():
        check_choice(f"blocks[{pattern!r}]", rule, OVERRIDES)
    chosen, headless = [], []
    for names, role in parameters:
        override = override_for(names, overrides or {})
        if override == "head" and not role.head:
            raise InputError(
                f"blocks= asks for heads in {names[0]}, a {role.kind} tensor in which none were "
                "found. Narrow the pattern, or choose element, neuron or tensor."
            )
        if OPTIMIZERS[algorithm].second_moment == "mini" and role.headless and override is None:
            headless.append(names[0])
        chosen.append(blocks_for(algorithm, role, override, factor_embeddings=factor_embeddings))
    if headless:
        warnings.warn(
            f"No attention heads were found in {', '.join(headless)}: AdamMini keeps one v for "
            "each output neuron there. Pass the model and give its attention modules a "
            "`num_heads` or `head_dim` attribute, or choose a rule with blocks=.",
            stacklevel=2,
        )
    return chosen


def override_for(names: Sequence[str], overrides: Mapping[str, str]) -> str | None:
    """The rule of the first pattern that matches any of a parameter's names, or None."""
    for pattern, rule in overrides.items():
        if _matches_any(pattern, names):
            return rule
    return None


def check_patterns(overrides: Mapping[str, str], names: Iterable[str]) -> None:
    """Refuse a pattern that matches no parameter: it is a typo that would change nothing."""
    known = list(names)
    for pattern in overrides:
        if not _matches_any(pattern, known):
            raise InputError(
                f"The blocks= pattern {pattern!r} matches no parameter. Patterns match whole "
                f"names, which come from a model or from named parameters: {some_of(known)}."
            )


def _matches_any(pattern: str, names: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)
