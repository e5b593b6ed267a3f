"""A weight and its remainder as the float32 master weight that Paddle's checkpoints have."""

import paddle
from paddle import Tensor

from minimoment.core.dtypes import dtype_name
from minimoment.kernels.chunks import chunks
from minimoment.kernels.table import Entry
from minimoment.paddle.device_ops import PaddleOps

#: In place of random bits, this rounds to the nearest.
_HALF_WAY = 0x8000


def master_weight(entry: Entry, shape: tuple[int, ...] | None) -> Tensor | None:
    """It is made on the host, so as to spare the device."""
    if entry.remainder is None or dtype_name(entry.weight.dtype) != entry.format.weight:
        return None
    ops, host = PaddleOps(entry.weight.place), PaddleOps(paddle.CPUPlace())
    master = host.zeros(shape or (), "float32")
    for chunk in chunks(ops, entry):
        words = chunk.read(entry.weight, 0), chunk.read(entry.remainder, 0, entry.format.packed)
        host.write(master, chunk.slab.offset, entry.format.decode_weight(ops, *words).cpu())
    return master


def restore_weight(entry: Entry, master: Tensor, first: int) -> None:
    """The exact reverse of `master_weight`. The shard begins at element `first` of `master`."""
    ops = PaddleOps(entry.weight.place)
    for chunk in chunks(ops, entry):
        values = ops.fetch(chunk.read(master, first).clone())
        weight, remainder = entry.format.encode_weight(ops, values, _HALF_WAY)
        chunk.write(entry.weight, 0, weight)
        chunk.write(entry.remainder, 0, remainder, entry.format.packed)
