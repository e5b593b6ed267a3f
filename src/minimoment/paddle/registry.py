"""The parameters that an optimizer was given, and their blocks."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from paddle import Tensor, nn

from minimoment.core.blocks import Algorithm, check_patterns, choose_blocks
from minimoment.core.errors import InputError, some_of
from minimoment.core.formats import WEIGHT_DTYPES
from minimoment.core.tracked import Tracked
from minimoment.paddle import engines
from minimoment.paddle.arrays import dtype_name
from minimoment.paddle.roles import Listing, read_roles, role_without_model


class Member(NamedTuple):
    """A whole parameter, and the index of its group."""

    parameter: Tensor
    tracked: Tracked
    group: int


def check_dtype(name: str, tensor: Tensor) -> None:
    if dtype_name(tensor) not in WEIGHT_DTYPES:
        raise InputError(
            f"{name} is {dtype_name(tensor)}, and minimoment steps only float32, bfloat16 and "
            'float16. Cast it to "float32", or leave it to paddle.optimizer.AdamW.'
        )


class Registry:
    """Gives each parameter a role, blocks and an ordinal.

    Attributes:
        members: By Paddle's own name, which is also that of a parameter's slice and of its state.
    """

    def __init__(
        self, algorithm: Algorithm, model: nn.Layer | None, overrides: Mapping[str, str] | None
    ) -> None:
        self.members: dict[str, Member] = {}
        self._algorithm, self._model, self._overrides = algorithm, model, dict(overrides or {})

    def add(self, parameters: Sequence[tuple[Tensor, int]], *, spare_vectors: bool = False) -> None:
        """Track (parameter, group) pairs. With `spare_vectors`, biases and norms do not decay."""
        catalog = {} if self._model is None else read_roles(self._model)
        given = {name: (member.parameter, member.group) for name, member in self.members.items()}
        for parameter, group in parameters:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"parameters must hold tensors, not {type(parameter).__name__}.")
            if given.setdefault(parameter.name, (parameter, group))[0] is not parameter:
                raise InputError(
                    f"Two parameters are both named {parameter.name}, and Paddle keeps an "
                    "optimizer's state by name. Build them under one unique_name generator."
                )
        new = [pair for name, pair in given.items() if name not in self.members]
        listings = [catalog.get(id(p)) or Listing(role_without_model(p)) for p, _ in new]
        named, guessed = [], []
        for (parameter, _), listing in zip(new, listings, strict=True):
            called, role = [*listing.names, parameter.name], listing.role
            engines.check_whole(called[0], parameter)
            if parameter.stop_gradient:  # it may never be trained, so it is worth no warning
                role = replace(role, headless=False)
            else:
                check_dtype(called[0], parameter)
                if not listing.names and not role.is_vector:
                    guessed.append(parameter.name)
            named.append((called, role))
        if not self.members:
            check_patterns(self._overrides, [name for called, _ in named for name in called])
        if self._algorithm == "mini" and len(guessed) > 1:
            warnings.warn(
                f"AdamMini was given matrices ({some_of(guessed, 2)}) without their model, so it "
                "cannot find heads, and keeps one v for each column. Pass the model itself as "
                "parameters=, or as model=.",
                stacklevel=2,
            )
        chosen = choose_blocks(self._algorithm, named, self._overrides)
        for (parameter, group), (called, role), blocks in zip(new, named, chosen, strict=True):
            # The copies of a weight on two pipeline stages must draw the same random bits.
            ordinal = -1 if engines.is_on_several_stages(parameter) else len(self.members)
            tracked = Tracked(called[0], role, blocks, ordinal, role.decays or not spare_vectors)
            self.members[parameter.name] = Member(parameter, tracked, group)

    def member(self, tensor: Tensor) -> Member:
        """The member that a parameter, or a slice of one, stands for."""
        if tensor.name not in self.members:
            raise engines.unknown_tensor(tensor)
        return self.members[tensor.name]
