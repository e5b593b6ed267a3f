"""Resume a ZeRO checkpoint on another number of ranks, or at another stage."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from minimoment.core.errors import InputError
from minimoment.core.shards import FlatShard
from minimoment.step.parameters import ParameterInfo
from minimoment.step.state import PER_ELEMENT
from minimoment.torch.base import Optimizer
from minimoment.torch.checkpoints import ONLY_A_RECORD, RECORDS_KEY
from minimoment.torch.checkpoints.sources import Scattered
from minimoment.torch.engines import deepspeed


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
    optimizer = deepspeed.client_optimizer(engine)
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"The engine's optimizer is {type(optimizer).__name__}, not minimoment's.")
    held = [pair for pairs in optimizer._layouts() for pair in pairs]
    if not all(layout.flat == "zero" for _, layout in held):
        raise InputError("load_zero_checkpoint needs an engine of ZeRO stage 1, 2 or 3.")
    if tag is None:
        latest = Path(load_dir, "latest")
        if not latest.is_file():
            raise InputError(f"{latest} does not exist. Name the checkpoint's folder with tag=.")
        tag = latest.read_text().strip()
    ranks, record = deepspeed.read_checkpoint(Path(load_dir, tag))
    state_dict, masters = _join(ranks, optimizer._registry.parameters)
    optimizer.load_state_dict(state_dict)

    for group in optimizer._registry.groups:
        for parameter, info in group.originals():
            if info.name in masters:
                deepspeed.set_weight(parameter, masters[info.name].between(0, info.role.numel))
    with torch.no_grad():
        for tensor, layout in held:
            for fragment in layout.fragments:
                if isinstance(fragment.shard, FlatShard) and fragment.info.name in masters:
                    part = masters[fragment.info.name].between(
                        fragment.shard.start, fragment.shard.stop
                    )
                    tensor.view(-1)[fragment.offset : fragment.offset + len(part)] = part
    deepspeed.restore_engine(engine, record, ranks[0].loss_scaler)
    return {key: value for key, value in record.items() if key != "module"}


def _join(
    ranks: Sequence[deepspeed.SavedRank], ours: Sequence[ParameterInfo]
) -> tuple[dict[str, Any], dict[str, Scattered]]:
    """A state dict of whole parameters, by name, and their master weights. Nothing is read yet."""
    groups = ranks[0].state_dict["param_groups"]
    if not any(RECORDS_KEY in group for group in groups):
        raise InputError(
            "This checkpoint has no state of minimoment's, or was saved before a step."
        )
    shapes = {info.name: info.role.shape for info in ours}
    state: dict[str, dict[str, Scattered]] = {}
    for state_dict, masters, _ in ranks:
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for key, master in zip(keys, masters, strict=True):
            saved = {**state_dict["state"][key], "master": master.detach()}
            for name, start, stop, offset in saved["pieces"]:
                for buffer in saved.keys() & {*PER_ELEMENT, "master"}:
                    whole = Scattered(shapes.get(name, ()), [])
                    part = saved[buffer][offset : offset + stop - start]
                    state.setdefault(name, {}).setdefault(buffer, whole).parts.append((start, part))
    for info in (each for each in ours if each.name in state):
        for whole in state[info.name].values():
            whole.parts.sort(key=lambda part: part[0])
        found = sum(len(part) for _, part in state[info.name]["master"].parts)
        if found != info.role.numel:
            raise InputError(
                f"The checkpoint has {found:,} elements of {info.name}, which has "
                f"{info.role.numel:,}. A rank's file is missing, or it is of another model."
            )
    weights = {name: buffers.pop("master") for name, buffers in state.items()}
    named = [{**group, "params": list(group.get(RECORDS_KEY, ()))} for group in groups]
    return {
        "state": {k: v or ONLY_A_RECORD for k, v in state.items()},
        "param_groups": named,
    }, weights
