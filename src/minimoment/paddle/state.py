"""The state of one parameter, and its entry in the work table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import paddle
from paddle import Tensor

from minimoment.core.blocks import Blocks
from minimoment.core.errors import InputError
from minimoment.core.formats import Format
from minimoment.core.shards import FlatShard
from minimoment.core.tracked import Tracked
from minimoment.kernels import codecs
from minimoment.kernels.chunks import DEVICE_CHUNK
from minimoment.kernels.table import Entry
from minimoment.paddle.arrays import PaddleArrays, dtype_name
from minimoment.paddle.engines import Holding

_BUFFERS = ("momentum", "variance", "step", "correction", "remainder")
#: In place of random bits, this rounds to the nearest.
_HALF_WAY = 0x8000


@dataclass
class State:
    """The per-element tensors have the parameter's shape, or are flat if the shard is a part.

    Attributes:
        variance: The v of each element held, or the whole shared v.
        weight: The memory that the last step updated. None in a state that was only loaded.
    """

    blocks: Blocks
    shard: FlatShard
    form: Format
    stream: int
    momentum: Tensor
    variance: Tensor
    step: Tensor
    correction: Tensor
    remainder: Tensor | None = None
    weight: Tensor | None = None

    def addresses(self) -> list[int]:
        """A work table is valid for as long as these stay the same."""
        buffers = (self.momentum, self.variance, self.step, self.correction, self.remainder)
        return [buffer.data_ptr() for buffer in buffers if buffer is not None]

    def entry(self, gradient_dtype: str = "float32", group: int = 0, source: int = 0) -> Entry:
        own = self.blocks.rule == "element"
        return Entry(
            blocks=self.blocks,
            slabs=self.shard.slabs(self.blocks.view),
            format=self.form,
            gradient_dtype=gradient_dtype,
            group=group,
            source=source,
            decays=True,
            stream=self.stream,
            offset=0,
            variance_offset=0,
            weight=self.weight,
            remainder=self.remainder,
            momentum=self.momentum,
            variance=self.variance if own else None,
            shared=None if own else self.variance,
            step=self.step,
            correction=self.correction,
        )


def local_shape(tracked: Tracked, shard: FlatShard) -> list[int]:
    return list(tracked.role.shape) if shard.numel == tracked.role.numel else [shard.numel]


def new_state(
    arrays: PaddleArrays, tracked: Tracked, shard: FlatShard, moments: str, stream: int
) -> State:
    """The moments before the first step."""
    blocks, form, shape = tracked.blocks, Format(moments=moments), local_shape(tracked, shard)
    momentum = paddle.zeros(shape, form.momentum, device=arrays.place)
    if blocks.rule == "element":
        variance = paddle.zeros(shape, form.variance, device=arrays.place)
    else:
        variance = arrays.zeros(blocks.shared, "float32")
    counters = arrays.zeros(1, "int64"), arrays.zeros(1, "float32")
    return State(blocks, shard, form, stream, momentum, variance, *counters)


def check_shard(tracked: Tracked, have: FlatShard, want: FlatShard) -> None:
    if want.numel and not (have.start <= want.start and want.stop <= have.stop):
        raise InputError(
            f"The state of {tracked.name} is for its elements {have.start}:{have.stop}, and this "
            f"rank holds {want.start}:{want.stop}. Resume with the sharding that saved it."
        )


def fit(state: State, tracked: Tracked, holding: Holding, form: Format) -> State:
    """The state for a weight that may have been sharded, moved or cast since its last step."""
    arrays, shard = PaddleArrays(holding.weight.place), holding.shard
    kept = state.remainder if state.form == form else None
    state = replace(state, form=form, weight=holding.weight, remainder=kept)
    for name in _BUFFERS:
        if (buffer := getattr(state, name)) is not None:
            is_local = name in ("momentum", "remainder")
            is_local |= name == "variance" and state.blocks.rule == "element"
            if is_local and shard != state.shard:
                buffer = _cut(buffer, state.shard, shard)
            setattr(state, name, arrays.fetch(buffer))
    state.shard = shard
    if form.remainder and state.remainder is None:
        shape = local_shape(tracked, shard)
        state.remainder = paddle.zeros(shape, form.remainder, device=arrays.place)
    return state


def master_weight(state: State) -> Tensor | None:
    """A weight and its remainder as one float32 tensor, on the host so as to spare the device."""
    weight, remainder = state.weight, state.remainder
    if weight is None or remainder is None or dtype_name(weight) != state.form.weight:
        return None
    arrays, host = PaddleArrays(weight.place), PaddleArrays(paddle.CPUPlace())
    master = paddle.zeros(remainder.shape, "float32", device=host.place)
    for start, count in _stretches(state.shard):
        words = arrays.read(weight, start, count), arrays.read(remainder, start, count)
        host.write(master, start, codecs.decode_weight(arrays, state.form, *words).cpu())
    return master


def restore_weight(state: State, master: Tensor, first: int) -> None:
    """The exact reverse of `master_weight`. The shard begins at element `first` of `master`."""
    arrays = PaddleArrays(state.momentum.place)
    for start, count in _stretches(state.shard):
        values = arrays.fetch(arrays.read(master, first + start, count).clone())
        words = codecs.encode_weight(arrays, state.form, values, _HALF_WAY)
        for buffer, each in zip((state.weight, state.remainder), words, strict=True):
            arrays.write(buffer, start, each)


def _cut(buffer: Tensor, have: FlatShard, want: FlatShard) -> Tensor:
    if not want.numel:
        return paddle.zeros([0], buffer.dtype, device=buffer.place)
    return buffer.reshape([-1])[want.start - have.start : want.stop - have.start].clone()


def _stretches(shard: FlatShard) -> Iterator[tuple[int, int]]:
    for start in range(0, shard.numel, DEVICE_CHUNK):
        yield start, min(DEVICE_CHUNK, shard.numel - start)
