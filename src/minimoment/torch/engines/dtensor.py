"""Reads and builds DTensors, which FSDP2 and tensor parallelism use for parameters.

All the helpers but `layout` also take a plain tensor, so their callers need no separate case.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.core.introspection import called_from
from minimoment.core.shards import BoxShard, chunk
from minimoment.step.parameters import Fragment, Layout, ParameterInfo
from minimoment.torch.engines.base import ShardingEngine

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_dtensor(tensor: Any) -> bool:
    if type(tensor) in _PLAIN_TYPES:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this rank stores, after any collective on it has finished."""
    if not is_dtensor(tensor):
        return tensor
    shard = tensor._local_tensor
    # An `AsyncCollectiveTensor` waits only when a torch operator uses it, and our kernels do not:
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/_functional_collectives.py#L1055
    return shard.wait() if type(shard).__name__ == "AsyncCollectiveTensor" else shard


def sharded_like(tensor: Any, shard: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Wrap a contiguous `shard` as a DTensor with the placements of `tensor`, if that is one.

    `shape` is the result's whole shape, and defaults to that of `tensor`.
    """
    if not is_dtensor(tensor):
        return shard
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # The public `DTensor.from_local` moves the shard to the mesh's device, which undoes an offload:
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/tensor/_api.py#L541
    whole = torch.empty(shape or tensor.shape, device="meta")
    meta = TensorMeta(whole.shape, whole.stride(), shard.dtype)
    spec = DTensorSpec(tensor.device_mesh, tuple(tensor.placements), tensor_meta=meta)
    constructor: Any = DTensor
    return constructor(shard, spec, requires_grad=False)


def cut_like(tensor: Any, whole: Tensor) -> Tensor:
    """This rank's part of `whole`, with the placements of `tensor`. It stays on its device."""
    if not is_dtensor(tensor):
        return whole
    mesh, shard = tensor.device_mesh, whole
    for mesh_dim, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            dim, ranks, rank = placement.dim, mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
            ranges = _local_ranges([range(shard.size(dim))], placement, ranks, rank) or [range(0)]
            shard = torch.cat([shard.narrow(dim, each.start, len(each)) for each in ranges], dim)
    return sharded_like(tensor, shard, whole.shape)


def local_part(tensor: Any, value: Any) -> Tensor:
    """This rank's part of `value`, after it is given the placements of the parameter `tensor`.

    Autograd leaves some gradients as partial sums, such as a norm's under sequence parallelism.
    They are reduced here, as they are inside `torch.optim`.
    """
    if is_dtensor(value) and value.placements != tensor.placements:
        value = value.redistribute(placements=tensor.placements)
    return local(value)


def column_shards(tensor: Any) -> int:
    """The number of shards along a tensor's last dimension."""
    count = 1
    if is_dtensor(tensor):
        for mesh_dim, placement in enumerate(tensor.placements):
            if getattr(placement, "dim", None) in (-1, tensor.dim() - 1):
                count *= tensor.device_mesh.size(mesh_dim)
    return count


def num_parts(tensor: Any) -> int:
    """The number of shards or partial sums that make up one copy of a tensor."""
    count = 1
    if is_dtensor(tensor):
        for mesh_dim, placement in enumerate(tensor.placements):
            if not placement.is_replicate():
                count *= tensor.device_mesh.size(mesh_dim)
    return count


def layout(tensor: Any, info: ParameterInfo, *, of_gradient: bool = False) -> Layout:
    """The layout of a DTensor on this rank. Only a gradient may have a `Partial` placement."""
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinates = mesh.get_coordinate()
    if coordinates is None:
        raise InputError(f"{info.name} is on a mesh without this rank. Leave it out here.")
    # Start from all indices of each dimension, and let each dimension of the mesh narrow them.
    ranges: list[tuple[range, ...]] = [(range(size),) for size in shape]
    shard_groups, replica_groups = [], []
    for mesh_dim, placement in enumerate(tensor.placements):
        ranks = mesh.size(mesh_dim)
        if placement.is_replicate():
            if ranks > 1:
                replica_groups.append(mesh.get_group(mesh_dim))
        elif not (of_gradient and placement.is_partial()):
            _check_is_shard(placement, info)
            dim = placement.dim
            ranges[dim] = _local_ranges(ranges[dim], placement, ranks, coordinates[mesh_dim])
            if ranks > 1:
                shard_groups.append(mesh.get_group(mesh_dim))
    shard, stored = BoxShard(shape, tuple(ranges)), local(tensor)
    if shard.local_shape != tuple(stored.shape) and (shard.numel or stored.numel()):
        raise InputError(
            f"{info.name} is {shape} with placements {tensor.placements}, which gives this rank "
            f"{shard.local_shape}, but it holds {tuple(stored.shape)}. Shard it as "
            "`distribute_tensor` does."
        )
    return Layout(
        fragments=(Fragment(info, shard),),
        process_groups=tuple(shard_groups),
        replica_groups=tuple(replica_groups),
    )


def _check_is_shard(placement: Any, info: ParameterInfo) -> None:
    from torch.distributed.tensor import Shard

    if type(placement) is not Shard and type(placement).__name__ != "_StridedShard":
        raise InputError(
            f"{info.name} has the placement {placement!r}, which minimoment cannot step. "
            "Parameters must be Shard or Replicate along each mesh dimension."
        )


def _local_ranges(
    indices: Sequence[range], placement: Any, ranks: int, rank: int
) -> tuple[range, ...]:
    """The part of a dimension's `indices` that a placement gives to one of `ranks` ranks.

    FSDP2 with tensor parallelism uses `_StridedShard`. It first cuts the indices into
    `split_factor` pieces, which a later dimension of the mesh separates, and then shards each:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/tensor/placement_types.py#L799
    """
    pieces = int(getattr(placement, "split_factor", 1))
    result: list[range] = []
    for index in range(pieces):
        piece = chunk(indices, pieces, index)
        result.extend(chunk(piece, ranks, rank))
    return tuple(result)


class DTensorEngine(ShardingEngine):
    def layout(self, tensor: Tensor, info: ParameterInfo) -> Layout | None:
        return layout(tensor, info) if is_dtensor(tensor) else None

    def is_start_up_step(self) -> bool:
        """`torch.distributed.checkpoint` steps a new optimizer on zeros, in `_init_optim_state`.

        Only the call stack tells that from a real step at a learning rate of 0:
        https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/checkpoint/state_dict.py#L662
        """
        return called_from("torch.distributed.checkpoint", "_init_optim_state")


ENGINE = DTensorEngine()
