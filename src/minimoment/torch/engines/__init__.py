"""Finds out which part of which parameter a rank holds, under each sharding engine.

An engine is a library that shards or replicates parameters. Read `base.py` first: it has the
questions that every engine answers. The others can be read in any order:

    dtensor.py    DTensor, which FSDP2 and tensor parallelism use
    fsdp1.py      `FullyShardedDataParallel`
    fsdp2.py      the backward pass of `fully_shard`
    deepspeed/    DeepSpeed's ZeRO
    ddp.py        `DistributedDataParallel`, which matters only to Muon

Every module here that has an `ENGINE` is listed in `ENGINES`. The functions below ask all of them.
"""

import pkgutil
from importlib import import_module

from torch import Tensor

from minimoment.torch.engines.base import ShardingEngine


def _load_engines() -> list[ShardingEngine]:
    modules = [import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)]
    return [module.ENGINE for module in modules if hasattr(module, "ENGINE")]


ENGINES = _load_engines()


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    """The shape that a parameter has without sharding."""
    for engine in ENGINES:
        shape = engine.whole_shape(parameter)
        if shape is not None:
            return shape
    return tuple(parameter.shape)


def is_flattened(tensor: Tensor) -> bool:
    return any(engine.is_flattened(tensor) for engine in ENGINES)


def is_start_up_step() -> bool:
    return any(engine.is_start_up_step() for engine in ENGINES)


def clipping_conflict() -> str | None:
    for engine in ENGINES:
        if message := engine.clipping_conflict():
            return message
    return None
