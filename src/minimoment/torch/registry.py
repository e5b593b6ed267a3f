"""The parameters that an optimizer was given, and their blocks."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from minimoment.core.blocks import Algorithm, check_patterns, choose_blocks
from minimoment.core.errors import InputError, some_of
from minimoment.core.formats import WEIGHT_DTYPES
from minimoment.core.roles import by_shape
from minimoment.core.tracked import Tracked
from minimoment.torch.arrays import dtype_name
from minimoment.torch.catalog import Listing, read_catalog
from minimoment.torch.engines import deepspeed, fsdp1
from minimoment.torch.engines.holding import Holding
from minimoment.torch.roles import clean_name, role_by_name

Group = dict[str, Any]


@dataclass(eq=False)
class Member:
    """A tensor that was put in a group.

    It is known by its id alone: Accelerate frees the tensors that FSDP2 replaces, and
    `torch.utils.swap_tensors` refuses one with a weak reference.

    Attributes:
        tracked: One parameter, or those of an FSDP1 flat parameter.
        holding: FSDP1's layout, which is known from the start.
    """

    identity: int
    tracked: tuple[Tracked, ...]
    holding: Holding | None = None


@dataclass(eq=False)
class Roster:
    """A group's members. `tensors` is its own list, which outlives an engine's swap of it."""

    group: Group
    tensors: list[Tensor]
    members: list[Member]

    def originals(self) -> list[tuple[Tensor, Tracked]]:
        pairs = zip(self.tensors, self.members, strict=False)
        return [(tensor, member.tracked[0]) for tensor, member in pairs]


def check_dtype(name: str, tensor: Tensor) -> None:
    if dtype_name(tensor.dtype) not in WEIGHT_DTYPES:
        raise InputError(
            f"{name} is {dtype_name(tensor.dtype)}, and minimoment steps only float32, bfloat16 "
            "and float16. Cast it with .float(), or leave it to torch.optim.AdamW."
        )


class Registry:
    """Gives each parameter a name, role, blocks and ordinal when it is added."""

    def __init__(
        self, algorithm: Algorithm, model: nn.Module | None, overrides: Mapping[str, str] | None
    ) -> None:
        self.algorithm, self.overrides = algorithm, dict(overrides or {})
        self.rosters: list[Roster] = []
        self.tracked: list[Tracked] = []
        #: Whether any name is the user's own, and not one that was made up from an ordinal.
        self.named = False
        #: The ordinal at each place of the model's `parameters()`, or None for one not trained.
        self.model_order: list[int | None] = []
        self._model = None if model is None else weakref.ref(model)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_model": None}

    @property
    def flattened(self) -> bool:
        """Whether FSDP1 holds any parameter."""
        return any(member.holding for roster in self.rosters for member in roster.members)

    def groups_of(self, model: nn.Module) -> list[Group]:
        """A model's trainable parameters: those that decay, then its biases and norms."""
        decayed, exempt = list[Tensor](), list[Tensor]()
        catalog = read_catalog(model)
        for tensor in model.parameters():
            if tensor.requires_grad:
                # A flat parameter decays, and `add` exempts the biases and norms inside it.
                listings = catalog.get(id(tensor), [])
                is_exempt = len(listings) == 1 and not listings[0].role.decays
                (exempt if is_exempt else decayed).append(tensor)
        if not decayed and not exempt:
            raise InputError("No parameter of the model requires gradients. Unfreeze some first.")
        groups: list[Group] = [{"params": decayed}, {"params": exempt, "weight_decay": 0.0}]
        return [group for group in groups if group["params"]]

    def add(
        self, tensors: Sequence[tuple[str | None, Tensor]], *, whole_model: bool = False
    ) -> list[Member]:
        """Track (name or None, tensor) pairs. Nothing changes if one is refused."""
        catalog = self._catalog([tensor for _, tensor in tensors])
        found = {id(t): catalog.get(id(t)) or [_unlisted(name, t)] for name, t in tensors}
        listings = [listing for each in found.values() for listing in each]
        if whole_model or any(len(each) > 1 for each in found.values()):
            listings.sort(key=lambda listing: listing.order)
        named = [name for listing in listings for name in listing.names]
        names = self._unique_names(listings)
        for name, listing in zip(names, listings, strict=True):
            if listing.tensor.requires_grad:
                check_dtype(name, listing.tensor)
        if not self.tracked:
            check_patterns(self.overrides, named)
        self._warn_of_unknown_roles(listings)
        parameters = [([n, *x.names], x.role) for n, x in zip(names, listings, strict=True)]
        blocks = choose_blocks(self.algorithm, parameters, self.overrides)

        tracked = {}
        for name, listing, chosen in zip(names, listings, blocks, strict=True):
            exempt = whole_model and len(found[id(listing.tensor)]) > 1 and not listing.role.decays
            self.tracked.append(Tracked(name, listing.role, chosen, len(self.tracked), not exempt))
            tracked[id(listing)] = self.tracked[-1]
        self.named = self.named or bool(named)
        self._note_model_order(catalog, tracked)
        members = {key: _member(key, each, tracked) for key, each in found.items()}
        return [members[id(tensor)] for _, tensor in tensors]

    def _catalog(self, tensors: Sequence[Tensor]) -> dict[int, list[Listing]]:
        model = self._model() if self._model else None
        catalog = {} if model is None else read_catalog(model)
        missing = [t for t in tensors if fsdp1.is_flattened(t) and id(t) not in catalog]
        if missing:
            roots = [read_catalog(root) for root in fsdp1.outermost_modules()]
            for root in (root for root in roots if any(id(t) in root for t in missing)):
                catalog = {**catalog, **root}
            if any(id(tensor) not in catalog for tensor in missing):
                raise InputError("FSDP has flattened these parameters. Pass its module as model=.")
        return catalog

    def _unique_names(self, listings: Sequence[Listing]) -> list[str]:
        taken, names = {tracked.name for tracked in self.tracked}, []
        for ordinal, listing in enumerate(listings, len(self.tracked)):
            name = listing.names[0] if listing.names else f"parameter {ordinal}"
            names.append(f"{name} ({ordinal})" if name in taken else name)
            taken.add(names[-1])
        return names

    def _warn_of_unknown_roles(self, listings: Sequence[Listing]) -> None:
        unknown = [x.role.shape for x in listings if not x.names and not x.role.is_vector]
        if self.algorithm == "mini" and len(unknown) > 1:
            warnings.warn(
                f"AdamMini was given {len(unknown)} matrices ({some_of(map(str, unknown), 2)}) "
                "without their model, so it cannot find heads, biases or transposed weights, and "
                "keeps one v for each row. Pass the model itself, or model=.",
                stacklevel=2,
            )

    def _note_model_order(
        self, catalog: Mapping[int, list[Listing]], added: Mapping[int, Tracked]
    ) -> None:
        listings = sorted((x for each in catalog.values() for x in each), key=lambda x: x.order)
        if listings:
            known = {tracked.name: tracked for tracked in self.tracked}
            in_order = [added.get(id(x)) or known.get(x.names[0]) for x in listings]
            self.model_order = [tracked.ordinal if tracked else None for tracked in in_order]


def _unlisted(name: str | None, tensor: Tensor) -> Listing:
    if nn.parameter.is_lazy(tensor):
        raise InputError(f"{name or 'A parameter'} is lazy. Run one forward pass first.")
    shape = deepspeed.whole_shape(tensor)
    if name is None:
        return Listing(tensor, by_shape(shape), 0)
    return Listing(tensor, role_by_name(name, shape), 0, names=[clean_name(name)])


def _member(identity: int, listings: Sequence[Listing], tracked: Mapping[int, Tracked]) -> Member:
    own = tuple(tracked[id(listing)] for listing in listings)
    flat = [listing.flattened for listing in listings if listing.flattened]
    if not flat:
        return Member(identity, own)
    positions = [(t, use.position) for t, use in zip(own, flat, strict=True)]
    return Member(identity, own, fsdp1.holding(flat[0].handle, positions))
