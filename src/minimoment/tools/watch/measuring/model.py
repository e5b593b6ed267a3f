"""Where each trained parameter of a model lies: in the backward pass, and at the optimizer."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from minimoment.core.blocks import choose_blocks
from minimoment.core.dtypes import dtype_name
from minimoment.core.roles import by_shape
from minimoment.core.shards import FlatShard
from minimoment.step.parameters import Fragment, Layout, ParameterInfo
from minimoment.tools.watch.readings import Parameters
from minimoment.torch import engines
from minimoment.torch.engines import deepspeed, dtensor
from minimoment.torch.engines.base import Gathered
from minimoment.torch.roles.tree import clean_name, unwrapped


class Stepped(NamedTuple):
    """A tensor that an optimizer may step. An info's `ordinal` is its row in all figures."""

    tensor: Tensor
    fragments: list[Fragment]

    def parts(self, values: Tensor) -> Iterator[tuple[Fragment, Tensor]]:
        """Each fragment's elements in the tensor itself or in its gradient."""
        values = dtensor.local(values).detach()
        for each in self.fragments:
            if each.shard.numel == values.numel():
                yield each, values
            else:
                yield each, values.view(-1)[each.offset :][: each.shard.numel]


def places(model: nn.Module) -> Iterator[tuple[str, Gathered]]:
    """Each parameter once, under its first name, whatever an engine has put in its place."""
    gathered: dict[nn.Module, dict[str, Gathered]] = {}
    for use in (use for engine in engines.ENGINES for use in engine.gathered(model)):
        gathered.setdefault(use.module, {})[use.attribute] = use
    seen = set()
    for prefix, module in unwrapped(model).named_modules():
        own = {
            attribute: _plain(module, attribute, tensor)
            for attribute, tensor in module.named_parameters(recurse=False)
            if not engines.is_flattened(tensor) and not nn.parameter.is_lazy(tensor)
        }
        for attribute, use in (own | gathered.get(module, {})).items():
            if use.tensor.is_floating_point() and 0 not in use.shape:
                if (key := (id(use.tensor), use.start)) not in seen:
                    yield clean_name(f"{prefix}.{attribute}".lstrip(".")), use
                seen.add(key)


def _plain(module: nn.Module, attribute: str, tensor: Tensor) -> Gathered:
    shape = engines.whole_shape(tensor)
    return Gathered(module, attribute, shape, tensor, partial(_layout, tensor), lambda: tensor)


def _layout(tensor: Tensor, info: ParameterInfo) -> Layout:
    layouts = (engine.layout(tensor, info) for engine in engines.ENGINES)
    return next(filter(None, layouts), Layout((Fragment(info, FlatShard(0, info.role.numel)),)))


class WatchedModel:
    """The parameters that are trained, or that were when the watch began.

    Attributes:
        frozen: The others.
        own, stepped: By their ids, the model's own tensors and those that an optimizer is given.
        apart: The rows under which each rank has a tensor of its own, with no sign of its place.
    """

    def __init__(
        self, model: nn.Module, engine: deepspeed.RunningEngine | None, earlier: Collection[str]
    ) -> None:
        found = dict(places(model))
        chosen = {n: use for n, use in found.items() if use.tensor.requires_grad or n in earlier}
        self.frozen = [use.tensor for name, use in found.items() if name not in chosen]
        self.uses = list(chosen.values())
        roles = [([name], by_shape(use.shape)) for name, use in chosen.items()]
        rows = enumerate(zip(roles, choose_blocks("adamw", roles), strict=True))
        self.infos = [ParameterInfo(name, role, blocks, i) for i, (([name], role), blocks) in rows]
        pairs = list(zip(self.uses, self.infos, strict=True))
        self.own = self.stepped = _by_tensor(
            [(use.tensor, use.locate(info)) for use, info in pairs]
        )
        if engine and engine.wrapper:
            self.stepped = _by_tensor(engine.masters({id(use.tensor): i for use, i in pairs}))
            self.own = {} if engine.stage == 3 else self.own
        self.apart = [i.ordinal for use, i in pairs if deepspeed.differs_by_rank(use.tensor)]

    def describe(self) -> Parameters:
        dtypes = [use.tensor.dtype for use in self.uses]
        for tensor, fragments in self.stepped.values():
            for each in fragments:
                dtypes[each.info.ordinal] = tensor.dtype
        numels = np.array([info.role.numel for info in self.infos])
        return Parameters([i.name for i in self.infos], numels, [*map(dtype_name, dtypes)])


def _by_tensor(layouts: list[tuple[Tensor, Layout]]) -> dict[int, Stepped]:
    found: dict[int, Stepped] = {}
    for tensor, layout in layouts:
        fragments = found.setdefault(id(tensor), Stepped(tensor, [])).fragments
        fragments += (each for each in layout.fragments if each.shard.numel)
    return found
