"""Reads each parameter's role from a PyTorch model. `core/roles.py` says what a role is.

tree.py        the model's modules without wrappers such as DDP, PEFT and torch.compile
reader.py      the roles of torch's layers, as a subclass of `core.role_reader.RoleReader`
preview.py     a model's roles, blocks and state without an optimizer, for the tools
"""

from collections.abc import Sequence

from minimoment.core.names import role_by_path
from minimoment.core.roles import Role
from minimoment.torch.roles.reader import Slot, read_roles
from minimoment.torch.roles.tree import clean_name, layer_names

__all__ = ["Slot", "clean_name", "read_roles", "role_by_name"]


def role_by_name(name: str, shape: Sequence[int]) -> Role:
    """The role of a parameter that came without its model. Queries and keys are `headless`."""
    return role_by_path(layer_names(name), shape)
