"""`SavedFragment`: one parameter's earlier state, as the source from which a new one is built.

A fragment is the part of a parameter that this rank holds. A `SavedFragment` checks the saved
values, cuts them to the fragment, and describes them to `StateSpec.convert_from`, which does the
conversion. `loading.py` makes them from a checkpoint. `torch/state.py` makes them from the live
state, when a tensor's dtype, device, sharding or format has changed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minimoment.core.blocks import blocks_for
from minimoment.core.dtypes import dtype_name
from minimoment.core.errors import InputError
from minimoment.core.shards import BoxShard, FlatShard
from minimoment.kernels.formats import moments_of
from minimoment.kernels.table import Entry
from minimoment.step.parameters import Fragment, Layout
from minimoment.step.state import (
    PER_ELEMENT,
    State,
    has_moments,
    packed_shape,
    rms_values,
    source_entry,
    user_entries,
    variance_offsets,
)
from minimoment.torch.checkpoints import LOW_BITS
from minimoment.torch.checkpoints.packing import is_packed, unpack_remainder
from minimoment.torch.engines import dtensor

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class SplitTensor:
    """A tensor that is stored in flat parts, such as ZeRO's partitions, and is read on demand.

    Attributes:
        parts: (index of its first element in the flattened tensor, part), in ascending order.
    """

    shape: tuple[int, ...]
    parts: list[tuple[int, Tensor]]

    @property
    def dtype(self) -> torch.dtype:
        _, first_part = self.parts[0]
        return first_part.dtype

    def read(self, start: int, stop: int) -> Tensor:
        """Return the elements `[start:stop]` of the flattened tensor."""
        slices = [part[max(start - first, 0) : max(stop - first, 0)] for first, part in self.parts]
        return torch.cat(slices)


@dataclass(frozen=True)
class SavedFragment:
    """The earlier state of one fragment. It implements the protocol `Source` of `step/state.py`.

    Attributes:
        values: The record and the per-element tensors, in one dict.
        local: True if the tensors hold only this fragment, flattened. False if they have the shape
            of the whole parameter.
        beta2: Gives the bias correction of a state that has none saved, such as torch's.
    """

    fragment: Fragment
    values: State
    local: bool
    beta2: float

    def __post_init__(self) -> None:
        """Move the two gradient RMS values back from the high bits of `blocks` to `correction`."""
        blocks, correction = self.values.get("blocks"), self.values.get("correction")
        if isinstance(blocks, int) and blocks > LOW_BITS and _numel(correction) == 1:
            last_rms, earlier_rms = rms_values((blocks >> 32) & LOW_BITS, blocks >> 64)
            history = torch.tensor(
                [float(dtensor.local(correction)), last_rms, earlier_rms],
                dtype=torch.float32,
                device="cpu",
            )
            values = {**self.values, "blocks": blocks & LOW_BITS, "correction": history}
            object.__setattr__(self, "values", values)

    @property
    def passes(self) -> int:
        """The backward passes per optimizer step, if `step` counts passes. Otherwise 1.

        A live state has a key for this number. A saved state has it in the high bits of `ordinal`.
        """
        return self.values.get("passes") or (int(self.values.get("ordinal", 0)) >> 32) + 1

    @property
    def _name(self) -> str:
        return self.fragment.info.name

    @property
    def _is_our_format(self) -> bool:
        """Whether minimoment wrote the values. No other optimizer has a `correction`."""
        return "correction" in self.values

    def check(self, tensor: Tensor) -> None:
        """Raise an error that names the parameter, if `entry` could not read the values."""
        if not has_moments(self.values):
            return
        self._check_keys()
        self._check_scalars()
        for key in PER_ELEMENT:
            if key in self.values:
                self._check_per_element_tensor(key, tensor)
        if "exp_avg_sq" not in self.values:
            self._check_shared_variance()

    def _check_keys(self) -> None:
        values = self.values
        momentum_is_fine = "exp_avg" in values or self._is_our_format  # We have momentum=False.
        has_variance = "exp_avg_sq" in values or "shared_sq" in values
        if not ("step" in values and momentum_is_fine and has_variance):
            raise InputError(
                f"The saved state of {self._name} has {sorted(values)} and is not that of "
                "minimoment or torch.optim.AdamW, which have step, exp_avg and a second moment."
            )

    def _check_scalars(self) -> None:
        for key in ("step", "correction", "ordinal", "blocks"):
            number = dtensor.local(self.values.get(key, 0))
            if key == "correction" and _numel(number) == 3:
                number = number[0]  # The two gradient RMS values follow it.
            if _numel(number) != 1 or not 0 <= float(number) < 2**63:
                raise InputError(f"The saved {key} of {self._name} is {number!r:.80}, not a count.")

    def _check_per_element_tensor(self, key: str, tensor: Tensor) -> None:
        value, name = self.values[key], self._name
        if not isinstance(value, Tensor | SplitTensor):
            raise InputError(
                f"The saved {key} of {name} is a {type(value).__name__}, not a tensor."
            )

        shape = tuple(value.shape)
        expected = (self.fragment.shard.numel,) if self.local else self.fragment.info.role.shape
        packed = False
        if key == "remainder" and len(expected) > 1:
            if is_packed(value):
                packed = expected[-1] % 2 == 0
            elif shape != expected and shape == packed_shape(expected):
                raise self._cast_error(key, value, options="master_bits=20")
        if packed:
            expected = packed_shape(expected)
        if shape != expected:
            raise InputError(
                f"The saved {key} of {name} has the shape {shape}, where {expected} is needed. "
                "It comes from another model, order of parameters or sharding."
            )

        if dtensor.is_dtensor(value) and not dtensor.is_dtensor(tensor):
            raise InputError(f"The saved {key} of {name} is a DTensor. Gather it first.")

        if key == "remainder":
            may_be_codes = packed or value.dtype != torch.uint8
        else:
            may_be_codes = key == "exp_avg" and moments_of(value.dtype) is not None
        if value.dtype not in _FLOAT_DTYPES and not (may_be_codes and self._is_our_format):
            raise InputError(f"The saved {key} of {name} is {value.dtype}, an unknown format.")

    def _check_shared_variance(self) -> None:
        blocks, shared = self.fragment.info.blocks, self.values.get("shared_sq")
        has_right_size = isinstance(shared, Tensor) and shared.shape == (blocks.shared,)
        if not has_right_size or self.values.get("blocks") != blocks.fingerprint:
            raise InputError(
                f"The saved v of {self._name} is shared over other blocks than this optimizer's "
                f"(one for each {blocks.label}) and cannot be taken apart. Resume with the class, "
                "model=, blocks= and factor_embeddings= that saved it."
            )

    def check_not_cast(self, saved_group: Mapping[str, Any]) -> None:
        """Raise an error if integer codes have been cast to floats, or floats to codes.

        `torch.distributed.checkpoint` casts what it reads to the dtypes of the live state. The
        values are inspected too, because a group's `moments` or `master_bits` may have been set
        just before the save, while its tensors still had the old format.
        """
        if not self._is_our_format:
            return
        for key in ("exp_avg", "remainder"):
            value = dtensor.local(self.values.get(key))
            if not isinstance(value, Tensor) or not value.numel():
                continue
            if self._was_cast(key, value, saved_group):
                moments, bits = saved_group.get("moments"), saved_group.get("master_bits")
                options = f"moments={moments!r} and master_bits={bits}"
                raise self._cast_error(key, value, options=options)

    def _was_cast(self, key: str, value: Tensor, saved_group: Mapping[str, Any]) -> bool:
        live_dtype = self.values.get("dtypes", {}).get(key)
        if live_dtype:
            # `saving.py` casts FSDP1's tensors on purpose. That is harmless if it can be undone.
            is_int16_view = live_dtype == "int16" and value.dtype == torch.bfloat16
            if "int" not in live_dtype or is_int16_view:
                return False
            return not _holds_integers(value, limit=1 << 15)

        if key == "remainder" and value.dtype != torch.bfloat16:
            return value.dtype not in (torch.int16, torch.int8, torch.uint8)

        if key == "exp_avg":
            group_has_byte_codes = str(saved_group.get("moments")) == "fp8"
        else:
            group_has_byte_codes = str(saved_group.get("master_bits")) in ("20", "24")
        if group_has_byte_codes:
            is_nonzero_float = value.is_floating_point() and bool(value.any())
            return is_nonzero_float and _holds_integers(value, limit=255)

        if value.dtype == torch.uint8 and float(dtensor.local(self.values["step"])):
            # Small floats that are cast to uint8 land next to 0 or, if negative, next to 256.
            return bool((value + 8 < 16).all())
        return False

    def _cast_error(self, key: str, value: Any, options: str) -> InputError:
        return InputError(
            f"The saved {key} of {self._name} has been cast to "
            f"{dtype_name(value.dtype)}, which changes its meaning. Load the state in the dtypes "
            f"that it was saved in. With torch.distributed.checkpoint, that needs {options}."
        )

    def fill_record(self, record: State) -> None:
        """Copy the step count, the bias correction and the ordinal into a new record."""
        step = int(dtensor.local(self.values["step"]))
        record["step"].fill_(step)
        history = torch.as_tensor(dtensor.local(self.values.get("correction", 0.0))).reshape(-1)
        record["correction"][: len(history)] = history.to(record["correction"].device)
        if step and not history[0]:
            record["correction"][0] = (1 - self.beta2**step) ** -0.5
        if "ordinal" in self.values:
            record["ordinal"] = int(self.values["ordinal"]) & LOW_BITS
        if self.passes > 1:
            record["passes"] = self.passes

    def entry(self, tensor: Tensor, new: Entry) -> Entry:
        """Describe the saved tensors as a table entry that covers the same elements as `new`."""
        momentum = self._read("exp_avg", tensor)
        variance = self._read("exp_avg_sq", tensor)
        remainder = self._read("remainder", tensor)
        if variance is None:
            shared = self.values["shared_sq"].to(new.step.device, torch.float32).contiguous()
            return source_entry(new, new.blocks, momentum, shared, remainder)
        # The formats pair fp32 momentum with fp32 v, and narrower momentum with bf16 v.
        if momentum is not None and momentum.is_floating_point():
            dtype = torch.promote_types(momentum.dtype, variance.dtype)
            momentum, variance = momentum.to(dtype), variance.to(dtype)
        per_element_blocks = blocks_for("adamw", self.fragment.info.role)
        return source_entry(new, per_element_blocks, momentum, variance, remainder)

    def _read(self, key: str, tensor: Tensor) -> Tensor | None:
        """This rank's part of a saved tensor, on the parameter's device and in a kernel's dtype."""
        if key not in self.values:
            return None
        value = self.values[key]
        if key == "remainder":
            value = unpack_remainder(value)
        value = self._cut_to_shard(value, tensor).to(dtensor.local(tensor).device)
        live_dtype = self.values.get("dtypes", {}).get(key, "")
        dtype = getattr(torch, live_dtype, value.dtype)
        if key == "remainder" and value.dtype == torch.bfloat16 and dtype != torch.int8:
            return value.view(torch.int16)  # `saving.py` viewed these bits as bfloat16.
        if dtype in (torch.float16, torch.float64):
            dtype = torch.float32
        return value.to(dtype)

    def _cut_to_shard(self, value: Any, tensor: Tensor) -> Tensor:
        shard = self.fragment.shard
        if self.local or dtensor.is_dtensor(value):
            return dtensor.local_part(tensor, value).detach()
        if isinstance(shard, BoxShard):
            if isinstance(value, SplitTensor):
                value = value.read(0, math.prod(value.shape)).view(value.shape)
            for dimension, ranges in enumerate(shard.ranges):
                parts = [value.narrow(dimension, r.start, len(r)) for r in ranges or [range(0)]]
                value = parts[0] if len(parts) == 1 else torch.cat(parts, dimension)
            return value.detach()
        if isinstance(value, SplitTensor):
            return value.read(shard.start, shard.stop)
        if shard == FlatShard(0, value.numel()):
            return value.detach()
        return value.detach().reshape(-1)[shard.start : shard.stop]


def _numel(value: Any) -> int:
    """How many numbers a value holds. Anything but a tensor or a number holds none."""
    if isinstance(value, Tensor):
        return value.numel()
    return 1 if isinstance(value, int | float) else 0


def _holds_integers(value: Tensor, limit: int) -> bool:
    if not value.is_floating_point():
        return True
    return torch.equal(value, value.round().clamp(-limit, limit))


def flat_source(
    fragment: Fragment,
    buffers: State,
    record: State,
    *,
    beta2: float,
    v_offset: int | None = None,
) -> SavedFragment:
    """Slice one fragment's state out of the state of a flat buffer.

    Args:
        v_offset: Where the fragment's v begins, if that is not where its other tensors do.
    """
    values = {**user_entries(buffers), **record}
    for key in PER_ELEMENT:
        buffer: Any = buffers.get(key)
        if isinstance(buffer, Tensor):
            start = fragment.offset
            if key == "exp_avg_sq" and v_offset is not None:
                start = v_offset
            if key == "remainder":
                buffer = unpack_remainder(buffer)
            values[key] = buffer.reshape(-1)[start : start + fragment.shard.numel]
        elif not fragment.shard.numel and key in record.get("dtypes", ("exp_avg", "exp_avg_sq")):
            # FSDP1 returns no tensors for a parameter of which this rank holds no element.
            values[key] = torch.zeros(0)
    if record.get("blocks"):  # Its v is shared, so no part of the buffer's v belongs to it.
        values.pop("exp_avg_sq", None)
    return SavedFragment(fragment, values, local=True, beta2=beta2)


def live_sources(state: State, layout: Layout, beta2: float) -> list[SavedFragment]:
    """Wrap a live state as sources, in order to convert it to a new dtype, device or format."""
    if not layout.flat or not has_moments(state):
        return [
            SavedFragment(fragment, state, local=False, beta2=beta2)
            for fragment in layout.fragments
        ]
    offsets = variance_offsets(layout) or [fragment.offset for fragment in layout.fragments]
    return [
        flat_source(fragment, state, record, beta2=beta2, v_offset=offset)
        for fragment, record, offset in zip(
            layout.fragments, state["records"], offsets, strict=False
        )
    ]
