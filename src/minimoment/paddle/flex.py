"""Save and load flex checkpoints, the default format of paddleformers, for whole parameters.

Their loader never calls `set_state_dict`. It asks the optimizer to create an empty state, and then
fills the tensors of `sharded_state_dict` in place. So a load has three phases:

1. `empty_state_dict` makes a state dict that the optimizer keeps apart from its live state.
2. `as_sharded` gives its tensors to the loader. A save uses the same function.
3. Before the optimizer is next used, `loaded_state_dict` turns it into an ordinary state
   dict, which `set_state_dict` checks and loads.

The loader's first phase is `init_optimizer`:
https://github.com/PaddlePaddle/PaddleFormers/blob/0245e50d54e9281574c34377990f6ecd16a56f8e/paddleformers/trainer/trainer_utils.py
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
#: The loader casts what it reads, which would corrupt fp8 codes. So each parameter also saves a
#: number for its `moments` under this key, and a load with other `moments` is refused.
_MOMENTS_KEY = "moments"
_MOMENTS_CODES = {"fp32": 0, "bf16": 1, "fp8": 2}


def empty_state_dict(members: Iterable[Member], options: StateOptions) -> Saved:
    """Make the state dict of an optimizer before its first step, with NaN as master weights."""
    saved: Saved = {MASTERS: {}}
    for parameter, info, _ in members:
        _, layout = engines.locate(parameter, parameter, info)
        form = options.format_of(parameter)
        # A checkpoint has master weights in place of remainders.
        without_remainder = replace(form, master_bits=16, packed=False)
        state = StateSpec(ADAPTER, parameter, layout, without_remainder).new()
        state["shard"] = layout.fragments[0].shard
        saved |= checkpoints.save_parameter(parameter.name, state, options.seed)
        if form.remainder:
            saved[MASTERS][parameter.name] = paddle.full(
                parameter.shape, math.nan, "float32", device="cpu"
            )
    return saved


def as_sharded(saved: Saved, moments: str, model_weights: Mapping[str, Any]) -> dict[str, Any]:
    """Wrap a state dict's tensors as `ShardedWeight`s, under the parameters' names in the model.

    The numbers for `moments` are also added to `saved`, for `loaded_state_dict` to check.
    """
    from paddle.distributed import ShardedWeight

    # A tied weight has several names in the model. The first in sorted order is used.
    path_of_name = {}
    for path in sorted(model_weights, reverse=True):
        path_of_name[model_weights[path].local_tensor.name] = path

    tensors: dict[str, Tensor] = {}
    for name, path in path_of_name.items():
        if f"{name}_{KEYS[0]}" in saved:
            codes = saved.setdefault(_MOMENTS_KEY, {})
            if path not in codes:
                codes[path] = paddle.to_tensor([_moments_code(moments)])
            tensors[f"{path}.{_MOMENTS_KEY}"] = codes[path]
            for key in KEYS:
                tensors[f"{path}.{key}"] = saved[f"{name}_{key}"]
        if name in saved.get(MASTERS, ()):
            tensors[f"{path}.w_0"] = saved[MASTERS][name]
    return {
        key: ShardedWeight(
            key=key,
            local_tensor=tensor,
            local_shape=tuple(tensor.shape),
            global_shape=tuple(tensor.shape),
            global_offset=(0,) * tensor.ndim,
        )
        for key, tensor in tensors.items()
    }


def loaded_state_dict(saved: Saved, moments: str) -> Saved:
    """Turn the state dict that the loader has filled into one that `set_state_dict` takes."""
    for path, code in saved.get(_MOMENTS_KEY, {}).items():
        if code.item() != _moments_code(moments):
            name_of_code = {_moments_code(name): name for name in MOMENTS}
            saved_moments = name_of_code.get(code.item(), "another")
            raise InputError(
                f"The flex checkpoint has {path} with moments={saved_moments!r}, and cannot be "
                f"converted to {moments!r}. Resume with the moments that saved it."
            )
    state_dict = {key: value for key, value in saved.items() if key != _MOMENTS_KEY}
    # A master weight that is still all NaN was not in the checkpoint.
    state_dict[MASTERS] = {
        name: master for name, master in saved[MASTERS].items() if not master.isnan().all()
    }
    return state_dict


def _moments_code(moments: str) -> int:
    return _MOMENTS_CODES.get(moments, zlib.crc32(moments.encode()))
