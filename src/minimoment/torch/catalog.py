"""The names and roles of a model's parameters, found by the tensors that an optimizer is given."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.core.roles import by_shape
from minimoment.step.parameters import ModelParameter
from minimoment.torch import engines
from minimoment.torch.engines.base import Flattened
from minimoment.torch.roles import Slot, clean_name, read_roles, role_by_name


@dataclass(eq=False)
class TorchParameter(ModelParameter):
    """`order` is its place in the unwrapped model's `parameters()`."""

    order: int = 0
    flattened: Flattened | None = None
    #: Its first module, and its name there.
    place: tuple[weakref.ref[nn.Module], str] | None = None


#: The parameters that each tensor stands for, by its id. That is one, unless it is flattened.
Catalog = dict[int, list[TorchParameter]]


def read_catalog(model: nn.Module) -> Catalog:
    flattened: dict[nn.Module, list[Flattened]] = {}
    for use in (use for engine in engines.ENGINES for use in engine.flattened(model)):
        flattened.setdefault(use.module, []).append(use)
    uses: list[tuple[str, Slot, Tensor, Flattened | None]] = []
    for prefix, module in model.named_modules(remove_duplicate=False):
        own: list[Any] = [(f.attribute, f.shape, f.tensor, f) for f in flattened.get(module, ())]
        for attribute, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            if not engines.is_flattened(tensor) and not nn.parameter.is_lazy(tensor):
                own.append((attribute, engines.whole_shape(tensor), tensor, None))
        for attribute, shape, tensor, flat in own:
            name = clean_name(f"{prefix}.{attribute}" if prefix else attribute)
            uses.append((name, Slot(module, attribute, shape), tensor, flat))

    found: dict[tuple[int, int], TorchParameter] = {}
    roles = read_roles(model, [slot for _, slot, _, _ in uses])
    for (name, slot, tensor, flat), role in zip(uses, roles, strict=True):
        first = TorchParameter(tensor, role, tensor.requires_grad, order=len(found), flattened=flat)
        first.place = weakref.ref(slot.module), slot.attribute
        found.setdefault((id(tensor), flat.position if flat else 0), first).names.append(name)
    catalog = Catalog()
    for each in found.values():
        catalog.setdefault(id(each.tensor), []).append(each)
    return catalog


class KeptCatalog:
    """A catalog for the groups that are added later, each of which would read the model again.

    It holds none of the tensors, because an engine may replace them in order to free them.
    """

    def __init__(self, catalog: Catalog) -> None:
        single = ((key, each[0]) for key, each in catalog.items() if not each[0].flattened)
        self._found = {key: replace(each, tensor=None) for key, each in single}

    def of(self, tensors: Sequence[Tensor]) -> Catalog | None:
        """That of these tensors alone, or None unless all are where they were."""
        catalog = Catalog()
        for tensor in tensors:
            known = self._found.get(id(tensor))
            if not (known and known.place and known.role.shape == engines.whole_shape(tensor)):
                return None
            module, attribute = known.place
            if getattr(module(), attribute, None) is not tensor:
                return None
            catalog[id(tensor)] = [replace(known, tensor=tensor, trained=tensor.requires_grad)]
        return catalog


def unlisted(name: str | None, tensor: Tensor) -> TorchParameter:
    """A parameter that is in no known model."""
    if nn.parameter.is_lazy(tensor):
        raise InputError(f"{name or 'A parameter'} is lazy. Run one forward pass first.")
    shape = engines.whole_shape(tensor)
    if name is None:
        return TorchParameter(tensor, by_shape(shape), tensor.requires_grad)
    return TorchParameter(
        tensor, role_by_name(name, shape), tensor.requires_grad, [clean_name(name)]
    )


def decay_groups(model: nn.Module) -> list[dict[str, Any]]:
    """A model's trainable parameters: those that decay, then its biases and norms."""
    decayed, exempt, catalog = list[Tensor](), list[Tensor](), read_catalog(model)
    for tensor in model.parameters():
        if tensor.requires_grad:
            # A flat parameter decays, and the registry exempts the biases and norms inside it.
            found = catalog.get(id(tensor), [])
            (exempt if len(found) == 1 and not found[0].role.decays else decayed).append(tensor)
    if not decayed and not exempt:
        raise InputError("No parameter of the model requires gradients. Unfreeze some first.")
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]
