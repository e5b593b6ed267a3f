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
from minimoment.core.errors import InputError, some_of
from minimoment.core.formats import MOMENTS, Format
from minimoment.core.shards import FlatShard
from minimoment.kernels import noise
from minimoment.kernels.convert import convert, variance_sums
from minimoment.paddle.arrays import PaddleArrays, dtype_name
from minimoment.paddle.registry import Member
from minimoment.paddle.state import State, local_shape, new_state

#: Version 2 has a checksum of the parameter's name in its model, above that of its blocks.
VERSION, LATEST_VERSION = 1, 2
MASTERS, SCHEDULER = "master_weights", "LR_Scheduler"
KEYS = ("moment1_0", "moment2_0", "beta1_pow_acc_0", "beta2_pow_acc_0")
#: Paddle and the Trainers put this after the name of a 16-bit parameter.
_INFIX = "_fp32_master_0"
_RECORD = ("version", "step", "stream", "blocks", "start", "stop")
_MOMENTS = {Format(moments=moments).momentum: moments for moments in MOMENTS}
_SMALLEST_NORMAL = 2.0**-126


def export(name: str, state: State, path: str | None = None) -> dict[str, Tensor]:
    """One parameter's four tensors. All but the record are the live ones, as Paddle's are.

    `path` is the parameter's name in its model, which does not depend on the order of making.
    """
    version, label = (VERSION, 0) if path in (None, name) else (2, _label(str(path)))
    numbers = [state.stream, label << 32 | state.blocks.fingerprint, *astuple(state.shard)]
    record = paddle.to_tensor([version, state.step.item(), *numbers], "int64", state.step.place)
    tensors = (state.momentum, state.variance, record, state.correction)
    saved = {f"{name}_{key}": tensor for key, tensor in zip(KEYS, tensors, strict=True)}
    for key, tensor in saved.items():
        tensor.name = key
    return saved


def _label(path: str) -> int:
    return zlib.crc32(path.encode()) >> 1


def _new_names(saved: Mapping[str, Any], members: Mapping[str, Member]) -> dict[str, str]:
    """Paddle's present name for each saved one, if the model's names tell all of them apart."""
    ours = {_label(member.tracked.name): name for name, member in members.items()}
    names, suffix = {}, f"_{KEYS[2]}"
    for key in (key for key in saved if str(key).endswith(suffix)):
        record = as_tensor(key, saved[key]).reshape([-1])
        numbers = record.tolist() if dtype_name(record) == "int64" else []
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
    saved: Mapping[str, Any], member: Member, moments: str, seed: int, beta2: float
) -> State:
    """A checked copy of one parameter's saved state, with its blocks and in this format."""
    tracked, arrays = member.tracked, PaddleArrays(member.parameter.place)
    if absent := [key for key in KEYS if key not in saved]:
        raise InputError(f"The state of {tracked.name} lacks {some_of(absent)}.")
    tensors = [arrays.fetch(as_tensor(tracked.name, saved[key])) for key in KEYS]
    if dtype_name(tensors[2]) == "int64":
        old = _read_ours(member, *tensors)
    else:
        old = _read_adamw(member, noise.stream(seed, tracked.ordinal), beta2, *tensors)
    _check_tensors(member, old)
    old.step, old.correction = old.step.clone(), old.correction.clone()
    if old.blocks == tracked.blocks and old.form.moments == moments:
        old.momentum, old.variance = old.momentum.clone(), old.variance.clone()
        return old
    new, sums = new_state(arrays, tracked, old.shard, moments, old.stream), None
    new.step, new.correction = old.step, old.correction
    if old.blocks != tracked.blocks:
        sums = variance_sums(arrays, old.entry(), new.entry())
    convert(arrays, old.entry(), new.entry(), sums)
    return new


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


def _read_ours(member: Member, m: Tensor, v: Tensor, record: Tensor, correction: Tensor) -> State:
    tracked, numbers = member.tracked, record.reshape([-1]).tolist()
    if len(numbers) != len(_RECORD) or not VERSION <= numbers[0] <= LATEST_VERSION:
        raise InputError(
            f"The state of {tracked.name} has the record {numbers}, and this release reads version "
            f"1 or 2: {', '.join(_RECORD)}. If the version is later, upgrade minimoment."
        )
    _, step, stream, fingerprint, start, stop = numbers
    shard, blocks, fingerprint = FlatShard(start, stop), tracked.blocks, fingerprint & 0xFFFFFFFF
    if step < 0 or not 0 <= start <= stop <= tracked.role.numel or stream != noise.wrap(stream):
        raise InputError(f"The record {numbers} does not fit {tracked.name}.")
    if fingerprint == 0 and shard.numel == tracked.role.numel:
        blocks = blocks_for("adamw", tracked.role)
    elif fingerprint != blocks.fingerprint:
        raise InputError(
            f"The state of {tracked.name} has other blocks than this optimizer's (one v for each "
            f"{blocks.label}). Resume with the class, the model= and the blocks= that saved it."
        )
    if dtype_name(m) not in _MOMENTS:
        raise InputError(f"The momentum of {tracked.name} has been cast to {dtype_name(m)}.")
    form = Format(moments=_MOMENTS[dtype_name(m)])
    return State(blocks, shard, form, stream, m, v, record.reshape([-1])[1:2], correction)


def _read_adamw(
    member: Member, stream: int, beta2: float, m: Tensor, v: Tensor, first: Tensor, power: Tensor
) -> State:
    """Paddle's AdamW counts no steps, but keeps beta2 ** (step + 1)."""
    tracked, place = member.tracked, m.place
    if first.size == len(_RECORD):
        raise InputError(
            f"The state of {tracked.name} has been cast to {dtype_name(first)}, which changes its "
            "meaning. Load it in the dtypes that it was saved in."
        )
    value = power.astype("float32").item() if power.size == 1 else math.nan
    if not (0 <= value < 1 and beta2 > 0):
        raise InputError(f"The step of {tracked.name} cannot be told from its {KEYS[3]}.")
    step = max(round(math.log(max(value, _SMALLEST_NORMAL)) / math.log(beta2)) - 1, 0)
    correction = (1 - beta2**step) ** -0.5 if step else 0.0
    return State(
        blocks_for("adamw", tracked.role),
        FlatShard(0, tracked.role.numel),
        Format(moments="fp32"),
        stream,
        m.astype("float32"),
        v.astype("float32"),
        paddle.to_tensor([step], "int64", place),
        paddle.to_tensor([correction], "float32", place),
    )


def _check_tensors(member: Member, state: State) -> None:
    """The kernels work on raw memory, so every size and dtype must be right."""
    shape, own = local_shape(member.tracked, state.shard), state.blocks.rule == "element"
    variance = (shape, state.form.variance) if own else ([state.blocks.shared], "float32")
    for key, tensor, wanted in (
        (KEYS[0], state.momentum, (shape, state.form.momentum)),
        (KEYS[1], state.variance, variance),
        (KEYS[3], state.correction, ([1], "float32")),
    ):
        if (list(tensor.shape), dtype_name(tensor)) != wanted:
            raise InputError(
                f"The {key} of {member.tracked.name} is {list(tensor.shape)} in "
                f"{dtype_name(tensor)}, and should be {wanted[0]} in {wanted[1]}. Only "
                "minimoment's own state, or that of Paddle's AdamW for whole parameters, loads."
            )
