"""The private API of `DistributedDataParallel`. An ordinary step of an Adam needs none of it.

Muon asks which process group replicates each parameter, to divide its matrices among the replicas.
`layerwise` takes DDP's reducer away, and sums the gradients itself.
"""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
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
    with _reading_internals():
        hook_names = [getattr(hook, "__name__", "") for hook, _ in module._comm_hooks]
        local_sgd = any("localSGD" in name for name in hook_names)
        if local_sgd or module._join_config.enable or module.process_group.size() == 1:
            return []
        return [id(tensor) for tensor in module._module_parameters if tensor.requires_grad]


def running_wrapper() -> Any:
    """The DDP module whose forward pass is running, or None.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/parallel/distributed.py#L1688
    """
    with _reading_internals():
        return DistributedDataParallel._get_active_ddp_module()


class Replicas:
    """Stands in for the reducer of a DDP module, which then never synchronises gradients.

    Attributes:
        ids: The ids of the parameters whose gradients DDP would average over `group`.
    """

    def __init__(self, module: Any) -> None:
        self._module, self.group = module, module.process_group
        self.ids = set(map(id, module._module_parameters))

    def skip_sync(self) -> None:
        """Call this in each forward pass. It does what `no_sync()` does."""
        self._module.require_backward_grad_sync = False

    def sync_buffers_next(self) -> None:
        """Have the next forward pass broadcast the buffers, as after a pass that synchronised."""
        self._module.require_forward_param_sync = True

    def __getattr__(self, name: str) -> Any:
        """What DDP asks of its reducer and its logger before a forward pass."""
        if name not in ("prepare_for_forward", "_rebuild_buckets", "set_runtime_stats_and_log"):
            raise AttributeError(name)
        return lambda: False


@contextmanager
def without_reducer(module: Any, refuse: Callable[[str, str], Exception]) -> Iterator[Replicas]:
    """Free the reducer, whose buckets are as large as all the gradients, until DDP next uses it.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/parallel/distributed.py#L1374
    """
    with _reading_internals():
        for option, is_on in [
            ("a communication hook", module._comm_hooks),
            ("static_graph", module.static_graph),
            ("Join", module._join_config.enable),
            ("mixed_precision", module.mixed_precision),
        ]:
            if is_on:
                raise refuse(f"DDP with {option}", "Turn that off")
        older_name = getattr(module, "_build_parameters_for_reducer", None)
        list_parameters = older_name or module._build_params_for_reducer
        module.reducer = module.logger = replicas = Replicas(module)
        # That option would send a gradient of zeros back through the whole logits.
        find_unused, module.find_unused_parameters = module.find_unused_parameters, False

    def rebuilt(attribute: str) -> Any:
        parameters, sparse = list_parameters()
        names = module._build_debug_param_to_name_mapping(parameters)
        module._ddp_init_helper(parameters, sparse, names, module.static_graph)
        return getattr(module, attribute)

    try:
        yield replicas
    finally:
        module.find_unused_parameters, module.require_backward_grad_sync = find_unused, True
        # Not now: at the end of a run the buckets may not fit, and the model is yet to be saved.
        module.reducer = _BuiltOnUse(partial(rebuilt, "reducer"))
        module.logger = _BuiltOnUse(partial(rebuilt, "logger"))


class _BuiltOnUse:
    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build

    def __getattr__(self, name: str) -> Any:
        return getattr(self._build(), name)


@contextmanager
def _reading_internals() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise InputError(
            f"minimoment does not know the internals of DDP in torch {torch.__version__} "
            f"({error}). Use a release named in docs/sharding.md."
        ) from error
