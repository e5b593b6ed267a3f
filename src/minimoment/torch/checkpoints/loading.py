"""Check a state dict, and find in it the saved values for each of the optimizer's tensors.

The state dict may be ours, `torch.optim.AdamW`'s or bitsandbytes'. `state_dict.load` calls
`split_state_dict` and then `read_checkpoint`. Neither changes the optimizer.
"""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor

from minimoment.core.dtypes import check_dtype
from minimoment.core.errors import InputError
from minimoment.step.options import check_hyperparameters
from minimoment.step.parameters import Fragment, Layout, TensorLayout
from minimoment.step.state import OWN_KEYS, PER_ELEMENT, State, has_moments, user_entries
from minimoment.torch.checkpoints import (
    LATEST_VERSION,
    LOW_BITS,
    NO_MOMENTUM_KEY,
    RECORDS_KEY,
    SHARES_KEY,
    VERSION_KEY,
    bitsandbytes,
)
from minimoment.torch.checkpoints.matching import group_parameters, match_parameters
from minimoment.torch.checkpoints.saving import zero_pieces
from minimoment.torch.checkpoints.sources import SavedFragment, flat_source
from minimoment.torch.groups import check_algorithm
from minimoment.torch.registry import Group, Registry
from minimoment.torch.roles import clean_name

#: The keys of a saved group that are not copied into the live group.
_NOT_LOADED = {
    # The optimizer keeps its own parameters and storage format.
    *("params", "param_names", "moments", "master_bits", VERSION_KEY, RECORDS_KEY, NO_MOMENTUM_KEY),
    SHARES_KEY,
    # These choose among torch's own implementations.
    *("amsgrad", "maximize", "decoupled_weight_decay"),
    *("foreach", "fused", "capturable", "differentiable"),
    # bitsandbytes puts AdEMAMix's options in every group. See `Optimizer2State.__init__`:
    # https://github.com/bitsandbytes-foundation/bitsandbytes/blob/0.50.2/bitsandbytes/optim/optimizer.py#L473
    *("alpha", "t_alpha", "t_beta3"),
}


class LoadedGroup(NamedTuple):
    """What one live group takes from a checkpoint.

    Attributes:
        options: The saved `lr`, `betas` and so on, which replace the group's.
        sources: For each of the group's tensors, the saved values of each of its fragments. None
            stands for a fragment that has no saved state.
    """

    options: dict[str, Any]
    sources: list[list[SavedFragment | None]]


def split_state_dict(checkpoint: Any) -> tuple[list[Group], dict[Any, Any]]:
    """Check the structure of a state dict of any version, and return its groups and its state."""
    if not isinstance(checkpoint, Mapping) or not {"state", "param_groups"} <= checkpoint.keys():
        raise InputError("An optimizer's state dict has the keys 'state' and 'param_groups'.")
    raw_groups, state = checkpoint["param_groups"], checkpoint["state"]
    if not isinstance(state, Mapping) or not isinstance(raw_groups, Sequence):
        raise InputError("An optimizer's 'state' is a dict, and its 'param_groups' a list.")
    groups = [_read_group(group) for group in raw_groups]

    # JSON and safetensors turn the state's integer keys into strings. The groups still have them.
    parameter_keys = {str(key): key for group in groups for key in group["params"]}
    state = {parameter_keys.get(str(key), key): values for key, values in state.items()}
    for key, values in state.items():
        if str(key) in parameter_keys:
            if not isinstance(values, Mapping | None):
                raise InputError(f"The saved state of parameter {key} is not a dict.")
        elif isinstance(values, Mapping) and ("exp_avg" in values or "correction" in values):
            raise InputError(f"The saved state has moments for {key!r}, which no saved group has.")
    return groups, state


def _read_group(group: Any) -> Group:
    """Return a checked copy of a saved group, without the notes that `saving.py` adds to betas."""
    if not (
        isinstance(group, Mapping)
        and _is_list_of(group.get("params"), int | str)
        and _is_list_of(group.get("param_names", ()), str)
    ):
        raise InputError("Each saved group must list its 'params' by number or by name.")
    result, version = dict(group), group.get(VERSION_KEY, 1)
    if isinstance(version, tuple | list) and len(version) == 2 and _are_shares(version[1]):
        result[SHARES_KEY] = dict(version[1])
        result[VERSION_KEY] = version = version[0]
    if not isinstance(version, int) or version < 0 or not 1 <= version & LOW_BITS <= LATEST_VERSION:
        raise InputError(
            f"This state has format version {version!r}, and this release reads up to "
            f"{LATEST_VERSION}. Upgrade minimoment."
        )
    check_algorithm(group)
    betas = group.get("betas")
    if version > 1 and isinstance(betas, Sequence):
        result["betas"] = betas[:2]
        if len(betas) > 3:  # Only a group without momentum lists its shapes as a fourth item.
            result[NO_MOMENTUM_KEY] = True
    return result


def _is_list_of(value: Any, item_type: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, item_type) for item in value)


def _are_shares(rows: Any) -> bool:
    return _is_list_of(rows, tuple | list) and all(
        list(map(type, row)) == [int, float] and 0 <= row[1] < 2 for row in rows
    )


def saved_shapes(checkpoint: Mapping[str, Any]) -> dict[int, tuple[int, ...]]:
    """The shape of each parameter that was saved without momentum, by its ordinal.

    This takes the original state dict, because `split_state_dict` drops the shapes.
    """
    shapes = {}
    for group in checkpoint["param_groups"]:
        for rows in group["betas"][3:]:
            for ordinal, *shape in rows:
                shapes[ordinal] = tuple(shape)
    return shapes


def saved_skipped_steps(groups: Sequence[Group]) -> int:
    """The saved `skipped_steps`, which each group stores in the high bits of its version."""
    return max((group.get(VERSION_KEY, 1) >> 32 for group in groups), default=0)


def saved_values(group: Group, key: Any, state: Mapping[Any, State]) -> State:
    """All the saved values of a whole parameter, including a record that FSDP1 has in the group."""
    record = group.get(RECORDS_KEY, {}).get(clean_name(str(key)), {})
    values = {**state[key], **record}
    if record.get("blocks"):  # Its v is shared, so its part of the buffer's v is only padding.
        values.pop("exp_avg_sq", None)
    return values


def read_checkpoint(
    saved_groups: Sequence[Group],
    state: Mapping[Any, Any],
    groups: Sequence[Group],
    layouts: Sequence[Sequence[TensorLayout]],
    registry: Registry,
    momentum: bool,
) -> list[LoadedGroup]:
    """Find the options and the checked sources for each live group.

    Args:
        saved_groups: The groups that `split_state_dict` returned.
        state: The state that `split_state_dict` returned.
        groups: The optimizer's live groups.
        layouts: For each live group, its tensors and the parts of parameters that they hold.
        registry: The optimizer's registry of parameters.
        momentum: Whether the optimizer keeps a momentum.
    """
    if _holds_flat_buffers(saved_groups, state, layouts):
        loaded = _read_flat_buffers(saved_groups, state, layouts, registry)
    else:
        loaded = _read_whole_parameters(saved_groups, state, groups, layouts, registry)

    need_momentum = momentum and not any(NO_MOMENTUM_KEY in group for group in saved_groups)
    for group, group_layouts, (options, sources) in zip(groups, layouts, loaded, strict=True):
        _check_options(group, options)
        for (tensor, layout), tensor_sources in zip(group_layouts, sources, strict=True):
            for source in tensor_sources:
                if source is None:
                    continue
                if has_moments(source.values):
                    check_dtype(layout.name, tensor)
                    if need_momentum and "exp_avg" not in source.values:
                        raise InputError(
                            f"The saved state of {source.fragment.info.name} has lost its exp_avg. "
                            "To go on without it, build the optimizer with momentum=False."
                        )
                _copy_user_entries(source.values, tensor)
    return loaded


def _check_options(group: Group, saved_options: Mapping[str, Any]) -> None:
    merged = {**group, **saved_options}
    check_hyperparameters(merged["lr"], merged["betas"], merged["eps"], merged["weight_decay"])
    if not isinstance(saved_options.get("seed", 0), Integral):
        raise InputError(f"The saved seed is {saved_options['seed']!r}, not a whole number.")


def _copy_user_entries(values: State, tensor: Tensor) -> None:
    """Replace the user's own entries by copies. Plain tensors move to the parameter's device."""
    for key, value in user_entries(values).items():
        moved = value.to(tensor.device) if type(value) is Tensor else value
        values[key] = copy.deepcopy(moved)


def _holds_flat_buffers(
    saved_groups: Sequence[Group], state: Any, layouts: Sequence[Sequence[TensorLayout]]
) -> bool:
    """Whether the state belongs to one rank's flat buffers, and not to whole parameters."""
    keys = [key for group in saved_groups for key in group["params"]]
    if any(RECORDS_KEY in group for group in saved_groups):
        # We saved it from flat buffers. If FSDP1 has gathered it since, its keys are names.
        return not all(isinstance(key, str) for key in keys)

    # torch's AdamW does not mark the state of a flat buffer, so its shapes have to tell.
    tensor_layouts = [pair for group_layouts in layouts for pair in group_layouts]
    if not any(layout.flat for _, layout in tensor_layouts) or len(keys) != len(tensor_layouts):
        return False
    for key, (tensor, layout) in zip(keys, tensor_layouts, strict=True):
        values = state.get(key)
        if not has_moments(values):
            continue
        if layout.flat and "blocks" in values:  # We saved it for a whole parameter.
            return False
        if getattr(values.get("exp_avg"), "shape", None) != tensor.shape:
            return False
    return True


def _read_whole_parameters(
    saved_groups: Sequence[Group],
    state: Any,
    groups: Sequence[Group],
    layouts: Sequence[Sequence[TensorLayout]],
    registry: Registry,
) -> list[LoadedGroup]:
    """Read a state of whole parameters. Its groups and its sharding may differ from ours."""
    parameters = [group_parameters(group, registry) for group in groups]
    trained = [
        fragment.info
        for group_layouts in layouts
        for tensor, layout in group_layouts
        if tensor.requires_grad
        for fragment in layout.fragments
    ]
    saved_keys = match_parameters(
        saved_groups=saved_groups,
        state=state,
        live_groups=parameters,
        trained=trained,
        registry=registry,
    )
    group_of_key = {key: group for group in saved_groups for key in group["params"]}

    def source_for(fragment: Fragment, tensor: Tensor) -> SavedFragment | None:
        key = saved_keys.get(fragment.info)
        if not state.get(key):
            return None
        saved_group = group_of_key[key]
        values = saved_values(saved_group, key, state)
        source = SavedFragment(fragment, values, local=False, beta2=_saved_beta2(saved_group))
        return _checked_source(source, tensor, saved_group)

    loaded = []
    for index, (infos, group_layouts) in enumerate(zip(parameters, layouts, strict=True)):
        # The options come from the saved groups that held this group's parameters.
        origins = [group_of_key[saved_keys[info]] for info in infos if info in saved_keys]
        origins = list({id(origin): origin for origin in origins}.values())
        if not infos and len(saved_groups) == len(groups):
            origins = [saved_groups[index]]
        options = _common_options(origins, index)
        if len(saved_groups) < len(groups) and not groups[index]["weight_decay"]:
            # Our group of biases and norms stays undecayed when one saved group is split.
            options.pop("weight_decay", None)
        sources = [
            [source_for(fragment, tensor) for fragment in layout.fragments]
            for tensor, layout in group_layouts
        ]
        loaded.append(LoadedGroup(options, sources))
    return loaded


def _read_flat_buffers(
    saved_groups: Sequence[Group],
    state: Any,
    layouts: Sequence[Sequence[TensorLayout]],
    registry: Registry,
) -> list[LoadedGroup]:
    """Read one rank's state under ZeRO or FSDP1. Its groups and its sharding must equal ours."""
    if [len(group["params"]) for group in saved_groups] != [len(pairs) for pairs in layouts]:
        raise _sharding_error(registry.parameters[0].name)
    # Under FSDP1, torch's AdamW has no state for an empty shard. That shard gets the highest count.
    states = [state.get(key) or {} for group in saved_groups for key in group["params"]]
    last_step = max((float(values["step"]) for values in states if "step" in values), default=0)
    loaded = []
    for index, (saved_group, group_layouts) in enumerate(zip(saved_groups, layouts, strict=True)):
        sources = [
            _buffer_sources(saved_group, state.get(key) or {}, tensor, layout, last_step)
            for key, (tensor, layout) in zip(saved_group["params"], group_layouts, strict=True)
        ]
        loaded.append(LoadedGroup(_common_options([saved_group], index), sources))
    return loaded


def _buffer_sources(
    saved_group: Group, values: State, tensor: Tensor, layout: Layout, last_step: float
) -> list[SavedFragment | None]:
    """Split the saved values of one of this rank's tensors into a source for each fragment."""
    beta2, records = _saved_beta2(saved_group), saved_group.get(RECORDS_KEY)
    if "pieces" in values and values["pieces"] != zero_pieces(layout):
        raise _sharding_error(layout.name)

    if not layout.flat:  # An ordinary parameter beside the flat buffers.
        if records and layout.name in records:
            raise _sharding_error(layout.name)
        if not values:
            return [None]
        whole = SavedFragment(layout.fragments[0], values, local=False, beta2=beta2)
        return [_checked_source(whole, tensor, saved_group)]

    if values and not has_moments(values):  # Only the user's own entries, so nothing to split.
        unsplit = [
            SavedFragment(part, values, local=True, beta2=beta2) for part in layout.fragments
        ]
        return [_checked_source(source, tensor, saved_group) for source in unsplit]

    sizes = {values[key].numel() for key in PER_ELEMENT if isinstance(values.get(key), Tensor)}
    if tensor.numel() and any(size != tensor.numel() for size in sizes):
        raise _sharding_error(layout.name)
    buffers = values if tensor.numel() else {}
    sources: list[SavedFragment | None] = []
    for fragment in layout.fragments:
        if records is None:
            record = _adamw_record(values, tensor, last_step)
        else:
            record = records.get(fragment.info.name)
            if record is None and values and tensor.requires_grad:
                raise InputError(f"The saved state knows nothing of {fragment.info.name}.")
        if record:
            source = flat_source(fragment, buffers, record, beta2=beta2)
            sources.append(_checked_source(source, tensor, saved_group))
        else:
            sources.append(None)
    return sources


def _adamw_record(values: State, tensor: Tensor, last_step: float) -> State:
    """Make a record from torch's state of a flat buffer, which has one step count for all of it."""
    if tensor.numel():
        return {"step": values["step"]} if "step" in values else dict(values)
    if last_step and tensor.requires_grad:
        return {"step": last_step}
    return {}


def _checked_source(source: SavedFragment, tensor: Tensor, saved_group: Group) -> SavedFragment:
    """Return a checked copy of a source. Unknown keys are kept only if we or torch saved them."""
    values, name = dict(source.values), source.fragment.info.name
    # Only a live state has this key. When torch restores a flattened state dict, it makes up a
    # value for each live key that the checkpoint lacks. See `_unflatten_optim_state_dict`:
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/checkpoint/state_dict.py#L869
    values.pop("passes", None)
    saved_by_us_or_torch = VERSION_KEY in saved_group or "amsgrad" in saved_group
    if not saved_by_us_or_torch:
        values = bitsandbytes.as_adamw(name, values)
        if not has_moments(values):
            raise InputError(f"The saved state of {name} has {sorted(values)}, and no moments.")
        replace(source, values=values).check(tensor)  # Its message lists the foreign keys too.
        values = {key: value for key, value in values.items() if key in OWN_KEYS}
    source = replace(source, values=values)
    source.check(tensor)
    source.check_not_cast(saved_group)
    return source


def _sharding_error(name: str) -> InputError:
    return InputError(
        f"The saved state of {name} is one rank's part under another sharding. Resume with the "
        "same ranks and engine settings, or reshard it as docs/sharding.md describes."
    )


def _saved_beta2(saved_group: Group) -> float:
    if "betas" not in saved_group:
        raise InputError("The saved groups have no betas, so this is not a state of AdamW's kind.")
    check_hyperparameters(0, saved_group["betas"], 0, 0)
    return float(saved_group["betas"][1])


def _common_options(saved_groups: Sequence[Group], group_index: int) -> dict[str, Any]:
    """The options on which these saved groups agree. Any disagreement gives a warning."""
    if not saved_groups:
        return {}
    options, first = {}, saved_groups[0]
    for key in first.keys() - _NOT_LOADED:
        if all(repr(group.get(key)) == repr(first[key]) for group in saved_groups):
            options[key] = copy.deepcopy(first[key])
        else:
            warnings.warn(
                f"The parameters of group {group_index} were saved in groups that differ in {key}, "
                "so it keeps its own. Build the optimizer with the saved groups to keep theirs.",
                stacklevel=2,
            )
    return options
