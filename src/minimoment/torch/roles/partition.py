"""A model's blocks and state, worked out with no optimizer and no memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from torch import nn

from minimoment.core.dtypes import ITEM_BYTES
from minimoment.core.roles import Role
from minimoment.kernels.formats import Format
from minimoment.step.description import Description, ParameterDescription, describe_parameter
from minimoment.step.parameters import parameter_infos
from minimoment.step.recipes import Recipe
from minimoment.torch.roles.reader import Slot, read_roles


@dataclass(frozen=True)
class Partition:
    """What an optimizer would keep if it trained all of a model.

    Attributes:
        rows: What the optimizer's `describe()` would return.
        form: The storage of every tensor.
        headless: The queries and keys whose heads were not found.
    """

    rows: Description
    form: Format
    headless: tuple[str, ...]

    @property
    def parameters(self) -> int:
        return sum(prod(row.shape) for row in self.rows)

    @property
    def blocks(self) -> int:
        return sum(row.blocks for row in self.rows)

    @property
    def adamw_state_bytes(self) -> int:
        """AdamW's two fp32 moments and, beside 16-bit weights, their fp32 master copy."""
        return self.parameters * (8 if ITEM_BYTES[self.form.weight] == 4 else 12)


def named_roles(model: nn.Module) -> dict[str, Role]:
    """The role of each of `named_parameters()`, in a model that no engine has sharded."""
    slots: list[Slot] = []
    first: dict[int, tuple[str, int]] = {}
    for prefix, module in model.named_modules():
        for attribute, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            first.setdefault(id(tensor), (f"{prefix}.{attribute}".lstrip("."), len(slots)))
            slots.append(Slot(module, attribute, tuple(tensor.shape)))
    roles = read_roles(model, slots)
    return {name: roles[at] for name, at in first.values()}


def partition(model: nn.Module, recipe: Recipe, dtype: str) -> Partition:
    """The blocks and state of a recipe on a model with weights of one dtype."""
    form = recipe.format_of(dtype)
    roles = named_roles(model)
    trained = {name: roles[name] for name, p in model.named_parameters() if p.is_floating_point()}
    # The caller reports headless tensors in its own way.
    quiet = [([name], replace(role, headless=False)) for name, role in trained.items()]
    infos = parameter_infos(recipe.algorithm, quiet, {}, factor_embeddings=recipe.factor_embeddings)
    rows = Description(describe_parameter(info, form.for_shape(info.role.shape)) for info in infos)
    mini = recipe.algorithm == "mini"
    return Partition(rows, form, tuple(n for n, role in trained.items() if mini and role.headless))


def fold(rows: Sequence[ParameterDescription]) -> list[tuple[ParameterDescription, int]]:
    """Rows that differ only in the numbers in their names, as one row and how many it stands for.

    The name has `*` where those numbers differ.
    """
    groups: dict[ParameterDescription, list[list[str]]] = {}
    for row in rows:
        parts = row.name.split(".")
        pattern = ".".join("*" if part.isdigit() else part for part in parts)
        groups.setdefault(replace(row, name=pattern), []).append(parts)
    folded = []
    for row, members in groups.items():
        columns = zip(*members, strict=True)
        name = ".".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
        folded.append((replace(row, name=name), len(members)))
    return folded
