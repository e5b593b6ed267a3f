"""The layouts of `FullyShardedDataParallel` (FSDP1), read from its private attributes.

A unit is one `FullyShardedDataParallel` module. It joins its parameters in one `FlatParameter`, and
gives each rank a slice of that. The optimizer gets the slice or, with `use_orig_params`, a flat
view of the slice for each parameter. The parameters' shapes and offsets are read from the fields
of `FlatParameter`:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_flat_param.py#L202
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minimoment.core.errors import InputError
from minimoment.core.introspection import live_instances
from minimoment.core.shards import FlatShard
from minimoment.step.parameters import Fragment, Layout, ParameterInfo
from minimoment.torch.engines.base import Flattened, ParameterUse, ShardingEngine


class FSDP1(ShardingEngine):
    def is_flattened(self, tensor: Tensor) -> bool:
        return getattr(tensor, "_fsdp_flattened", False)

    def flattened(self, model: nn.Module) -> Iterator[Flattened]:
        with _reading_internals():
            for unit in _units(model):
                yield from _flattened_parameters(unit)

    def gathered(self, model: nn.Module) -> Iterator[ParameterUse]:
        with _reading_internals():
            for unit in _units(model):
                for parameter in _flattened_parameters(unit):
                    yield _gathered(unit._handle.flat_param, parameter)

    def wrapped_models(self) -> list[nn.Module]:
        """The outermost FSDP modules in this process.

        `Optimizer(model.parameters())` must work without `model=`. Only the garbage collector can
        find the modules then: FSDP keeps no list of them, and `_set_fsdp_flattened` gives a
        parameter a flag but no link to its module.
        https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_common_utils.py#L401
        """
        wrapper = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
        units = [unit for unit in live_instances(wrapper) if hasattr(unit, "_handle")]
        nested = {module for unit in units for module in unit.modules() if module is not unit}
        return [unit for unit in units if unit not in nested]


ENGINE = FSDP1()


@contextmanager
def _reading_internals() -> Iterator[None]:
    """Report a missing private attribute as an unsupported release of torch."""
    try:
        yield
    except AttributeError as error:
        raise InputError(
            f"minimoment does not know the internals of FSDP in torch {torch.__version__} "
            f"({error}). Use fully_shard, or a release named in docs/sharding.md."
        ) from error


def _units(model: nn.Module) -> list[Any]:
    """The model's units that have parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    units = fsdp.FullyShardedDataParallel.fsdp_modules(model) if fsdp else ()
    return [unit for unit in units if unit._handle is not None]


def _flattened_parameters(unit: Any) -> Iterator[Flattened]:
    handle, flat = unit._handle, unit._handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise InputError(
            "minimoment cannot step tensor-parallel parameters inside "
            "FullyShardedDataParallel. Use fully_shard with tensor parallelism."
        )
    positions = {(info.module, info.param_name): i for i, info in enumerate(flat._param_infos)}
    for tied in flat._shared_param_infos:
        positions[tied.module, tied.param_name] = positions[tied.prim_module, tied.prim_param_name]
    for (module, attribute), position in positions.items():
        yield Flattened(
            module=module,
            attribute=attribute,
            shape=tuple(flat._shapes[position]),
            tensor=flat._params[position] if handle._use_orig_params else flat,
            position=position,
            locate=partial(_layout, unit),
        )


def _gathered(flat: Any, parameter: Flattened) -> ParameterUse:
    starts, offset = [], 0
    for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=False):
        if not is_padding:
            starts.append(offset)
        offset += numel
    return ParameterUse(
        module=parameter.module,
        attribute=parameter.attribute,
        shape=parameter.shape,
        tensor=parameter.tensor,
        locate=lambda info: parameter.locate([(info, parameter.position)]),
        leaf=lambda: flat,
        start=starts[parameter.position],
    )


def _layout(unit: Any, parameters: Sequence[tuple[ParameterInfo, int]]) -> Layout:
    """The layout of the tensor that holds these parameters, each given with its position."""
    with _reading_internals():
        handle = unit._handle
        fragments = tuple(_fragment(handle, info, position) for info, position in parameters)
        if handle.uses_sharded_strategy:
            shard_groups: tuple[Any, ...] = (handle.process_group,)
            # Only the hybrid strategies have this group, over which they replicate the shards.
            replica_group = getattr(unit, "_inter_node_pg", None)
        else:
            shard_groups, replica_group = (), handle.process_group
    replicated = replica_group is not None and replica_group.size() > 1
    return Layout(
        fragments=fragments,
        process_groups=shard_groups,
        flat="fsdp1",
        replica_groups=(replica_group,) if replicated else (),
    )


def _fragment(handle: Any, info: ParameterInfo, position: int) -> Fragment:
    """The part of one parameter that lies in this rank's slice."""
    part = handle.flat_param._shard_param_infos[position]
    if not part.in_shard:
        return Fragment(info, FlatShard(0, 0), offset=0)
    # FSDP's end index is inclusive.
    shard = FlatShard(part.intra_param_start_idx, part.intra_param_end_idx + 1)
    return Fragment(info, shard, offset=0 if handle._use_orig_params else part.offset_in_shard)
