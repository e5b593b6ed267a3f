"""The memory that this run really has, on its GPU and on its host."""

from typing import Any

import psutil
import torch

from minimoment.core.errors import InputError
from minimoment.tools.plan.overhead import CUDA_CONTEXT_BYTES
from minimoment.torch.layerwise import free_memory

#: On a device that is not CUDA's, a plan counts tensors alone. They may fill this share of it.
_TENSORS_SHARE = 0.95


def measure(device: torch.device) -> dict[str, int | None]:
    """A job's `gpu_memory` and `host_memory`. The rank that has the least decides for all."""
    used = psutil.Process().memory_info()
    host = free_memory.free_on_host() + used.rss - getattr(used, "shared", 0)
    gpus, hosts = zip(*on_every_rank((_gpu_memory(device), host)), strict=True)
    if device.type == "cpu":
        return {"gpu_memory": None, "host_memory": min(hosts) * len(hosts)}
    return {"gpu_memory": min(gpus), "host_memory": min(hosts) * len(hosts)}


def _gpu_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return 0
    available = free_memory.for_tensors(device)
    if available is None:
        raise InputError(f"torch does not tell how much memory {device} has.")
    if device.type != "cuda":
        return int(_TENSORS_SHARE * available)
    # A plan counts the CUDA context, which this process has already taken.
    return min(available + CUDA_CONTEXT_BYTES, torch.cuda.mem_get_info(device)[1])


def rank() -> int:
    return torch.distributed.get_rank() if _has_ranks() else 0


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def on_every_rank(value: Any) -> list[Any]:
    """Each rank's value, in the order of the ranks."""
    if not _has_ranks():
        return [value]
    values = [value] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
