"""DTensor, which FSDP2 and tensor parallelism use. All that we assume of its internals is here."""

import math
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

_PLAIN = (Tensor, torch.nn.Parameter)


def is_dtensor(tensor: Any) -> bool:
    if type(tensor) in _PLAIN:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this rank stores."""
    if not is_dtensor(tensor):
        return tensor
    inner = tensor._local_tensor
    return inner.wait() if type(inner).__name__ == "AsyncCollectiveTensor" else inner


def sharded_like(tensor: Any, shard: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """A contiguous local tensor, made a DTensor of the same layout if `tensor` is one."""
    if not is_dtensor(tensor):
        return shard
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # `from_local` would move the shard to the mesh's device, and so undo a CPU offload.
    whole = torch.empty(shape or tensor.shape, device="meta")
    meta = TensorMeta(whole.shape, whole.stride(), shard.dtype)
    spec = DTensorSpec(tensor.device_mesh, tuple(tensor.placements), tensor_meta=meta)
    constructor: Any = DTensor
    return constructor(shard, spec, requires_grad=False)


def local_part(tensor: Any, value: Any) -> Tensor:
    """This rank's part of a DTensor `value`, placed as the parameter `tensor` is.

    Autograd leaves some gradients as partial sums (a norm's, under sequence parallelism). They are
    reduced here, as they are inside `torch.optim`.
    """
    if is_dtensor(value) and value.placements != tensor.placements:
        value = value.redistribute(placements=tensor.placements)
    return local(value)


def column_shards(tensor: Any) -> int:
    """Into how many parts the ranks cut its last dimension."""
    return math.prod(
        tensor.device_mesh.size(index)
        for index, placement in enumerate(tensor.placements if is_dtensor(tensor) else ())
        if getattr(placement, "dim", None) in (-1, tensor.dim() - 1)
    )


def parts(tensor: Any) -> int:
    """How many ranks' shards or partial sums make it up once."""
    return math.prod(
        tensor.device_mesh.size(index)
        for index, placement in enumerate(tensor.placements if is_dtensor(tensor) else ())
        if not placement.is_replicate()
    )


def layout(tensor: Any, info: ParameterInfo, *, of_gradient: bool = False) -> Layout:
    """What a DTensor holds here. Only a gradient may be a partial sum."""
    from torch.distributed.tensor import Shard

    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinates = mesh.get_coordinate()
    if coordinates is None:
        raise InputError(f"{info.name} is on a mesh without this rank. Leave it out here.")
    ranges: list[tuple[range, ...]] = [(range(size),) for size in shape]
    groups, replicas = [], []
    for index, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            replicas += [mesh.get_group(index)] if mesh.size(index) > 1 else []
            continue
        if of_gradient and placement.is_partial():
            continue
        if type(placement) is not Shard and type(placement).__name__ != "_StridedShard":
            raise InputError(
                f"{info.name} has the placement {placement!r}, which minimoment cannot step. "
                "Parameters must be Shard or Replicate along each mesh dimension."
            )
        # A strided shard takes its chunk of each of several parts, which a later cut separates.
        splits, count = int(getattr(placement, "split_factor", 1)), mesh.size(index)
        ranges[placement.dim] = tuple(
            held
            for part in range(splits)
            for held in chunk(chunk(ranges[placement.dim], splits, part), count, coordinates[index])
        )
        if count > 1:
            groups.append(mesh.get_group(index))
    shard, stored = BoxShard(shape, tuple(ranges)), local(tensor)
    if shard.local_shape != tuple(stored.shape) and (shard.numel or stored.numel()):
        raise InputError(
            f"{info.name} is {shape} with placements {tensor.placements}, which gives this rank "
            f"{shard.local_shape}, but it holds {tuple(stored.shape)}. Shard it as "
            "`distribute_tensor` does."
        )
    return Layout((Fragment(info, shard),), tuple(groups), replica_groups=tuple(replicas))


class DTensors(ShardingEngine):
    def layout(self, tensor: Tensor, info: ParameterInfo) -> Layout | None:
        return layout(tensor, info) if is_dtensor(tensor) else None

    def is_start_up_step(self) -> bool:
        """That of `torch.distributed.checkpoint`. Only the call stack tells it from a real one."""
        return called_from("torch.distributed.checkpoint", "_init_optim_state")


ENGINE = DTensors()
