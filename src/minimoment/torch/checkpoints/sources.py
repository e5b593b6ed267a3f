"""One parameter's saved state, checked and brought to this rank's shard."""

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
from minimoment.torch.checkpoints.packing import is_packed, unpacked
from minimoment.torch.engines import dtensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Scattered:
    """A whole tensor that lies in flat parts, which are read only where a rank needs them."""

    shape: tuple[int, ...]
    parts: list[tuple[int, Tensor]]

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0][1].dtype

    def between(self, start: int, stop: int) -> Tensor:
        cuts = [part[max(start - at, 0) : max(stop - at, 0)] for at, part in self.parts]
        return torch.cat(cuts)


@dataclass(frozen=True)
class SavedFragment:
    """Implements `state.Source`: a fragment's record and per-element tensors, in one dictionary.

    Attributes:
        local: The tensors hold just this fragment, flat. Otherwise they stand for the whole.
        beta2: For a state without a saved bias correction, as `torch.optim.AdamW`'s is.
    """

    fragment: Fragment
    values: State
    local: bool
    beta2: float

    def __post_init__(self) -> None:
        """Take the gradients' sizes out of `blocks`, where `saving._fold` has put them."""
        blocks, correction = self.values.get("blocks"), self.values.get("correction")
        if isinstance(blocks, int) and blocks > LOW_BITS and _count(correction) == 1:
            sizes = rms_values(blocks >> 32 & LOW_BITS, blocks >> 64)
            history = torch.tensor(
                [float(dtensor.local(correction)), *sizes], dtype=torch.float32, device="cpu"
            )
            values = {**self.values, "blocks": blocks & LOW_BITS, "correction": history}
            object.__setattr__(self, "values", values)

    @property
    def per_element(self) -> bool:
        """Whether the saved v is one for each element."""
        return "exp_avg_sq" in self.values

    @property
    def passes(self) -> int:
        """A live state has them under their own key, and a saved one above its ordinal."""
        return self.values.get("passes") or (int(self.values.get("ordinal", 0)) >> 32) + 1

    def check(self, tensor: Tensor) -> None:
        """Refuse, by name, a state that `entry` could not read."""
        info, values = self.fragment.info, self.values
        name, blocks = info.name, info.blocks
        if not has_moments(values):
            return
        # Only a state of ours, which has a correction, may lack the momentum.
        lacking = "step" not in values or not ("exp_avg" in values or "correction" in values)
        if lacking or not ("exp_avg_sq" in values or "shared_sq" in values):
            raise InputError(
                f"The saved state of {name} has {sorted(values)} and is not that of minimoment or "
                "torch.optim.AdamW, which have step, exp_avg and a second moment."
            )
        for key in ("step", "correction", "ordinal", "blocks"):
            number = dtensor.local(values.get(key, 0))
            number = number[0] if key == "correction" and _count(number) == 3 else number
            if _count(number) != 1 or not 0 <= float(number) < 2**63:
                raise InputError(f"The saved {key} of {name} is {number!r:.80}, not a count.")
        shape = (self.fragment.shard.numel,) if self.local else info.role.shape
        for key in (key for key in PER_ELEMENT if key in values):
            value = values[key]
            if not isinstance(value, Tensor | Scattered):
                raise InputError(
                    f"The saved {key} of {name} is a {type(value).__name__}, not a tensor."
                )
            found, pairs = tuple(value.shape), key == "remainder" and len(shape) > 1
            packed = pairs and is_packed(value) and shape[-1] % 2 == 0
            if pairs and not is_packed(value) and found == packed_shape(shape) != shape:
                raise self._cast(key, value, "master_bits=20")
            if found != (needed := packed_shape(shape) if packed else shape):
                raise InputError(
                    f"The saved {key} of {name} has the shape {found}, where {needed} is needed. "
                    "It comes from another model, order of parameters or sharding."
                )
            if dtensor.is_dtensor(value) and not dtensor.is_dtensor(tensor):
                raise InputError(f"The saved {key} of {name} is a DTensor. Gather it first.")
            if key == "remainder":
                codes = packed or value.dtype != torch.uint8
            else:
                codes = key == "exp_avg" and moments_of(value.dtype) is not None
            if value.dtype not in _FLOATS and not (codes and "correction" in values):
                raise InputError(f"The saved {key} of {name} is {value.dtype}, an unknown format.")
        if not self.per_element:
            shared = values.get("shared_sq")
            fits = isinstance(shared, Tensor) and shared.shape == (blocks.shared,)
            if not fits or values.get("blocks") != blocks.fingerprint:
                raise InputError(
                    f"The saved v of {name} is shared over other blocks than this optimizer's (one "
                    f"for each {blocks.label}) and cannot be taken apart. Resume with the class, "
                    "model=, blocks= and factor_embeddings= that saved it."
                )

    def check_not_cast(self, group: Mapping[str, Any]) -> None:
        """Refuse codes that have been cast to numbers, or the reverse. `group` is the saved one.

        The group alone does not settle it, since a format may have been set just before a save.
        """
        for key in ("exp_avg", "remainder") if "correction" in self.values else ():
            value = dtensor.local(self.values.get(key))
            if isinstance(value, Tensor) and value.numel() and self._is_cast(key, value, group):
                moments, bits = group.get("moments"), group.get("master_bits")
                raise self._cast(key, value, f"moments={moments!r} and master_bits={bits}")

    def _cast(self, key: str, value: Any, options: str) -> InputError:
        return InputError(
            f"The saved {key} of {self.fragment.info.name} has been cast to "
            f"{dtype_name(value.dtype)}, which changes its meaning. Load the state in the dtypes "
            f"that it was saved in. With torch.distributed.checkpoint, that needs {options}."
        )

    def _is_cast(self, key: str, value: Tensor, group: Mapping[str, Any]) -> bool:
        if real := self.values.get("dtypes", {}).get(key):  # FSDP1 widens, and that is undone
            is_view = (value.dtype, real) == (torch.bfloat16, "int16")
            return "int" in real and not is_view and not _are_integers(value, 1 << 15)
        if key == "remainder" and value.dtype != torch.bfloat16:
            return value.dtype not in (torch.int16, torch.int8, torch.uint8)
        option, narrow = ("moments", {"fp8"}) if key == "exp_avg" else ("master_bits", {"20", "24"})
        if str(group.get(option)) in narrow:
            return value.is_floating_point() and bool(value.any()) and _are_integers(value, 255)
        if value.dtype == torch.uint8 and float(dtensor.local(self.values["step"])):
            # Small numbers become the codes next to 0 and, if negative, next to 256.
            return bool((value + 8 < 16).all())
        return False

    def fill_record(self, record: State) -> None:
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
        """The saved state as a table entry over the same slabs as `new`."""
        momentum, variance, remainder = (self._read(key, tensor) for key in PER_ELEMENT)
        if variance is None:
            shared = self.values["shared_sq"].to(new.step.device, torch.float32).contiguous()
            return source_entry(new, new.blocks, momentum, shared, remainder)
        # The formats pair fp32 momentum with fp32 v, and narrower momentum with bf16 v.
        if momentum is not None and momentum.is_floating_point():
            wide = torch.promote_types(momentum.dtype, variance.dtype)
            momentum, variance = momentum.to(wide), variance.to(wide)
        own = blocks_for("adamw", self.fragment.info.role)
        return source_entry(new, own, momentum, variance, remainder)

    def _read(self, key: str, tensor: Tensor) -> Tensor | None:
        if key not in self.values:
            return None
        value = unpacked(self.values[key]) if key == "remainder" else self.values[key]
        value = self._cut(value, tensor).to(dtensor.local(tensor).device)
        dtype = getattr(torch, self.values.get("dtypes", {}).get(key, ""), value.dtype)
        if key == "remainder" and value.dtype == torch.bfloat16 and dtype != torch.int8:
            return value.view(torch.int16)
        return value.to(torch.float32 if dtype in (torch.float16, torch.float64) else dtype)

    def _cut(self, value: Any, tensor: Tensor) -> Tensor:
        shard = self.fragment.shard
        if self.local or dtensor.is_dtensor(value):
            return dtensor.local_part(tensor, value).detach()
        if isinstance(shard, BoxShard):
            if isinstance(value, Scattered):
                value = value.between(0, math.prod(value.shape)).view(value.shape)
            for dimension, ranges in enumerate(shard.ranges):
                parts = [value.narrow(dimension, r.start, len(r)) for r in ranges or [range(0)]]
                value = parts[0] if len(parts) == 1 else torch.cat(parts, dimension)
            return value.detach()
        if isinstance(value, Scattered):
            return value.between(shard.start, shard.stop)
        whole = shard == FlatShard(0, value.numel())
        return value.detach() if whole else value.detach().reshape(-1)[shard.start : shard.stop]


def _count(numbers: Any) -> int:
    return numbers.numel() if isinstance(numbers, Tensor) else isinstance(numbers, int | float)


def _are_integers(value: Tensor, largest: int) -> bool:
    return not value.is_floating_point() or torch.equal(
        value, value.round().clamp(-largest, largest)
    )


def flat_source(
    fragment: Fragment, buffers: State, record: State, beta2: float, **at: int
) -> SavedFragment:
    """A fragment's part of a flat buffer's state. `at` moves where it begins in some of them."""
    values = {**user_entries(buffers), **record}
    for key in PER_ELEMENT:
        buffer: Any = buffers.get(key)
        if isinstance(buffer, Tensor):
            start = at.get(key, fragment.offset)
            buffer = unpacked(buffer) if key == "remainder" else buffer
            values[key] = buffer.reshape(-1)[start : start + fragment.shard.numel]
        elif not fragment.shard.numel and key in record.get("dtypes", PER_ELEMENT[:2]):
            # FSDP1 hands back nothing for a parameter of which this rank holds nothing.
            values[key] = torch.zeros(0)
    if record.get("blocks"):
        values.pop("exp_avg_sq", None)
    return SavedFragment(fragment, values, local=True, beta2=beta2)


def live_sources(state: State, layout: Layout, beta2: float) -> list[SavedFragment]:
    """A live state as sources, for when its tensor's dtype, device or format has changed."""
    if not layout.flat or not has_moments(state):
        return [
            SavedFragment(fragment, state, local=False, beta2=beta2)
            for fragment in layout.fragments
        ]
    offsets = variance_offsets(layout) or [fragment.offset for fragment in layout.fragments]
    return [
        flat_source(fragment, state, record, beta2, exp_avg_sq=offset)
        for fragment, record, offset in zip(
            layout.fragments, state["records"], offsets, strict=False
        )
    ]
