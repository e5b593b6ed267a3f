"""The parameters that an optimizer knows, and the fragments of them that a tensor holds."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.core.blocks import Blocks, check_patterns, choose_blocks
from minimoment.core.dtypes import check_dtype
from minimoment.core.errors import InputError, some_of
from minimoment.core.hidden_matrices import choose_hidden
from minimoment.core.roles import Role
from minimoment.core.shards import Shard
from minimoment.kernels.device_ops import Array
from minimoment.step.options import check_factoring


@dataclass(eq=False)
class ParameterInfo:
    """One parameter of the model. This stays valid when a sharding engine replaces its tensor.

    Attributes:
        ordinal: Its number, in the order in which parameters were added. It seeds the rounding.
        decays: False exempts it from its group's weight decay.
        muon: It is a hidden matrix of `Muon`, and gets the orthogonalised update.
    """

    name: str
    role: Role
    blocks: Blocks
    ordinal: int
    decays: bool = True
    muon: bool = False

    @property
    def label(self) -> int:
        """Its `Entry.label`, which must not be 0. Under Paddle's pipelines an ordinal may be -1."""
        return self.ordinal + 2


@dataclass(frozen=True)
class Fragment:
    """This rank's shard of one parameter. It begins at element `offset` of the local tensor."""

    info: ParameterInfo
    shard: Shard
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Layout:
    """Which parts of which parameters one tensor of `param_groups` holds.

    Without sharding it has one fragment, the whole parameter. A flat buffer of ZeRO has many.

    Attributes:
        fragments: One for each parameter in the tensor, even if this rank's shard is empty.
        process_groups: The groups whose ranks hold the other shards. Empty if there are none.
        flat: The engine whose flat buffer this is, such as "zero", or None.
        shape: The shape of the per-element state, if it differs from the local tensor's.
        replica_groups: The groups whose ranks hold identical copies of this shard.
    """

    fragments: tuple[Fragment, ...]
    process_groups: tuple[Any, ...] = ()
    flat: str | None = None
    shape: tuple[int, ...] | None = None
    replica_groups: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        """What to call the tensor in a message."""
        first = self.fragments[0].info.name
        return first if len(self.fragments) == 1 else f"the flat buffer that begins with {first}"


TensorLayout = tuple[Array, Layout]


@dataclass(eq=False)
class ModelParameter:
    """A parameter as a framework finds it. A tied one has several names, and one role.

    Attributes:
        names: Its names in the model. Without a model there are none, and the role is a guess.
        alias: The framework's own name for it, if it has one.
    """

    tensor: Array
    role: Role
    trained: bool
    names: list[str] = field(default_factory=list)
    alias: str | None = None


class ParameterTable:
    """An optimizer's `ParameterInfo`s. Each framework's `Registry` extends it."""

    factor_embeddings = True  # for an optimizer that an earlier release pickled

    def __init__(
        self, algorithm: str, overrides: Mapping[str, str] | None, factor_embeddings: bool
    ) -> None:
        check_factoring(algorithm, factor_embeddings)
        row = OPTIMIZERS[algorithm]
        if overrides is not None and row.second_moment != "mini" and not row.muon:
            raise TypeError(
                f"blocks= is an argument of AdamMini and Muon, not of {row.class_name}."
            )
        self.algorithm, self.overrides = algorithm, dict(overrides or {})
        self.factor_embeddings, self.parameters = factor_embeddings, list[ParameterInfo]()

    @cached_property
    def _names(self) -> set[str]:
        return {info.name for info in self.parameters}

    def append(self, found: Sequence[ModelParameter]) -> list[ParameterInfo]:
        """Give each parameter a unique name, its blocks and an ordinal. A refusal adds none."""
        taken, all_names = set[str](), []
        for ordinal, each in enumerate(found, len(self.parameters)):
            names = [*each.names, *filter(None, [each.alias])]
            name = names[0] if names else f"parameter {ordinal}"
            unique = f"{name} ({ordinal})" if name in taken or name in self._names else name
            all_names.append([unique, *names])
            taken.add(unique)
            if each.trained:
                check_dtype(name, each.tensor)
        if not self.parameters:
            check_patterns(self.overrides, [name for names in all_names for name in names[1:]])
        # A frozen parameter may never be trained, so it is worth no warning.
        self._check_guesses([each.role for each in found if each.trained and not each.names])
        roles = [x.role if x.trained else replace(x.role, headless=False) for x in found]
        named = [*zip(all_names, roles, strict=True)]
        new = parameter_infos(
            self.algorithm, named, self.overrides, len(self.parameters), self.factor_embeddings
        )
        self.parameters += new
        self._names.update(taken)
        return new

    def _check_guesses(self, roles: Sequence[Role]) -> None:
        """Warn or refuse if these roles, which were guessed from shapes, matter."""
        shapes = [str(role.shape) for role in roles if not role.is_vector]
        if len(shapes) > 1 and not self.factor_embeddings:
            raise InputError(
                "factor_embeddings=False needs the model, to tell which tensors are embeddings. "
                "Pass the model itself, or model=."
            )
        row = OPTIMIZERS[self.algorithm]
        if (row.muon or row.second_moment == "mini") and len(shapes) > 1:
            harm = "heads, biases or transposed weights, and keeps one v for each neuron"
            if row.muon:
                harm = "embeddings, the output head or fused weights, and orthogonalises each whole"
            warnings.warn(
                f"{row.class_name} was given {len(shapes)} matrices ({some_of(shapes, 2)}) without "
                f"their model, so it cannot find {harm}. Pass the model itself, or model=.",
                stacklevel=2,
            )


def parameter_infos(
    algorithm: str,
    named: Sequence[tuple[Sequence[str], Role]],
    overrides: Mapping[str, str],
    first: int = 0,
    factor_embeddings: bool = True,
) -> list[ParameterInfo]:
    """A `ParameterInfo` for each (names, role) pair. The ordinals begin at `first`."""
    muon = OPTIMIZERS[algorithm].muon
    hidden = choose_hidden(named, overrides) if muon else [False] * len(named)
    if muon and not factor_embeddings:  # Muon's own matrices need their factored v.
        for (names, role), follows in zip(named, hidden, strict=True):
            if follows and role.is_table:
                raise InputError(
                    f"blocks= asks for Muon in {names[0]}, and factor_embeddings=False for AdamW. "
                    "Leave one of them out."
                )
    blocks = choose_blocks(algorithm, named, None if muon else overrides, factor_embeddings)
    return [
        ParameterInfo(names[0], role, blocks[index], first + index, muon=hidden[index])
        for index, (names, role) in enumerate(named)
    ]
