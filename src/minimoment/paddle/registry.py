"""The parameters that an optimizer was given, by Paddle's own names."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paddle import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.paddle import engines
from minimoment.paddle.roles import parameter_without_model, read_parameters
from minimoment.step.parameters import ModelParameter, ParameterInfo, ParameterTable


class Member(NamedTuple):
    """A whole parameter, and the index of its group."""

    parameter: Tensor
    info: ParameterInfo
    group: int


class Registry(ParameterTable):
    """`members` is keyed by Paddle's name of a parameter, which its slices share."""

    def __init__(
        self,
        algorithm: str,
        model: nn.Layer | None,
        overrides: Mapping[str, str] | None,
        factor_embeddings: bool,
    ) -> None:
        super().__init__(algorithm, overrides, factor_embeddings)
        self.members, self._model = dict[str, Member](), model
        self._catalog: dict[int, ModelParameter] = {}

    def add(self, parameters: Sequence[tuple[Tensor, int]]) -> None:
        """Add (parameter, index of its group) pairs."""
        if self._model is not None and not all(id(p) in self._catalog for p, _ in parameters):
            self._catalog = read_parameters(self._model)
        given: dict[str, tuple[Tensor, int]] = {}
        for parameter, group in parameters:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"parameters must hold tensors, not {type(parameter).__name__}.")
            known = self.members.get(parameter.name)
            namesake, *_ = known or given.setdefault(parameter.name, (parameter, group))
            if namesake is not parameter:
                raise InputError(
                    f"Two parameters are both named {parameter.name}, and Paddle keeps an "
                    "optimizer's state by name. Build them under one unique_name generator."
                )
        new = [*given.values()]
        found = [self._catalog.get(id(p)) or parameter_without_model(p) for p, _ in new]
        for each in found:
            each.trained = not each.tensor.stop_gradient
            engines.check_whole([*each.names, each.tensor.name][0], each.tensor)
        for (parameter, group), info in zip(new, self.append(found), strict=True):
            # The copies of a weight on two pipeline stages must draw the same random bits.
            if engines.is_on_several_stages(parameter):
                info.ordinal = -1
            self.members[parameter.name] = Member(parameter, info, group)

    def member(self, tensor: Tensor) -> Member:
        """The member that a parameter, or a slice of one, stands for."""
        if tensor.name not in self.members:
            raise engines.unknown_tensor_error(tensor)
        return self.members[tensor.name]
