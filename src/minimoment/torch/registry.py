"""The tensors that an optimizer was given, and the parameters that they stand for."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.step.parameters import Layout, ParameterInfo, ParameterTable
from minimoment.torch import engines
from minimoment.torch.catalog import Catalog, KeptCatalog, TorchParameter, read_catalog, unlisted
from minimoment.torch.engines.base import Originals

Group = dict[str, Any]


@dataclass(eq=False)
class TensorRecord:
    """A tensor that was put in a group.

    It is known by its id alone: Accelerate frees the tensors that FSDP2 replaces, and
    `torch.utils.swap_tensors` refuses one with a weak reference.

    Attributes:
        parameters: One, unless the tensor is flattened.
        layout: That of a flattened tensor, which is known from the start.
    """

    identity: int
    parameters: tuple[ParameterInfo, ...]
    layout: Layout | None = None


@dataclass(eq=False)
class GroupRecord:
    """A group's members. `tensors` is its own list, which outlives an engine's swap of it."""

    group: Group
    tensors: list[Tensor]
    members: list[TensorRecord]

    def originals(self) -> Originals:
        pairs = zip(self.tensors, self.members, strict=False)
        return [(tensor, member.parameters[0]) for tensor, member in pairs]


class Registry(ParameterTable):
    """An optimizer's parameters and groups.

    Attributes:
        named: Whether any name is the user's own, and not one that was made up from an ordinal.
        model_order: The ordinal at each place of the model's `parameters()`, if it is trained.
    """

    _kept = KeptCatalog({})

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
        """Take in (name or None, tensor) pairs. Nothing changes if one is refused."""
        given = [tensor for _, tensor in tensors]
        kept = self._kept.of(given)
        catalog = self._catalog(given) if kept is None else kept
        by_tensor = {id(t): catalog.get(id(t)) or [unlisted(name, t)] for name, t in tensors}
        found = [parameter for each in by_tensor.values() for parameter in each]
        if whole_model or any(len(each) > 1 for each in by_tensor.values()):
            found.sort(key=lambda parameter: parameter.order)
        infos = dict(zip(found, self.append(found), strict=True))
        for each, info in infos.items():
            shares_a_tensor = len(by_tensor[id(each.tensor)]) > 1
            info.decays = each.role.decays or not (whole_model and shares_a_tensor)
        self.named = self.named or any(each.names for each in found)
        if kept is not None:
            for each, info in infos.items():
                self.model_order[each.order] = info.ordinal
        elif listed := sorted(
            (x for each in catalog.values() for x in each), key=lambda x: x.order
        ):
            known = {info.name: info for info in self.parameters}
            in_order = [infos.get(x) or known.get(x.names[0]) for x in listed]
            self.model_order = [info.ordinal if info else None for info in in_order]
            self._kept = KeptCatalog({} if len(catalog) < len(listed) else catalog)
        records = {key: _record(key, each, infos) for key, each in by_tensor.items()}
        return [records[id(tensor)] for _, tensor in tensors]

    def _catalog(self, tensors: Sequence[Tensor]) -> Catalog:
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
