"""Work out which elements of a parameter shared each saved value of v.

A checkpoint has only a checksum of a parameter's `Blocks`. This module tries candidates until one
has that checksum. Nearly all are found from the tensor's shape and the length of v. For the rest,
the model is built on the meta device from the folder's config.json.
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


class BlockSearch:
    """Finds the blocks of the parameters in one checkpoint folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: The blocks found so far, by (shape, checksum). A model repeats them in every layer.
        self._cache: dict[tuple[tuple[int, ...], int], Blocks] = {}

    def parameter_info(self, name: str, shape: tuple[int, ...], record: State) -> ParameterInfo:
        """Reconstruct as much of a parameter's info as is needed to decode its saved state."""
        role, checksum = by_shape(shape), record.get("blocks", 0) & LOW_BITS
        if not checksum or "shared_sq" not in record:
            return ParameterInfo(name, role, blocks_for("adamw", role), ordinal=0)
        if (shape, checksum) not in self._cache:
            v_count = record["shared_sq"].numel()
            self._cache[shape, checksum] = self._search(name, shape, v_count, checksum)
        return ParameterInfo(name, role, self._cache[shape, checksum], ordinal=0)

    def _search(self, name: str, shape: tuple[int, ...], v_count: int, checksum: int) -> Blocks:
        candidates = chain(candidates_from_shape(shape, v_count), self._from_config(shape))
        for blocks in candidates:
            if blocks.fingerprint == checksum:
                return blocks
        raise InputError(
            f"The blocks over which {name} {shape} shares its v follow neither from its shape "
            f"nor from a config.json in {self._folder}. Load the checkpoint with the model and "
            "optimizer that saved it, and use optimizer.export_state_dict()."
        )

    def _from_config(self, shape: tuple[int, ...]) -> Iterator[Blocks]:
        for role in self._model_roles:
            if role.shape == shape:
                yield blocks_for("mini", role)
                yield blocks_for("factored", role)

    @cached_property
    def _model_roles(self) -> set[Role]:
        if not (self._folder / "config.json").is_file():
            return set()
        from minimoment.tools.hf.models import build_on_meta, load_config
        from minimoment.torch.roles.preview import named_roles

        return set(named_roles(build_on_meta(load_config(self._folder))).values())


def candidates_from_shape(shape: tuple[int, ...], v_count: int) -> Iterator[Blocks]:
    """Yield the likely ways in which a tensor of this shape has `v_count` values of v."""
    for view in _views(shape):
        if not view.stacks or v_count % view.stacks:
            continue
        per_matrix = v_count // view.stacks
        if per_matrix == view.rows + view.columns:
            yield Blocks("factored", view, (), "row and column")
        for runs in _groupings(view.rows, per_matrix):
            yield Blocks("rows", view, runs, "block")
        for runs in _groupings(view.columns, per_matrix):
            yield Blocks("columns", view, runs, "block")


def _views(shape: tuple[int, ...]) -> Iterator[View]:
    """Yield each way to see a tensor as a stack of matrices."""
    for first_cut, second_cut in combinations_with_replacement(range(len(shape) + 1), 2):
        yield View(
            stacks=prod(shape[:first_cut]),
            rows=prod(shape[first_cut:second_cut]),
            columns=prod(shape[second_cut:]),
        )
    if len(shape) > 2:  # A transposed convolution may divide its first dimension into groups.
        for groups in _divisors(shape[0]):
            yield View(stacks=groups, rows=shape[0] // groups, columns=prod(shape[1:]))


def _groupings(line_count: int, block_count: int) -> Iterator[tuple[Run, ...]]:
    """Yield the likely ways to group this many rows, or columns, into this many blocks.

    Either all blocks are equally wide, or a pattern repeats, as in a fused QKV projection: some
    blocks as wide as an attention head, before or after some blocks of a single line.
    """
    if not 0 < block_count <= line_count:
        return
    if line_count % block_count == 0:
        yield (Run(block_count, line_count // block_count),)
    for repeats in _divisors(block_count):
        if line_count % repeats:
            continue
        pattern_blocks = block_count // repeats
        # Each block has one line. The heads share the pattern's other lines equally.
        extra_lines = (line_count - block_count) // repeats
        for heads in _divisors(extra_lines):
            if heads < pattern_blocks:
                head_blocks = Run(heads, extra_lines // heads + 1)
                single_lines = Run(pattern_blocks - heads, 1)
                yield merge_runs([head_blocks, single_lines] * repeats)
                yield merge_runs([single_lines, head_blocks] * repeats)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    large = [number // n for n in small]
    return sorted({*small, *large})
