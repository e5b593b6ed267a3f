"""Convert a 4-bit remainder between its two layouts, for saving and loading.

- Packed: uint8, with two remainders in each byte, so the last dimension is half the weight's.
- Unpacked: int8 in the weight's shape, with each remainder in the upper half of its byte.
"""

from typing import Any

import torch
from torch import Tensor

from minimoment.step.state import packed_shape
from minimoment.torch.engines import dtensor


def is_packed(remainder: Any) -> bool:
    return remainder.dtype == torch.uint8 and len(remainder.shape) > 1


def unpack_remainder(remainder: Any) -> Any:
    """Give a packed remainder the weight's shape, so that any shard can be cut from it.

    Any other remainder is returned unchanged.
    """
    if not is_packed(remainder):
        return remainder
    pairs = dtensor.local(remainder).view(torch.int8)
    unpacked = torch.stack([pairs << 4, pairs & ~0x0F], -1).flatten(-2)
    shape = (*remainder.shape[:-1], 2 * remainder.shape[-1])
    return dtensor.sharded_like(remainder, unpacked, shape)


def pack_column_shards(remainder: Tensor) -> Tensor:
    """Pack a 4-bit remainder that is unpacked only because its last dimension is sharded.

    A single process would hold it packed, and `torch.distributed.checkpoint` reshards only between
    tensors of the same shape. It stays unpacked if a pair would straddle two ranks. See
    `create_default_local_load_plan`:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/checkpoint/default_planner.py#L506
    """
    shard_count = dtensor.column_shards(remainder)
    if remainder.dtype != torch.int8 or remainder.dim() < 2 or shard_count == 1:
        return remainder
    if remainder.shape[-1] % (2 * shard_count):
        return remainder
    unpacked = dtensor.local(remainder).view(torch.uint8)
    pairs = (unpacked[..., ::2] >> 4) | (unpacked[..., 1::2] & 0xF0)
    return dtensor.sharded_like(remainder, pairs, packed_shape(remainder.shape))
