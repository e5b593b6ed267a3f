"""Find the blocks of a saved shared v, of which a checkpoint has only a checksum.

Nearly all follow from the tensor's shape and the length of v. The model's config is read for the
rest. Whatever their source, blocks are used only if their checksum is the saved one.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, combinations_with_replacement
from math import isqrt, prod
from pathlib import Path

from minimoment.core.blocks import Blocks, blocks_for
from minimoment.core.errors import InputError
from minimoment.core.roles import Role, Run, View, by_shape, merge_runs
from minimoment.step.parameters import ParameterInfo
from minimoment.step.state import State
from minimoment.torch.checkpoints import LOW_BITS


class Geometry:
    """The parameters of one checkpoint folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._found: dict[tuple[tuple[int, ...], int], Blocks | None] = {}

    def info(self, name: str, shape: tuple[int, ...], record: State) -> ParameterInfo:
        """The parameter that a saved record was kept for."""
        role, checksum = by_shape(shape), record.get("blocks", 0) & LOW_BITS
        if not checksum or "shared_sq" not in record:
            return ParameterInfo(name, role, blocks_for("adamw", role), 0)
        if (shape, checksum) not in self._found:
            each = chain(from_shape(shape, record["shared_sq"].numel()), self._from_config(shape))
            self._found[shape, checksum] = next(
                (b for b in each if b.fingerprint == checksum), None
            )
        blocks = self._found[shape, checksum]
        if blocks is None:
            raise InputError(
                f"The blocks over which {name} {shape} shares its v follow neither from its shape "
                f"nor from a config.json in {self._folder}. Load the checkpoint with the model and "
                "optimizer that saved it, and use optimizer.export_state_dict()."
            )
        return ParameterInfo(name, role, blocks, 0)

    def _from_config(self, shape: tuple[int, ...]) -> Iterator[Blocks]:
        for role in (role for role in self._roles if role.shape == shape):
            yield from (blocks_for("mini", role), blocks_for("factored", role))

    @cached_property
    def _roles(self) -> set[Role]:
        if not (self._folder / "config.json").is_file():
            return set()
        from minimoment.tools.hf.models import build_on_meta, load_config
        from minimoment.torch.roles.partition import named_roles

        return set(named_roles(build_on_meta(load_config(self._folder))).values())


def from_shape(shape: tuple[int, ...], shared: int) -> Iterator[Blocks]:
    """The likely ways in which a tensor of this shape has `shared` values of v."""
    cuts = combinations_with_replacement(range(len(shape) + 1), 2)
    views = [View(prod(shape[:i]), prod(shape[i:j]), prod(shape[j:])) for i, j in cuts]
    if len(shape) > 2:  # the groups of a transposed convolution
        views += [View(n, shape[0] // n, prod(shape[1:])) for n in _divisors(shape[0])]
    for view in (view for view in views if view.stacks and shared % view.stacks == 0):
        each = shared // view.stacks
        if each == view.rows + view.columns:
            yield Blocks("factored", view, (), "row and column")
        for runs in _runs(view.rows, each):
            yield Blocks("rows", view, runs, "block")
        for runs in _runs(view.columns, each):
            yield Blocks("columns", view, runs, "block")


def _runs(lines: int, blocks: int) -> Iterator[tuple[Run, ...]]:
    """Blocks of one width or, as in a fused QKV, a repeated pattern of heads and single lines."""
    if not 0 < blocks <= lines:
        return
    if lines % blocks == 0:
        yield (Run(blocks, lines // blocks),)
    for repeat in (n for n in _divisors(blocks) if lines % n == 0):
        spare = (lines - blocks) // repeat
        for heads in (n for n in _divisors(spare) if n < blocks // repeat):
            pattern = [Run(heads, spare // heads + 1), Run(blocks // repeat - heads, 1)]
            yield from (merge_runs(pattern * repeat), merge_runs(pattern[::-1] * repeat))


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
