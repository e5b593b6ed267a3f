"""Lets a plan work on a script's own objects, and then leaves them as they were."""

import copy
import gc
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from minimoment.core.introspection import live_instances

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)
#: The items of a longer container, such as a data set, are not copied in turn.
_MOST_ITEMS = 100
_DEPTH = 4


@contextmanager
def restored(objects: Iterable[Any]) -> Iterator[None]:
    """Undo what the body does to these objects' attributes, and to the global random generators.

    The body gets copies of the attributes that are containers.
    """
    unique = {id(each): each for each in objects if hasattr(each, "__dict__")}.values()
    saved = [(each, type(each), dict(vars(each))) for each in unique]
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        for each, _, attributes in saved:
            vars(each).update({name: _copied(value) for name, value in attributes.items()})
        yield
    finally:
        for each, cls, attributes in saved:
            vars(each).clear()
            vars(each).update(attributes)
            if type(each) is not cls:
                each.__class__ = cls
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_rng_state(generators[2])


def _copied(value: Any, depth: int = _DEPTH) -> Any:
    if type(value) not in _CONTAINERS or not depth:
        return value
    result = copy.copy(value)
    if isinstance(result, dict | list) and len(result) <= _MOST_ITEMS:
        for key in result.keys() if isinstance(result, dict) else range(len(result)):
            result[key] = _copied(result[key], depth - 1)
    return result


def parts_of(models: Iterable[nn.Module]) -> Iterator[object]:
    """The modules of these models, and their configs."""
    for model in models:
        for module in model.modules():
            yield module
            yield vars(module).get("config")


def models_besides(model: nn.Module, held: Iterable[nn.Module]) -> list[nn.Module]:
    """Every other model in this process. A loss may reach its teacher through any variable."""
    gc.collect()
    modules = [each for each in (*held, *live_instances(nn.Module)) if "_modules" in vars(each)]
    inner = {id(child) for each in modules for child in each.children()}
    known = set(map(id, model.parameters()))
    others = []
    for root in (each for each in modules if id(each) not in inner):
        if (weights := set(map(id, root.parameters()))) and known.isdisjoint(weights):
            known |= weights
            others.append(root)
    return others
