"""Which elements of a tensor share a second moment v."""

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
OVERRIDES = ("element", "neuron", "head", "tensor")


@dataclass(frozen=True)
class Blocks:
    """The sharing of v over one whole tensor.

    Attributes:
        rule: "element" keeps v beside the momentum, in its format and sharding. The others keep a
            shared v, in fp32 and whole on every rank: one value for each run of "rows" or of
            "columns", or, when "factored", one for each row and then one for each column.
        view: The tensor as a stack of matrices. Each matrix has its own part of the shared v.
        runs: The blocks of one matrix, for "rows" and "columns".
        label: The rule in the user's words.
    """

    rule: Sharing
    view: View
    runs: tuple[Run, ...]
    label: str

    @cached_property
    def per_matrix(self) -> int:
        """The values of the shared v for each matrix of the stack."""
        if self.rule == "factored":
            return self.view.rows + self.view.columns
        return sum(run.number for run in self.runs)

    @property
    def shared(self) -> int:
        """The length of the shared v."""
        return self.view.stacks * self.per_matrix

    @property
    def count(self) -> int:
        """The number of second moments, shared or not."""
        stacks, rows, columns = self.view
        return stacks * rows * columns if self.rule == "element" else self.shared

    @cached_property
    def fingerprint(self) -> int:
        """Saved beside a shared v, so that it is never read as that of other blocks."""
        if self.rule == "element":
            return 0
        numbers = [*self.view, *(n for run in self.runs for n in run)]
        return zlib.crc32(" ".join([self.rule, *map(str, numbers)]).encode())


def blocks_for(
    algorithm: str, role: Role, override: str | None = None, *, factor_embeddings: bool = True
) -> Blocks:
    """The blocks that an optimizer gives to a parameter."""
    view, kind = role.view, OPTIMIZERS[algorithm].second_moment
    if kind == "adamw" or role.numel == 0 or (role.is_table and not factor_embeddings):
        return Blocks("element", view, (), "element")
    if role.is_vector:
        if override in ("element", "neuron") or (override is None and role.kind == "bias"):
            return Blocks("columns", view, (Run(view.columns, 1),), "element")
        return _one_block(role)
    if kind == "factored":
        return Blocks("factored", view, (), "row and column")
    if override == "element":
        return Blocks("element", view, (), "element")
    if override == "tensor":
        return _one_block(role)
    lines = view.lines(role.axis)
    if override == "head" and role.head:
        return Blocks(role.axis, view, (Run(lines // role.head, role.head),), "head")
    if override is None and role.runs and any(run.width > 1 for run in role.runs):
        label = "head" if len(role.runs) == 1 else "head and neuron"
        return Blocks(role.axis, view, role.runs, label)
    label = "token" if role.is_table else "neuron"
    return Blocks(role.axis, view, (Run(lines // role.neuron, role.neuron),), label)


def _one_block(role: Role) -> Blocks:
    rows = role.view.stacks * role.view.rows
    return Blocks("rows", View(1, rows, role.view.columns), (Run(1, rows),), "tensor")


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
    return next((rule for pattern, rule in overrides.items() if _hit(pattern, names)), None)


def check_patterns(overrides: Mapping[str, str], names: Iterable[str]) -> None:
    """Refuse a pattern that matches no parameter: it is a typo that would change nothing."""
    known = list(names)
    for pattern in overrides:
        if not _hit(pattern, known):
            raise InputError(
                f"The blocks= pattern {pattern!r} matches no parameter. Patterns match whole "
                f"names, which come from a model or from named parameters: {some_of(known)}."
            )


def _hit(pattern: str, names: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)
