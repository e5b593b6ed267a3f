"""Turn the live state into what every engine's checkpoint code can carry."""

from collections.abc import Sequence
from typing import Any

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
from minimoment.torch.checkpoints import ONLY_A_RECORD, RECORDS_KEY, VERSION_KEY
from minimoment.torch.checkpoints.packing import as_in_one_process, unpacked
from minimoment.torch.engines import dtensor

_NOT_FOR_TORCH = "minimoment's own format: use export_state_dict() or `minimoment convert`"


def export(packed: dict[str, Any], held: Sequence[Sequence[TensorLayout]], skipped: int) -> None:
    """Rewrite torch's packed state dict. Tensors are not copied, unless an engine needs it."""
    keys = {key for group in packed["param_groups"] for key in group["params"]}
    saved = {key: dict(state) for key, state in packed["state"].items() if key in keys and state}
    packed["state"] = saved | {key: v for key, v in packed["state"].items() if key not in keys}
    flattened = []
    for group, pairs in zip(packed["param_groups"], held, strict=True):
        own = [
            (saved[key], tensor, layout)
            for key, (tensor, layout) in zip(group["params"], pairs, strict=False)
            if ("records" if layout.flat else "step") in saved.get(key, ())
        ]
        _mark_version(group, own, skipped)
        for state, tensor, layout in own:
            if layout.flat:
                records = _take_records(state, tensor, layout, group["moments"])
                group.setdefault(RECORDS_KEY, {}).update(records)
            else:
                _fold(state)
                if group["master_bits"] == 20 and "remainder" in state:
                    state["remainder"] = as_in_one_process(state["remainder"])
            if layout.flat == "zero":
                state["pieces"] = fragments_of(layout)
                state |= {} if "exp_avg" in state else {"partition_size": tensor.numel()}
            if layout.flat == "fsdp1":
                state |= {} if has_moments(state) else ONLY_A_RECORD
                flattened.append(state)
    dtypes = {state[key].dtype for state in flattened for key in PER_ELEMENT if key in state}
    if len(dtypes) > 1:
        _unify(flattened, torch.float32 if torch.float32 in dtypes else torch.bfloat16)
    for state in saved.values():
        remainder = state.get("remainder")
        if remainder is not None and remainder.dtype == torch.int16:
            # gloo cannot carry int16.
            bits = dtensor.local(remainder).view(torch.bfloat16)
            state["remainder"] = dtensor.sharded_like(remainder, bits)


def _mark_version(
    group: dict[str, Any], own: Sequence[tuple[State, Tensor, Layout]], skipped: int
) -> None:
    """What later versions add goes under the keys of version 1.

    A distributed checkpoint is read by the keys that the loading optimizer has, whatever saved it.
    """
    if group["master_bits"] == 20 and any("remainder" in state for state, _, _ in own):
        group[VERSION_KEY] = 2
    if any(_misleads_torch(state) for state, _, _ in own):
        # Without a momentum, nothing else has the shapes that `minimoment convert` needs.
        shapes = tuple(
            (record["ordinal"], *fragment.info.role.shape)
            for state, _, layout in own
            for record, fragment in zip(records_of(state), layout.fragments, strict=True)
            if "exp_avg" not in state
        )
        # torch's AdamW cannot unpack more than two betas.
        notes = (_NOT_FOR_TORCH, shapes) if shapes else (_NOT_FOR_TORCH,)
        group["betas"] = type(group["betas"])([*group["betas"], *notes])
        group[VERSION_KEY] = 2
    records = (record for state, _, _ in own for record in records_of(state))
    if skipped or any(rms_bits(record)[0] for record in records if _has_sizes(record)):
        group[VERSION_KEY] = skipped << 32 | 3


def _misleads_torch(state: State) -> bool:
    """Whether `torch.optim.AdamW` might start afresh, or take codes or passes for its numbers."""
    if "exp_avg" not in state or any("passes" in record for record in records_of(state)):
        return True
    return {"step", "exp_avg_sq"} <= state.keys() and not state["exp_avg"].is_floating_point()


def _has_sizes(record: State) -> bool:
    """One that an earlier release pickled has none until its next step."""
    return "shared_sq" in record and record["correction"].ndim == 1


def _fold(record: State) -> State:
    """Put the passes above the ordinal, and the last gradients' sizes above the blocks."""
    if "passes" in record:
        record["ordinal"] |= record.pop("passes") - 1 << 32
    if _has_sizes(record):
        last, earlier = rms_bits(record)
        record["blocks"] |= last << 32 | earlier << 64
    if "correction" in record:
        record["correction"] = record["correction"].reshape(-1)[0]
    return record


def fragments_of(layout: Layout) -> list[list[Any]]:
    """[name, start, stop, offset in the partition] of each parameter in a ZeRO partition."""
    return [
        [fragment.info.name, fragment.shard.start, fragment.shard.stop, fragment.offset]
        for fragment in layout.fragments
        if isinstance(fragment.shard, FlatShard)
    ]


def _take_records(state: State, tensor: Tensor, layout: Layout, moments: str) -> dict[str, State]:
    """Leave only tensors of the buffer's own shape in its state, and return the rest by name."""
    offsets = variance_offsets(layout)
    if offsets and any(fragment.info.blocks.rule == "element" for fragment in layout.fragments):
        unheld = getattr(torch, Format(moments=moments).variance.dtype)
        dtype = state["exp_avg_sq"].dtype if "exp_avg_sq" in state else unheld
        spread = torch.zeros_like(tensor, dtype=dtype)
        for fragment, start, stop in zip(layout.fragments, offsets, offsets[1:], strict=False):
            if stop > start:
                spread[fragment.offset : fragment.offset + stop - start] = state["exp_avg_sq"][
                    start:stop
                ]
        state["exp_avg_sq"] = spread
    if "remainder" in state:  # FSDP1 leaves a parameter its shape where it shards nothing
        state["remainder"] = unpacked(state["remainder"])
    dtypes = {key: dtype_name(state[key].dtype) for key in PER_ELEMENT if key in state}
    return {
        fragment.info.name: _fold({**record, "dtypes": dtypes})
        for fragment, record in zip(layout.fragments, state.pop("records"), strict=True)
    }


def _unify(states: Sequence[State], carrier: torch.dtype) -> None:
    """FSDP1 gathers all state in one dtype. Values are exact in it; `dtypes` has the way back."""
    for state in states:
        for key in PER_ELEMENT:
            if key in state and (state[key].dtype, carrier) != (torch.int16, torch.bfloat16):
                state[key] = state[key].to(carrier)
