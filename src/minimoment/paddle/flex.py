"""Flex checkpoints, the default of paddleformers, for whole parameters.

Their loader calls no `set_state_dict`. It has the optimizer create an empty state, and fills the
tensors of `sharded_state_dict` in place. So it is lent a blank state dict, which is read back and
checked like any other before the optimizer is next used.
"""

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from minimoment.core.errors import InputError
from minimoment.kernels.codecs.base import MOMENTS
from minimoment.paddle import checkpoints, engines
from minimoment.paddle.adapter import ADAPTER
from minimoment.paddle.checkpoints import KEYS, MASTERS
from minimoment.paddle.registry import Member
from minimoment.step.state import StateOptions, StateSpec

Saved = dict[str, Any]
#: The loader casts what it reads, so each parameter also saves a number for its `moments`.
_FORMAT, _CODES = "moments", {"fp32": 0, "bf16": 1, "fp8": 2}


def blank(members: Iterable[Member], storage: StateOptions) -> Saved:
    """A state dict from before the first step. Its master weights are NaN until they are loaded."""
    saved: Saved = {MASTERS: {}}
    for parameter, info, _ in members:
        layout, form = engines.locate(parameter, parameter, info)[1], storage.format_of(parameter)
        state = StateSpec(
            ADAPTER, parameter, layout, replace(form, master_bits=16, packed=False)
        ).new()
        state["shard"] = layout.fragments[0].shard
        saved |= checkpoints.export(parameter.name, state, storage.seed)
        if form.remainder:
            saved[MASTERS][parameter.name] = paddle.full(
                parameter.shape, math.nan, "float32", device="cpu"
            )
    return saved


def as_sharded(saved: Saved, moments: str, model: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors of a state dict under the model's names. The formats are added to `saved`."""
    from paddle.distributed import ShardedWeight

    # A tied weight goes by the first of its names.
    paths = {weight.local_tensor.name: path for path, weight in sorted(model.items())[::-1]}
    tensors: dict[str, Tensor] = {}
    for name, path in paths.items():
        if f"{name}_{KEYS[0]}" in saved:
            code = paddle.to_tensor([_code(moments)])
            tensors[f"{path}.{_FORMAT}"] = saved.setdefault(_FORMAT, {}).setdefault(path, code)
            tensors |= {f"{path}.{key}": saved[f"{name}_{key}"] for key in KEYS}
        if name in saved.get(MASTERS, ()):
            tensors[f"{path}.w_0"] = saved[MASTERS][name]
    return {
        key: ShardedWeight(
            key, tensor, tuple(tensor.shape), tuple(tensor.shape), (0,) * tensor.ndim
        )
        for key, tensor in tensors.items()
    }


def filled(saved: Saved, moments: str) -> Saved:
    """A lent state dict as `set_state_dict` takes it."""
    for path, code in saved.get(_FORMAT, {}).items():
        if code.item() != _code(moments):
            theirs = next((name for name in MOMENTS if _code(name) == code.item()), "another")
            raise InputError(
                f"The flex checkpoint has {path} with moments={theirs!r}, and cannot be converted "
                f"to {moments!r}. Resume with the moments that saved it."
            )
    whole = {key: value for key, value in saved.items() if key != _FORMAT}
    masters = {name: each for name, each in saved[MASTERS].items() if not each.isnan().all()}
    return {**whole, MASTERS: masters}


def _code(moments: str) -> int:
    return _CODES.get(moments, zlib.crc32(moments.encode()))
