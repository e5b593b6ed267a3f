"""`FullyShardedDataParallel`. All that we assume of its internals is here.

It joins the parameters of a unit in one `FlatParameter` and gives each rank a slice. The optimizer
gets that slice or, with `use_orig_params`, a flat view of it for each parameter.
"""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.core.shards import FlatShard
from minimoment.step.parameters import Fragment, Layout, ParameterInfo
from minimoment.torch.engines.base import Flattened, Gathered, ShardingEngine


class FSDP1(ShardingEngine):
    def is_flattened(self, tensor: Tensor) -> bool:
        return getattr(tensor, "_fsdp_flattened", False)

    def flattened(self, model: nn.Module) -> Iterator[Flattened]:
        with _internals():
            for unit in _units(model):
                yield from _uses(unit)

    def gathered(self, model: nn.Module) -> Iterator[Gathered]:
        with _internals():
            for unit in _units(model):
                yield from (_gathered(unit._handle.flat_param, use) for use in _uses(unit))

    def wrapped_models(self) -> list[nn.Module]:
        """The outermost FSDP modules alive.

        `Optimizer(model.parameters())` must work, a flattened parameter has no link back to its
        module, and FSDP keeps no list of those. So only the garbage collector can name them.
        """
        wrapper = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
        units = [found for found in gc.get_objects() if issubclass(type(found), wrapper)]
        units = [unit for unit in units if hasattr(unit, "_handle")]
        inner = {module for unit in units for module in unit.modules() if module is not unit}
        return [unit for unit in units if unit not in inner]


ENGINE = FSDP1()


@contextmanager
def _internals() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise InputError(
            f"minimoment does not know the internals of FSDP in torch {torch.__version__} "
            f"({error}). Use fully_shard, or a release named in docs/sharding.md."
        ) from error


def _units(model: nn.Module) -> list[Any]:
    module = sys.modules.get("torch.distributed.fsdp")
    units = module.FullyShardedDataParallel.fsdp_modules(model) if module else ()
    return [unit for unit in units if unit._handle is not None]


def _gathered(flat: Any, use: Flattened) -> Gathered:
    parts = zip(
        accumulate(flat._numels_with_padding, initial=0), flat._is_padding_mask, strict=False
    )
    start = [start for start, is_padding in parts if not is_padding][use.position]
    return Gathered(*use[:4], lambda info: use.locate([(info, use.position)]), lambda: flat, start)


def _uses(unit: Any) -> Iterator[Flattened]:
    handle, flat = unit._handle, unit._handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise InputError(
            "minimoment cannot step tensor-parallel parameters inside "
            "FullyShardedDataParallel. Use fully_shard with tensor parallelism."
        )
    places = {(each.module, each.param_name): i for i, each in enumerate(flat._param_infos)}
    for alias in flat._shared_param_infos:
        places[alias.module, alias.param_name] = places[alias.prim_module, alias.prim_param_name]
    for (owner, attribute), i in places.items():
        tensor = flat._params[i] if handle._use_orig_params else flat
        yield Flattened(owner, attribute, tuple(flat._shapes[i]), tensor, i, partial(_layout, unit))


def _layout(unit: Any, members: Sequence[tuple[ParameterInfo, int]]) -> Layout:
    fragments = []
    with _internals():
        handle = unit._handle
        for info, position in members:
            part, shard, offset = handle.flat_param._shard_param_infos[position], FlatShard(0, 0), 0
            if part.in_shard:
                shard = FlatShard(part.intra_param_start_idx, part.intra_param_end_idx + 1)
                offset = 0 if handle._use_orig_params else part.offset_in_shard
            fragments.append(Fragment(info, shard, offset))
        groups = (handle.process_group,) if handle.uses_sharded_strategy else ()
        # Only the hybrid strategies have a group between nodes.
        across = getattr(unit, "_inter_node_pg", None) if groups else handle.process_group
    replicas = (across,) if across is not None and across.size() > 1 else ()
    return Layout(tuple(fragments), groups, "fsdp1", replica_groups=replicas)
