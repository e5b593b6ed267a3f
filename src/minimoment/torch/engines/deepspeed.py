"""DeepSpeed. All that we assume of its internals is here.

ZeRO swaps a group's parameters for flat partitions. The original parameters carry the marks that
say how they were cut.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.core.shards import overlap
from minimoment.step.parameters import Fragment, Layout, TensorLayout
from minimoment.torch.callers.stack import called_from
from minimoment.torch.engines.base import Originals, ShardingEngine


class DeepSpeed(ShardingEngine):
    """At stage 0 it leaves no mark on the parameters or the optimizer, and its start-up step is
    an ordinary call on zeros. So the last two questions go to the call stack, once for each plan.
    """

    def whole_shape(self, parameter: Any) -> tuple[int, ...] | None:
        return tuple(parameter.ds_shape) if hasattr(parameter, "ds_shape") else None

    def partitions(self, tensors: Sequence[Tensor], originals: Originals) -> list[TensorLayout]:
        """ZeRO-3 puts its partitions in the group only while they step."""
        _refuse_model_parallel(originals)
        ids = {id(parameter) for parameter, _ in originals}
        if any(id(tensor) in ids for tensor in tensors):
            return []
        with _internals():
            for parameter, _ in originals:
                if getattr(parameter, "_z3_optimizer", None) is not None:
                    return list(_stage_3(parameter._z3_optimizer, originals))
            linked = [pair for pair in originals if hasattr(pair[0], "_dp_group")]
            if linked and len(tensors) == 1:
                return [(tensors[0], _stage_1_or_2(tensors[0], linked))]
        return []

    def is_start_up_step(self) -> bool:
        return called_from("deepspeed.runtime", "initialize_optimizer_states")

    def own_clipping(self) -> str | None:
        if "deepspeed" not in sys.modules or not called_from("deepspeed.runtime"):
            return None
        return (
            "max_grad_norm cannot be used under DeepSpeed, which steps one group at a time and "
            'clips by itself. Leave it out, and set "gradient_clipping" in its config.'
        )


ENGINE = DeepSpeed()


@contextmanager
def _internals() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise _unknown(str(error)) from error


def _unknown(sign: str) -> InputError:
    version = getattr(sys.modules.get("deepspeed"), "__version__", "?")
    return InputError(
        f"minimoment does not know how DeepSpeed {version} has laid out these parameters ({sign}). "
        "Use a release and a mode named in docs/sharding.md."
    )


def _stage_3(zero: Any, originals: Originals) -> Iterator[tuple[Tensor, Layout]]:
    if zero.swap_optimizer:
        raise InputError(
            'minimoment cannot keep its state on NVMe. Set offload_optimizer\'s "device" to "cpu".'
        )
    known = {id(parameter): info for parameter, info in originals}
    for flat, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
        if id(parameters[0]) not in known:
            continue
        group, fragments, offset = parameters[0].ds_process_group, [], 0
        for parameter in parameters:
            size = parameter.partition_numel()
            start = dist.get_rank(group) * size
            shard, _ = overlap(parameter.ds_numel, 0, start, start + size)
            fragments.append(Fragment(known[id(parameter)], shard, offset))
            offset += size
        if offset != flat.numel():
            raise _unknown(f"a partition has {flat.numel()} elements where {offset} are due")
        yield flat, _layout(fragments, group)


def _stage_1_or_2(flat: Tensor, originals: Originals) -> Layout:
    """The parameters are views of one buffer, of which rank r steps the r-th equal slice."""
    group = originals[0][0]._dp_group
    size, start = flat.numel(), dist.get_rank(group) * flat.numel()
    storages = {p.untyped_storage().data_ptr() for p, _ in originals if p.numel()}
    end = max(p.storage_offset() + p.numel() for p, _ in originals)
    if flat.dim() != 1 or len(storages) > 1 or end > size * dist.get_world_size(group):
        raise _unknown("they are not views of the buffer that the partitions were cut from")
    fragments = [
        Fragment(info, *overlap(p.numel(), p.storage_offset(), start, start + size))
        for p, info in originals
    ]
    return _layout(fragments, group)


def _layout(fragments: Sequence[Fragment], group: Any) -> Layout:
    # Every rank has a gradient for its partition, so without a shared v there is nothing to agree.
    shares = dist.get_world_size(group) > 1 and any(p.info.blocks.shared for p in fragments)
    return Layout(tuple(fragments), (group or dist.group.WORLD,) if shares else (), "zero")


def _refuse_model_parallel(originals: Originals) -> None:
    """Megatron's and AutoTP's shards are plain tensors that do not say where their rest lies."""
    for parameter, info in originals:
        if getattr(parameter, "tensor_model_parallel", False) and info.blocks.shared:
            raise InputError(
                f"{info.name} is cut by Megatron-style tensor parallelism, whose shards "
                "minimoment cannot join into blocks. Use minimoment.AdamW, or DTensor."
            )


class SavedRank(NamedTuple):
    """One rank's file: our state dict, its master partitions in the same order, and ZeRO's own."""

    state_dict: dict[str, Any]
    masters: list[Tensor]
    loss_scaler: Any


def checkpoint_files(folder: Path) -> tuple[list[Path], Path]:
    """Every rank's optimizer file, and the engine's own record."""
    files = sorted(folder.glob("*zero_pp_rank_*_optim_states.pt"))
    records = sorted(folder.glob("*mp_rank_00_model_states.pt"))
    if not files or not records:
        raise InputError(f"{folder} holds no checkpoint of ZeRO stage 1, 2 or 3.")
    if any("mp_rank_00_" not in file.name for file in files):
        raise InputError(
            f"{folder} was saved with model parallelism, whose parts cannot be joined."
        )
    return files, records[0]


def saved_ranks(file: Any) -> int:
    """How many ranks have saved, according to the optimizer file of one."""
    counts = file["optimizer_state_dict"]["partition_count"]
    return max(counts) if isinstance(counts, list) else counts


def saved_rank(file: Any) -> SavedRank:
    """The parts of a loaded optimizer file. They are not copies."""
    try:
        zero = file["optimizer_state_dict"]
        state_dict = zero.get("base_optimizer_state") or zero["optimizer_state_dict"]
        masters = zero.get("fp32_flat_groups") or zero["single_partition_of_fp32_groups"]
    except KeyError as error:
        raise _unknown(f"its checkpoint has no {error}") from error
    return SavedRank(state_dict, masters, zero.get("loss_scaler"))


def saved_shapes(record: Any) -> dict[str, tuple[int, ...]]:
    """The whole shape of each trained parameter, from the engine's own record."""
    if not record.get("param_shapes"):
        raise _unknown("its checkpoint has no param_shapes")
    return {name: tuple(shape) for group in record["param_shapes"] for name, shape in group.items()}


def is_plain_data(name: str) -> bool:
    """Whether a pickled class is one of the harmless ones in which DeepSpeed keeps its numbers."""
    module, _, cls = name.rpartition(".")
    if module == "deepspeed.runtime.fp16.loss_scaler":
        return "LossScale" in cls and not cls.startswith("Create")
    return name in (
        "deepspeed.runtime.zero.config.ZeroStageEnum",
        "deepspeed.utils.tensor_fragment.fragment_address",
    )


def read_checkpoint(folder: Path) -> tuple[list[SavedRank], dict[str, Any]]:
    """Every rank's optimizer file and the engine's own record, mapped and not yet read.

    DeepSpeed pickles objects of its own, so the files are trusted as its own loader trusts them.
    """

    def read(file: Path) -> Any:
        return torch.load(file, map_location="cpu", mmap=True, weights_only=False)

    files, record = checkpoint_files(folder)
    return [saved_rank(read(file)) for file in files], read(record)


def client_optimizer(engine: Any) -> Any:
    with _internals():
        return engine.basic_optimizer


@torch.no_grad()
def set_weight(parameter: Tensor, whole: Tensor) -> None:
    """Set a model's parameter under any stage. All ranks call it together."""
    with sys.modules["deepspeed"].zero.GatheredParameters(parameter, modifier_rank=0):
        parameter.copy_(whole.view(parameter.shape))


@torch.no_grad()
def restore_engine(engine: Any, record: dict[str, Any], loss_scaler: Any) -> None:
    """Restore the model's buffers, the schedule, the loss scale and the step counts."""
    with _internals():
        for name, buffer in engine.module.named_buffers():
            if name in (record.get("module") or ()):
                buffer.copy_(record["module"][name])
        if engine.lr_scheduler is not None and record.get("lr_scheduler") is not None:
            engine.lr_scheduler.load_state_dict(record["lr_scheduler"])
        if getattr(loss_scaler, "dynamic", False) and engine.fp16_enabled():
            engine.optimizer.loss_scaler = loss_scaler
        for count in ("global_steps", "global_samples", "skipped_steps"):
            setattr(engine, count, record[count])
