"""`DistributedDataParallel`. All that we assume of its internals is here."""

import gc
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from minimoment.core.errors import InputError


def groups_of(ids: Collection[int]) -> dict[int, Any]:
    """The process group of each of an optimizer's tensors, if all its ranks surely step alike.

    That needs a DDP module whose trained parameters are all among these. One that has them only in
    part may be under `ZeroRedundancyOptimizer`, where each rank steps others.

    A parameter has no link to its DDP module, and an optimizer is often built before the wrapping.
    So only the garbage collector can name the modules.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return {}
    gc.collect()  # or one rank might find a module that another has freed
    groups: dict[int, Any] = {}
    for module in gc.get_objects():
        if issubclass(type(module), DistributedDataParallel) and hasattr(module, "reducer"):
            trained = _in_step(module)
            if all(key in ids for key in trained):
                groups |= dict.fromkeys(trained, module.process_group)
    return groups


def _in_step(module: Any) -> list[int]:
    """The parameters whose gradients are the same on all ranks, at the same steps."""
    try:
        local = any("localSGD" in getattr(hook, "__name__", "") for hook, _ in module._comm_hooks)
        if local or module._join_config.enable or module.process_group.size() == 1:
            return []
        return [id(each) for each in module._module_parameters if each.requires_grad]
    except AttributeError as error:
        raise InputError(
            f"minimoment does not know the internals of DDP in torch {torch.__version__} "
            f"({error}). Use a release named in docs/sharding.md."
        ) from error
