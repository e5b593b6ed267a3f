"""Finds out which part of a parameter a rank holds under `paddle.distributed`.

Only sharding stage 1 with `split_param` needs work here. It replaces every parameter by a flat view
of a part of it, under the same name (`_create_slice_param`):
https://github.com/PaddlePaddle/Paddle/blob/v3.3.1/python/paddle/distributed/fleet/meta_optimizers/dygraph_optimizer/dygraph_sharding_optimizer.py#L1185

Plain stage 1 gives each rank some whole parameters, and stage 2 leaves each rank the gradients of
some whole parameters. Stage 3, tensor parallelism and auto parallel are refused.
"""

from typing import Any

from paddle import Tensor
from paddle.distributed import fleet

from minimoment.core.errors import InputError
from minimoment.core.introspection import called_from
from minimoment.core.shards import FlatShard, overlap
from minimoment.step.parameters import Fragment, Layout, ParameterInfo, TensorLayout

_STAGE_3_MODULE = "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3"


def locate(tensor: Tensor, whole: Tensor, info: ParameterInfo) -> TensorLayout:
    """The memory to update and its layout, for a `tensor` that is `whole` or a view of it."""
    if tensor is whole:
        return whole, layout_of(info, FlatShard(0, info.role.numel))
    topology = _topology()
    if topology is None or topology.get_sharding_parallel_world_size() < 2:
        raise unknown_tensor_error(tensor)
    group = topology.get_sharding_parallel_group()
    color = getattr(whole, "color", None)
    if isinstance(color, dict):  # Experts are sharded over a separate group, which `color` names.
        group = color.get("group", group)
    if not tensor._is_initialized():  # This rank holds no part of the parameter.
        return whole, layout_of(info, FlatShard(0, 0), group)
    if not tensor._is_shared_buffer_with(whole) or tensor.data_ptr() < whole.data_ptr():
        raise unknown_tensor_error(tensor)
    start = (tensor.data_ptr() - whole.data_ptr()) // whole.element_size()
    shard, _ = overlap(info.role.numel, position=0, start=start, stop=start + tensor.size)
    return tensor, layout_of(info, shard, group)


def layout_of(info: ParameterInfo, shard: FlatShard, group: Any = None) -> Layout:
    """The layout of one shard. Its state is flat and unpadded, unless the shard is whole."""
    shape = info.role.shape if shard.numel == info.role.numel else (shard.numel,)
    groups = () if group is None else (group,)
    return Layout((Fragment(info, shard),), process_groups=groups, shape=shape)


def is_on_several_stages(parameter: Tensor) -> bool:
    """Whether pipeline parallelism keeps a copy of this tied parameter on several stages."""
    return hasattr(parameter, "is_firstly_shared")


def check_whole(name: str, parameter: Tensor) -> None:
    """Refuse a parameter that is itself a part of a larger tensor."""
    if parameter.is_dist() or hasattr(parameter, "_need_shard"):
        raise unsupported_error(f"auto parallel and fully_shard, which have distributed {name}")
    if getattr(parameter, "is_distributed", False):
        topology = _topology()
        if topology is not None and topology.get_model_parallel_world_size() > 1:
            raise unsupported_error(f"tensor parallelism, which has split {name}")


def refuse_stage_3() -> None:
    """Raise if sharding stage 3 is calling. Only the call stack shows that.

    `GroupShardedStage3` passes the optimizer nothing that identifies it:
    https://github.com/PaddlePaddle/Paddle/blob/v3.3.1/python/paddle/distributed/fleet/meta_parallel/sharding/group_sharded_stage3.py#L90
    """
    if called_from(_STAGE_3_MODULE):
        raise unsupported_error('sharding stage 3 (group_sharded_parallel at level "p_g_os")')


def unsupported_error(what: str) -> InputError:
    return InputError(
        f"minimoment.paddle does not support {what}. Use plain sharding of stage 1 or 2, or "
        "paddle.optimizer.AdamW."
    )


def unknown_tensor_error(tensor: Tensor) -> InputError:
    return InputError(
        f"The optimizer was not built with the tensor {tensor.name}, so it cannot tell which "
        "parameters it holds. Sharding stage 1 makes such tensors with tensor_fusion, or with "
        "comm_overlap and no split_param: turn those off. Otherwise build the optimizer after "
        "whatever replaces or renames the parameters."
    )


def _topology() -> Any:
    """Fleet's `HybridCommunicateGroup`, or None before `fleet.init`."""
    return getattr(fleet.fleet, "_hcg", None)
