"""Decide which saved parameter is which of ours. A `torch.optim` state is only positional."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from minimoment.core.errors import InputError, some_of
from minimoment.step.parameters import ParameterInfo
from minimoment.torch.registry import Group, Registry
from minimoment.torch.roles import clean_name


def match_parameters(
    saved: Sequence[Group],
    has_state: Mapping[Any, Any],
    groups: Sequence[Sequence[ParameterInfo]],
    trained: Collection[ParameterInfo],
    registry: Registry,
) -> dict[ParameterInfo, Any]:
    """The saved key of each parameter: by name, else by structure, else in the model's order.

    Only those that are `trained` must have one.
    """
    ours = [info for group in groups for info in group]
    keys = [key for group in saved for key in group["params"]]
    names = _saved_names(saved, keys)
    if names:
        found = _by_name(ours, names, keys)
        if found:
            _check_cover(trained, names, keys, found, has_state)
            return found
    if [len(group["params"]) for group in saved] == [len(group) for group in groups]:
        return dict(zip(ours, keys, strict=True))
    if len(saved) == 1 and registry.model_order:
        given = [ordinal for ordinal in registry.model_order if ordinal is not None]
        for order in (given, registry.model_order):
            if len(order) == len(keys):
                places = zip(order, keys, strict=True)
                found = {registry.parameters[i]: key for i, key in places if i is not None}
                labels = [f"parameter {place}" for place in range(len(keys))]
                _check_cover(trained, labels, keys, found, has_state)
                return found
    raise InputError(
        f"The saved groups have {[len(group['params']) for group in saved]} parameters and this "
        f"optimizer's have {[len(group) for group in groups]} ({some_of(t.name for t in ours)}), "
        "and no names or model order match them up. Build it with the groups that were saved, or "
        "save from an optimizer that was given model.named_parameters()."
    )


def match_some(
    saved: Sequence[Group],
    shapes: Mapping[Any, tuple[int, ...] | None],
    ours: Sequence[ParameterInfo],
    likely: Sequence[ParameterInfo],
) -> dict[ParameterInfo, Any]:
    """The keys with a state, of an optimizer that trained a part of the model.

    Without names, those of each shape must be in one group, and are the `likely` ones in order.
    """
    keys = [key for group in saved for key in group["params"]]
    if names := _saved_names(saved, keys):
        found = _by_name(ours, names, keys)
        _check_cover((), names, keys, found, shapes)
        return {info: key for info, key in found.items() if shapes[key] is not None}
    alike: dict[Any, list[tuple[int, Any]]] = defaultdict(list)
    for index, group in enumerate(saved):
        for key in (key for key in group["params"] if shapes[key] is not None):
            alike[shapes[key]].append((index, key))
    found = {}
    for shape, theirs in alike.items():
        own = [info for info in likely if info.role.shape == shape]
        if len(own) != len(theirs) or theirs[0][0] != theirs[-1][0]:
            raise InputError(
                f"The saved state has no names, and its {len(theirs)} tensors of shape {shape} "
                f"cannot be matched to the {len(own)} that follow the same rule here. Put their "
                'names under "param_names" in each saved group, or choose the rules with blocks=.'
            )
        found |= {info: key for info, (_, key) in zip(own, theirs, strict=True)}
    return found


def _saved_names(saved: Sequence[Group], keys: Sequence[Any]) -> list[str] | None:
    if all(isinstance(key, str) for key in keys) and not all(map(str.isdigit, keys)):
        return list(keys)
    if all(len(group.get("param_names", ())) == len(group["params"]) for group in saved):
        names = [name for group in saved for name in group.get("param_names", ())]
        return names if len(set(names)) == len(names) else None
    return list(keys) if all(isinstance(key, str) for key in keys) else None


def _by_name(
    ours: Sequence[ParameterInfo], names: Sequence[str], keys: Sequence[Any]
) -> dict[ParameterInfo, Any]:
    """The key of each that has a saved name, if need be without a prefix that all names share."""
    own, theirs = [_plain(info.name) for info in ours], [*map(_plain, names)]
    if set(own).isdisjoint(theirs) and set(_bare(own)) == set(_bare(theirs)):
        own, theirs = _bare(own), _bare(theirs)
    by_name = dict(zip(theirs, keys, strict=True))
    return {t: by_name[name] for t, name in zip(ours, own, strict=True) if name in by_name}


def _bare(names: Sequence[str]) -> list[str]:
    paths = [name.split(".") for name in names]
    shared = len(commonprefix([path[:-1] for path in paths]))  # noqa: RUF071  (of lists)
    return [".".join(path[shared:]) for path in paths]


def _plain(name: str) -> str:
    """A name as it is without DDP, `torch.compile` or another wrapper."""
    return clean_name(name).removeprefix("module.")


def _check_cover(
    trained: Collection[ParameterInfo],
    names: Sequence[str],
    keys: Sequence[Any],
    found: Mapping[ParameterInfo, Any],
    has_state: Mapping[Any, Any],
) -> None:
    if missing := [info for info in trained if info not in found]:
        raise InputError(
            f"The saved state knows nothing of {some_of(info.name for info in missing)}. "
            "Load it into an optimizer of the saved parameters, then use add_param_group."
        )
    used = set(found.values())
    left = [n for n, key in zip(names, keys, strict=True) if key not in used and has_state.get(key)]
    if left:
        raise InputError(
            f"The saved state has moments for {some_of(left)}, which this optimizer does not "
            "train. Give it the same parameters."
        )
