"""`FullyShardedDataParallel`. All that we assume of its internals is here.

It joins the parameters of a unit in one `FlatParameter` and gives each rank a slice. The optimizer
gets that slice or, with `use_orig_params`, a flat view of it for each parameter.
"""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.core.shards import FlatShard
from minimoment.core.tracked import Piece, Tracked
from minimoment.torch.engines.holding import Holding


class Flattened(NamedTuple):
    """One place in the model where a flattened parameter is used.

    Attributes:
        tensor: What the optimizer is given for it.
        position: Its number in the flat parameter.
    """

    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    tensor: Tensor
    position: int
    handle: Any


def is_flattened(tensor: Tensor) -> bool:
    return getattr(tensor, "_fsdp_flattened", False)


@contextmanager
def _internals() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise InputError(
            f"minimoment does not know the internals of FSDP in torch {torch.__version__} "
            f"({error}). Use fully_shard, or a release named in docs/sharding.md."
        ) from error


def flattened(model: nn.Module) -> Iterator[Flattened]:
    """Every use of a parameter that FSDP has flattened within `model`."""
    module = sys.modules.get("torch.distributed.fsdp")
    for unit in module.FullyShardedDataParallel.fsdp_modules(model) if module else ():
        with _internals():
            handle = unit._handle
            if handle is None:
                continue
            flat = handle.flat_param
            if any(extension is not None for extension in flat._param_extensions):
                raise InputError(
                    "minimoment cannot step tensor-parallel parameters inside "
                    "FullyShardedDataParallel. Use fully_shard with tensor parallelism."
                )
            places = {(info.module, info.param_name): i for i, info in enumerate(flat._param_infos)}
            for alias in flat._shared_param_infos:
                first = places[alias.prim_module, alias.prim_param_name]
                places[alias.module, alias.param_name] = first
            for (owner, attribute), i in places.items():
                tensor = flat._params[i] if handle._use_orig_params else flat
                yield Flattened(owner, attribute, tuple(flat._shapes[i]), tensor, i, handle)


def outermost_modules() -> list[nn.Module]:
    """The outermost FSDP modules alive. A flattened parameter has no link back to its own."""
    wrapper = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
    units = [found for found in gc.get_objects() if issubclass(type(found), wrapper)]
    units = [unit for unit in units if hasattr(unit, "_handle")]
    inner = {module for unit in units for module in unit.modules() if module is not unit}
    return [unit for unit in units if unit not in inner]


def holding(handle: Any, members: Sequence[tuple[Tracked, int]]) -> Holding:
    """The holding of a tensor that stands for these (parameter, position in the flat one)."""
    pieces = []
    with _internals():
        for tracked, position in members:
            info = handle.flat_param._shard_param_infos[position]
            shard, offset = FlatShard(0, 0), 0
            if info.in_shard:
                shard = FlatShard(info.intra_param_start_idx, info.intra_param_end_idx + 1)
                offset = 0 if handle._use_orig_params else info.offset_in_shard
            pieces.append(Piece(tracked, shard, offset))
        peers = (handle.process_group,) if handle.uses_sharded_strategy else ()
    return Holding(tuple(pieces), peers, "fsdp1")
