"""The layouts of ZeRO's partitions, and the set-ups of DeepSpeed that are refused.

ZeRO replaces the parameters of an optimizer's group by flat tensors, called partitions, and does
not tell the optimizer what they hold. It does set attributes on the original parameters, from which
this module works out the layouts.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.core.introspection import called_from
from minimoment.core.shards import overlap
from minimoment.step.parameters import Fragment, Layout, TensorLayout
from minimoment.torch.engines.base import Originals, ShardingEngine
from minimoment.torch.engines.deepspeed.errors import reading_internals, unknown_layout_error


class DeepSpeed(ShardingEngine):
    def whole_shape(self, parameter: Any) -> tuple[int, ...] | None:
        """ZeRO-3 empties a parameter, and keeps its shape as `ds_shape`.

        https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/partition_parameters.py#L1309
        """
        return tuple(parameter.ds_shape) if hasattr(parameter, "ds_shape") else None

    def partitions(self, tensors: Sequence[Tensor], originals: Originals) -> list[TensorLayout]:
        _refuse_model_parallel(originals)
        _refuse_deepspeed_muon(originals)
        original_ids = {id(parameter) for parameter, _ in originals}
        if any(id(tensor) in original_ids for tensor in tensors):
            return []
        with reading_internals():
            # ZeRO-3 puts a partition in the group only while it steps that partition. So the list
            # comes from ZeRO's own optimizer, to which it links each parameter as `_z3_optimizer`:
            # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py#L873
            for parameter, _ in originals:
                if getattr(parameter, "_z3_optimizer", None) is not None:
                    return list(stage_3_layouts(parameter._z3_optimizer, originals))
            # Stages 1 and 2 leave one partition in the group, and mark parameters with `_dp_group`:
            # https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/utils/mixed_precision_linkage.py#L77
            linked = [(tensor, info) for tensor, info in originals if hasattr(tensor, "_dp_group")]
            if linked and len(tensors) == 1:
                return [(tensors[0], stage_1_or_2_layout(tensors[0], linked))]
        return []

    def is_start_up_step(self) -> bool:
        """`initialize_optimizer_states` calls `step()` on zeros. Only the call stack shows that.

        https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/fp16/unfused_optimizer.py#L436
        """
        return called_from("deepspeed.runtime", "initialize_optimizer_states")

    def clipping_conflict(self) -> str | None:
        """ZeRO's `_optimizer_step` steps one group at a time, so no call sees the global norm.

        https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage_1_and_2.py#L3096

        This reads the call stack, because stage 0 sets nothing on the parameters or the optimizer.
        An ordinary step asks only when it builds its kernels.
        """
        if "deepspeed" not in sys.modules or not called_from("deepspeed.runtime"):
            return None
        return (
            "max_grad_norm cannot be used under DeepSpeed, which steps one group at a time and "
            'clips by itself. Leave it out, and set "gradient_clipping" in its config.'
        )


ENGINE = DeepSpeed()


def stage_3_layouts(zero: Any, originals: Originals) -> Iterator[TensorLayout]:
    """Each partition of the ZeRO-3 optimizer `zero` that holds these parameters, with its layout.

    ZeRO-3 cuts every parameter into equal slices, one for each rank. A partition joins this rank's
    slices of several parameters (`_create_fp32_partitions`):
    https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py#L1154
    """
    if zero.swap_optimizer:
        raise InputError(
            'minimoment cannot keep its state on NVMe. Set offload_optimizer\'s "device" to "cpu".'
        )
    infos = {id(parameter): info for parameter, info in originals}
    for flat, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
        if id(parameters[0]) not in infos:
            continue
        process_group = parameters[0].ds_process_group
        fragments, offset = [], 0
        for parameter in parameters:
            size = parameter.partition_numel()
            start = dist.get_rank(process_group) * size
            shard, _ = overlap(parameter.ds_numel, position=0, start=start, stop=start + size)
            fragments.append(Fragment(infos[id(parameter)], shard, offset))
            offset += size
        if offset != flat.numel():
            raise unknown_layout_error(f"a partition has {flat.numel()} elements, not {offset}")
        yield flat, _layout(fragments, process_group)


def stage_1_or_2_layout(flat: Tensor, originals: Originals) -> Layout:
    """The layout of the partition `flat` under ZeRO-1, ZeRO-2 or `BF16_Optimizer`.

    The parameters are views of one buffer, and rank r steps the r-th of its equal slices
    (`get_data_parallel_partitions`):
    https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage_1_and_2.py#L2661
    """
    parameters = [parameter for parameter, _ in originals]
    process_group = parameters[0]._dp_group
    start = dist.get_rank(process_group) * flat.numel()
    storages = {p.untyped_storage().data_ptr() for p in parameters if p.numel()}
    end = max(p.storage_offset() + p.numel() for p in parameters)
    buffer_size = flat.numel() * dist.get_world_size(process_group)
    if flat.dim() != 1 or len(storages) > 1 or end > buffer_size:
        raise unknown_layout_error(
            "they are not views of the buffer that the partitions were cut from"
        )
    fragments = []
    for parameter, info in originals:
        shard, offset = overlap(
            parameter.numel(), parameter.storage_offset(), start=start, stop=start + flat.numel()
        )
        fragments.append(Fragment(info, shard, offset))
    return _layout(fragments, process_group)


def _layout(fragments: Sequence[Fragment], process_group: Any) -> Layout:
    # A step all-reduces the sums for a shared v, and which ranks have a gradient. Under ZeRO every
    # rank has one, so without a shared v no process group is needed.
    shares_v = any(fragment.info.blocks.shared for fragment in fragments)
    communicates = dist.get_world_size(process_group) > 1 and shares_v
    groups = (process_group or dist.group.WORLD,) if communicates else ()
    return Layout(tuple(fragments), process_groups=groups, flat="zero")


def differs_by_rank(parameter: Tensor) -> bool:
    """Whether the ranks keep different weights under this parameter's name.

    That holds for Megatron-style shards, and for experts, on which `Experts` sets `allreduce`:
    https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/moe/experts.py#L25
    """
    is_expert = not getattr(parameter, "allreduce", True)
    return is_expert or getattr(parameter, "tensor_model_parallel", False)


def _refuse_model_parallel(originals: Originals) -> None:
    """Refuse to share v over a shard of Megatron or AutoTP.

    Such a shard is a plain tensor with a flag, and does not say which ranks hold the other shards:
    https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/module_inject/layers.py#L38
    """
    for parameter, info in originals:
        if getattr(parameter, "tensor_model_parallel", False) and info.blocks.shared:
            raise InputError(
                f"{info.name} is cut by Megatron-style tensor parallelism, whose shards "
                "minimoment cannot join into blocks. Use minimoment.AdamW, or DTensor."
            )


def _refuse_deepspeed_muon(originals: Originals) -> None:
    """Refuse a parameter whose gradient ZeRO would orthogonalise before our Muon does.

    ZeRO does so if the parameter has `use_muon`, and the optimizer's class has "muon" in its name:
    https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage_1_and_2.py#L2862
    """
    for parameter, info in originals:
        if info.muon and getattr(parameter, "use_muon", False):
            raise InputError(
                f"{info.name} is marked for DeepSpeed's own Muon, and would be orthogonalised "
                'twice. Take the "optimizer" section out of the config, and set no use_muon.'
            )
