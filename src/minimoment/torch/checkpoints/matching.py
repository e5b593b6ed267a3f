"""Decide which saved parameter belongs to which live one.

A state dict refers to each parameter by a key. That is its position, unless FSDP or
`torch.distributed.checkpoint` has replaced it by a name. The groups may also list `param_names`.
`loading.py` calls `match_parameters`, and `torch_muon.py` calls `match_subset`.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from minimoment.core.errors import InputError, some_of
from minimoment.step.parameters import ParameterInfo
from minimoment.torch.registry import Group, Registry
from minimoment.torch.roles import clean_name

#: The saved key of each live parameter that has one.
Matches = dict[ParameterInfo, Any]


def group_parameters(group: Group, registry: Registry) -> list[ParameterInfo]:
    """The parameters of a live group, including those inside its flat buffers."""
    records = {id(record.group): record for record in registry.groups}
    return [info for member in records[id(group)].members for info in member.parameters]


def match_parameters(
    *,
    saved_groups: Sequence[Group],
    state: Mapping[Any, Any],
    live_groups: Sequence[Sequence[ParameterInfo]],
    trained: Collection[ParameterInfo],
    registry: Registry,
) -> Matches:
    """Match by name, or else by position in groups of equal sizes, or else in the model's order.

    Every `trained` parameter must get a key, and every key that has a state must get a parameter.
    """
    parameters = [info for group in live_groups for info in group]
    keys = [key for group in saved_groups for key in group["params"]]

    names = _saved_names(saved_groups, keys)
    if names:
        matches = _match_by_name(parameters, names, keys)
        if matches:
            _check_trained_are_matched(trained, matches)
            _check_states_are_matched(names, keys, state, matches)
            return matches

    saved_sizes = [len(group["params"]) for group in saved_groups]
    live_sizes = [len(group) for group in live_groups]
    if saved_sizes == live_sizes:
        return dict(zip(parameters, keys, strict=True))

    if len(saved_groups) == 1 and registry.model_order:
        # The one group may have been `model.parameters()` without the frozen ones, or with them.
        without_frozen = [ordinal for ordinal in registry.model_order if ordinal is not None]
        for ordinals in (without_frozen, registry.model_order):
            if len(ordinals) == len(keys):
                matches = {
                    registry.parameters[ordinal]: key
                    for ordinal, key in zip(ordinals, keys, strict=True)
                    if ordinal is not None
                }
                labels = [f"parameter {position}" for position in range(len(keys))]
                _check_trained_are_matched(trained, matches)
                _check_states_are_matched(labels, keys, state, matches)
                return matches

    raise InputError(
        f"The saved groups have {saved_sizes} parameters and this optimizer's have {live_sizes} "
        f"({some_of(info.name for info in parameters)}), "
        "and no names or model order match them up. Build it with the groups that were saved, or "
        "save from an optimizer that was given model.named_parameters()."
    )


def match_subset(
    *,
    saved_groups: Sequence[Group],
    shapes: Mapping[Any, tuple[int, ...] | None],
    parameters: Sequence[ParameterInfo],
    candidates: Sequence[ParameterInfo],
) -> Matches:
    """Match the state of an optimizer that trained only a part of the model.

    Args:
        saved_groups: That optimizer's groups.
        shapes: The shape of each key's saved moment, or None if the key has no state.
        parameters: All live parameters. They are used if the saved ones have names.
        candidates: The live parameters that such an optimizer usually trains, in the model's
            order. Without names, the saved tensors of each shape are matched to these in order,
            which is safe only if they were all in one group.
    """
    keys = [key for group in saved_groups for key in group["params"]]
    names = _saved_names(saved_groups, keys)
    if names:
        matches = _match_by_name(parameters, names, keys)
        _check_states_are_matched(names, keys, shapes, matches)
        return {info: key for info, key in matches.items() if shapes[key] is not None}

    keys_by_shape: dict[Any, list[Any]] = defaultdict(list)
    groups_by_shape: dict[Any, set[int]] = defaultdict(set)
    for group_index, group in enumerate(saved_groups):
        for key in group["params"]:
            if shapes[key] is not None:
                keys_by_shape[shapes[key]].append(key)
                groups_by_shape[shapes[key]].add(group_index)
    matches = {}
    for shape, shape_keys in keys_by_shape.items():
        infos = [info for info in candidates if info.role.shape == shape]
        if len(infos) != len(shape_keys) or len(groups_by_shape[shape]) > 1:
            raise InputError(
                f"The saved state has no names, and its {len(shape_keys)} tensors of shape {shape} "
                f"cannot be matched to the {len(infos)} that follow the same rule here. Put their "
                'names under "param_names" in each saved group, or choose the rules with blocks=.'
            )
        matches.update(zip(infos, shape_keys, strict=True))
    return matches


def _saved_names(saved_groups: Sequence[Group], keys: Sequence[Any]) -> list[str] | None:
    """A distinct name for each key, or None if the checkpoint has none."""
    keys_are_strings = all(isinstance(key, str) for key in keys)
    if keys_are_strings and not all(key.isdigit() for key in keys):
        return list(keys)
    if all(len(group.get("param_names", ())) == len(group["params"]) for group in saved_groups):
        names = [name for group in saved_groups for name in group.get("param_names", ())]
        return names if len(set(names)) == len(names) else None
    # Digits may be names too, such as those in an `nn.ParameterList`.
    return list(keys) if keys_are_strings else None


def _match_by_name(
    parameters: Sequence[ParameterInfo], names: Sequence[str], keys: Sequence[Any]
) -> Matches:
    """If no name matches at all, the names are compared without each side's common prefix."""
    live_names = [_unwrapped_name(info.name) for info in parameters]
    saved_names = [_unwrapped_name(name) for name in names]
    if set(live_names).isdisjoint(saved_names):
        short_live, short_saved = (
            _strip_common_prefix(live_names),
            _strip_common_prefix(saved_names),
        )
        if set(short_live) == set(short_saved):
            live_names, saved_names = short_live, short_saved
    key_of_name = dict(zip(saved_names, keys, strict=True))
    return {
        info: key_of_name[name]
        for info, name in zip(parameters, live_names, strict=True)
        if name in key_of_name
    }


def _strip_common_prefix(names: Sequence[str]) -> list[str]:
    paths = [name.split(".") for name in names]
    prefix = commonprefix([path[:-1] for path in paths])  # noqa: RUF071  (of lists)
    return [".".join(path[len(prefix) :]) for path in paths]


def _unwrapped_name(name: str) -> str:
    """A parameter's name without the parts that DDP, `torch.compile` or another wrapper adds."""
    return clean_name(name).removeprefix("module.")


def _check_trained_are_matched(trained: Collection[ParameterInfo], matches: Matches) -> None:
    missing = [info.name for info in trained if info not in matches]
    if missing:
        raise InputError(
            f"The saved state knows nothing of {some_of(missing)}. "
            "Load it into an optimizer of the saved parameters, then use add_param_group."
        )


def _check_states_are_matched(
    names: Sequence[str], keys: Sequence[Any], state: Mapping[Any, Any], matches: Matches
) -> None:
    matched_keys = set(matches.values())
    unmatched = [
        name
        for name, key in zip(names, keys, strict=True)
        if key not in matched_keys and state.get(key)
    ]
    if unmatched:
        raise InputError(
            f"The saved state has moments for {some_of(unmatched)}, which this optimizer does not "
            "train. Give it the same parameters."
        )
