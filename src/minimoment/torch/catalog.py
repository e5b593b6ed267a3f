"""Looks up the names and roles of the tensors that an optimizer is given.

An optimizer gets bare tensors. A *catalog* is read from the model, and maps each tensor's id to the
parameters that the tensor holds. `torch/registry.py` reads it when a group is added.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.core.roles import by_shape
from minimoment.step.parameters import ModelParameter
from minimoment.torch import engines
from minimoment.torch.engines.base import Flattened
from minimoment.torch.roles import Slot, clean_name, read_roles, role_by_name


@dataclass(eq=False)
class TorchParameter(ModelParameter):
    """A parameter of a torch model.

    Attributes:
        order: Its index in the unwrapped model's `parameters()`.
        flattened: Where it lies, if FSDP1 has moved it into a flat buffer.
        location: The first module that holds it, and its attribute name there.
    """

    order: int = 0
    flattened: Flattened | None = None
    location: tuple[weakref.ref[nn.Module], str] | None = None


#: The parameters that each tensor holds, by the tensor's id. Only a flat buffer holds several.
Catalog = dict[int, list[TorchParameter]]


class _Use(NamedTuple):
    """One name under which a model uses a parameter. A tied parameter has several."""

    name: str
    slot: Slot
    tensor: Tensor
    flattened: Flattened | None


def read_catalog(model: nn.Module) -> Catalog:
    """The catalog of all of a model's parameters, sharded or not."""
    uses = _uses(model)
    roles = read_roles(model, [use.slot for use in uses])
    parameters: dict[tuple[int, int], TorchParameter] = {}
    for use, role in zip(uses, roles, strict=True):
        key = id(use.tensor), (use.flattened.position if use.flattened else 0)
        if key not in parameters:
            parameters[key] = TorchParameter(
                use.tensor,
                role,
                trained=use.tensor.requires_grad,
                order=len(parameters),
                flattened=use.flattened,
                location=(weakref.ref(use.slot.module), use.slot.attribute),
            )
        parameters[key].names.append(use.name)
    catalog = Catalog()
    for parameter in parameters.values():
        catalog.setdefault(id(parameter.tensor), []).append(parameter)
    return catalog


def _uses(model: nn.Module) -> list[_Use]:
    flattened: dict[nn.Module, list[Flattened]] = {}
    for engine in engines.ENGINES:
        for flat in engine.flattened(model):
            flattened.setdefault(flat.module, []).append(flat)
    uses = []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for flat in flattened.get(module, ()):
            slot = Slot(module, flat.attribute, flat.shape)
            uses.append(_Use(clean_name(prefix + flat.attribute), slot, flat.tensor, flat))
        for attribute, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            if not engines.is_flattened(tensor) and not nn.parameter.is_lazy(tensor):
                slot = Slot(module, attribute, engines.whole_shape(tensor))
                uses.append(_Use(clean_name(prefix + attribute), slot, tensor, flattened=None))
    return uses


class CatalogCache:
    """A cached catalog, so that `add_param_group` need not read the whole model for each group.

    It holds none of the tensors, because an engine may replace them in order to free them.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._parameters = {
            key: replace(parameters[0], tensor=None)
            for key, parameters in catalog.items()
            if not parameters[0].flattened
        }

    def lookup(self, tensors: Sequence[Tensor]) -> Catalog | None:
        """The catalog of these tensors, or None if any is unknown, reshaped or has moved."""
        catalog = Catalog()
        for tensor in tensors:
            known = self._parameters.get(id(tensor))
            if not (known and known.location and known.role.shape == engines.whole_shape(tensor)):
                return None
            module, attribute = known.location
            if getattr(module(), attribute, None) is not tensor:
                return None
            catalog[id(tensor)] = [replace(known, tensor=tensor, trained=tensor.requires_grad)]
        return catalog


def parameter_without_model(name: str | None, tensor: Tensor) -> TorchParameter:
    """A parameter that is in no known model. Its role comes from its name and shape alone."""
    if nn.parameter.is_lazy(tensor):
        raise InputError(f"{name or 'A parameter'} is lazy. Run one forward pass first.")
    shape = engines.whole_shape(tensor)
    if name is None:
        return TorchParameter(tensor, by_shape(shape), tensor.requires_grad)
    return TorchParameter(
        tensor, role_by_name(name, shape), tensor.requires_grad, [clean_name(name)]
    )


def decay_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The groups for a whole model: the parameters that decay, and then its biases and norms."""
    catalog = read_catalog(model)
    decayed: list[Tensor] = []
    exempt: list[Tensor] = []
    for tensor in model.parameters():
        if not tensor.requires_grad:
            continue
        parameters = catalog.get(id(tensor), [])
        # A flat buffer decays, and the registry exempts the biases and norms inside it.
        if len(parameters) == 1 and not parameters[0].role.decays:
            exempt.append(tensor)
        else:
            decayed.append(tensor)
    if not decayed and not exempt:
        raise InputError("No parameter of the model requires gradients. Unfreeze some first.")
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]
