"""Works out a model's roles, blocks and state without an optimizer, and allocates nothing.

`minimoment blocks` prints the result. Other tools use `named_roles`.
"""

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
class StatePreview:
    """What an optimizer would keep if it trained all of a model.

    Attributes:
        rows: What the optimizer's `describe()` would return.
        form: The formats of the weights and the state.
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
    first_uses: dict[int, tuple[str, int]] = {}  # a tensor's first name and its index in `slots`
    for prefix, module in model.named_modules():
        for attribute, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            first_uses.setdefault(id(tensor), (f"{prefix}.{attribute}".lstrip("."), len(slots)))
            slots.append(Slot(module, attribute, tuple(tensor.shape)))
    roles = read_roles(model, slots)
    return {name: roles[index] for name, index in first_uses.values()}


def preview_state(model: nn.Module, recipe: Recipe, dtype: str) -> StatePreview:
    """The blocks and state of a recipe on a model with weights of one dtype."""
    form = recipe.format_of(dtype)
    roles = named_roles(model)
    trained = {name: roles[name] for name, p in model.named_parameters() if p.is_floating_point()}
    # Clear `headless`, so that `parameter_infos` does not warn. The caller reports those tensors.
    parameters = [([name], replace(role, headless=False)) for name, role in trained.items()]
    infos = parameter_infos(
        recipe.algorithm, parameters, {}, factor_embeddings=recipe.factor_embeddings
    )
    rows = Description(describe_parameter(info, form.for_shape(info.role.shape)) for info in infos)
    needs_heads = recipe.algorithm == "mini"
    headless = tuple(name for name, role in trained.items() if needs_heads and role.headless)
    return StatePreview(rows, form, headless)


def merge_repeated_rows(
    rows: Sequence[ParameterDescription],
) -> list[tuple[ParameterDescription, int]]:
    """Merge the rows that differ only in the numbers in their names, and count each set.

    A merged row's name has `*` where the numbers differ, as in `layers.*.mlp.up_proj.weight`.
    """
    groups: dict[ParameterDescription, list[list[str]]] = {}
    for row in rows:
        parts = row.name.split(".")
        pattern = ".".join("*" if part.isdigit() else part for part in parts)
        groups.setdefault(replace(row, name=pattern), []).append(parts)
    folded = []
    for row, members in groups.items():
        segments = []
        for variants in zip(*members, strict=True):  # one segment, in all the names
            segments.append(variants[0] if len(set(variants)) == 1 else "*")
        name = ".".join(segments)
        folded.append((replace(row, name=name), len(members)))
    return folded
