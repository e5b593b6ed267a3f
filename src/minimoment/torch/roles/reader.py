"""Roles from module types and attributes."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from minimoment.core import names
from minimoment.core.attention import with_heads
from minimoment.core.roles import Role, matrix
from minimoment.torch.roles.tree import class_names, read_paths


class Slot(NamedTuple):
    """Where a model holds a parameter, and the shape of the whole tensor."""

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]


def read_roles(model: nn.Module, slots: Sequence[Slot]) -> list[Role]:
    """The role of each slot."""
    paths = read_paths(model)
    roles = []
    for module, attribute, shape in slots:
        path = paths[id(module)]
        role = names.role_by_path([*(step.name for step in path[1:]), attribute], shape)
        if len(shape) == 2 and "Conv1D" in class_names(module):
            role = matrix(role.kind, shape, "columns")
        letters = names.projection(path[-1].name)
        if letters and len(shape) == 2:
            role = with_heads(matrix("", shape, role.axis), letters, path[-2].module)
        roles.append(role)
    return roles
