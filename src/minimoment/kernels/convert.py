"""Converts a tensor's state to another format, or between a per-element v and a shared v.

`step/state.py` calls `convert` when it loads a checkpoint that was saved with other options. The
export of a checkpoint calls `decode_moments` and `decode_weights`.
"""

from minimoment.kernels import noise
from minimoment.kernels.chunks import (
    Chunk,
    LineRoots,
    block_sizes,
    chunks,
    line_roots,
    sum_over_blocks,
)
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.kernels.table import Entry


def v_sums(ops: DeviceOps, old: Entry, new: Entry) -> Array:
    """Sum this rank's part of `old`'s per-element v over each of `new`'s blocks."""
    _, sums = sum_over_blocks(ops, new, lambda chunk: _decode_v(chunk, old))
    return sums


def convert(ops: DeviceOps, old: Entry, new: Entry, sums: Array | None, gain: float = 1.0) -> None:
    """Fill `new`'s v, m and remainder from `old`'s. A buffer that `old` lacks is left as it is.

    Both entries must have the same slabs, and their step counts and histories must be set already.

    Args:
        sums: If a per-element v becomes shared, `v_sums` added up over all ranks. Else None.
        gain: v is multiplied by this, and m by its square root.
    """
    if new.shared_v is not None:
        shared_v: Array = old.shared_v if sums is None else sums / block_sizes(ops, new.blocks)
        ops.write(new.shared_v, 0, shared_v * gain)
    bias_correction = ops.read(new.history, 0, 1)
    # A negative step gives random bits that no training step uses.
    key = noise.step_key(new.stream, ops.cast(-new.step.reshape([1]), "int32"))
    old_roots = _shared_roots(ops, old, bias_correction)
    new_roots = _shared_roots(ops, new, bias_correction)
    same_values = sums is None and gain == 1
    for chunk in chunks(ops, new):
        if new.v is not None:
            words = chunk.read(old.v, old.v_offset)
            if not same_values or old.format.v_codec != new.format.v_codec:
                v = _decode_v(chunk, old) * gain
                words = new.format.v_codec.encode(ops, v, chunk.random_bits(key).v)
            chunk.write(new.v, new.v_offset, words)
        if old.format.m_codec and new.format.m_codec:
            words = chunk.read(old.m, old.offset)
            if not same_values or old.format.m_codec != new.format.m_codec:
                old_root = _root(chunk, old, old_roots, bias_correction)
                new_root = _root(chunk, new, new_roots, bias_correction)
                m = old.format.decode_momentum(ops, words, old_root, times=gain**0.5)
                m = new.format.momentum_for_codec(m, new_root)
                words = new.format.m_codec.encode(ops, m, chunk.random_bits(key).m)
            chunk.write(new.m, new.offset, words)
        _convert_remainder(chunk, old, new, key)


def _convert_remainder(chunk: Chunk, old: Entry, new: Entry, key: Array) -> None:
    old_codec, new_codec = old.format.remainder, new.format.remainder
    if old_codec is None or new_codec is None:
        return
    words = chunk.read(old.remainder, old.offset, old.format.packed)
    if old_codec != new_codec:
        remainder = old_codec.decode(words)
        if new_codec.bits < old_codec.bits:
            remainder = remainder + (chunk.random_bits(key).weight >> new_codec.bits)
        # Rounding up must not carry into the weight, which a conversion does not change.
        _, words = new_codec.encode(chunk.ops.minimum(remainder, 0x7FFF), random_bits=0)
    chunk.write(new.remainder, new.offset, words, new.format.packed)


def decode_moments(ops: DeviceOps, entry: Entry, m_out: Array, v_out: Array) -> None:
    """Fill two float32 buffers, from their start, with AdamW's m and v for each element."""
    bias_correction = ops.read(entry.history, 0, 1)
    roots = _shared_roots(ops, entry, bias_correction=1.0)
    for chunk in chunks(ops, entry):
        if roots:
            # Adding zeros broadcasts the roots to the chunk's shape.
            sqrt_v = chunk.root(roots) + ops.zeros(chunk.slab.rows, "float32").reshape([-1, 1])
            sqrt_v = sqrt_v + ops.zeros(chunk.slab.columns, "float32")
            v = sqrt_v * sqrt_v
        else:
            v = _decode_v(chunk, entry)
            sqrt_v = ops.sqrt(v)
        stored_m = chunk.read(entry.m, entry.offset)
        if stored_m is None:
            m = v * 0.0
        else:
            m = entry.format.decode_momentum(ops, stored_m, sqrt_v * bias_correction, times=1.0)
        chunk.write(m_out, 0, m)
        chunk.write(v_out, 0, v)


def decode_weights(ops: DeviceOps, entry: Entry, master: Array) -> None:
    """Fill a float32 buffer, from its start, with each weight plus its remainder."""
    for chunk in chunks(ops, entry):
        weight = chunk.read(entry.weight, entry.offset)
        remainder = chunk.read(entry.remainder, entry.offset, entry.format.packed)
        chunk.write(master, 0, entry.format.decode_weight(ops, weight, remainder))


def _decode_v(chunk: Chunk, entry: Entry) -> Array:
    return chunk.decode(entry.v, entry.v_offset, entry.format.v_codec)


def _shared_roots(ops: DeviceOps, entry: Entry, bias_correction: Array) -> LineRoots | None:
    if entry.shared_v is None:
        return None
    return line_roots(ops, entry.blocks, entry.shared_v, bias_correction)


def _root(chunk: Chunk, entry: Entry, roots: LineRoots | None, bias_correction: Array) -> Array:
    """sqrt(v_hat) for each element of a chunk, whether v is shared (with these `roots`) or not."""
    if roots:
        return chunk.root(roots)
    return chunk.ops.sqrt(_decode_v(chunk, entry)) * bias_correction
