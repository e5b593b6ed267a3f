"""One file for each sharding engine, behind `base.ShardingEngine`. They are found by name."""

import pkgutil
from importlib import import_module

from torch import Tensor

from minimoment.torch.engines.base import ShardingEngine

_MODULES = (import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
ENGINES: list[ShardingEngine] = [each.ENGINE for each in _MODULES if hasattr(each, "ENGINE")]


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    shapes = (engine.whole_shape(parameter) for engine in ENGINES)
    return next((shape for shape in shapes if shape is not None), tuple(parameter.shape))


def is_flattened(tensor: Tensor) -> bool:
    return any(engine.is_flattened(tensor) for engine in ENGINES)


def is_start_up_step() -> bool:
    return any(engine.is_start_up_step() for engine in ENGINES)


def own_clipping() -> str | None:
    return next(filter(None, (engine.own_clipping() for engine in ENGINES)), None)
