"""Convert between our 16-bit weight with its remainder and Paddle's float32 master weight.

Paddle's checkpoints hold master weights, so a save joins the two parts and a load splits them.
"""

import paddle
from paddle import Tensor

from minimoment.core.dtypes import dtype_name
from minimoment.kernels.chunks import chunks
from minimoment.kernels.table import Entry
from minimoment.paddle.device_ops import PaddleOps

#: Given in place of the random bits, this constant makes stochastic rounding round to nearest.
_ROUND_TO_NEAREST = 0x8000


def master_weight(entry: Entry, shape: tuple[int, ...] | None) -> Tensor | None:
    """Join a weight and its remainder, in host memory so that the device needs no extra.

    Returns None if there is no remainder, or if the weight has been cast since the last step.
    """
    if entry.remainder is None or dtype_name(entry.weight.dtype) != entry.format.weight:
        return None
    ops, host_ops = PaddleOps(entry.weight.place), PaddleOps(paddle.CPUPlace())
    master = host_ops.zeros(shape or (), "float32")
    for chunk in chunks(ops, entry):
        weight = chunk.read(entry.weight, 0)
        remainder = chunk.read(entry.remainder, 0, entry.format.packed)
        values = entry.format.decode_weight(ops, weight, remainder)
        host_ops.write(master, chunk.slab.offset, values.cpu())
    return master


def restore_weight(entry: Entry, master: Tensor, first: int) -> None:
    """Split a master weight into the entry's weight and remainder. This reverses `master_weight`.

    The entry's shard begins at element `first` of `master`.
    """
    ops = PaddleOps(entry.weight.place)
    for chunk in chunks(ops, entry):
        values = ops.fetch(chunk.read(master, first).clone())
        weight, remainder = entry.format.encode_weight(ops, values, _ROUND_TO_NEAREST)
        chunk.write(entry.weight, 0, weight)
        chunk.write(entry.remainder, 0, remainder, entry.format.packed)
