"""Save and load a Paddle optimizer's state. docs/internals.md specifies the format.

The Trainers' checkpoint code knows only `master_weights` and the four tensors that Paddle's AdamW
keeps for each parameter. So our state is saved under the same four keys:

    moment1_0        the momentum
    moment2_0        v, either shared or per element
    beta1_pow_acc_0  the record: six int64 values (see `_Record`)
    beta2_pow_acc_0  the bias correction

`Optimizer.state_dict` calls `save_parameter` for each parameter. `Optimizer.set_state_dict` calls
`group_by_parameter`, then `read_state` for each parameter, and last `read_masters` and
`read_skipped_steps`.
"""

import math
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from minimoment.core.blocks import Blocks, blocks_for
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

#: A parameter is saved with the lowest version that can describe it, starting from this one.
VERSION = 1
#: The highest version that this release reads and writes.
LATEST_VERSION = 3

MASTERS, SCHEDULER = "master_weights", "LR_Scheduler"
_MOMENTUM_KEY, _VARIANCE_KEY = "moment1_0", "moment2_0"
_RECORD_KEY, _CORRECTION_KEY = "beta1_pow_acc_0", "beta2_pow_acc_0"
#: The state dict has "{parameter's name}_{key}" for each of these.
KEYS = (_MOMENTUM_KEY, _VARIANCE_KEY, _RECORD_KEY, _CORRECTION_KEY)
#: Paddle and the Trainers put this between a 16-bit parameter's name and the key. See
#: `Optimizer._gen_master_weight_var_name`:
#: https://github.com/PaddlePaddle/Paddle/blob/v3.3.1/python/paddle/optimizer/optimizer.py#L967
_MASTER_INFIX = "_fp32_master_0"
#: `paddle.save` may add this key. See `_build_saved_state_dict`:
#: https://github.com/PaddlePaddle/Paddle/blob/v3.3.1/python/paddle/framework/io.py#L185
_NAME_TABLE_KEY = "StructuredToParameterName@@"

_LOW_BITS = 0xFFFFFFFF
#: `_Record.start` has this many bits for the shard's start. The skipped steps take the rest.
_START_BITS = 40
_MAX_SKIPPED_STEPS = (1 << (63 - _START_BITS)) - 1
#: Every parameter needs all four keys, so a missing momentum is saved as one element of this dtype.
_NO_MOMENTUM_DTYPE = "bool"
_SMALLEST_NORMAL_FLOAT32 = 2.0**-126


class _Record(NamedTuple):
    """The six saved integers of a parameter. Versions 2 and 3 add their numbers in spare bits.

    Attributes:
        version: Its lowest byte is the version. Version 2 has (passes - 1) from bit 32. Version 3
            has (passes - 1) from bit 8, and the last gradient's RMS from bit 32.
        stream: The seed of the stochastic rounding. Version 3 has the RMS of the gradient before
            the last from bit 32.
        blocks: The checksum of the parameter's blocks. Versions 2 and 3 may have the checksum of
            its name in the model from bit 32.
        start: The first element of this rank's shard. Version 3 has the skipped steps from bit 40.
        stop: The end of that shard.
    """

    version: int
    step: int
    stream: int
    blocks: int
    start: int
    stop: int


_RECORD_SIZE = len(_Record._fields)


def save_parameter(
    name: str, state: State, seed: int, path: str | None = None, skipped: int = 0
) -> dict[str, Tensor]:
    """Return one parameter's four saved tensors. As in Paddle, the moments are not copied.

    Args:
        name: Paddle's name for the parameter, which depends on the order of creation.
        path: The parameter's name in its model, which does not.
        skipped: The optimizer's `skipped_steps`.
    """
    record = _encode_record(state, seed, None if path == name else path, skipped)
    variance = state["shared_sq"] if "shared_sq" in state else state["exp_avg_sq"]
    no_momentum = paddle.zeros([1], _NO_MOMENTUM_DTYPE, device=variance.place)
    saved = {
        f"{name}_{_MOMENTUM_KEY}": state.get("exp_avg", no_momentum),
        f"{name}_{_VARIANCE_KEY}": variance,
        f"{name}_{_RECORD_KEY}": paddle.to_tensor(list(record), "int64", state["step"].place),
        f"{name}_{_CORRECTION_KEY}": state["correction"][:1].clone(),
    }
    for key, tensor in saved.items():
        tensor.name = key
    return saved


def _encode_record(state: State, seed: int, path: str | None, skipped: int) -> _Record:
    version, blocks = VERSION, state["blocks"]
    stream, start = stream_of(state, seed), state["shard"].start
    if path is not None:
        version = 2
        blocks |= _path_checksum(path) << 32
    extra_passes = state.get("passes", 1) - 1
    last_rms, earlier_rms = rms_bits(state)
    if last_rms or skipped:
        version = (last_rms << 32) | (extra_passes << 8) | 3
        stream = (earlier_rms << 32) | (stream & _LOW_BITS)
        start |= min(skipped, _MAX_SKIPPED_STEPS) << _START_BITS
    elif extra_passes:
        version = (extra_passes << 32) | 2
    return _Record(version, state["step"].item(), stream, blocks, start, state["shard"].stop)


def _path_checksum(path: str) -> int:
    """31 bits, so that the sign bit of the saved int64 stays clear."""
    return zlib.crc32(path.encode()) >> 1


def group_by_parameter(
    saved: Any, members: Mapping[str, Member], expected: Collection[str]
) -> dict[str, dict[str, Any]]:
    """Return the saved tensors of each live parameter, as {name: {key: tensor}}.

    The state may also have unknown parameters, provided that it has all the `expected` ones and at
    least one of `members`.
    """
    if not isinstance(saved, Mapping):
        raise InputError(f"An optimizer's state is a dict, not a {type(saved).__name__}.")
    if not isinstance(saved.get(SCHEDULER) or {}, Mapping):
        raise InputError(f"{SCHEDULER} must be a dict, not a {type(saved[SCHEDULER]).__name__}.")
    by_name: dict[str, dict[str, Any]] = {}
    for full_key, value in saved.items():
        key = next((key for key in KEYS if str(full_key).endswith(f"_{key}")), None)
        if key is not None:
            by_name.setdefault(_name_in(full_key, key), {})[key] = value
        elif full_key not in (MASTERS, SCHEDULER, _NAME_TABLE_KEY):
            raise InputError(
                f"The state has the key {full_key!r}, so neither minimoment.paddle nor "
                "paddle.optimizer.AdamW with its default options saved it."
            )
    live_names = _live_names(saved, members)
    by_name = {live_names.get(name, name): tensors for name, tensors in by_name.items()}
    missing = [name for name in expected if name not in by_name]
    unknown = [name for name in by_name if name not in members]
    if unknown and (missing or len(unknown) == len(by_name)):
        raise InputError(
            f"The state is for other parameters: it has {some_of(unknown, 3)}, and the optimizer "
            f"has {some_of(missing or members, 3)}. Paddle numbers parameters as they are made, so "
            "build the same model first in its process, or inside paddle.utils.unique_name.guard()."
        )
    return {name: tensors for name, tensors in by_name.items() if name in members}


def _name_in(full_key: str, key: str) -> str:
    """The parameter's name in a key of the state dict."""
    return full_key.removesuffix(f"_{key}").removesuffix(_MASTER_INFIX)


def _live_names(saved: Mapping[str, Any], members: Mapping[str, Member]) -> dict[str, str]:
    """Map Paddle's names at the save to its names in this process, by the checksums of the paths.

    The result is empty unless every saved parameter has a checksum and the match is one to one.
    """
    name_of_checksum = {_path_checksum(member.info.name): name for name, member in members.items()}
    live_names = {}
    for full_key in saved:
        if not str(full_key).endswith(f"_{_RECORD_KEY}"):
            continue
        tensor = _as_tensor(full_key, saved[full_key]).reshape([-1])
        if not _is_our_record(tensor) or tensor.size != _RECORD_SIZE:
            return {}
        checksum = _Record(*tensor.tolist()).blocks >> 32
        if checksum not in name_of_checksum:
            return {}
        live_names[_name_in(full_key, _RECORD_KEY)] = name_of_checksum[checksum]
    if len(name_of_checksum) != len(members) or len(set(live_names.values())) != len(live_names):
        return {}
    return live_names


def _is_our_record(tensor: Tensor) -> bool:
    """Paddle's AdamW has a float under the record's key."""
    return dtype_name(tensor.dtype) == "int64"


def read_state(
    saved: Mapping[str, Any], member: Member, options: StateOptions, beta2: float
) -> State:
    """Check one parameter's saved state, and convert a copy to its present blocks and format."""
    parameter, info = member.parameter, member.info
    missing = [key for key in KEYS if key not in saved]
    if missing:
        raise InputError(f"The state of {info.name} lacks {some_of(missing)}.")
    tensors = {key: _as_tensor(info.name, saved[key]) for key in KEYS}
    if _is_our_record(tensors[_RECORD_KEY]):
        old = _read_our_state(info, tensors)
    else:
        old = _read_adamw_state(info, tensors, beta2)
    layout = layout_of(info, old.values["shard"])
    _check_tensors(info, old, layout.shape)

    # A live `correction` has the two gradient RMS values after the bias correction.
    history = [old.values["correction"].item(), *old.values.pop("gradient_rms", (0.0, 0.0))]
    old.values["correction"] = paddle.to_tensor(history, "float32")
    if dtype_name(parameter.dtype) in WEIGHT_DTYPES:
        form = options.format_of(parameter, layout)
    else:
        form = Format(moments=options.moments, has_momentum=options.momentum)
    return old.fitted(StateSpec(ADAPTER, parameter, layout, form, options.seed))


def read_skipped_steps(by_name: Mapping[str, Mapping[str, Any]]) -> int:
    """Read `skipped_steps` from the records of parameters that `read_state` has checked."""
    counts = []
    for name, saved in by_name.items():
        tensor = _as_tensor(name, saved[_RECORD_KEY]).reshape([-1])
        if _is_our_record(tensor):
            counts.append(_Record(*tensor.tolist()).start >> _START_BITS)
    return max(counts, default=0)


def read_masters(saved: Mapping[str, Any], members: Mapping[str, Member]) -> dict[str, Tensor]:
    """Read these parameters' master weights. Their sizes depend on sharding, and are unchecked."""
    masters = saved.get(MASTERS) or {}
    if not isinstance(masters, Mapping):
        raise InputError(f"{MASTERS} must be a dict, not a {type(masters).__name__}.")
    live_names = _live_names(saved, members)
    masters = {live_names.get(name, name): master for name, master in masters.items()}
    return {
        name: _as_tensor(name, master).astype("float32")
        for name, master in masters.items()
        if name in members
    }


def _as_tensor(name: str, value: Any) -> Tensor:
    """Accept a tensor, or the NumPy array that `paddle.load(return_numpy=True)` gives for it."""
    # Paddle pickles a tensor as (name, array). See `reduce_varbase`:
    # https://github.com/PaddlePaddle/Paddle/blob/v3.3.1/python/paddle/framework/io.py#L432
    if isinstance(value, tuple) and len(value) == 2:
        _, value = value
    if isinstance(value, Tensor):
        return value.detach().contiguous()
    if not hasattr(value, "__array__"):
        raise InputError(f"The state of {name} holds a {type(value).__name__}, not a tensor.")
    return paddle.to_tensor(value)


def _read_our_state(info: ParameterInfo, tensors: Mapping[str, Tensor]) -> ShardState:
    record_tensor = tensors[_RECORD_KEY].reshape([-1])
    numbers = record_tensor.tolist()
    if len(numbers) != _RECORD_SIZE or not VERSION <= numbers[0] & 0xFF <= LATEST_VERSION:
        raise InputError(
            f"The state of {info.name} has the record {numbers}, and this release reads version "
            f"1 to {LATEST_VERSION}: {', '.join(_Record._fields)}. If the version is later, "
            "upgrade minimoment."
        )
    record = _Record(*numbers)
    if record.version & 0xFF >= 3:
        extra_passes = (record.version & _LOW_BITS) >> 8
        gradient_rms = rms_values(record.version >> 32, record.stream >> 32)
        stream, start = noise.wrap(record.stream), record.start & ((1 << _START_BITS) - 1)
    else:
        extra_passes = record.version >> 32
        gradient_rms = (0.0, 0.0)
        stream, start = record.stream, record.start
    shard_fits = 0 <= start <= record.stop <= info.role.numel
    if record.step < 0 or not shard_fits or stream != noise.wrap(stream):
        raise InputError(f"The record {numbers} does not fit {info.name}.")

    shard = FlatShard(start, record.stop)
    blocks, variance = _read_variance(
        info, tensors[_VARIANCE_KEY], fingerprint=record.blocks & _LOW_BITS, shard=shard
    )
    values: State = {
        "step": record_tensor[_Record._fields.index("step")],
        "correction": tensors[_CORRECTION_KEY],
        "gradient_rms": gradient_rms,
        "noise_stream": stream,
        "shard": shard,
    }
    values["shared_sq" if blocks.shared else "exp_avg_sq"] = variance
    momentum = tensors[_MOMENTUM_KEY]
    if dtype_name(momentum.dtype) != _NO_MOMENTUM_DTYPE:
        if moments_of(momentum.dtype) is None:
            raise InputError(
                f"The momentum of {info.name} has been cast to {dtype_name(momentum.dtype)}."
            )
        values["exp_avg"] = momentum
    if extra_passes > 0:
        values["passes"] = extra_passes + 1
    return ShardState(values, blocks)


def _read_variance(
    info: ParameterInfo, variance: Tensor, *, fingerprint: int, shard: FlatShard
) -> tuple[Blocks, Tensor]:
    """Return the blocks over which the saved v is shared, and that v."""
    if fingerprint == 0 and shard.numel == info.role.numel:  # A whole per-element v always loads.
        return blocks_for("adamw", info.role), variance
    if _is_old_norm_bias(info, fingerprint) and variance.size:
        return info.blocks, variance.reshape([-1])[:1].tile([info.blocks.shared])
    if fingerprint != info.blocks.fingerprint:
        raise InputError(
            f"The state of {info.name} has other blocks than this optimizer's (one v for each "
            f"{info.blocks.label}). Resume with the class, model=, blocks= and factor_embeddings= "
            "that saved it."
        )
    return info.blocks, variance


def _is_old_norm_bias(info: ParameterInfo, fingerprint: int) -> bool:
    """Whether this is a norm's bias named `beta`, as release 0.1.0 saved it.

    That release kept a single v for it. As a bias, it needs a v for each element.
    """
    one_block = blocks_for("mini", vector("norm", info.role.shape)).fingerprint
    is_beta = info.role.kind == "bias" and f".{info.name}".endswith(".beta")
    return is_beta and info.blocks.rule == "columns" and fingerprint == one_block


def _read_adamw_state(
    info: ParameterInfo, tensors: Mapping[str, Tensor], beta2: float
) -> ShardState:
    """Read the state of Paddle's AdamW. It has no step count, but it has beta2 ** (step + 1).

    See `AdamW._add_moments_pows`:
    https://github.com/PaddlePaddle/Paddle/blob/v3.3.1/python/paddle/optimizer/adamw.py#L434
    """
    beta1_power, beta2_power = tensors[_RECORD_KEY], tensors[_CORRECTION_KEY]
    if beta1_power.size == _RECORD_SIZE:  # This is our record after all, in a wrong dtype.
        raise InputError(
            f"The state of {info.name} has been cast to {dtype_name(beta1_power.dtype)}, which "
            "changes its meaning. Load it in the dtypes that it was saved in."
        )
    power = beta2_power.astype("float32").item() if beta2_power.size == 1 else math.nan
    if not (0 <= power < 1 and beta2 > 0):
        raise InputError(f"The step of {info.name} cannot be told from its {_CORRECTION_KEY}.")
    power = max(power, _SMALLEST_NORMAL_FLOAT32)  # It underflows in a long run.
    step = max(round(math.log(power) / math.log(beta2)) - 1, 0)
    correction = (1 - beta2**step) ** -0.5 if step else 0.0
    values = {
        "step": paddle.to_tensor(step),
        "correction": paddle.to_tensor([correction], "float32"),
        "shard": FlatShard(0, info.role.numel),
        "exp_avg": tensors[_MOMENTUM_KEY].astype("float32"),
        "exp_avg_sq": tensors[_VARIANCE_KEY].astype("float32"),
    }
    return ShardState(values, blocks_for("adamw", info.role))


def _check_tensors(info: ParameterInfo, state: ShardState, shard_shape: Any) -> None:
    """Check every size and dtype, because the kernels work on raw memory."""

    def check(key: str, tensor: Tensor, shape: list[int], dtype: str) -> None:
        if list(tensor.shape) != shape or dtype_name(tensor.dtype) != dtype:
            raise InputError(
                f"The {key} of {info.name} is {list(tensor.shape)} in "
                f"{dtype_name(tensor.dtype)}, and should be {shape} in {dtype}. Only "
                "minimoment's own state, or that of Paddle's AdamW for whole parameters, loads."
            )

    momentum = state.values.get("exp_avg")
    if momentum is not None:
        check(_MOMENTUM_KEY, momentum, list(shard_shape), dtype_name(momentum.dtype))
    if state.blocks.shared:
        check(_VARIANCE_KEY, state.values["shared_sq"], [state.blocks.shared], "float32")
    else:
        variance = state.values["exp_avg_sq"]
        moments = moments_of(variance.dtype if momentum is None else momentum.dtype) or "fp32"
        check(_VARIANCE_KEY, variance, list(shard_shape), Format(moments=moments).v_codec.dtype)
    check(_CORRECTION_KEY, state.values["correction"], [1], "float32")
