"""What `paddle.distributed` does to an optimizer's parameters. Its private API is read only here.

Sharding stage 1 either hands each rank some whole parameters, which needs nothing from us, or
(`split_param`) replaces every parameter by a flat view, under the same name, of a part of it.
Stage 2 leaves a rank the gradients of some whole parameters, which needs nothing from us either.
"""

import inspect
from typing import Any

from paddle import Tensor
from paddle.distributed import fleet

from minimoment.core.errors import InputError
from minimoment.core.shards import FlatShard, overlap
from minimoment.step.parameters import Fragment, Layout, ParameterInfo, TensorLayout


def locate(tensor: Tensor, whole: Tensor, info: ParameterInfo) -> TensorLayout:
    """The memory that `tensor`, which stands for the parameter `whole`, has of it."""
    if tensor is whole:
        return whole, layout_of(info, FlatShard(0, info.role.numel))
    topology, color = _topology(), getattr(whole, "color", None)
    if topology is None or topology.get_sharding_parallel_world_size() < 2:
        raise unknown_tensor(tensor)
    group = topology.get_sharding_parallel_group()
    if isinstance(color, dict):  # experts are sharded over a group of their own
        group = color.get("group", group)
    if not tensor._is_initialized():
        return whole, layout_of(info, FlatShard(0, 0), group)
    if not tensor._is_shared_buffer_with(whole) or tensor.data_ptr() < whole.data_ptr():
        raise unknown_tensor(tensor)
    start = (tensor.data_ptr() - whole.data_ptr()) // whole.element_size()
    shard, _ = overlap(info.role.numel, 0, start, start + tensor.size)
    return tensor, layout_of(info, shard, group)


def layout_of(info: ParameterInfo, shard: FlatShard, group: Any = None) -> Layout:
    """The state has the parameter's shape, or is flat, without padding, if the shard is a part."""
    shape = info.role.shape if shard.numel == info.role.numel else (shard.numel,)
    return Layout((Fragment(info, shard),), () if group is None else (group,), shape=shape)


def is_on_several_stages(parameter: Tensor) -> bool:
    return hasattr(parameter, "is_firstly_shared")


def check_whole(name: str, parameter: Tensor) -> None:
    """Refuse a parameter that is itself a part of a larger tensor."""
    if parameter.is_dist() or hasattr(parameter, "_need_shard"):
        raise unsupported(f"auto parallel and fully_shard, which have distributed {name}")
    if getattr(parameter, "is_distributed", False):
        topology = _topology()
        if topology is not None and topology.get_model_parallel_world_size() > 1:
            raise unsupported(f"tensor parallelism, which has split {name}")


def refuse_stage_3() -> None:
    """Refuse if stage 3 is calling. Only the stack shows it: it tells the optimizer nothing."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").endswith(".group_sharded_stage3"):
            raise unsupported('sharding stage 3 (group_sharded_parallel at level "p_g_os")')
        frame = frame.f_back


def unsupported(what: str) -> InputError:
    return InputError(
        f"minimoment.paddle does not support {what}. Use plain sharding of stage 1 or 2, or "
        "paddle.optimizer.AdamW."
    )


def unknown_tensor(tensor: Tensor) -> InputError:
    return InputError(
        f"The optimizer was not built with the tensor {tensor.name}, so it cannot tell which "
        "elements are whose. Sharding stage 1 makes such tensors with tensor_fusion, or with "
        "comm_overlap and no split_param: turn those off. Otherwise build the optimizer after "
        "whatever replaces or renames the parameters."
    )


def _topology() -> Any:
    return getattr(fleet.fleet, "_hcg", None)
