"""Our state as that of `torch.optim.AdamW`."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from minimoment.core.dtypes import dtype_name
from minimoment.core.errors import InputError
from minimoment.kernels.convert import decode_moments, decode_weights
from minimoment.kernels.formats import Format
from minimoment.kernels.table import Entry
from minimoment.step import state as states
from minimoment.step.parameters import Layout, TensorLayout
from minimoment.step.state import State
from minimoment.torch.adapter import ADAPTER
from minimoment.torch.checkpoints import NO_MOMENTUM_KEY, RECORDS_KEY, VERSION_KEY
from minimoment.torch.checkpoints.sources import SavedFragment
from minimoment.torch.device_ops import TorchOps
from minimoment.torch.engines import dtensor
from minimoment.torch.registry import Group

_ONLY_OURS = {"params", "moments", "master_bits", "seed", "muon_beta"}
_ONLY_OURS |= {VERSION_KEY, RECORDS_KEY, NO_MOMENTUM_KEY}
_SWITCHES = {
    **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
    **dict.fromkeys(("foreach", "fused")),
    "decoupled_weight_decay": True,
}


def adamw_group(group: Group, keys: Sequence[Any]) -> Group:
    """A live or saved group as torch saves one, with the parameters under these keys."""
    options = {key: value for key, value in group.items() if key not in _ONLY_OURS}
    return {**copy.deepcopy(options), **_SWITCHES, "params": list(keys)}


def adamw_step(source: SavedFragment) -> Tensor:
    steps = math.ceil(float(source.values["step"]) / source.passes)
    return torch.tensor(steps, dtype=torch.float32, device="cpu")


def write_moments(source: SavedFragment, momentum: Tensor, variance: Tensor) -> None:
    """Decode a checked source into two contiguous fp32 tensors of its fragment's size."""
    decode_moments(TorchOps(momentum.device), _entry(source, momentum), momentum, variance)
    if source.passes > 1:  # as `state.rescale_step_count` does
        momentum.mul_(source.passes**0.5)
        variance.mul_(source.passes)


def for_adamw(
    groups: Sequence[Group],
    held: Sequence[Sequence[TensorLayout]],
    live: Mapping[Tensor, State],
    master_weights: bool,
) -> dict[str, Any]:
    """What `export_state_dict` returns."""
    pairs = [pair for each in held for pair in each]
    for _, layout in pairs:
        if layout.flat:
            raise InputError(
                f"export_state_dict() cannot take {layout.name} out of the flat buffers of "
                f"{'ZeRO' if layout.flat == 'zero' else 'FSDP1'}. Save a checkpoint, and give "
                "it to `minimoment convert`."
            )
    state, masters, numbers = {}, {}, count()
    for key, (tensor, layout) in enumerate(pairs):
        values, stored = live.get(tensor) or {}, dtensor.local(tensor)
        if not states.has_moments(values):
            continue
        local = {name: dtensor.local(value) for name, value in values.items()}
        source = SavedFragment(layout.fragments[0], local, local=True, beta2=0.0)
        m, v = (stored.new_empty(stored.shape, dtype=torch.float32) for _ in range(2))
        write_moments(source, m, v)
        state[key] = {
            **copy.deepcopy(states.user_entries(values)),
            "step": adamw_step(source),
            "exp_avg": dtensor.sharded_like(tensor, m),
            "exp_avg_sq": dtensor.sharded_like(tensor, v),
        }
        if master_weights and "remainder" in values and stored.element_size() == 2:
            entry, master = _entry(source, stored), torch.empty_like(m)
            entry = replace(entry, format=replace(entry.format, weight=dtype_name(stored.dtype)))
            decode_weights(TorchOps(stored.device), entry, master)
            masters[key] = dtensor.sharded_like(tensor, master)
    packed = [adamw_group(group, [next(numbers) for _ in group["params"]]) for group in groups]
    more = {"master_weights": masters} if master_weights else {}
    return {"state": state, "param_groups": packed, **more}


def _entry(source: SavedFragment, tensor: Tensor) -> Entry:
    spec = states.StateSpec(ADAPTER, tensor, Layout((source.fragment,)), Format())
    source.fill_record(record := spec.new_record(source.fragment.info))
    return source.entry(tensor, spec.entries(record)[0])
