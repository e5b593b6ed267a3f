"""Resume a ZeRO checkpoint on a different number of ranks, or at a different stage.

`load_zero_checkpoint` is public. It presents the saved ranks' partitions as a state dict of whole
parameters, from which `load_state_dict` cuts this rank's shards as from any other.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from minimoment.core.errors import InputError
from minimoment.core.shards import FlatShard
from minimoment.step.optimizer import CommonOptimizer
from minimoment.step.parameters import ParameterInfo, TensorLayout
from minimoment.step.state import PER_ELEMENT
from minimoment.torch.checkpoints import ONLY_A_RECORD, RECORDS_KEY
from minimoment.torch.checkpoints.sources import SplitTensor
from minimoment.torch.engines import deepspeed

if TYPE_CHECKING:
    from minimoment.torch.base import Optimizer


def load_zero_checkpoint(
    engine: Any, load_dir: str | os.PathLike[str], tag: str | None = None
) -> dict[str, Any]:
    """Load what `engine.save_checkpoint` wrote, however many ranks and whichever stage wrote it.

    Call it on every rank, in place of `engine.load_checkpoint`. It restores the trained weights
    and their masters, the model's buffers, the optimizer, the scheduler and the step counts. Frozen
    weights stay as the model was built. A rank reads its own part of the state, and the weights
    one at a time.

    Returns:
        DeepSpeed's record of the run, which includes the `client_state` that was saved.
    """
    optimizer = _our_optimizer(engine)
    partitions = [pair for group_layouts in optimizer._layouts() for pair in group_layouts]
    if not all(layout.flat == "zero" for _, layout in partitions):
        raise InputError("load_zero_checkpoint needs an engine of ZeRO stage 1, 2 or 3.")
    if tag is None:
        latest = Path(load_dir, "latest")
        if not latest.is_file():
            raise InputError(f"{latest} does not exist. Name the checkpoint's folder with tag=.")
        tag = latest.read_text().strip()

    ranks, engine_record = deepspeed.read_checkpoint(Path(load_dir, tag))
    state_dict, masters = _join_ranks(ranks, optimizer._registry.parameters)
    optimizer.load_state_dict(state_dict)
    for group in optimizer._registry.groups:
        for parameter, info in group.originals():
            if info.name in masters:
                deepspeed.set_weight(parameter, masters[info.name].read(0, info.role.numel))
    _restore_master_partitions(partitions, masters)
    deepspeed.restore_engine(engine, engine_record, ranks[0].loss_scaler)
    return {key: value for key, value in engine_record.items() if key != "module"}


def _our_optimizer(engine: Any) -> "Optimizer":
    optimizer = deepspeed.client_optimizer(engine)
    if not isinstance(optimizer, CommonOptimizer):
        raise InputError(f"The engine's optimizer is {type(optimizer).__name__}, not minimoment's.")
    return cast("Optimizer", optimizer)


@torch.no_grad()
def _restore_master_partitions(
    partitions: Sequence[TensorLayout], masters: Mapping[str, SplitTensor]
) -> None:
    """Copy this rank's part of each master weight into the flat tensors that ZeRO steps."""
    for tensor, layout in partitions:
        for fragment in layout.fragments:
            if isinstance(fragment.shard, FlatShard) and fragment.info.name in masters:
                part = masters[fragment.info.name].read(fragment.shard.start, fragment.shard.stop)
                tensor.view(-1)[fragment.offset : fragment.offset + len(part)] = part


def _join_ranks(
    ranks: Sequence[deepspeed.SavedRank], parameters: Sequence[ParameterInfo]
) -> tuple[dict[str, Any], dict[str, SplitTensor]]:
    """Return a state dict of whole parameters and their master weights, both keyed by name.

    The tensors in them are views of the ranks' memory-mapped files, so no data is read yet.
    """
    groups = ranks[0].state_dict["param_groups"]
    if not any(RECORDS_KEY in group for group in groups):
        raise InputError(
            "This checkpoint has no state of minimoment's, or was saved before a step."
        )
    tensors_by_name = _collect_parts(ranks, {info.name: info.role.shape for info in parameters})
    for info in parameters:
        if info.name not in tensors_by_name:
            continue
        saved_count = sum(len(part) for _, part in tensors_by_name[info.name]["master"].parts)
        if saved_count != info.role.numel:
            raise InputError(
                f"The checkpoint has {saved_count:,} elements of {info.name}, which has "
                f"{info.role.numel:,}. A rank's file is missing, or it is of another model."
            )
    masters = {name: tensors.pop("master") for name, tensors in tensors_by_name.items()}
    state_dict = {
        "state": {name: tensors or ONLY_A_RECORD for name, tensors in tensors_by_name.items()},
        "param_groups": [{**group, "params": list(group.get(RECORDS_KEY, ()))} for group in groups],
    }
    return state_dict, masters


def _collect_parts(
    ranks: Sequence[deepspeed.SavedRank], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, dict[str, SplitTensor]]:
    """For each parameter's name, gather the ranks' parts of its state tensors and its "master"."""
    tensors_by_name: dict[str, dict[str, SplitTensor]] = {}
    for rank in ranks:
        keys = [key for group in rank.state_dict["param_groups"] for key in group["params"]]
        for key, master in zip(keys, rank.masters, strict=True):
            partition = {**rank.state_dict["state"][key], "master": master.detach()}
            for name, start, stop, offset in partition["pieces"]:
                tensors = tensors_by_name.setdefault(name, {})
                for tensor_key in partition.keys() & {*PER_ELEMENT, "master"}:
                    if tensor_key not in tensors:
                        tensors[tensor_key] = SplitTensor(shape=shapes.get(name, ()), parts=[])
                    part = partition[tensor_key][offset : offset + stop - start]
                    tensors[tensor_key].parts.append((start, part))
    for tensors in tensors_by_name.values():
        for tensor in tensors.values():
            tensor.parts.sort(key=lambda start_and_part: start_and_part[0])
    return tensors_by_name
