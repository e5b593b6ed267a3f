"""Finds the process group over which `DistributedDataParallel` replicates each parameter.

Muon uses the groups to divide its matrices among the replicas. The other optimizers need nothing
from DDP.
"""

import gc
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from minimoment.core.errors import InputError
from minimoment.core.introspection import live_instances


def groups_of(ids: Collection[int]) -> dict[int, Any]:
    """The process group of each tensor, by id, if all ranks of that group surely update it alike.

    `ids` are those of an optimizer's tensors. A DDP module counts only if all its trained
    parameters are among them. If only some are, the optimizer may be inside a
    `ZeroRedundancyOptimizer`, where each rank updates different parameters.

    Only the garbage collector can find the modules. An optimizer is often built before the model is
    wrapped, and `DistributedDataParallel.__init__` lists the parameters without marking them:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/parallel/distributed.py#L895
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return {}
    gc.collect()  # Otherwise one rank might find a module that another rank has freed.
    groups: dict[int, Any] = {}
    for module in live_instances(DistributedDataParallel):
        if hasattr(module, "reducer"):
            synchronized = _synchronized_ids(module)
            if all(key in ids for key in synchronized):
                groups |= dict.fromkeys(synchronized, module.process_group)
    return groups


def _synchronized_ids(module: Any) -> list[int]:
    """The ids of the parameters that get the same gradient on every rank, at every step.

    There are none under `Join`, where some ranks stop early, or under `post_localSGD_hook`:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/algorithms/ddp_comm_hooks/post_localSGD_hook.py#L69
    """
    try:
        hook_names = [getattr(hook, "__name__", "") for hook, _ in module._comm_hooks]
        local_sgd = any("localSGD" in name for name in hook_names)
        if local_sgd or module._join_config.enable or module.process_group.size() == 1:
            return []
        return [id(tensor) for tensor in module._module_parameters if tensor.requires_grad]
    except AttributeError as error:
        raise InputError(
            f"minimoment does not know the internals of DDP in torch {torch.__version__} "
            f"({error}). Use a release named in docs/sharding.md."
        ) from error
