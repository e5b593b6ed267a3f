"""Move a tensor's state to another format, or between a per-element v and a shared one."""

from minimoment.kernels import noise
from minimoment.kernels.chunks import Chunk, add_up, chunks, line_roots, means
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.table import Entry


def variance_sums(ops: DeviceOps, old: Entry, new: Entry) -> Array:
    """The sums of `old`'s per-element v over `new`'s blocks, as far as this rank holds them."""
    return add_up(ops, new, lambda chunk: _variance(chunk, old))[1]


def convert(ops: DeviceOps, old: Entry, new: Entry, sums: Array | None, gain: float = 1.0) -> None:
    """Fill `new`'s per-element buffers and shared v from `old`, a bounded chunk at a time.

    Both hold the same slabs and have their step count and correction already. `sums` is the result
    of `variance_sums` over all ranks if v becomes shared, and else None. v is multiplied by `gain`,
    and the momentum by its root. A buffer that `old` lacks is left as it is.
    """
    if new.shared is not None:
        shared: Array = old.shared if sums is None else means(ops, new.blocks, sums)
        ops.write(new.shared, 0, shared * gain)
    correction = ops.read(new.history, 0, 1)
    # A negative step gives bits that no training step uses.
    key = noise.step_key(new.stream, ops.cast(-new.step.reshape([1]), "int32"))
    old_lines, new_lines = (
        None if entry.shared is None else line_roots(ops, entry.blocks, entry.shared, correction)
        for entry in (old, new)
    )
    same_values = sums is None and gain == 1
    for chunk in chunks(ops, new):
        if new.variance is not None:
            words = chunk.read(old.variance, old.variance_offset)
            if not same_values or old.format.variance != new.format.variance:
                v, draw = _variance(chunk, old) * gain, chunk.draws(key).variance
                words = new.format.variance.encode(ops, v, draw)
            chunk.write(new.variance, new.variance_offset, words)
        if old.format.momentum and (codec := new.format.momentum):
            words = chunk.read(old.momentum, old.offset)
            if not same_values or old.format.momentum != codec:
                old_root, new_root = (
                    chunk.factor(lines) if lines else ops.sqrt(_variance(chunk, e)) * correction
                    for lines, e in ((old_lines, old), (new_lines, new))
                )
                m = old.format.decode_momentum(ops, words, old_root, gain**0.5)
                draw = chunk.draws(key).momentum
                words = codec.encode(ops, new.format.in_units(m, new_root), draw)
            chunk.write(new.momentum, new.offset, words)
        if (before := old.format.remainder) and (after := new.format.remainder):
            words = chunk.read(old.remainder, old.offset, old.format.packed)
            if before != after:
                draw = chunk.draws(key).weight >> after.bits if after.bits < before.bits else 0
                # Rounding up may not carry into the weight, which is not ours to change here.
                _, words = after.encode(ops.minimum(before.decode(words) + draw, 0x7FFF), 0)
            chunk.write(new.remainder, new.offset, words, new.format.packed)


def decode_moments(ops: DeviceOps, entry: Entry, momentum: Array, variance: Array) -> None:
    """Fill two float32 buffers, from their start, with AdamW's m and v for each element."""
    correction = ops.read(entry.history, 0, 1)
    lines = None if entry.shared is None else line_roots(ops, entry.blocks, entry.shared, 1.0)
    for chunk in chunks(ops, entry):
        words = chunk.read(entry.momentum, entry.offset)
        if lines:
            root = chunk.factor(lines) + ops.zeros(chunk.slab.rows, "float32").reshape([-1, 1])
            root = root + ops.zeros(chunk.slab.columns, "float32")
            v = root * root
        else:
            v = _variance(chunk, entry)
            root = ops.sqrt(v)
        m = v * 0.0
        if words is not None:
            m = entry.format.decode_momentum(ops, words, root * correction, 1.0)
        chunk.write(momentum, 0, m)
        chunk.write(variance, 0, v)


def decode_weights(ops: DeviceOps, entry: Entry, master: Array) -> None:
    """Fill a float32 buffer, from its start, with each weight plus its remainder."""
    for chunk in chunks(ops, entry):
        weight = chunk.read(entry.weight, entry.offset)
        remainder = chunk.read(entry.remainder, entry.offset, entry.format.packed)
        chunk.write(master, 0, entry.format.decode_weight(ops, weight, remainder))


def _variance(chunk: Chunk, entry: Entry) -> Array:
    return chunk.values(entry.variance, entry.variance_offset, entry.format.variance)
