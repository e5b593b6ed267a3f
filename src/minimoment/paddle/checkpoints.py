"""The saved state. docs/paddle.md specifies it.

The Trainers' checkpoint code knows only the four keys of Paddle's AdamW and `master_weights`, so
everything travels under those.
"""

import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import astuple
from typing import Any

import paddle
from paddle import Tensor

from minimoment.core.blocks import blocks_for
from minimoment.core.dtypes import WEIGHT_DTYPES, dtype_name
from minimoment.core.errors import InputError, some_of
from minimoment.core.roles import vector
from minimoment.core.shards import FlatShard
from minimoment.kernels import noise
from minimoment.kernels.formats import Format, moments_of
from minimoment.paddle.adapter import ADAPTER
from minimoment.paddle.engines import layout_of
from minimoment.paddle.registry import Member
from minimoment.paddle.state import ShardState
from minimoment.step.parameters import ParameterInfo
from minimoment.step.state import State, StateOptions, StateSpec, rms_bits, rms_values, stream_of

#: Version 2 has a checksum of the parameter's name in its model, above that of its blocks.
#: Version 3 has the last two gradients' sizes, and the skipped steps.
VERSION, LATEST_VERSION = 1, 3
MASTERS, SCHEDULER = "master_weights", "LR_Scheduler"
KEYS = ("moment1_0", "moment2_0", "beta1_pow_acc_0", "beta2_pow_acc_0")
#: Paddle and the Trainers put this after the name of a 16-bit parameter.
_INFIX = "_fp32_master_0"
_RECORD = ("version", "step", "stream", "blocks", "start", "stop")
_LOW = 0xFFFFFFFF
#: The skipped steps lie above so many bits of `start`.
_START_BITS = 40
_NO_MOMENTUM = "bool"
_SMALLEST_NORMAL = 2.0**-126


def export(
    name: str, state: State, seed: int, path: str | None = None, skipped: int = 0
) -> dict[str, Tensor]:
    """One parameter's four tensors. The moments are the live ones, as Paddle's are.

    `path` is the parameter's name in its model, which does not depend on the order of making.
    """
    version, label = (VERSION, 0) if path in (None, name) else (2, _label(str(path)))
    stream, passes = stream_of(state, seed), state.get("passes", 1) - 1
    (last, earlier), (start, stop) = rms_bits(state), astuple(state["shard"])
    if last or skipped:
        version, stream = last << 32 | passes << 8 | 3, earlier << 32 | stream & _LOW
        start |= min(skipped, (1 << 63 - _START_BITS) - 1) << _START_BITS
    elif passes:
        version = passes << 32 | 2
    numbers = [version, state["step"].item(), stream, label << 32 | state["blocks"], start, stop]
    record = paddle.to_tensor(numbers, "int64", state["step"].place)
    v = state["shared_sq"] if "shared_sq" in state else state["exp_avg_sq"]
    # Every parameter needs all four keys, so a missing momentum is a single byte.
    momentum = state.get("exp_avg", paddle.zeros([1], _NO_MOMENTUM, device=v.place))
    tensors = (momentum, v, record, state["correction"][:1].clone())
    saved = {f"{name}_{key}": tensor for key, tensor in zip(KEYS, tensors, strict=True)}
    for key, tensor in saved.items():
        tensor.name = key
    return saved


def _label(path: str) -> int:
    return zlib.crc32(path.encode()) >> 1


def _new_names(saved: Mapping[str, Any], members: Mapping[str, Member]) -> dict[str, str]:
    """Paddle's present name for each saved one, if the model's names tell all of them apart."""
    ours = {_label(member.info.name): name for name, member in members.items()}
    names, suffix = {}, f"_{KEYS[2]}"
    for key in (key for key in saved if str(key).endswith(suffix)):
        record = as_tensor(key, saved[key]).reshape([-1])
        numbers = record.tolist() if dtype_name(record.dtype) == "int64" else []
        if len(numbers) != len(_RECORD) or numbers[3] >> 32 not in ours:
            return {}
        names[key.removesuffix(suffix).removesuffix(_INFIX)] = ours[numbers[3] >> 32]
    return names if len(ours) == len(members) and len({*names.values()}) == len(names) else {}


def sort_by_parameter(
    saved: Any, members: Mapping[str, Member], expected: Collection[str]
) -> dict[str, dict[str, Any]]:
    """The saved tensors of each parameter. Strangers are fine while none `expected` lacks any."""
    if not isinstance(saved, Mapping):
        raise InputError(f"An optimizer's state is a dict, not a {type(saved).__name__}.")
    if not isinstance(saved.get(SCHEDULER) or {}, Mapping):
        raise InputError(f"{SCHEDULER} must be a dict, not a {type(saved[SCHEDULER]).__name__}.")
    found: dict[str, dict[str, Any]] = {}
    for label, value in saved.items():
        key = next((key for key in KEYS if str(label).endswith(f"_{key}")), None)
        if key is not None:
            found.setdefault(label[: -len(key) - 1].removesuffix(_INFIX), {})[key] = value
        elif label not in (MASTERS, SCHEDULER, "StructuredToParameterName@@"):
            raise InputError(
                f"The state has the key {label!r}, so neither minimoment.paddle nor "
                "paddle.optimizer.AdamW with its default options saved it."
            )
    names = _new_names(saved, members)
    found = {names.get(name, name): tensors for name, tensors in found.items()}
    missing = [name for name in expected if name not in found]
    unknown = [name for name in found if name not in members]
    if unknown and (missing or len(unknown) == len(found)):
        raise InputError(
            f"The state is for other parameters: it has {some_of(unknown, 3)}, and the optimizer "
            f"has {some_of(missing or members, 3)}. Paddle numbers parameters as they are made, so "
            "build the same model first in its process, or inside paddle.utils.unique_name.guard()."
        )
    return {name: tensors for name, tensors in found.items() if name in members}


def read_state(
    saved: Mapping[str, Any], member: Member, storage: StateOptions, beta2: float
) -> State:
    """A checked copy of one parameter's saved state, with its blocks and in this format."""
    parameter, info, _ = member
    if absent := [key for key in KEYS if key not in saved]:
        raise InputError(f"The state of {info.name} lacks {some_of(absent)}.")
    tensors = [as_tensor(info.name, saved[key]) for key in KEYS]
    ours = dtype_name(tensors[2].dtype) == "int64"
    old = _read_ours(info, *tensors) if ours else _read_adamw(info, beta2, *tensors)
    layout = layout_of(info, old.values["shard"])
    _check_tensors(info, old, layout.shape)
    history = [old.values["correction"].item(), *old.values.pop("sizes", (0.0, 0.0))]
    old.values["correction"] = paddle.to_tensor(history, "float32")
    form = Format(moments=storage.moments, has_momentum=storage.momentum)
    if dtype_name(parameter.dtype) in WEIGHT_DTYPES:
        form = storage.format_of(parameter, layout)
    return old.fitted(StateSpec(ADAPTER, parameter, layout, form, storage.seed))


def read_skips(found: Mapping[str, Mapping[str, Any]]) -> int:
    """`skipped_steps`, from the records of parameters that `read_state` has checked."""
    records = (as_tensor(name, saved[KEYS[2]]).reshape([-1]) for name, saved in found.items())
    words = (record[4].item() for record in records if dtype_name(record.dtype) == "int64")
    return max((word >> _START_BITS for word in words), default=0)


def read_masters(saved: Mapping[str, Any], members: Mapping[str, Member]) -> dict[str, Tensor]:
    """The master weights of these parameters. Their sizes depend on the sharding."""
    masters = saved.get(MASTERS) or {}
    if not isinstance(masters, Mapping):
        raise InputError(f"{MASTERS} must be a dict, not a {type(masters).__name__}.")
    names = _new_names(saved, members)
    masters = {names.get(name, name): master for name, master in masters.items()}
    known = (name for name in masters if name in members)
    return {name: as_tensor(name, masters[name]).astype("float32") for name in known}


def as_tensor(name: str, value: Any) -> Tensor:
    """`paddle.load` gives NumPy arrays with `return_numpy=True`."""
    if isinstance(value, tuple) and len(value) == 2:  # how Paddle pickles a tensor, with its name
        value = value[1]
    if not isinstance(value, Tensor) and not hasattr(value, "__array__"):
        raise InputError(f"The state of {name} holds a {type(value).__name__}, not a tensor.")
    return value.detach().contiguous() if isinstance(value, Tensor) else paddle.to_tensor(value)


def _read_ours(
    info: ParameterInfo, m: Tensor, v: Tensor, record: Tensor, correction: Tensor
) -> ShardState:
    numbers = record.reshape([-1]).tolist()
    if len(numbers) != len(_RECORD) or not VERSION <= numbers[0] & 0xFF <= LATEST_VERSION:
        raise InputError(
            f"The state of {info.name} has the record {numbers}, and this release reads version "
            f"1 to {LATEST_VERSION}: {', '.join(_RECORD)}. If the version is later, upgrade "
            "minimoment."
        )
    version, step, stream, fingerprint, start, stop = numbers
    passes, sizes = version >> 32, (0.0, 0.0)
    if version & 0xFF >= 3:
        passes, sizes = (version & _LOW) >> 8, rms_values(version >> 32, stream >> 32)
        stream, start = noise.wrap(stream), start & (1 << _START_BITS) - 1
    shard, blocks, fingerprint = FlatShard(start, stop), info.blocks, fingerprint & _LOW
    if step < 0 or not 0 <= start <= stop <= info.role.numel or stream != noise.wrap(stream):
        raise InputError(f"The record {numbers} does not fit {info.name}.")
    if fingerprint == 0 and shard.numel == info.role.numel:
        blocks = blocks_for("adamw", info.role)
    elif _is_old_beta(info, fingerprint) and v.size:
        v = v.reshape([-1])[:1].tile([blocks.shared])
    elif fingerprint != blocks.fingerprint:
        raise InputError(
            f"The state of {info.name} has other blocks than this optimizer's (one v for each "
            f"{blocks.label}). Resume with the class, model=, blocks= and factor_embeddings= that "
            "saved it."
        )
    has_momentum = dtype_name(m.dtype) != _NO_MOMENTUM
    if has_momentum and moments_of(m.dtype) is None:
        raise InputError(f"The momentum of {info.name} has been cast to {dtype_name(m.dtype)}.")
    values: State = {"step": record.reshape([-1])[1], "correction": correction, "sizes": sizes}
    values |= {"noise_stream": stream}
    values |= {"shard": shard, "shared_sq" if blocks.shared else "exp_avg_sq": v}
    values |= {"exp_avg": m} if has_momentum else {}
    values |= {"passes": passes + 1} if passes > 0 else {}
    return ShardState(values, blocks)


def _is_old_beta(info: ParameterInfo, fingerprint: int) -> bool:
    """Release 0.1.0 kept one v for a norm's `beta`, which as a bias has one for each element."""
    one_block = blocks_for("mini", vector("norm", info.role.shape)).fingerprint
    is_beta = info.role.kind == "bias" and f".{info.name}".endswith(".beta")
    return is_beta and info.blocks.rule == "columns" and fingerprint == one_block


def _read_adamw(
    info: ParameterInfo, beta2: float, m: Tensor, v: Tensor, first: Tensor, power: Tensor
) -> ShardState:
    """Paddle's AdamW counts no steps, but keeps beta2 ** (step + 1)."""
    if first.size == len(_RECORD):
        raise InputError(
            f"The state of {info.name} has been cast to {dtype_name(first.dtype)}, which changes "
            "its meaning. Load it in the dtypes that it was saved in."
        )
    value = power.astype("float32").item() if power.size == 1 else math.nan
    if not (0 <= value < 1 and beta2 > 0):
        raise InputError(f"The step of {info.name} cannot be told from its {KEYS[3]}.")
    step = max(round(math.log(max(value, _SMALLEST_NORMAL)) / math.log(beta2)) - 1, 0)
    correction = (1 - beta2**step) ** -0.5 if step else 0.0
    values = {
        "step": paddle.to_tensor(step),
        "correction": paddle.to_tensor([correction], "float32"),
        "shard": FlatShard(0, info.role.numel),
        "exp_avg": m.astype("float32"),
        "exp_avg_sq": v.astype("float32"),
    }
    return ShardState(values, blocks_for("adamw", info.role))


def _check_tensors(info: ParameterInfo, state: ShardState, shape: Any) -> None:
    """The kernels work on raw memory, so every size and dtype must be right."""
    values, shared = state.values, state.blocks.shared
    m, v = values.get("exp_avg"), values["shared_sq" if shared else "exp_avg_sq"]
    own = Format(moments=moments_of((v if m is None else m).dtype) or "fp32").variance.dtype
    checks = [
        (KEYS[1], v, ([shared], "float32") if shared else (list(shape), own)),
        (KEYS[3], values["correction"], ([1], "float32")),
    ]
    if m is not None:
        checks.insert(0, (KEYS[0], m, (list(shape), dtype_name(m.dtype))))
    for key, tensor, wanted in checks:
        if (list(tensor.shape), dtype_name(tensor.dtype)) != wanted:
            raise InputError(
                f"The {key} of {info.name} is {list(tensor.shape)} in "
                f"{dtype_name(tensor.dtype)}, and should be {wanted[0]} in {wanted[1]}. Only "
                "minimoment's own state, or that of Paddle's AdamW for whole parameters, loads."
            )
