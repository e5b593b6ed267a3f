"""The one collective of a step."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def add_over_peers(buffers: Sequence[tuple[Tensor, Sequence[Any]]]) -> None:
    """Sum each flat buffer, in place, over its process groups: one all-reduce for each group.

    All ranks must list their groups in the same order.
    """
    by_group: dict[Any, list[Tensor]] = {}
    for buffer, groups in buffers:
        for group in groups:
            by_group.setdefault(group, []).append(buffer)
    for group, parts in by_group.items():
        device = accepted_device(parts[0].device, dist.get_backend_config(group))
        moved = [part.to(device) for part in parts]
        joined = moved[0] if len(parts) == 1 else torch.cat(moved)
        dist.all_reduce(joined, group=group)
        if joined is not parts[0]:
            for part, summed in zip(parts, joined.split([len(p) for p in parts]), strict=True):
                part.copy_(summed)


def accepted_device(device: torch.device, backends: str) -> torch.device:
    """`device` if a group with this backend config accepts it, else the current one that it does.

    Under CPU offload the sums are on the host, and NCCL ("cuda:nccl") takes only GPU tensors.
    """
    kinds = [pair.split(":")[0] for pair in backends.split(",")]
    return device if device.type in kinds else torch.device(kinds[0])
