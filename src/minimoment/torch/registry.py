"""The record of the tensors that an optimizer was given, and of the parameters in each.

These classes are pickled with the optimizer, so their names and attributes must stay.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.step.parameters import Layout, ParameterInfo, ParameterTable
from minimoment.torch import engines
from minimoment.torch.catalog import (
    Catalog,
    CatalogCache,
    TorchParameter,
    parameter_without_model,
    read_catalog,
)
from minimoment.torch.engines.base import Originals

Group = dict[str, Any]


@dataclass(eq=False)
class TensorRecord:
    """A tensor that was put in a group.

    Only its `id` is kept. A strong reference would stop Accelerate from freeing the tensors that
    FSDP2 replaces, and `torch.utils.swap_tensors` refuses a tensor with a weak one:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/__init__.py#L44

    Attributes:
        parameters: One, unless the tensor is a flat parameter of FSDP1.
        layout: The layout of such a flat parameter, which is known from the start.
    """

    identity: int
    parameters: tuple[ParameterInfo, ...]
    layout: Layout | None = None


@dataclass(eq=False)
class GroupRecord:
    """A parameter group, with a `TensorRecord` for each of its tensors.

    `tensors` is the list that was `group["params"]`. It is still here after an engine has put a
    list of its own partitions in that place.
    """

    group: Group
    tensors: list[Tensor]
    members: list[TensorRecord]

    def originals(self) -> Originals:
        pairs = zip(self.tensors, self.members, strict=False)
        return [(tensor, member.parameters[0]) for tensor, member in pairs]


class Registry(ParameterTable):
    """An optimizer's parameters and groups.

    Attributes:
        named: Whether any parameter has a name from the user, and not one made from its ordinal.
        model_order: For each of `model.parameters()`, its ordinal, or None if it is not in here.
    """

    _kept = CatalogCache({})

    def __init__(
        self,
        algorithm: str,
        model: nn.Module | None,
        overrides: Mapping[str, str] | None,
        factor_embeddings: bool,
    ) -> None:
        super().__init__(algorithm, overrides, factor_embeddings)
        self.groups: list[GroupRecord] = []
        self.named, self.model_order = False, list[int | None]()
        self._model = None if model is None else weakref.ref(model)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_kept"} | {
            "_model": None
        }

    @property
    def flattened(self) -> bool:
        return any(member.layout for record in self.groups for member in record.members)

    def in_model_order(self) -> list[ParameterInfo]:
        ordinals = [*self.model_order, *range(len(self.parameters))]
        return [self.parameters[each] for each in dict.fromkeys(ordinals) if each is not None]

    def add(
        self, tensors: Sequence[tuple[str | None, Tensor]], *, whole_model: bool = False
    ) -> list[TensorRecord]:
        """Add (name or None, tensor) pairs. A refusal adds none.

        `whole_model` says that the optimizer was given a module, and so decides itself which
        parameters decay.
        """
        given = [tensor for _, tensor in tensors]
        # Reading the whole model again for each new group would take quadratic time.
        kept = self._kept.lookup(given)
        catalog = self._catalog(given) if kept is None else kept
        by_tensor = {
            id(t): catalog.get(id(t)) or [parameter_without_model(name, t)] for name, t in tensors
        }
        found = [parameter for each in by_tensor.values() for parameter in each]
        if whole_model or any(len(each) > 1 for each in by_tensor.values()):
            found.sort(key=lambda parameter: parameter.order)
        infos = dict(zip(found, self.append(found), strict=True))
        for each, info in infos.items():
            # In a flat parameter, a bias or norm cannot be put into a group without decay.
            shares_a_tensor = len(by_tensor[id(each.tensor)]) > 1
            info.decays = each.role.decays or not (whole_model and shares_a_tensor)
        self.named = self.named or any(each.names for each in found)
        if kept is None:
            self._remember_model(catalog, infos)
        else:
            for each, info in infos.items():
                self.model_order[each.order] = info.ordinal
        records = {key: _record(key, each, infos) for key, each in by_tensor.items()}
        return [records[id(tensor)] for _, tensor in tensors]

    def _remember_model(
        self, catalog: Catalog, new_infos: Mapping[TorchParameter, ParameterInfo]
    ) -> None:
        """Set `model_order` from a catalog that was just read, and keep that for later groups."""
        in_model = sorted(chain.from_iterable(catalog.values()), key=lambda each: each.order)
        if in_model:
            known = {info.name: info for info in self.parameters}
            infos = [new_infos.get(each) or known.get(each.names[0]) for each in in_model]
            self.model_order = [info.ordinal if info else None for info in infos]
            has_flat_parameters = len(catalog) < len(in_model)
            self._kept = CatalogCache({} if has_flat_parameters else catalog)

    def _catalog(self, tensors: Sequence[Tensor]) -> Catalog:
        """The model's parameters. For a flat parameter, FSDP1's wrapper is searched for."""
        model = self._model() if self._model else None
        catalog = {} if model is None else read_catalog(model)
        for engine in engines.ENGINES:
            missing = {id(t) for t in tensors if engine.is_flattened(t)} - catalog.keys()
            for other in map(read_catalog, engine.wrapped_models() if missing else ()):
                catalog |= other if missing & other.keys() else {}
            if missing - catalog.keys():
                raise InputError("FSDP has flattened these parameters. Pass its module as model=.")
        return catalog


def _record(
    identity: int, found: Sequence[TorchParameter], infos: Mapping[TorchParameter, ParameterInfo]
) -> TensorRecord:
    positions = [(infos[each], each.flattened.position) for each in found if each.flattened]
    layout = found[0].flattened.locate(positions) if found[0].flattened else None
    return TensorRecord(identity, tuple(infos[each] for each in found), layout)
