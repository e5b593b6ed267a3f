"""Read `param_groups` for a step: the tensors, their gradients and the options."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.core.errors import InputError
from minimoment.step.inputs import StepInput, StepInputs
from minimoment.step.parameters import Layout, TensorLayout
from minimoment.step.state import State, StateOptions
from minimoment.torch.engines import dtensor
from minimoment.torch.layouts import LayoutResolver
from minimoment.torch.registry import Group

_OPTIMIZER_ONLY = ("max_grad_norm", "max_grad_ratio", "backend", "blocks", "factor_embeddings")
#: The options of `torch.optim.Muon`, with the one value of each that ours has.
_TORCH_MUON_OPTIONS = {
    "nesterov": True,
    "ns_steps": 5,
    "ns_coefficients": (3.4445, -4.775, 2.0315),
    "adjust_lr_fn": "match_rms_adamw",
}
#: Options that we do not read: the value that means what we do anyway, and what to write instead.
_UNREAD = {
    "momentum": (None, "betas"),
    "beta1": (None, "betas"),
    "beta2": (None, "betas"),
    "learning_rate": (None, "lr"),
    "epsilon": (None, "eps"),
    "muon_beta": (None, "minimoment.Muon"),
    "use_muon": (None, "minimoment.Muon and its blocks="),
    "nesterov": (False, "another optimizer"),
    "correct_bias": (True, "another optimizer"),
    "bias_correction": (True, "another optimizer"),
    "differentiable": (False, "torch.optim.AdamW"),
}
_READ_BY_MUON = {"momentum", "muon_beta", "nesterov"}
_CHECKED = frozenset({*_OPTIMIZER_ONLY, *_TORCH_MUON_OPTIONS, *_UNREAD})


class ParamList:
    """The tensors of all groups as one list, which is reused while the groups do not change."""

    def __init__(self, resolver: LayoutResolver) -> None:
        self._resolver = resolver
        self._tensors_by_group: list[list[Tensor]] = []
        self._params = StepInputs()

    def gather(self, groups: Sequence[Group]) -> StepInputs:
        """The tensors that are in the groups now, without their gradients."""
        current = [group["params"] for group in groups]
        if len(current) != len(self._tensors_by_group) or not all(
            map(same_objects, current, self._tensors_by_group)
        ):
            self._params = flatten_groups(map(self._resolver.for_step, groups))
            self._tensors_by_group = [list(tensors) for tensors in current]
        return self._params


def same_objects(these: Collection[object], those: Collection[object]) -> bool:
    """Whether both hold the very same objects, in the same order."""
    return len(these) == len(those) and all(map(is_, these, those))


def flatten_groups(groups: Iterable[Iterable[TensorLayout]]) -> StepInputs:
    """Each group's tensors, without gradients. A tensor that is listed twice steps once."""
    by_id = {
        id(tensor): StepInput(tensor, layout, index, None)
        for index, pairs in enumerate(groups)
        for tensor, layout in pairs
    }
    return StepInputs.from_rows(by_id.values())


class GroupedTensor(NamedTuple):
    tensor: Tensor
    layout: Layout
    group: Group


def select_groups(members: Iterable[GroupedTensor]) -> tuple[list[Group], StepInputs]:
    """Some of an optimizer's tensors, for an update of their own, with their groups."""
    by_group: dict[int, tuple[Group, list[TensorLayout]]] = {}
    for tensor, layout, group in members:
        _, pairs = by_group.setdefault(id(group), (group, []))
        pairs.append((tensor, layout))
    found = by_group.values()
    return [group for group, _ in found], flatten_groups(pairs for _, pairs in found)


def snapshot(groups: Iterable[Group]) -> list[object]:
    """The groups and their tensors as one list, to be compared by identity."""
    return [each for group in groups for each in (group, *group["params"])]


def with_gradients(
    params: StepInputs, gradients: Sequence[Tensor | None], state: Mapping[Tensor, State]
) -> StepInputs:
    """The tensors that take part in this step, with this rank's part of each one's gradient.

    Two kinds of tensor take part without a gradient. A sharded one may have it on another rank.
    One that has stepped before is only passed over, so that the cached kernels stay valid.
    """
    present = [gradient for gradient in gradients if gradient is not None]
    if set(map(type, present)) - {Tensor} or any(map(Tensor.is_neg, present)):
        # The kernels read raw memory, which a DTensor or a negated view does not offer.
        gradients = [
            None if gradient is None else dtensor.local_part(tensor, gradient).resolve_neg()
            for tensor, gradient in zip(params.tensors, gradients, strict=True)
        ]
    inputs = StepInputs(params.tensors, params.layouts, params.group_indices, gradients)
    left_out = {
        index
        for index, gradient in enumerate(gradients)
        if gradient is None
        and not state.get(params.tensors[index])
        and not (params.layouts[index].process_groups and params.tensors[index].requires_grad)
    }
    return inputs.without(left_out) if left_out else inputs


def state_options(group: Group, momentum: bool, passes: int | None = None) -> StateOptions:
    return StateOptions(
        moments=group["moments"],
        master_bits=group["master_bits"],
        seed=group["seed"],
        momentum=momentum,
        passes=passes,
    )


def check_group_keys(group: Mapping[str, Any], algorithm: str, momentum: bool) -> None:
    """Refuse an option that asks for another algorithm, and warn of one that is not read.

    A key that no optimizer reads, such as a name or a scheduler's own, is left alone.
    """
    check_algorithm(group)
    muon = OPTIMIZERS[algorithm].muon
    for key in _CHECKED.intersection(group):
        value = tuple(group[key]) if isinstance(group[key], list) else group[key]
        if key == "momentum" and value is momentum:
            continue
        if key in _OPTIMIZER_ONLY or (key == "momentum" and isinstance(value, bool)):
            raise InputError(f"{key} is an argument of the optimizer, not of one group.")
        if muon and value != _TORCH_MUON_OPTIONS.get(key, value):
            raise InputError(
                f"minimoment's Muon has only {key}={_TORCH_MUON_OPTIONS[key]!r}, and a group "
                f"asks for {value!r}. Leave it out, or use torch.optim.Muon."
            )
        if key in _UNREAD and value != _UNREAD[key][0] and not (muon and key in _READ_BY_MUON):
            warnings.warn(
                f"{OPTIMIZERS[algorithm].class_name} does not read a group's {key!r}. Use "
                f"{_UNREAD[key][1]} for it.",
                stacklevel=2,
            )


def check_algorithm(group: Mapping[str, Any]) -> None:
    """Refuse a group, given or saved, that asks for something other than AdamW."""
    for switch in ("amsgrad", "maximize"):
        if group.get(switch):
            raise InputError(f"minimoment has no {switch}=True. Use torch.optim.AdamW for it.")
    if group.get("decoupled_weight_decay") is False and group.get("weight_decay"):
        raise InputError(
            "This is torch.optim.Adam with an L2 penalty, and minimoment's decay is decoupled. "
            "To switch all the same, set decoupled_weight_decay=True in its param_groups."
        )


def muon_beta_of(group: Mapping[str, Any]) -> Any:
    """`torch.optim.Muon` calls it `momentum`, and so do the scripts that warm it up."""
    given = group.get("momentum")
    return group.get("muon_beta", 0) if given is None or isinstance(given, bool) else given
