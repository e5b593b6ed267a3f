"""Flex checkpoints, the default of paddleformers, for whole parameters.

Their loader calls no `set_state_dict`. It has the optimizer create an empty state, and fills the
tensors of `sharded_state_dict` in place. So it is lent a blank state dict, which is read back and
checked like any other before the optimizer is next used.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from minimoment.core.errors import InputError
from minimoment.core.formats import MOMENTS, Format
from minimoment.core.shards import FlatShard
from minimoment.kernels import noise
from minimoment.paddle import checkpoints
from minimoment.paddle.arrays import PaddleArrays, dtype_name
from minimoment.paddle.checkpoints import MASTERS
from minimoment.paddle.registry import Member
from minimoment.paddle.state import new_state

Saved = dict[str, Any]
#: The loader casts what it reads, so each parameter also saves its place in `MOMENTS`.
_FORMAT = "moments"


def blank(members: Iterable[Member], moments: str, master_bits: int, seed: int) -> Saved:
    """A state dict from before the first step. Its master weights are NaN until they are loaded."""
    saved: Saved = {MASTERS: {}}
    for parameter, tracked, _ in members:
        name, arrays = parameter.name, PaddleArrays(parameter.place)
        whole, stream = FlatShard(0, tracked.role.numel), noise.stream(seed, tracked.ordinal)
        saved |= checkpoints.export(name, new_state(arrays, tracked, whole, moments, stream))
        if Format(dtype_name(parameter), moments, master_bits).remainder:
            saved[MASTERS][name] = paddle.full(parameter.shape, math.nan, "float32", device="cpu")
    return saved


def as_sharded(saved: Saved, moments: str, model: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors of a state dict under the model's names. The formats are added to `saved`."""
    from paddle.distributed import ShardedWeight

    # A tied weight goes by the first of its names.
    paths = {weight.local_tensor.name: path for path, weight in sorted(model.items())[::-1]}
    tensors: dict[str, Tensor] = {}
    for name, path in paths.items():
        if f"{name}_{checkpoints.KEYS[0]}" in saved:
            code = paddle.to_tensor([MOMENTS.index(moments)])
            tensors[f"{path}.{_FORMAT}"] = saved.setdefault(_FORMAT, {}).setdefault(path, code)
            tensors |= {f"{path}.{key}": saved[f"{name}_{key}"] for key in checkpoints.KEYS}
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
        if (theirs := MOMENTS[code.item()]) != moments:
            raise InputError(
                f"The flex checkpoint has {path} with moments={theirs!r}, and cannot be converted "
                f"to {moments!r}. Resume with the moments that saved it."
            )
    masters = {name: each for name, each in saved[MASTERS].items() if not each.isnan().all()}
    return {**{key: value for key, value in saved.items() if key != _FORMAT}, MASTERS: masters}
