"""The state of one tensor in `param_groups`, and its entries in the work table.

The per-element tensors have the shape and the sharding of the tensor. Each parameter also has a
small record that is the same on every rank: `step`, `correction`, `ordinal`, `blocks` (their
fingerprint) and, if v is shared, `shared_sq`. A flat buffer lists its parameters' records under
`records`; for any other tensor the record is the state itself.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from minimoment.core.formats import Format
from minimoment.core.tracked import Tracked
from minimoment.kernels import noise
from minimoment.kernels.table import Entry
from minimoment.torch.arrays import dtype_name
from minimoment.torch.engines import dtensor
from minimoment.torch.engines.holding import Holding

State = dict[str, Any]
PER_ELEMENT = ("exp_avg", "exp_avg_sq", "remainder")
_TENSORS = (*PER_ELEMENT, "step", "correction", "shared_sq")
#: Any other key of a state is the user's. It is carried along, and never looked into.
OWN_KEYS = frozenset({*_TENSORS, "ordinal", "blocks", "records", "pieces", "dtypes"})


def users_part(state: State) -> State:
    return {key: value for key, value in state.items() if key not in OWN_KEYS}


def has_moments(state: State | None) -> bool:
    """Whether the optimizer has put anything in a state. The user may have come first."""
    return not OWN_KEYS.isdisjoint(state or ())


def format_of(tensor: Tensor, group: Mapping[str, Any]) -> Format:
    return Format(dtype_name(tensor.dtype), group["moments"], group["master_bits"])


def records_of(state: State) -> list[State]:
    return state.get("records", [state])


def variance_offsets(holding: Holding) -> list[int] | None:
    """Where each piece's own v begins, and last their length, if only some pieces have one.

    Where all have one, it lies as the momentum does.
    """
    if all(piece.tracked.blocks.rule == "element" for piece in holding.pieces):
        return None
    sizes = (p.shard.numel if p.tracked.blocks.rule == "element" else 0 for p in holding.pieces)
    return list(accumulate(sizes, initial=0))


def buffer_types(tensor: Tensor, holding: Holding, form: Format) -> dict[str, tuple[Any, str]]:
    """The local shape and the dtype of each per-element tensor that the state must have."""
    shape, offsets = dtensor.local(tensor).shape, variance_offsets(holding)
    types: dict[str, tuple[Any, str]] = {"exp_avg": (shape, form.momentum)}
    if offsets is None:
        types["exp_avg_sq"] = shape, form.variance
    elif offsets[-1]:
        types["exp_avg_sq"] = torch.Size(offsets[-1:]), form.variance
    if form.remainder:
        types["remainder"] = shape, form.remainder
    return types


def new_state(tensor: Tensor, holding: Holding, form: Format) -> State:
    """The state before the first step."""
    device, state = dtensor.local(tensor).device, State()
    for key, (shape, dtype) in buffer_types(tensor, holding, form).items():
        zeros = torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
        state[key] = dtensor.sharded_like(tensor, zeros)
    records = [new_record(piece.tracked, device) for piece in holding.pieces]
    return {**state, "records": records} if holding.flat else {**records[0], **state}


def new_record(tracked: Tracked, device: torch.device) -> State:
    record: State = {
        "step": torch.zeros((), dtype=torch.int64, device=device),
        "correction": torch.zeros((), dtype=torch.float32, device=device),
        "ordinal": tracked.ordinal,
        "blocks": tracked.blocks.fingerprint,
    }
    if tracked.blocks.shared:
        record["shared_sq"] = torch.zeros(tracked.blocks.shared, dtype=torch.float32, device=device)
    return record


def is_current(state: State, tensor: Tensor, holding: Holding, form: Format) -> bool:
    """Whether the kernels can use the state as it is: every size, dtype and device is right."""
    device = dtensor.local(tensor).device

    def matches(value: Any, shape: Any, dtype: str) -> bool:
        value = dtensor.local(value)
        if not isinstance(value, Tensor) or not value.is_contiguous():
            return False
        return (value.shape, dtype_name(value.dtype), value.device) == (shape, dtype, device)

    types, records = buffer_types(tensor, holding, form), records_of(state)
    return (
        all((key in state) == (key in types) for key in PER_ELEMENT)
        and all(matches(state[key], *kind) for key, kind in types.items())
        and len(records) == len(holding.pieces)
        and all(
            record.get("blocks") == blocks.fingerprint
            and matches(record.get("step"), (), "int64")
            and matches(record.get("correction"), (), "float32")
            and (not blocks.shared or matches(record.get("shared_sq"), (blocks.shared,), "float32"))
            for record, blocks in zip(
                records, (piece.tracked.blocks for piece in holding.pieces), strict=True
            )
        )
    )


def entries(
    state: State, tensor: Tensor, holding: Holding, form: Format, seed: int
) -> Iterator[Entry]:
    """An entry for each piece. The caller fills in what depends on the step's gradients."""
    momentum, variance, remainder = (dtensor.local(state.get(key)) for key in PER_ELEMENT)
    offsets = variance_offsets(holding) or [piece.offset for piece in holding.pieces]
    for piece, record, offset in zip(holding.pieces, records_of(state), offsets, strict=False):
        blocks = piece.tracked.blocks
        yield Entry(
            blocks=blocks,
            slabs=piece.shard.slabs(blocks.view),
            format=form,
            gradient_dtype=form.weight,
            group=0,
            source=0,
            decays=piece.tracked.decays,
            stream=noise.stream(seed, record["ordinal"]),
            offset=piece.offset,
            variance_offset=offset,
            weight=dtensor.local(tensor),
            remainder=remainder,
            momentum=momentum,
            variance=variance if blocks.rule == "element" else None,
            shared=record.get("shared_sq"),
            step=record["step"],
            correction=record["correction"],
        )


def addresses(state: State) -> list[int]:
    """Where the state's tensors lie. A work table is valid for as long as these stay the same."""
    found = []
    for key, value in state.items():
        if type(value) is int or key not in OWN_KEYS:
            continue
        if type(value) is Tensor:
            found.append(value.data_ptr())
        elif key == "records":
            found += [address for record in value for address in addresses(record)]
        elif isinstance(value, Tensor):
            found.append(dtensor.local(value).data_ptr())
    return found
