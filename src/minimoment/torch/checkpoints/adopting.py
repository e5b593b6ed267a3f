"""Build a tensor's live state from sources, converting where the formats differ."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minimoment.core.tracked import Piece
from minimoment.kernels.convert import convert, variance_sums
from minimoment.torch import state as states
from minimoment.torch.arrays import TorchArrays
from minimoment.torch.checkpoints.sources import Source
from minimoment.torch.collective import add_over_peers
from minimoment.torch.engines import dtensor
from minimoment.torch.engines.holding import Holding
from minimoment.torch.registry import Group
from minimoment.torch.state import PER_ELEMENT, State


def adopt(tensor: Tensor, holding: Holding, group: Group, found: Sequence[Source | None]) -> State:
    """A new state in the group's format, from a checked source (or None) for each piece."""
    users = {k: v for s in filter(None, found) for k, v in states.users_part(s.values).items()}
    found = [source if source and states.has_moments(source.values) else None for source in found]
    form, arrays = states.format_of(tensor, group), TorchArrays(dtensor.local(tensor).device)
    state = states.new_state(tensor, holding, form) | users
    for source, record in zip(found, states.records_of(state), strict=True):
        if source:
            source.fill_record(record)
    for source, new in zip(
        found, states.entries(state, tensor, holding, form, group["seed"]), strict=True
    ):
        if source is None:
            continue
        old, sums = source.entry(tensor, new), None
        if old.shared is None and new.shared is not None:
            sums = variance_sums(arrays, old, new)
            add_over_peers([(sums, holding.peers)])
        convert(arrays, old, new, sums)
    return state


def flat_source(piece: Piece, buffers: State, record: State, beta2: float, **at: int) -> Source:
    """A piece's part of a flat buffer's state. `at` moves where it begins in some of them."""
    values = {**states.users_part(buffers), **record}
    for key in PER_ELEMENT:
        buffer: Any = buffers.get(key)
        if isinstance(buffer, Tensor):
            start = at.get(key, piece.offset)
            values[key] = buffer.reshape(-1)[start : start + piece.shard.numel]
        elif not piece.shard.numel and key in record.get("dtypes", PER_ELEMENT[:2]):
            # FSDP1 hands back nothing for a parameter of which this rank holds nothing.
            values[key] = torch.zeros(0)
    if record.get("blocks"):
        values.pop("exp_avg_sq", None)
    return Source(piece, values, local=True, beta2=beta2)


def live_sources(state: State, holding: Holding, beta2: float) -> list[Source]:
    """A live state as sources, for when its tensor's dtype, device or format has changed."""
    if not holding.flat or not states.has_moments(state):
        return [Source(piece, state, local=False, beta2=beta2) for piece in holding.pieces]
    offsets = states.variance_offsets(holding) or [piece.offset for piece in holding.pieces]
    return [
        flat_source(piece, state, record, beta2, exp_avg_sq=offset)
        for piece, record, offset in zip(holding.pieces, state["records"], offsets, strict=False)
    ]
