"""DeepSpeed. All that we assume of its internals is here.

ZeRO swaps a group's parameters for flat partitions. The original parameters carry the marks that
say how they were cut.
"""

import gc
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.core.introspection import called_from, calling_objects, frames
from minimoment.core.shards import FlatShard, overlap
from minimoment.step.parameters import Fragment, Layout, ParameterInfo, TensorLayout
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
        _refuse_two_muons(originals)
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


def differs_by_rank(parameter: Tensor) -> bool:
    """Whether ranks keep different weights under its name: experts, or Megatron-style shards."""
    expert = not getattr(parameter, "allreduce", True)
    return expert or getattr(parameter, "tensor_model_parallel", False)


class RunningEngine:
    """What `deepspeed.initialize` has returned, as `watch` needs it.

    Attributes:
        optimizer: The torch optimizer.
        wrapper: What unscales, clips or skips, and then steps it. There may be none.
    """

    def __init__(self, engine: Any) -> None:
        with _internals():
            self._engine, self.model, self.optimizer = engine, engine.module, engine.basic_optimizer
            self.wrapper = None if engine.optimizer is self.optimizer else engine.optimizer
            self.config, self.stage = engine._config._param_dict, engine.zero_optimization_stage()
            self.steps_taken: int = engine.global_steps

    @classmethod
    def alive(cls) -> Iterator["RunningEngine"]:
        """Those that train, a caller first. Neither a model nor an optimizer has a link to one."""

        def objects() -> Iterator[object]:
            yield from calling_objects(module.__name__)
            yield from gc.get_objects()  # where the script itself calls loss.backward()

        module: Any = sys.modules.get("deepspeed.runtime.engine")
        for each in objects() if module else ():
            if issubclass(type(each), module.DeepSpeedEngine) and vars(each).get("basic_optimizer"):
                yield cls(each)

    @property
    def loss_scale(self) -> float | None:
        with _internals():
            if not self._engine.fp16_enabled():
                return None
            scaler: Any = getattr(self.wrapper, "loss_scale_config", self.wrapper)
            return float(scaler.cur_scale)

    def left_unscaled(self, root: object) -> bool:
        """Whether its `backward()` is calling autograd on a loss that lacks the loss scale.

        0.20.3 does so at stage 0, and still divides by the scale. Only its own frame shows that.
        """
        ours = (frame for name, frame in frames() if name == "deepspeed.runtime.engine")
        scaled = (self.loss_scale or 1) > 1
        return scaled and any(frame.f_locals.get("gas_scaled_loss") is root for frame in ours)

    @staticmethod
    def deferred_factor(keywords: Mapping[str, Any]) -> float | None:
        """What ZeRO-3 tells DeepSpeedCPUAdam's `step()` to multiply the gradients by."""
        return keywords.get("grad_scale")

    def masters(self, infos: Mapping[int, ParameterInfo]) -> list[TensorLayout]:
        """What is stepped in place of the parameters, whose infos are given by their ids."""
        zero = self.wrapper

        def originals(group: Iterable[Tensor]) -> Originals:
            return [(parameter, infos[id(parameter)]) for parameter in group]

        def joined(group: Iterable[Tensor]) -> Layout:
            fragments, offset = [], 0
            for parameter, info in originals(group):
                fragments.append(Fragment(info, FlatShard(0, parameter.numel()), offset))
                offset += parameter.numel()
            return Layout(tuple(fragments))

        with _internals():
            if zero is None:
                return []
            if self.stage == 3:
                return list(_stage_3(zero, originals(p for g in zero.fp16_groups for p in g)))
            if hasattr(zero, "bit16_groups"):
                pairs = zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, strict=True)
            elif hasattr(zero, "bf16_groups"):
                pairs = zip(zero.fp32_groups_flat_partition, zero.bf16_groups, strict=True)
            elif hasattr(zero, "fp32_groups_flat"):  # stage 0 in 16 bits, with FusedAdam
                pairs = zip(zero.fp32_groups_flat, zero.fp16_groups, strict=True)
                return [(flat, joined(group)) for flat, group in pairs]
            else:
                pairs = zip(chain(*zero.fp32_groups), chain(*zero.fp16_groups), strict=True)
                return [(copy, joined([parameter])) for copy, parameter in pairs]
            return [(flat, _stage_1_or_2(flat, originals(group))) for flat, group in pairs]


def _refuse_two_muons(originals: Originals) -> None:
    """ZeRO orthogonalises a marked gradient itself, for any optimizer with "muon" in its name."""
    for parameter, info in originals:
        if info.muon and getattr(parameter, "use_muon", False):
            raise InputError(
                f"{info.name} is marked for DeepSpeed's own Muon, and would be orthogonalised "
                'twice. Take the "optimizer" section out of the config, and set no use_muon.'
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
