"""Rewrite the live state into a form that every sharding engine's checkpoint code can carry.

`state_dict.save` calls `to_saved_form` on the result of `torch.optim.Optimizer.state_dict`.

Later versions of the format add no key. They put their numbers in the high bits of version 1's
integers, or in a tuple with its values. The reason is that `torch.distributed.checkpoint` reads the
keys that the loading optimizer has, and fails if an older checkpoint lacks one. See
`create_default_local_load_plan`:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/checkpoint/default_planner.py#L495
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minimoment.core.dtypes import dtype_name
from minimoment.core.shards import FlatShard
from minimoment.kernels.formats import Format
from minimoment.step.parameters import Layout, TensorLayout
from minimoment.step.state import (
    PER_ELEMENT,
    State,
    has_moments,
    records_of,
    rms_bits,
    variance_offsets,
)
from minimoment.torch.checkpoints import LOW_BITS, ONLY_A_RECORD, RECORDS_KEY, VERSION_KEY
from minimoment.torch.checkpoints.packing import pack_column_shards, unpack_remainder
from minimoment.torch.engines import dtensor
from minimoment.torch.registry import Group

_NOT_FOR_TORCH = "minimoment's own format: use export_state_dict() or `minimoment convert`"


class _TensorState(NamedTuple):
    """One of the optimizer's tensors, with the shallow copy of its state that is being saved."""

    state: State
    tensor: Tensor
    layout: Layout


def to_saved_form(
    state_dict: dict[str, Any], layouts: Sequence[Sequence[TensorLayout]], skipped_steps: int
) -> None:
    """Rewrite torch's state dict in place. A tensor is copied only if an engine requires it."""
    # torch hands out the live dicts, which must not be edited.
    keys = {key for group in state_dict["param_groups"] for key in group["params"]}
    live_state = state_dict["state"]
    states = {key: dict(state) for key, state in live_state.items() if key in keys and state}
    other_entries = {key: value for key, value in live_state.items() if key not in keys}
    state_dict["state"] = states | other_entries

    fsdp1_states = []
    for group, group_layouts in zip(state_dict["param_groups"], layouts, strict=True):
        initialized = []
        for key, (tensor, layout) in zip(group["params"], group_layouts, strict=False):
            required_key = "records" if layout.flat else "step"
            if required_key in states.get(key, ()):
                initialized.append(_TensorState(states[key], tensor, layout))
        _mark_version(group, initialized, skipped_steps)
        for state, tensor, layout in initialized:
            if layout.flat:
                _rewrite_flat_buffer(state, tensor, layout, group)
            else:
                _rewrite_parameter(state, group)
            if layout.flat == "fsdp1":
                fsdp1_states.append(state)
    _cast_to_one_dtype(fsdp1_states)

    for state in states.values():
        remainder = state.get("remainder")
        if remainder is not None and remainder.dtype == torch.int16:
            # gloo's collectives do not support int16, so the same bits travel as bfloat16. See
            # `GENERATE_ALL_TYPES`:
            # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/csrc/distributed/c10d/ProcessGroupGlooDetail.hpp#L54
            bits = dtensor.local(remainder).view(torch.bfloat16)
            state["remainder"] = dtensor.sharded_like(remainder, bits)


def add_gradient_shares(group: Group, shares: Mapping[int, float]) -> None:
    """Add the shares of `layerwise`'s predicted clip to a group that is in its saved form."""
    if shares:
        group[VERSION_KEY] = (group[VERSION_KEY] & ~LOW_BITS) | 4, tuple(shares.items())


def _mark_version(group: Group, tensors: Sequence[_TensorState], skipped_steps: int) -> None:
    """Raise the group's version as far as its state requires, and add the notes to its `betas`."""
    states = [item.state for item in tensors]
    if group["master_bits"] == 20 and any("remainder" in state for state in states):
        group[VERSION_KEY] = 2

    if any(_torch_would_misread(state) for state in states):
        # A third item in `betas` makes torch's AdamW fail at its first step. See `Adam.step`:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/adam.py#L236
        betas = [*group["betas"], _NOT_FOR_TORCH]
        # `minimoment convert` takes each shape from the momentum. If there is none, it needs these.
        shapes = tuple(
            (record["ordinal"], *fragment.info.role.shape)
            for state, _, layout in tensors
            for record, fragment in zip(records_of(state), layout.fragments, strict=True)
            if "exp_avg" not in state
        )
        if shapes:
            betas.append(shapes)
        group["betas"] = type(group["betas"])(betas)
        group[VERSION_KEY] = 2

    records = [record for state in states for record in records_of(state)]
    if skipped_steps or any(_has_seen_a_gradient(record) for record in records):
        group[VERSION_KEY] = (skipped_steps << 32) | 3


def _torch_would_misread(state: State) -> bool:
    """Whether `torch.optim.AdamW` might accept this state and then train wrongly from it.

    It might start afresh without a momentum, take backward passes for steps, or take fp8 codes for
    numbers.
    """
    if "exp_avg" not in state or any("passes" in record for record in records_of(state)):
        return True
    return {"step", "exp_avg_sq"} <= state.keys() and not state["exp_avg"].is_floating_point()


def _tracks_gradient_rms(record: State) -> bool:
    """Whether a record keeps the RMS of its last two gradients, for `max_grad_ratio`.

    Only a record with a shared v does. One from an earlier release's pickle has no room for them
    until its next step.
    """
    return "shared_sq" in record and record["correction"].ndim == 1


def _has_seen_a_gradient(record: State) -> bool:
    if not _tracks_gradient_rms(record):
        return False
    last_rms, _ = rms_bits(record)
    return last_rms != 0


def _rewrite_parameter(state: State, group: Group) -> None:
    _encode_record(state)
    if group["master_bits"] == 20 and "remainder" in state:
        state["remainder"] = pack_column_shards(state["remainder"])


def _rewrite_flat_buffer(state: State, tensor: Tensor, layout: Layout, group: Group) -> None:
    """Give every state tensor the buffer's shape, and move the records into the group.

    ZeRO and FSDP1 cut and gather each state tensor as they do the buffer itself.
    """
    _pad_variance(state, tensor, layout, moments=group["moments"])
    # A remainder can be packed here: FSDP1 does not flatten a parameter if it shards nothing.
    if "remainder" in state:
        state["remainder"] = unpack_remainder(state["remainder"])

    dtypes = {key: dtype_name(state[key].dtype) for key in PER_ELEMENT if key in state}
    saved_records = group.setdefault(RECORDS_KEY, {})
    for fragment, live_record in zip(layout.fragments, state.pop("records"), strict=True):
        record = {**live_record, "dtypes": dtypes}
        _encode_record(record)
        saved_records[fragment.info.name] = record

    if layout.flat == "zero":
        state["pieces"] = zero_pieces(layout)
        if "exp_avg" not in state:
            state["partition_size"] = tensor.numel()
    elif not has_moments(state):  # FSDP1 cannot load an empty state.
        state.update(ONLY_A_RECORD)


def _pad_variance(state: State, tensor: Tensor, layout: Layout, moments: str) -> None:
    """If only some of a buffer's parameters have a per-element v, pad it to the buffer's shape."""
    offsets = variance_offsets(layout)
    if not offsets or all(fragment.info.blocks.rule != "element" for fragment in layout.fragments):
        return
    if "exp_avg_sq" in state:
        dtype = state["exp_avg_sq"].dtype
    else:  # This rank holds no element of those parameters.
        dtype = getattr(torch, Format(moments=moments).v_codec.dtype)
    padded = torch.zeros_like(tensor, dtype=dtype)
    for fragment, start, stop in zip(layout.fragments, offsets, offsets[1:], strict=False):
        if stop > start:
            values = state["exp_avg_sq"][start:stop]
            padded[fragment.offset : fragment.offset + stop - start] = values
    state["exp_avg_sq"] = padded


def _encode_record(record: State) -> None:
    """Reduce a live record to the keys and shapes of version 1. `SavedFragment` undoes this.

    `passes` moves to the high bits of `ordinal`. The two gradient RMS values move from
    `correction` to the high bits of `blocks`.
    """
    if "passes" in record:
        record["ordinal"] |= (record.pop("passes") - 1) << 32
    if _tracks_gradient_rms(record):
        last_rms, earlier_rms = rms_bits(record)
        record["blocks"] |= (last_rms << 32) | (earlier_rms << 64)
    if "correction" in record:
        record["correction"] = record["correction"].reshape(-1)[0]


def zero_pieces(layout: Layout) -> list[list[Any]]:
    """The saved `pieces` of a ZeRO partition: [name, start, stop, offset] for each parameter.

    The parameter's elements from `start` to `stop` begin at `offset` in the partition.
    """
    return [
        [fragment.info.name, fragment.shard.start, fragment.shard.stop, fragment.offset]
        for fragment in layout.fragments
        if isinstance(fragment.shard, FlatShard)
    ]


def _cast_to_one_dtype(states: Sequence[State]) -> None:
    """Cast FSDP1's states without loss to a common dtype. Each record's `dtypes` has the real ones.

    FSDP1 refuses to gather a state with several dtypes. See `_convert_all_state_info`:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_optim_utils.py#L1376
    """
    dtypes = {state[key].dtype for state in states for key in PER_ELEMENT if key in state}
    if len(dtypes) <= 1:
        return
    common_dtype = torch.float32 if torch.float32 in dtypes else torch.bfloat16
    for state in states:
        for key in PER_ELEMENT:
            if key not in state:
                continue
            if state[key].dtype == torch.int16 and common_dtype == torch.bfloat16:
                continue  # A cast would round it. The caller views its bits as bfloat16.
            state[key] = state[key].to(common_dtype)
