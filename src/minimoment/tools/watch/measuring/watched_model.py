"""Finds where each trained parameter of a model is, in the backward pass and at the optimizer.

In a plain run both are the parameter itself. Under FSDP, autograd gives the gradient to a gathered
copy and the optimizer steps a shard. Under ZeRO, the optimizer steps flat partitions of many
parameters. `Session` and `Meter` use this file to give all of those the parameter's one row.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from minimoment.core.blocks import choose_blocks
from minimoment.core.dtypes import dtype_name
from minimoment.core.roles import by_shape
from minimoment.core.shards import FlatShard
from minimoment.step.parameters import Fragment, Layout, ParameterInfo
from minimoment.tools.watch.readings import Parameters
from minimoment.torch import engines
from minimoment.torch.engines import deepspeed, dtensor
from minimoment.torch.engines.base import ParameterUse
from minimoment.torch.roles.tree import clean_name, unwrapped


class LocalTensor(NamedTuple):
    """A tensor of this rank, and the parts of parameters in it. `info.ordinal` is a part's row."""

    tensor: Tensor
    fragments: list[Fragment]

    def split(self, values: Tensor) -> Iterator[tuple[Fragment, Tensor]]:
        """Each fragment with its elements of `values`, which is the tensor or its gradient."""
        values = dtensor.local(values).detach()
        for fragment in self.fragments:
            if fragment.shard.numel == values.numel():
                yield fragment, values
            else:
                yield fragment, values.view(-1)[fragment.offset :][: fragment.shard.numel]


class WatchedModel:
    """The parameters that require a gradient, and those named in `watched_before`.

    Attributes:
        infos: By row, each parameter's name and whole shape.
        uses: By row, where each parameter is in the model, and which leaf gets its gradient.
        frozen: The model's other parameters.
        weights: By id, the model's own tensors, whose replicas are compared.
        stepped: By id, the tensors that the optimizer is given.
        rank_specific_rows: The parameters that have other weights on each rank under one name, such
            as DeepSpeed's experts. Nothing says which part a rank has, so they are not compared.
    """

    def __init__(
        self,
        model: nn.Module,
        engine: deepspeed.RunningEngine | None,
        watched_before: Collection[str],
    ) -> None:
        self.frozen: list[Tensor] = []
        watched: dict[str, ParameterUse] = {}
        for name, use in dict(named_uses(model)).items():
            if use.tensor.requires_grad or name in watched_before:
                watched[name] = use
            else:
                self.frozen.append(use.tensor)
        self.uses = list(watched.values())
        self.infos = _parameter_infos(watched)

        pairs = list(zip(self.uses, self.infos, strict=True))
        self.weights = _index_by_id([(use.tensor, use.locate(info)) for use, info in pairs])
        self.stepped = self.weights
        if engine and engine.wrapper:
            infos_by_id = {id(use.tensor): info for use, info in pairs}
            self.stepped = _index_by_id(engine.masters(infos_by_id))
            if engine.stage == 3:  # Between passes, the model's own tensors are empty.
                self.weights = {}
        self.rank_specific_rows = [
            info.ordinal for use, info in pairs if deepspeed.differs_by_rank(use.tensor)
        ]

    def find_stepped(self, params: Iterable[Tensor]) -> list[LocalTensor]:
        """Those of an optimizer's tensors that hold watched parameters."""
        return [self.stepped[id(tensor)] for tensor in params if id(tensor) in self.stepped]

    def stepped_leaves(self, params: Iterable[Tensor]) -> list[Tensor]:
        """The autograd leaves of the parameters that an optimizer with these tensors steps."""
        leaves = (
            self.uses[fragment.info.ordinal].leaf()
            for local in self.find_stepped(params)
            for fragment in local.fragments
        )
        return [leaf for leaf in leaves if leaf is not None]

    def gradient_device(self) -> torch.device:
        """The first accelerator on which a gradient is produced, or else the CPU."""
        for use in self.uses:
            leaf = use.leaf()
            if leaf is not None and leaf.device.type != "cpu":
                return leaf.device
        return torch.device("cpu")

    def describe(self) -> Parameters:
        dtypes = [use.tensor.dtype for use in self.uses]
        for tensor, fragments in self.stepped.values():
            for fragment in fragments:
                dtypes[fragment.info.ordinal] = tensor.dtype
        return Parameters(
            names=[info.name for info in self.infos],
            numels=np.array([info.role.numel for info in self.infos]),
            dtypes=[dtype_name(dtype) for dtype in dtypes],
        )


def optimizer_params(optimizer: Any) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def named_uses(model: nn.Module) -> Iterator[tuple[str, ParameterUse]]:
    """Like `named_parameters()`, but it also finds parameters that an engine has replaced.

    A tied parameter comes once, under its first name. Empty and integer tensors are left out.
    """
    gathered: dict[nn.Module, dict[str, ParameterUse]] = {}
    for engine in engines.ENGINES:
        for use in engine.gathered(model):
            gathered.setdefault(use.module, {})[use.attribute] = use
    seen = set()
    for prefix, module in unwrapped(model).named_modules():
        plain = {
            attribute: _plain_use(module, attribute, tensor)
            for attribute, tensor in module.named_parameters(recurse=False)
            if not engines.is_flattened(tensor) and not nn.parameter.is_lazy(tensor)
        }
        for attribute, use in (plain | gathered.get(module, {})).items():
            key = id(use.tensor), use.start
            if use.tensor.is_floating_point() and 0 not in use.shape and key not in seen:
                seen.add(key)
                yield clean_name(f"{prefix}.{attribute}".lstrip(".")), use


def _plain_use(module: nn.Module, attribute: str, tensor: Tensor) -> ParameterUse:
    """The use of a parameter that is its own autograd leaf."""
    shape = engines.whole_shape(tensor)
    return ParameterUse(module, attribute, shape, tensor, partial(_layout, tensor), lambda: tensor)


def _layout(tensor: Tensor, info: ParameterInfo) -> Layout:
    for engine in engines.ENGINES:
        layout = engine.layout(tensor, info)
        if layout:
            return layout
    whole = Fragment(info, FlatShard(0, info.role.numel))
    return Layout((whole,))


def _parameter_infos(uses: dict[str, ParameterUse]) -> list[ParameterInfo]:
    """The engines locate a parameter by its `ParameterInfo`. Its blocks do not matter here."""
    roles = {name: by_shape(use.shape) for name, use in uses.items()}
    blocks = list(choose_blocks("adamw", [([name], role) for name, role in roles.items()]))
    return [
        ParameterInfo(name, role, blocks[row], row)
        for row, (name, role) in enumerate(roles.items())
    ]


def _index_by_id(layouts: list[tuple[Tensor, Layout]]) -> dict[int, LocalTensor]:
    tensors: dict[int, LocalTensor] = {}
    for tensor, layout in layouts:
        local = tensors.setdefault(id(tensor), LocalTensor(tensor, []))
        local.fragments.extend(fragment for fragment in layout.fragments if fragment.shard.numel)
    return tensors
