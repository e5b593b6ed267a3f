"""Read a state dict, ours or `torch.optim.AdamW`'s. All is checked before anything is changed."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor

from minimoment.core.dtypes import check_dtype
from minimoment.core.errors import InputError
from minimoment.step.options import check_rates
from minimoment.step.parameters import Fragment, Layout, TensorLayout
from minimoment.step.state import OWN_KEYS, PER_ELEMENT, State, has_moments, user_entries
from minimoment.torch.checkpoints import (
    LATEST_VERSION,
    LOW_BITS,
    NO_MOMENTUM_KEY,
    RECORDS_KEY,
    VERSION_KEY,
    bitsandbytes,
)
from minimoment.torch.checkpoints.matching import match_parameters
from minimoment.torch.checkpoints.saving import fragments_of
from minimoment.torch.checkpoints.sources import SavedFragment, flat_source
from minimoment.torch.groups import check_algorithm
from minimoment.torch.registry import Group, Registry
from minimoment.torch.roles import clean_name

#: What a load leaves as this optimizer has it, and the switches of torch's own implementations.
_NOT_LOADED = {
    *("params", "param_names", "moments", "master_bits", VERSION_KEY, RECORDS_KEY, NO_MOMENTUM_KEY),
    *("amsgrad", "maximize", "decoupled_weight_decay"),
    *("foreach", "fused", "capturable", "differentiable"),
    *("alpha", "t_alpha", "t_beta3"),  # bitsandbytes puts AdEMAMix's in every optimizer's groups
}


class Loaded(NamedTuple):
    """What one of our groups takes from a checkpoint: options, and sources for each tensor."""

    options: dict[str, Any]
    sources: list[list[SavedFragment | None]]


def unpack(checkpoint: Any) -> tuple[list[Group], dict[Any, Any]]:
    """The groups and the state of a checkpoint of any version, checked for their structure."""
    if not isinstance(checkpoint, Mapping) or not {"state", "param_groups"} <= checkpoint.keys():
        raise InputError("An optimizer's state dict has the keys 'state' and 'param_groups'.")
    saved, state = checkpoint["param_groups"], checkpoint["state"]
    if not isinstance(state, Mapping) or not isinstance(saved, Sequence):
        raise InputError("An optimizer's 'state' is a dict, and its 'param_groups' a list.")
    groups = [*map(_unpack_group, saved)]
    # JSON and safetensors turn the numbers of the parameters into strings.
    keys = {str(key): key for group in groups for key in group["params"]}
    state = {keys.get(str(key), key): values for key, values in state.items()}
    for key, values in state.items():
        if str(key) in keys and not isinstance(values, Mapping | None):
            raise InputError(f"The saved state of parameter {key} is not a dict.")
        if str(key) not in keys and _is_of_an_optimizer(values):
            raise InputError(f"The saved state has moments for {key!r}, which no saved group has.")
    return groups, state


def _is_of_an_optimizer(values: Any) -> bool:
    return isinstance(values, Mapping) and ("exp_avg" in values or "correction" in values)


def saved_shapes(checkpoint: Mapping[str, Any]) -> dict[int, tuple[int, ...]]:
    """By ordinal, those of the parameters without a momentum. `unpack` drops them."""
    listed = (group["betas"][3:] for group in checkpoint["param_groups"])
    return {row[0]: tuple(row[1:]) for notes in listed for rows in notes for row in rows}


def saved_skips(groups: Sequence[Group]) -> int:
    """`skipped_steps`, which lies above the version of each unpacked group."""
    return max((group.get(VERSION_KEY, 1) >> 32 for group in groups), default=0)


def _unpack_group(group: Any) -> Group:
    if not (
        isinstance(group, Mapping)
        and _is_list(group.get("params"), int | str)
        and _is_list(group.get("param_names", ()), str)
    ):
        raise InputError("Each saved group must list its 'params' by number or by name.")
    version = group.get(VERSION_KEY, 1)
    if not isinstance(version, int) or version < 0 or not 1 <= version & LOW_BITS <= LATEST_VERSION:
        raise InputError(
            f"This state has format version {version!r}, and this release reads up to "
            f"{LATEST_VERSION}. Upgrade minimoment."
        )
    check_algorithm(group)
    if version > 1 and isinstance(group.get("betas"), Sequence):
        marks = {NO_MOMENTUM_KEY: True} if group["betas"][3:] else {}
        return {**group, **marks, "betas": group["betas"][:2]}
    return dict(group)


def _is_list(value: Any, kind: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def saved_values(group: Group, key: Any, state: Mapping[Any, State]) -> State:
    """All that was saved for a whole parameter. FSDP1's gathered records are in the groups."""
    record = group.get(RECORDS_KEY, {}).get(clean_name(str(key)), {})
    values = {**state[key], **record}
    if record.get("blocks"):
        values.pop("exp_avg_sq", None)
    return values


def read_checkpoint(
    saved: Sequence[Group],
    state: Mapping[Any, Any],
    groups: Sequence[Group],
    held: Sequence[Sequence[TensorLayout]],
    registry: Registry,
    momentum: bool,
) -> list[Loaded]:
    """Read what `unpack` has returned, for an optimizer with or without momentum."""
    due = momentum and not any(NO_MOMENTUM_KEY in group for group in saved)
    read = _by_buffer if _is_of_buffers(saved, state, held) else _by_parameter
    loaded = read(saved, state, groups, held, registry)
    for group, pairs, (options, sources) in zip(groups, held, loaded, strict=True):
        check_rates(*({**group, **options}[key] for key in ("lr", "betas", "eps", "weight_decay")))
        if not isinstance(options.get("seed", 0), Integral):
            raise InputError(f"The saved seed is {options['seed']!r}, not a whole number.")
        for (tensor, layout), found in zip(pairs, sources, strict=True):
            for source in filter(None, found):
                if has_moments(source.values):
                    check_dtype(layout.name, tensor)
                    if due and "exp_avg" not in source.values:
                        raise InputError(
                            f"The saved state of {source.fragment.info.name} has lost its exp_avg. "
                            "To go on without it, build the optimizer with momentum=False."
                        )
                for key, value in user_entries(source.values).items():
                    moved = value.to(tensor.device) if type(value) is Tensor else value
                    source.values[key] = copy.deepcopy(moved)
    return loaded


def _checked(source: SavedFragment, tensor: Tensor, group: Group) -> SavedFragment:
    """A source that can be adopted. Only ours and torch's groups bring other keys along."""
    values, name = dict(source.values), source.fragment.info.name
    values.pop("passes", None)  # torch makes up the live keys that a flattened state dict lacks
    if VERSION_KEY not in group and "amsgrad" not in group:
        values = bitsandbytes.as_adamw(name, values)
        if not has_moments(values):
            raise InputError(f"The saved state of {name} has {sorted(values)}, and no moments.")
        replace(source, values=values).check(tensor)
        values = {key: value for key, value in values.items() if key in OWN_KEYS}
    source = replace(source, values=values)
    source.check(tensor)
    source.check_not_cast(group)
    return source


def _is_of_buffers(
    saved: Sequence[Group], state: Any, held: Sequence[Sequence[TensorLayout]]
) -> bool:
    """Whether the state is that of one rank's flat buffers, and not of whole parameters."""
    keys = [key for group in saved for key in group["params"]]
    if any(RECORDS_KEY in group for group in saved):
        return not all(isinstance(key, str) for key in keys)
    pairs = [pair for each in held for pair in each]
    if not any(layout.flat for _, layout in pairs) or len(keys) != len(pairs):
        return False
    state = {key: state[key] for key in keys if has_moments(state.get(key))}
    return all(
        "blocks" not in state[key] or not layout.flat
        for key, (_, layout) in zip(keys, pairs, strict=True)
        if state.get(key)
    ) and all(
        getattr(state[key].get("exp_avg"), "shape", None) == tensor.shape
        for key, (tensor, _) in zip(keys, pairs, strict=True)
        if state.get(key)
    )


def _by_parameter(
    saved: Sequence[Group],
    state: Any,
    groups: Sequence[Group],
    held: Sequence[Sequence[TensorLayout]],
    registry: Registry,
) -> list[Loaded]:
    records = {id(record.group): record for record in registry.groups}
    members = [
        [info for member in records[id(group)].members for info in member.parameters]
        for group in groups
    ]
    pairs = [pair for each in held for pair in each]
    trained = [p.info for t, layout in pairs if t.requires_grad for p in layout.fragments]
    keys = match_parameters(saved, state, members, trained, registry)
    home = {key: group for group in saved for key in group["params"]}

    def source(fragment: Fragment, tensor: Tensor) -> SavedFragment | None:
        key = keys.get(fragment.info)
        if not state.get(key):
            return None
        found = SavedFragment(
            fragment, saved_values(home[key], key, state), False, _beta2(home[key])
        )
        return _checked(found, tensor, home[key])

    loaded = []
    for index, (own, each) in enumerate(zip(members, held, strict=True)):
        homes = list({id(home[keys[t]]): home[keys[t]] for t in own if t in keys}.values())
        if not own and len(saved) == len(groups):
            homes = [saved[index]]
        options = _agreed_options(homes, index)
        if len(saved) < len(groups) and not groups[index]["weight_decay"]:
            # Our group of biases and norms stays undecayed when one saved group is split.
            options.pop("weight_decay", None)
        sources = [
            [source(fragment, tensor) for fragment in layout.fragments] for tensor, layout in each
        ]
        loaded.append(Loaded(options, sources))
    return loaded


def _by_buffer(
    saved: Sequence[Group],
    state: Any,
    groups: Sequence[Group],
    held: Sequence[Sequence[TensorLayout]],
    registry: Registry,
) -> list[Loaded]:
    if [len(group["params"]) for group in saved] != [len(pairs) for pairs in held]:
        raise _other_sharding(registry.parameters[0].name)
    each = [state.get(key) or {} for group in saved for key in group["params"]]
    # torch's AdamW under FSDP1 has no state, and so no count, for an empty shard.
    step = max((float(values["step"]) for values in each if "step" in values), default=0)
    loaded = []
    for index, (group, pairs) in enumerate(zip(saved, held, strict=True)):
        sources = [
            _buffer_sources(group, state.get(key) or {}, tensor, layout, step)
            for key, (tensor, layout) in zip(group["params"], pairs, strict=True)
        ]
        loaded.append(Loaded(_agreed_options([group], index), sources))
    return loaded


def _buffer_sources(
    group: Group, buffers: State, tensor: Tensor, layout: Layout, step: float
) -> list[SavedFragment | None]:
    beta2, records = _beta2(group), group.get(RECORDS_KEY)
    if buffers.get("pieces", fragments_of(layout)) != fragments_of(layout):
        raise _other_sharding(layout.name)
    if not layout.flat:
        if records and layout.name in records:
            raise _other_sharding(layout.name)
        whole = SavedFragment(layout.fragments[0], buffers, False, beta2)
        return [_checked(whole, tensor, group) if buffers else None]
    if buffers and not has_moments(buffers):
        return [
            _checked(SavedFragment(p, buffers, True, beta2), tensor, group)
            for p in layout.fragments
        ]
    sizes = {buffers[key].numel() for key in PER_ELEMENT if isinstance(buffers.get(key), Tensor)}
    if tensor.numel() and sizes - {tensor.numel()}:
        raise _other_sharding(layout.name)
    sources: list[SavedFragment | None] = []
    for fragment in layout.fragments:
        record = None
        if records is not None:
            record = records.get(fragment.info.name)
            if record is None and buffers and tensor.requires_grad:
                raise InputError(f"The saved state knows nothing of {fragment.info.name}.")
        elif tensor.numel():
            record = {"step": buffers["step"]} if "step" in buffers else dict(buffers) or None
        elif step and tensor.requires_grad:
            record = {"step": step}
        own = buffers if tensor.numel() else {}
        found = flat_source(fragment, own, record, beta2) if record else None
        sources.append(found and _checked(found, tensor, group))
    return sources


def _other_sharding(name: str) -> InputError:
    return InputError(
        f"The saved state of {name} is one rank's part under another sharding. Resume with the "
        "same ranks and engine settings, or reshard it as docs/sharding.md describes."
    )


def _beta2(group: Group) -> float:
    if "betas" not in group:
        raise InputError("The saved groups have no betas, so this is not a state of AdamW's kind.")
    check_rates(0, group["betas"], 0, 0)
    return float(group["betas"][1])


def _agreed_options(homes: Sequence[Group], index: int) -> dict[str, Any]:
    """The options of the saved groups that one of our groups draws its parameters from."""
    options = {}
    for key in homes[0].keys() - _NOT_LOADED if homes else ():
        if all(repr(home.get(key)) == repr(homes[0][key]) for home in homes):
            options[key] = copy.deepcopy(homes[0][key])
        else:
            warnings.warn(
                f"The parameters of group {index} were saved in groups that differ in {key}, so it "
                "keeps its own. Build the optimizer with the saved groups to keep theirs.",
                stacklevel=2,
            )
    return options
