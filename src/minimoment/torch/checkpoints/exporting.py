"""Translate our state into that of `torch.optim.AdamW`: two fp32 moments for every element.

`optimizer.export_state_dict()` calls `adamw_state_dict`. `minimoment convert` uses the three
functions after it, to translate a checkpoint one tensor at a time.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from minimoment.core.dtypes import dtype_name
from minimoment.core.errors import InputError
from minimoment.kernels.convert import decode_moments, decode_weights
from minimoment.kernels.formats import Format
from minimoment.kernels.table import Entry
from minimoment.step.parameters import Layout, TensorLayout
from minimoment.step.state import State, StateSpec, has_moments, user_entries
from minimoment.torch.adapter import ADAPTER
from minimoment.torch.checkpoints import NO_MOMENTUM_KEY, RECORDS_KEY, SHARES_KEY, VERSION_KEY
from minimoment.torch.checkpoints.sources import SavedFragment
from minimoment.torch.device_ops import TorchOps
from minimoment.torch.engines import dtensor
from minimoment.torch.registry import Group

#: The keys of our groups that are not copied into torch's.
_DROPPED_KEYS = {
    *("params", "moments", "master_bits", "seed", "muon_beta"),
    *(VERSION_KEY, RECORDS_KEY, NO_MOMENTUM_KEY, SHARES_KEY),
}
#: The options that torch's AdamW has in each group and we lack, with their default values.
_ADAMW_DEFAULTS = {
    "amsgrad": False,
    "maximize": False,
    "capturable": False,
    "differentiable": False,
    "foreach": None,
    "fused": None,
    "decoupled_weight_decay": True,
}


def adamw_state_dict(
    groups: Sequence[Group],
    layouts: Sequence[Sequence[TensorLayout]],
    live_state: Mapping[Tensor, State],
    master_weights: bool,
) -> dict[str, Any]:
    """Build a state dict that `torch.optim.AdamW` loads, from copies of the live state."""
    tensor_layouts = [pair for group_layouts in layouts for pair in group_layouts]
    for _, layout in tensor_layouts:
        if layout.flat:
            raise InputError(
                f"export_state_dict() cannot take {layout.name} out of the flat buffers of "
                f"{'ZeRO' if layout.flat == 'zero' else 'FSDP1'}. Save a checkpoint, and give "
                "it to `minimoment convert`."
            )

    state, masters = {}, {}
    for key, (tensor, layout) in enumerate(tensor_layouts):
        values = live_state.get(tensor) or {}
        if not has_moments(values):
            continue
        weight = dtensor.local(tensor)
        local_values = {name: dtensor.local(value) for name, value in values.items()}
        source = SavedFragment(layout.fragments[0], local_values, local=True, beta2=0.0)
        momentum = weight.new_empty(weight.shape, dtype=torch.float32)
        variance = torch.empty_like(momentum)
        write_moments(source, momentum, variance)
        state[key] = {
            **copy.deepcopy(user_entries(values)),
            "step": adamw_step(source),
            "exp_avg": dtensor.sharded_like(tensor, momentum),
            "exp_avg_sq": dtensor.sharded_like(tensor, variance),
        }
        if master_weights and "remainder" in values and weight.element_size() == 2:
            masters[key] = dtensor.sharded_like(tensor, _master_weight(source, weight))

    saved_groups, first_key = [], 0
    for group in groups:
        end_key = first_key + len(group["params"])
        saved_groups.append(adamw_group(group, keys=range(first_key, end_key)))
        first_key = end_key

    state_dict: dict[str, Any] = {"state": state, "param_groups": saved_groups}
    if master_weights:
        state_dict["master_weights"] = masters
    return state_dict


def adamw_group(group: Group, keys: Sequence[Any]) -> Group:
    """Translate a live or saved group into one of torch's, whose parameters have these keys."""
    options = {key: value for key, value in group.items() if key not in _DROPPED_KEYS}
    return {**copy.deepcopy(options), **_ADAMW_DEFAULTS, "params": list(keys)}


def adamw_step(source: SavedFragment) -> Tensor:
    """torch's `step`. It counts optimizer steps, where ours may count backward passes."""
    steps = math.ceil(float(source.values["step"]) / source.passes)
    return torch.tensor(steps, dtype=torch.float32, device="cpu")


def write_moments(source: SavedFragment, momentum: Tensor, variance: Tensor) -> None:
    """Decode a checked source into two contiguous fp32 tensors of its fragment's size."""
    decode_moments(TorchOps(momentum.device), _table_entry(source, momentum), momentum, variance)
    # Moments of single backward passes become those of whole steps. `rescale_step_count` in
    # `step/state.py` explains the factors.
    if source.passes > 1:
        momentum.mul_(source.passes**0.5)
        variance.mul_(source.passes)


def _master_weight(source: SavedFragment, weight: Tensor) -> Tensor:
    """Join a 16-bit weight and its remainder into one fp32 tensor."""
    entry = _table_entry(source, weight)
    entry = replace(entry, format=replace(entry.format, weight=dtype_name(weight.dtype)))
    master = weight.new_empty(weight.shape, dtype=torch.float32)
    decode_weights(TorchOps(weight.device), entry, master)
    return master


def _table_entry(source: SavedFragment, tensor: Tensor) -> Entry:
    """Describe the source as the decoding kernels need it, with `tensor` as its weight."""
    spec = StateSpec(ADAPTER, tensor, Layout((source.fragment,)), Format())
    record = spec.new_record(source.fragment.info)
    source.fill_record(record)
    return source.entry(tensor, spec.entries(record)[0])
