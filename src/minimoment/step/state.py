"""The state of one of an optimizer's tensors: its keys, and how it is created and converted.

Tensors with one value for each element, shaped and sharded like the tensor itself:

    exp_avg       the momentum m, if there is one
    exp_avg_sq    the second moment v, where it is not shared
    remainder     the bits that extend a 16-bit weight to the precision of `master_bits`

Each parameter also has a small *record*, which is the same on every rank:

    shared_sq     the whole shared v in float32, if v is shared (`Entry.shared_v`)
    step          the number of steps taken
    correction    the last bias correction of v, then the RMS of the last two gradients
                  (`Entry.history`)
    ordinal       the parameter's number, which seeds its rounding
    blocks        a fingerprint of which elements share a v
    passes        present only if a step is divided into this many small ones

A flat buffer of ZeRO or FSDP1 lists its parameters' records under `records`. For any other tensor,
the record's keys are in the state itself.

`correction` has three values under one key because `torch.distributed.checkpoint` looks up every
key of a live state in the checkpoint: a new key would stop older checkpoints from loading.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from minimoment.core.blocks import Blocks
from minimoment.core.dtypes import dtype_name
from minimoment.core.integers import ceil_div
from minimoment.core.shards import BoxShard
from minimoment.kernels import noise
from minimoment.kernels.codecs.remainder import PACKED
from minimoment.kernels.convert import convert, v_sums
from minimoment.kernels.device_ops import Array
from minimoment.kernels.formats import Format, master_bits_of, moments_of
from minimoment.kernels.table import Entry
from minimoment.step.adapter import FrameworkAdapter
from minimoment.step.parameters import Layout, ParameterInfo

State = dict[str, Any]
#: The shape and the dtype of some tensors of a state, by key.
TensorTypes = dict[str, tuple[tuple[int, ...], str]]

PER_ELEMENT = ("exp_avg", "exp_avg_sq", "remainder")
TENSOR_KEYS = (*PER_ELEMENT, "step", "correction", "shared_sq")
#: Any other key of a state is the user's. It is carried along, and never looked into.
OWN_KEYS = frozenset(
    {*TENSOR_KEYS, "ordinal", "blocks", "passes", "records", "pieces", "partition_size", "dtypes"}
)

_INFINITY_BITS = 0x7F800000


def user_entries(state: State) -> State:
    return {key: value for key, value in state.items() if key not in OWN_KEYS}


def has_moments(state: State | None) -> bool:
    """Whether a state has any of our keys. It may have only keys that the user has put there."""
    return not OWN_KEYS.isdisjoint(state or ())


def records_of(state: State) -> list[State]:
    return state.get("records", [state])


def tensors_of(states: Iterable[State | None]) -> list[Any]:
    """Every value under `TENSOR_KEYS` in these states, and in the records of flat buffers."""
    dicts = [state for state in states if state]
    dicts += [record for state in dicts if "records" in state for record in state["records"]]
    return [each[key] for each in dicts for key in TENSOR_KEYS if key in each]


def stream_of(record: State, seed: int) -> int:
    """The seed of a parameter's random bits. A Paddle checkpoint stores it as `noise_stream`."""
    return record.get("noise_stream", noise.stream(seed, record["ordinal"]))


def rms_bits(record: State) -> tuple[int, int]:
    """The RMS of a record's last two gradients, as the bits of a float32 each, for a checkpoint."""
    return struct.unpack("2i", struct.pack("2f", *record["correction"].tolist()[1:]))


def rms_values(last: int, earlier: int) -> tuple[float, float]:
    """The reverse of `rms_bits`. Damaged bits give 0, which stands for no gradient."""
    bits = (each if 0 <= each < _INFINITY_BITS else 0 for each in (last, earlier))
    return struct.unpack("2f", struct.pack("2i", *bits))


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a 4-bit remainder, which has two elements in each byte."""
    return *shape[:-1], shape[-1] // 2


def _passes_entry(count: int | None) -> State:
    return {"passes": count} if count and count > 1 else {}


def rescale_step_count(record: State, passes: int | None) -> float:
    """Convert a record to a run in which each optimizer step consists of `passes` small steps.

    Returns the factor by which its v must be multiplied: the gradient of one pass out of n has
    about 1 / n of the variance of their sum. With `passes=None`, nothing changes.
    """
    before = record.pop("passes", 1)
    passes = passes or before
    record |= _passes_entry(passes)
    if passes != before:
        record["step"].fill_(ceil_div(record["step"].item() * passes, before))
    return before / passes


def variance_offsets(layout: Layout) -> list[int] | None:
    """Where each fragment begins in `exp_avg_sq`, followed by that tensor's length.

    Only the fragments whose v is not shared take up room. If that is all of them, the result is
    None, and `exp_avg_sq` is laid out like the momentum.
    """
    if all(fragment.info.blocks.rule == "element" for fragment in layout.fragments):
        return None
    sizes = (
        fragment.shard.numel if fragment.info.blocks.rule == "element" else 0
        for fragment in layout.fragments
    )
    return list(accumulate(sizes, initial=0))


class Source(Protocol):
    """One fragment's state to convert from: a checkpoint's, or one from before a tensor changed."""

    @property
    def values(self) -> State: ...

    def fill_record(self, record: State) -> None:
        """Give a new record the step count, the bias correction and the random stream."""

    def entry(self, tensor: Array, new: Entry) -> Entry:
        """This state, as an entry over the same slabs as `new`. See `source_entry`."""


def source_entry(
    new: Entry, blocks: Blocks, momentum: Array, v: Array, remainder: Array, offset: int = 0
) -> Entry:
    """A copy of `new` over a source's buffers. Their dtypes give the format, `blocks` that of v."""
    bits = 16 if remainder is None else master_bits_of(remainder.dtype)
    moments = str(moments_of((v if momentum is None else momentum).dtype))
    return replace(
        new,
        blocks=blocks,
        format=Format("bfloat16", moments, bits or 0, momentum is not None, bits in PACKED),
        offset=offset,
        v_offset=offset,
        m=momentum,
        v=None if blocks.shared else v,
        shared_v=v if blocks.shared else None,
        remainder=remainder,
    )


@dataclass(frozen=True)
class StateSpec:
    """The shapes, dtypes and device that one tensor's state must have. See `StateOptions.spec`."""

    adapter: FrameworkAdapter
    tensor: Array
    layout: Layout
    form: Format
    seed: int = 0
    passes: int | None = None

    def new(self) -> State:
        """The state before the first step."""
        zeros = self._zeros(self._buffer_types())
        shapes = {"remainder": packed_shape(self.tensor.shape)} if self.form.packed else {}
        state = {
            key: self.adapter.sharded_like(self.tensor, tensor, shapes.get(key))
            for key, tensor in zeros.items()
        }
        records = [self.new_record(each.info) for each in self.layout.fragments]
        return {**state, "records": records} if self.layout.flat else {**records[0], **state}

    def new_record(self, info: ParameterInfo) -> State:
        numbers = {"ordinal": info.ordinal, "blocks": info.blocks.fingerprint}
        return self._zeros(_record_types(info)) | numbers | _passes_entry(self.passes)

    def fits(self, state: State) -> bool:
        """Whether the kernels can use a state as it is: every size, dtype and device is right."""
        types, records = self._buffer_types(), records_of(state)
        infos = [each.info for each in self.layout.fragments]
        return (
            state.keys() & PER_ELEMENT == types.keys()
            and self._has_tensors(state, types)
            and all(self.passes in (None, record.get("passes", 1)) for record in records)
            and [record.get("blocks") for record in records]
            == [i.blocks.fingerprint for i in infos]
            and all(map(self._has_tensors, records, map(_record_types, infos)))
        )

    def entries(self, state: State) -> list[Entry]:
        """An entry for each fragment. `KernelCache` fills in the group and the gradient."""
        local, fragments = self.adapter.local, self.layout.fragments
        momentum, variance, remainder = (local(state.get(key)) for key in PER_ELEMENT)
        offsets = variance_offsets(self.layout) or [each.offset for each in fragments]
        return [
            Entry(
                blocks=each.info.blocks,
                slabs=each.shard.slabs(each.info.blocks.view),
                format=self.form,
                gradient_dtype=self.form.weight,
                has_weight_decay=each.info.decays,
                stream=stream_of(record, self.seed),
                offset=each.offset,
                v_offset=offset,
                weight=local(self.tensor),
                remainder=remainder,
                m=momentum,
                v=variance if each.info.blocks.rule == "element" else None,
                shared_v=record.get("shared_sq"),
                step=record["step"],
                history=record["correction"],
                label=each.info.label,
            )
            for each, record, offset in zip(fragments, records_of(state), offsets, strict=False)
        ]

    def convert_from(self, sources: Sequence[Source | None]) -> State:
        """A new state, filled from one source for each fragment. None leaves a fragment at zero."""
        state, ops = self.new(), self.adapter.ops(self.adapter.local(self.tensor))
        v_factors = []
        for source, record in zip(sources, records_of(state), strict=True):
            state |= user_entries(source.values) if source else {}
            if source and has_moments(source.values):
                record.pop("passes", None)
                source.fill_record(record)
                v_factors.append(rescale_step_count(record, self.passes))
        for source, new in zip(sources, self.entries(state), strict=True):
            if source and has_moments(source.values):
                old, sums = source.entry(self.tensor, new), None
                if old.shared_v is None and new.shared_v is not None:
                    # A per-element v becomes a shared one, which takes all ranks' shards.
                    sums = v_sums(ops, old, new)
                    self.adapter.all_reduce([(sums, self.layout.process_groups)])
                convert(ops, old, new, sums, v_factors.pop(0))
        return state

    def _buffer_types(self) -> TensorTypes:
        shape, form = self.layout.shape, self.form
        shape = tuple(self.adapter.local(self.tensor).shape) if shape is None else shape
        types = {"exp_avg": (shape, form.m_codec.dtype)} if form.m_codec else {}
        offsets = variance_offsets(self.layout)
        if offsets is None or offsets[-1]:
            types["exp_avg_sq"] = (offsets[-1],) if offsets else shape, form.v_codec.dtype
        if form.remainder:
            types["remainder"] = packed_shape(shape) if form.packed else shape, form.remainder.dtype
        return types

    def _zeros(self, types: TensorTypes) -> State:
        ops = self.adapter.ops(self.adapter.local(self.tensor))
        return {key: ops.zeros(*kind) for key, kind in types.items()}

    def _has_tensors(self, state: State, types: TensorTypes) -> bool:
        adapter = self.adapter
        ops = adapter.ops(adapter.local(self.tensor))
        return all(
            isinstance(value := adapter.local(state.get(key)), adapter.tensor_type)
            and (tuple(value.shape), dtype_name(value.dtype)) == kind  # type: ignore[attr-defined]
            and (adapter.ops(value), ops.strides(value)) == (ops, None)
            for key, kind in types.items()
        )


class StateOptions(NamedTuple):
    """The options of a parameter group that decide what its state looks like.

    Attributes:
        passes: The backward passes in one optimizer step, if each takes a small step of its own
            (see `options.per_backward_pass`). None leaves an existing state's number as it is.
    """

    moments: str
    master_bits: int
    seed: int
    momentum: bool = True
    passes: int | None = 1

    def format_of(self, tensor: Array, layout: Layout | None = None) -> Format:
        form = Format(dtype_name(tensor.dtype), self.moments, self.master_bits, self.momentum)
        if layout is None:
            return form.for_shape(tensor.shape)
        shard = layout.fragments[0].shard
        if isinstance(shard, BoxShard) and shard.local_shape[-1:] != shard.shape[-1:]:
            return form  # A remainder is packed only along a last dimension that is not sharded.
        return form.for_shape(tensor.shape if layout.shape is None else layout.shape)

    def spec(self, adapter: FrameworkAdapter, tensor: Array, layout: Layout) -> StateSpec:
        form = self.format_of(tensor, layout)
        return StateSpec(adapter, tensor, layout, form, self.seed, self.passes)


def _record_types(info: ParameterInfo) -> TensorTypes:
    shared = {"shared_sq": ((info.blocks.shared,), "float32")} if info.blocks.shared else {}
    return {"step": ((), "int64"), "correction": ((3,), "float32"), **shared}
