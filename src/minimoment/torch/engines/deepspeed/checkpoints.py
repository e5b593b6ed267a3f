"""Reads ZeRO's checkpoints, and restores an engine from one.

`engine.save_checkpoint` writes an optimizer file for each rank. It also writes a model-states file,
called the record here, with the buffers, the scheduler, the step counts and the parameters' shapes.
The keys of an optimizer file come from ZeRO's `state_dict` and `_rigid_state_dict`:
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage_1_and_2.py#L3499
https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/deepspeed/runtime/zero/stage3.py#L3819
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minimoment.core.errors import InputError
from minimoment.torch.engines.deepspeed.errors import reading_internals, unknown_layout_error


class SavedRank(NamedTuple):
    """The contents of one rank's optimizer file.

    Attributes:
        state_dict: That of the torch optimizer inside ZeRO.
        masters: The partitions of the master weights, in the order of the state dict's tensors.
        loss_scaler: ZeRO's own loss scaler, or None.
    """

    state_dict: dict[str, Any]
    masters: list[Tensor]
    loss_scaler: Any


def checkpoint_files(folder: Path) -> tuple[list[Path], Path]:
    """The paths of every rank's optimizer file, and the path of the record."""
    files = sorted(folder.glob("*zero_pp_rank_*_optim_states.pt"))
    records = sorted(folder.glob("*mp_rank_00_model_states.pt"))
    if not files or not records:
        raise InputError(f"{folder} holds no checkpoint of ZeRO stage 1, 2 or 3.")
    if any("mp_rank_00_" not in file.name for file in files):
        raise InputError(
            f"{folder} was saved with model parallelism, whose parts cannot be joined."
        )
    return files, records[0]


def saved_world_size(file: Any) -> int:
    """The number of ranks that saved a checkpoint, read from any one loaded optimizer file."""
    counts = file["optimizer_state_dict"]["partition_count"]
    return max(counts) if isinstance(counts, list) else counts


def saved_rank(file: Any) -> SavedRank:
    """Pick out the parts of a loaded optimizer file of any stage, without copying them."""
    try:
        zero = file["optimizer_state_dict"]
        state_dict = zero.get("base_optimizer_state") or zero["optimizer_state_dict"]
        masters = zero.get("fp32_flat_groups") or zero["single_partition_of_fp32_groups"]
    except KeyError as error:
        raise unknown_layout_error(f"its checkpoint has no {error}") from error
    return SavedRank(state_dict, masters, zero.get("loss_scaler"))


def saved_shapes(record: Any) -> dict[str, tuple[int, ...]]:
    """The whole shape of each trained parameter, by name."""
    if not record.get("param_shapes"):
        raise unknown_layout_error("its checkpoint has no param_shapes")
    return {name: tuple(shape) for group in record["param_shapes"] for name, shape in group.items()}


def is_plain_data(name: str) -> bool:
    """Whether this is the full name of a class of DeepSpeed's that holds only numbers.

    `minimoment convert` accepts these classes in a checkpoint.
    """
    module, _, cls = name.rpartition(".")
    if module == "deepspeed.runtime.fp16.loss_scaler":
        return "LossScale" in cls and not cls.startswith("Create")
    return name in (
        "deepspeed.runtime.zero.config.ZeroStageEnum",
        "deepspeed.utils.tensor_fragment.fragment_address",
    )


def read_checkpoint(folder: Path) -> tuple[list[SavedRank], dict[str, Any]]:
    """Load every rank's optimizer file and the record. Their tensors are memory-mapped.

    DeepSpeed pickles its own objects, so this trusts the files, as DeepSpeed's loader does.
    """

    def read(file: Path) -> Any:
        return torch.load(file, map_location="cpu", mmap=True, weights_only=False)

    files, record = checkpoint_files(folder)
    return [saved_rank(read(file)) for file in files], read(record)


def client_optimizer(engine: Any) -> Any:
    """The torch optimizer that `deepspeed.initialize` was given."""
    with reading_internals():
        return engine.basic_optimizer


@torch.no_grad()
def set_weight(parameter: Tensor, whole: Tensor) -> None:
    """Set a model's parameter to `whole`, under any stage. All ranks must call this together."""
    with sys.modules["deepspeed"].zero.GatheredParameters(parameter, modifier_rank=0):
        parameter.copy_(whole.view(parameter.shape))


@torch.no_grad()
def restore_engine(engine: Any, record: dict[str, Any], loss_scaler: Any) -> None:
    """Restore the model's buffers, the schedule, the loss scale and the step counts."""
    with reading_internals():
        for name, buffer in engine.module.named_buffers():
            if name in (record.get("module") or ()):
                buffer.copy_(record["module"][name])
        if engine.lr_scheduler is not None and record.get("lr_scheduler") is not None:
            engine.lr_scheduler.load_state_dict(record["lr_scheduler"])
        if getattr(loss_scaler, "dynamic", False) and engine.fp16_enabled():
            engine.optimizer.loss_scaler = loss_scaler
        for count in ("global_steps", "global_samples", "skipped_steps"):
            setattr(engine, count, record[count])
