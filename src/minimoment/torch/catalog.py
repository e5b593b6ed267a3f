"""The names and roles of a model's parameters, found by the tensors that an optimizer is given."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from minimoment.core.roles import Role
from minimoment.torch.engines import deepspeed, fsdp1
from minimoment.torch.roles import Slot, clean_name, read_roles


@dataclass
class Listing:
    """One parameter. A tied one has several names, and the role of its first use.

    Attributes:
        order: Its place in the unwrapped model's `parameters()`.
        flattened: Where FSDP1 keeps it, if it does.
    """

    tensor: Tensor
    role: Role
    order: int
    flattened: fsdp1.Flattened | None = None
    names: list[str] = field(default_factory=list)


def read_catalog(model: nn.Module) -> dict[int, list[Listing]]:
    """The parameters that each tensor stands for, by the tensor's id.

    That is one each, but for FSDP1's flat parameters.
    """
    flattened: dict[nn.Module, list[fsdp1.Flattened]] = {}
    for use in fsdp1.flattened(model):
        flattened.setdefault(use.module, []).append(use)
    uses: list[tuple[str, Slot, Tensor, fsdp1.Flattened | None]] = []
    for prefix, module in model.named_modules(remove_duplicate=False):
        found: list[Any] = [(f.attribute, f.shape, f.tensor, f) for f in flattened.get(module, ())]
        for attribute, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            if not fsdp1.is_flattened(tensor) and not nn.parameter.is_lazy(tensor):
                found.append((attribute, deepspeed.whole_shape(tensor), tensor, None))
        for attribute, shape, tensor, flat in found:
            name = clean_name(f"{prefix}.{attribute}" if prefix else attribute)
            uses.append((name, Slot(module, attribute, shape), tensor, flat))

    listings: dict[tuple[int, int], Listing] = {}
    roles = read_roles(model, [slot for _, slot, _, _ in uses])
    for (name, _, tensor, flat), role in zip(uses, roles, strict=True):
        key = id(tensor), flat.position if flat else 0
        listings.setdefault(key, Listing(tensor, role, len(listings), flat)).names.append(name)
    catalog: dict[int, list[Listing]] = {}
    for listing in listings.values():
        catalog.setdefault(id(listing.tensor), []).append(listing)
    return catalog
