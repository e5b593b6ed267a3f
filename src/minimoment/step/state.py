"""The state of one of an optimizer's tensors, and its entries in the work table.

The per-element tensors have the shape and the sharding of the tensor. Each parameter also has a
small record that is the same on every rank: `step`, `correction`, `ordinal`, `blocks` (their
fingerprint) and, if v is shared, `shared_sq`. A flat buffer lists its parameters' records under
`records`; for any other tensor the record is the state itself. A record also has `passes` if its
steps are small ones, so many to a step of the optimizer.

`correction` holds all of `Entry.history`. `torch.distributed.checkpoint` looks for each key of a
live state in the checkpoint, so a new key would shut out the checkpoints that lack it.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from minimoment.core.blocks import Blocks
from minimoment.core.dtypes import dtype_name
from minimoment.core.shards import BoxShard
from minimoment.kernels import noise
from minimoment.kernels.codecs.remainder import PACKED
from minimoment.kernels.convert import convert, variance_sums
from minimoment.kernels.device_ops import Array
from minimoment.kernels.formats import Format, master_bits_of, moments_of
from minimoment.kernels.table import Entry
from minimoment.step.adapter import FrameworkAdapter
from minimoment.step.parameters import Layout, ParameterInfo

State = dict[str, Any]
#: The shape and the dtype of some tensors of a state, by key.
Types = dict[str, tuple[tuple[int, ...], str]]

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
    """Whether the optimizer has put anything in a state. The user may have come first."""
    return not OWN_KEYS.isdisjoint(state or ())


def records_of(state: State) -> list[State]:
    return state.get("records", [state])


def with_records(states: Iterable[State | None]) -> list[State]:
    """Every dict that has tensors of these states under `TENSOR_KEYS`."""
    own = [*filter(None, states)]
    return own + [record for state in own if "records" in state for record in state["records"]]


def stream_of(record: State, seed: int) -> int:
    """What seeds a parameter's rounding. Paddle's checkpoints have it in place of the seed."""
    return record.get("noise_stream", noise.stream(seed, record["ordinal"]))


def rms_bits(record: State) -> tuple[int, int]:
    """The sizes of a record's last two gradients, as the 31 bits that a checkpoint has of each."""
    return struct.unpack("2i", struct.pack("2f", *record["correction"].tolist()[1:]))


def rms_values(last: int, earlier: int) -> tuple[float, float]:
    """The reverse of `rms_bits`. Damaged bits give 0, which stands for no gradient."""
    bits = (each if 0 <= each < _INFINITY_BITS else 0 for each in (last, earlier))
    return struct.unpack("2f", struct.pack("2i", *bits))


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a packed remainder."""
    return *shape[:-1], shape[-1] // 2


def _passes(count: int | None) -> State:
    return {"passes": count} if count and count > 1 else {}


def rescale_step_count(record: State, passes: int | None) -> float:
    """Count a record's steps as so many to an optimizer's step. Returns the factor for its v.

    The gradient of one pass in n has about 1 / n of the variance of their sum.
    """
    before = record.pop("passes", 1)
    record |= _passes(passes := passes or before)
    if passes != before:
        record["step"].fill_(-(-record["step"].item() * passes // before))
    return before / passes


def variance_offsets(layout: Layout) -> list[int] | None:
    """Where each fragment's own v begins, and last their length, if only some have one.

    Where all have one, it lies as the momentum does.
    """
    own = [each.info.blocks.rule == "element" for each in layout.fragments]
    sizes = (each.shard.numel * has for each, has in zip(layout.fragments, own, strict=True))
    return None if all(own) else list(accumulate(sizes, initial=0))


class Source(Protocol):
    """A fragment's earlier state, from a checkpoint or from before its tensor changed."""

    @property
    def values(self) -> State: ...

    def fill_record(self, record: State) -> None:
        """Give a new record the step count, the bias correction and the random stream."""

    def entry(self, tensor: Array, new: Entry) -> Entry:
        """The earlier state over the same slabs as `new`. See `source_entry`."""


def source_entry(
    new: Entry, blocks: Blocks, momentum: Array, v: Array, remainder: Array, offset: int = 0
) -> Entry:
    """`new` with other buffers, whose dtypes tell their format. `v` is shared as `blocks` say."""
    bits = 16 if remainder is None else master_bits_of(remainder.dtype)
    moments = str(moments_of((v if momentum is None else momentum).dtype))
    return replace(
        new,
        blocks=blocks,
        format=Format("bfloat16", moments, bits or 0, momentum is not None, bits in PACKED),
        offset=offset,
        variance_offset=offset,
        momentum=momentum,
        variance=None if blocks.shared else v,
        shared=v if blocks.shared else None,
        remainder=remainder,
    )


@dataclass(frozen=True)
class StateSpec:
    """What the state of one tensor must be like. With `passes=None`, it keeps its own."""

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
            key: self.adapter.sharded_like(self.tensor, each, shapes.get(key))
            for key, each in zeros.items()
        }
        records = [self.new_record(each.info) for each in self.layout.fragments]
        return {**state, "records": records} if self.layout.flat else {**records[0], **state}

    def new_record(self, info: ParameterInfo) -> State:
        numbers = {"ordinal": info.ordinal, "blocks": info.blocks.fingerprint}
        return self._zeros(_record_types(info)) | numbers | _passes(self.passes)

    def fits(self, state: State) -> bool:
        """Whether the kernels can use a state as it is: every size, dtype and device is right."""
        types, records = self._buffer_types(), records_of(state)
        infos = [each.info for each in self.layout.fragments]
        return (
            state.keys() & PER_ELEMENT == types.keys()
            and self._has(state, types)
            and all(self.passes in (None, record.get("passes", 1)) for record in records)
            and [record.get("blocks") for record in records]
            == [i.blocks.fingerprint for i in infos]
            and all(map(self._has, records, map(_record_types, infos)))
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
                decays=each.info.decays,
                stream=stream_of(record, self.seed),
                offset=each.offset,
                variance_offset=offset,
                weight=local(self.tensor),
                remainder=remainder,
                momentum=momentum,
                variance=variance if each.info.blocks.rule == "element" else None,
                shared=record.get("shared_sq"),
                step=record["step"],
                history=record["correction"],
                label=each.info.label,
            )
            for each, record, offset in zip(fragments, records_of(state), offsets, strict=False)
        ]

    def convert_from(self, sources: Sequence[Source | None]) -> State:
        """A new state from a checked source, or None, for each fragment."""
        state, ops = self.new(), self.adapter.ops(self.adapter.local(self.tensor))
        gains = []
        for source, record in zip(sources, records_of(state), strict=True):
            state |= user_entries(source.values) if source else {}
            if source and has_moments(source.values):
                record.pop("passes", None)
                source.fill_record(record)
                gains.append(rescale_step_count(record, self.passes))
        for source, new in zip(sources, self.entries(state), strict=True):
            if source and has_moments(source.values):
                old, sums = source.entry(self.tensor, new), None
                if old.shared is None and new.shared is not None:
                    sums = variance_sums(ops, old, new)
                    self.adapter.all_reduce([(sums, self.layout.process_groups)])
                convert(ops, old, new, sums, gains.pop(0))
        return state

    def _buffer_types(self) -> Types:
        shape, form = self.layout.shape, self.form
        shape = tuple(self.adapter.local(self.tensor).shape) if shape is None else shape
        types = {"exp_avg": (shape, form.momentum.dtype)} if form.momentum else {}
        offsets = variance_offsets(self.layout)
        if offsets is None or offsets[-1]:
            types["exp_avg_sq"] = (offsets[-1],) if offsets else shape, form.variance.dtype
        if form.remainder:
            types["remainder"] = packed_shape(shape) if form.packed else shape, form.remainder.dtype
        return types

    def _zeros(self, types: Types) -> State:
        ops = self.adapter.ops(self.adapter.local(self.tensor))
        return {key: ops.zeros(*kind) for key, kind in types.items()}

    def _has(self, state: State, types: Types) -> bool:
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


def _record_types(info: ParameterInfo) -> Types:
    shared = {"shared_sq": ((info.blocks.shared,), "float32")} if info.blocks.shared else {}
    return {"step": ((), "int64"), "correction": ((3,), "float32"), **shared}
