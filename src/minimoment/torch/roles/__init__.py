"""Reading each parameter's role from a PyTorch model."""

from collections.abc import Sequence

from minimoment.core.names import role_by_path
from minimoment.core.roles import Role
from minimoment.torch.roles.reader import Slot, read_roles
from minimoment.torch.roles.tree import clean_name, layer_names

__all__ = ["Slot", "clean_name", "read_roles", "role_by_name"]


def role_by_name(name: str, shape: Sequence[int]) -> Role:
    """The last resort, where there is no model: queries and keys come out headless."""
    return role_by_path(layer_names(name), shape)
