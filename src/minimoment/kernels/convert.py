"""Move a tensor's state to another format, or between a per-element v and a shared one."""

from minimoment.kernels import noise
from minimoment.kernels.arrays import Array, Arrays
from minimoment.kernels.chunks import Chunk, add_up, chunks, line_roots, means
from minimoment.kernels.table import Entry


def variance_sums(arrays: Arrays, old: Entry, new: Entry) -> Array:
    """The sums of `old`'s per-element v over `new`'s blocks, as far as this rank holds them."""
    return add_up(arrays, new, lambda chunk: _variance(chunk, old))[1]


def convert(arrays: Arrays, old: Entry, new: Entry, sums: Array | None) -> None:
    """Fill `new`'s per-element buffers and shared v from `old`, a bounded chunk at a time.

    Both hold the same slabs and have their step count and correction already. `sums` is the result
    of `variance_sums` over all ranks if v becomes shared, and else None.
    """
    if new.shared is not None:
        arrays.write(new.shared, 0, old.shared if sums is None else means(arrays, new.blocks, sums))
    correction = new.correction.reshape([1])
    # A negative step gives bits that no training step uses.
    key = noise.step_key(new.stream, arrays.cast(-new.step.reshape([1]), "int32"))
    old_lines, new_lines = (
        None if entry.shared is None else line_roots(arrays, entry.blocks, entry.shared, correction)
        for entry in (old, new)
    )
    same_moments = old.format.moments == new.format.moments and sums is None
    for chunk in chunks(arrays, new):
        if new.variance is not None:
            words = chunk.read(old.variance, old.variance_offset)
            if not same_moments:
                v, draw = _variance(chunk, old), chunk.draws(key).variance
                words = new.format.variance.encode(arrays, v, draw)
            chunk.write(new.variance, new.variance_offset, words)
        words = chunk.read(old.momentum, old.offset)
        if not same_moments:
            old_root, new_root = (
                chunk.factor(lines) if lines else arrays.sqrt(_variance(chunk, entry)) * correction
                for lines, entry in ((old_lines, old), (new_lines, new))
            )
            m = old.format.decode_momentum(arrays, words, old_root, 1.0)
            draw = chunk.draws(key).momentum
            words = new.format.momentum.encode(arrays, new.format.in_units(m, new_root), draw)
        chunk.write(new.momentum, new.offset, words)
        if old.remainder is not None and new.remainder is not None:
            chunk.write(new.remainder, new.offset, _remainder(chunk, old, new, key))


def _remainder(chunk: Chunk, old: Entry, new: Entry, key: Array) -> Array:
    before, after, words = (
        old.format.remainder,
        new.format.remainder,
        chunk.read(old.remainder, old.offset),
    )
    assert before
    assert after
    if before == after:
        return words
    # Rounding up may not carry into the weight, which is not ours to change here.
    fixed = before.decode(words) + (
        chunk.draws(key).weight >> after.bits if after.bits < before.bits else 0
    )
    return after.encode(chunk.arrays.minimum(fixed, 0x7FFF), 0)[1]


def decode_moments(arrays: Arrays, entry: Entry, momentum: Array, variance: Array) -> None:
    """Fill two float32 buffers, from their start, with AdamW's m and v for each element."""
    correction = entry.correction.reshape([1])
    lines = None if entry.shared is None else line_roots(arrays, entry.blocks, entry.shared, 1.0)
    for chunk in chunks(arrays, entry):
        words = chunk.read(entry.momentum, entry.offset)
        if lines:
            root = chunk.factor(lines) + arrays.zeros(chunk.slab.rows, "float32").reshape([-1, 1])
            root = root + arrays.zeros(chunk.slab.columns, "float32")
            v = root * root
        else:
            v = _variance(chunk, entry)
            root = arrays.sqrt(v)
        m = entry.format.decode_momentum(arrays, words, root * correction, 1.0)
        chunk.write(momentum, 0, m)
        chunk.write(variance, 0, v)


def decode_weights(arrays: Arrays, entry: Entry, master: Array) -> None:
    """Fill a float32 buffer, from its start, with each weight plus its remainder."""
    for chunk in chunks(arrays, entry):
        words = (chunk.read(buffer, entry.offset) for buffer in (entry.weight, entry.remainder))
        chunk.write(master, 0, entry.format.decode_weight(arrays, *words))


def _variance(chunk: Chunk, entry: Entry) -> Array:
    return chunk.values(entry.variance, entry.variance_offset, entry.format.variance)
