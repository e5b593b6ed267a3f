"""Turn the live state into what every engine's checkpoint code can carry."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minimoment.core.dtypes import dtype_name
from minimoment.core.shards import FlatShard
from minimoment.step.parameters import Layout, TensorLayout
from minimoment.step.state import PER_ELEMENT, State, variance_offsets
from minimoment.torch.checkpoints import RECORDS_KEY, VERSION_KEY
from minimoment.torch.engines import dtensor

_NOT_FOR_TORCH = "minimoment's fp8 momentum: use export_state_dict() or `minimoment convert`"


def export(packed: dict[str, Any], held: Sequence[Sequence[TensorLayout]]) -> None:
    """Rewrite torch's packed state dict. Tensors are not copied, unless FSDP1 needs it."""
    keys = {key for group in packed["param_groups"] for key in group["params"]}
    saved = {key: dict(state) for key, state in packed["state"].items() if key in keys and state}
    packed["state"] = saved | {key: v for key, v in packed["state"].items() if key not in keys}
    flattened = []
    for group, pairs in zip(packed["param_groups"], held, strict=True):
        for key, (tensor, layout) in zip(group["params"], pairs, strict=False):
            state = saved.get(key)
            if state is None or (layout.flat and "records" not in state):
                continue
            if "passes" in state:
                # Above the ordinal, because a distributed checkpoint is read by the keys that the
                # loading optimizer has, and that may be one without passes.
                state["ordinal"] |= state.pop("passes") - 1 << 32
                group[VERSION_KEY] = 2
            if layout.flat:
                group.setdefault(RECORDS_KEY, {}).update(_take_records(state, tensor, layout))
            if layout.flat == "zero":
                state["pieces"] = fragments_of(layout)
            if layout.flat == "fsdp1":
                flattened.append(state)
        if any(_misleads_torch(saved.get(key, {})) for key in group["params"]):
            # torch's AdamW cannot unpack three betas. A new key would not do: a distributed
            # checkpoint is read by our keys, and one of an earlier release would lack it.
            group["betas"] = type(group["betas"])([*group["betas"], _NOT_FOR_TORCH])
            group[VERSION_KEY] = 2
    dtypes = {state[key].dtype for state in flattened for key in PER_ELEMENT if key in state}
    if len(dtypes) > 1:
        _unify(flattened, torch.float32 if torch.float32 in dtypes else torch.bfloat16)
    for state in saved.values():
        remainder = state.get("remainder")
        if remainder is not None and remainder.dtype == torch.int16:
            # gloo cannot carry int16.
            bits = dtensor.local(remainder).view(torch.bfloat16)
            state["remainder"] = dtensor.sharded_like(remainder, bits)


def _misleads_torch(state: State) -> bool:
    """Whether `torch.optim.AdamW` would find all its keys here, and take codes for numbers."""
    complete = {"step", "exp_avg", "exp_avg_sq"} <= state.keys()
    return complete and not state["exp_avg"].is_floating_point()


def fragments_of(layout: Layout) -> list[list[Any]]:
    """[name, start, stop, offset in the partition] of each parameter in a ZeRO partition."""
    return [
        [fragment.info.name, fragment.shard.start, fragment.shard.stop, fragment.offset]
        for fragment in layout.fragments
        if isinstance(fragment.shard, FlatShard)
    ]


def _take_records(state: State, tensor: Tensor, layout: Layout) -> dict[str, State]:
    """Leave only tensors of the buffer's own shape in its state, and return the rest by name."""
    offsets = variance_offsets(layout)
    if offsets and any(fragment.info.blocks.rule == "element" for fragment in layout.fragments):
        dtype = torch.float32 if state["exp_avg"].dtype == torch.float32 else torch.bfloat16
        spread = torch.zeros_like(tensor, dtype=dtype)
        for fragment, start, stop in zip(layout.fragments, offsets, offsets[1:], strict=False):
            if stop > start:
                spread[fragment.offset : fragment.offset + stop - start] = state["exp_avg_sq"][
                    start:stop
                ]
        state["exp_avg_sq"] = spread
    dtypes = {key: dtype_name(state[key].dtype) for key in PER_ELEMENT if key in state}
    return {
        fragment.info.name: {**record, "dtypes": dtypes}
        for fragment, record in zip(layout.fragments, state.pop("records"), strict=True)
    }


def _unify(states: Sequence[State], carrier: torch.dtype) -> None:
    """FSDP1 gathers all state in one dtype. Values are exact in it; `dtypes` has the way back."""
    for state in states:
        for key in PER_ELEMENT:
            if key in state and (state[key].dtype, carrier) != (torch.int16, torch.bfloat16):
                state[key] = state[key].to(carrier)
