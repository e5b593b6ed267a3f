"""A 4-bit remainder in its two forms: two to a byte (uint8), or each atop its own (int8)."""

from typing import Any

import torch
from torch import Tensor

from minimoment.step.state import packed_shape
from minimoment.torch.engines import dtensor


def is_packed(remainder: Any) -> bool:
    return remainder.dtype == torch.uint8 and len(remainder.shape) > 1


def unpacked(remainder: Any) -> Any:
    """Any remainder with a place for each element, so that any shard can be cut from it."""
    if not is_packed(remainder):
        return remainder
    pairs = dtensor.local(remainder).view(torch.int8)
    each = torch.stack([pairs << 4, pairs & -16], -1).flatten(-2)
    shape = (*remainder.shape[:-1], 2 * remainder.shape[-1])
    return dtensor.sharded_like(remainder, each, shape)


def as_in_one_process(remainder: Tensor) -> Tensor:
    """Pack a 4-bit remainder that is padded only because ranks share its rows, if no pair is cut.

    A distributed checkpoint reshards only between tensors of one shape.
    """
    shards = dtensor.column_shards(remainder)
    if remainder.dtype != torch.int8 or remainder.dim() < 2 or shards == 1:
        return remainder
    if remainder.shape[-1] % (2 * shards):
        return remainder
    each = dtensor.local(remainder).view(torch.uint8)
    pairs = each[..., ::2] >> 4 | each[..., 1::2] & 0xF0
    return dtensor.sharded_like(remainder, pairs, packed_shape(remainder.shape))
