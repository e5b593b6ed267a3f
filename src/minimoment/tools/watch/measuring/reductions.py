"""The few numbers that are taken from a tensor. None needs more memory than one chunk."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import numpy as np
import torch
from torch import Tensor

from minimoment.core.roles import View
from minimoment.core.shards import FlatShard, Shard
from minimoment.kernels.table import split
from minimoment.torch.device_ops import TorchOps

#: The signed sums of each tensor.
PROBES = 8
#: The signs repeat after so many rows or columns. It is prime, so no layer's size divides it.
_PERIOD = 16381
_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _chunk(x: Tensor) -> int:
    """The elements that are widened at once: what a CPU caches, or what is worth a GPU's launch."""
    return 1 << (18 if x.is_cpu else 24)


def _pieces(x: Tensor) -> Iterator[Tensor]:
    """A tensor's elements in row-major order, as flat pieces of about one chunk."""
    if x.is_contiguous():
        yield from x.view(-1).split(_chunk(x))
    else:
        rows = max(1, _chunk(x) * len(x) // x.numel())
        yield from (part.reshape(-1) for part in x.split(rows))


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each one's norm, as a float32 scalar."""
    dense = [x.coalesce().values() if x.is_sparse else x for x in tensors]
    if all(not x.is_cpu and x.dtype != torch.float64 for x in dense):
        return torch._foreach_norm(dense, 2, dtype=torch.float32) if dense else []
    # On a CPU, torch's own would widen the whole tensor, and lose digits in one long sum.
    squares = ([each.dot(each) for each in map(Tensor.float, _pieces(x))] for x in dense)
    return [(sums[0] if len(sums) == 1 else torch.stack(sums).sum()).sqrt() for sums in squares]


def signed_sums(x: Tensor, view: View, shard: Shard) -> Tensor:
    """This shard's part of aᵀ X b, for each of a few fixed pairs of random ±1 vectors.

    That is linear in X, so the parts of any sharding add up to the same, as do those of any terms.
    """
    if isinstance(shard, FlatShard) and not x.is_contiguous():
        total, start = x.new_zeros(PROBES, dtype=torch.float32), shard.start
        for piece in map(Tensor.contiguous, _pieces(x)):
            total += signed_sums(piece, view, FlatShard(start, start := start + len(piece)))
        return total
    flat, (a, b) = x.reshape(-1), _signs(x.device)
    total = x.new_zeros(PROBES, dtype=torch.float32)
    with _full_precision(x.device.type):
        for slab in shard.slabs(view):
            matrix = flat[slab.offset :][: slab.rows * slab.columns].view(slab.rows, slab.columns)
            columns = min(slab.columns, _PERIOD)
            for tile in split(slab, min(_PERIOD, _chunk(x) // columns), columns):
                part = matrix[tile.row - slab.row :, tile.column - slab.column :]
                row = tile.stack * view.rows + tile.row
                left = a[row % _PERIOD :][: tile.rows]
                right = b[tile.column % _PERIOD :][: tile.columns]
                total += (part[: tile.rows, : tile.columns].float() @ right * left).sum(0)
    return total


def _full_precision(device: str) -> AbstractContextManager[object]:
    casts = torch.amp.is_autocast_available(device)
    return torch.autocast(device, enabled=False) if casts else nullcontext()


@cache
def _signs(device: torch.device) -> Tensor:
    """Two periods of each side's signs, so that a tile may begin anywhere in the first."""
    bits = np.random.default_rng(0).integers(0, 2, (2, _PERIOD, PROBES), dtype=np.int8)
    return TorchOps(device).upload(np.tile(2 * bits - 1, (1, 2, 1))).float()


def extremes(x: Tensor) -> Tensor:
    """The sizes of the highest and the lowest element."""
    return torch.stack([x.amax(), x.amin()]).abs().float()


def checksum(x: Tensor) -> Tensor:
    """The sum of the elements' bits, which is the same in any order of adding."""
    sums = [each.view(_SAME_SIZE[x.element_size()]).sum(dtype=torch.int32) for each in _pieces(x)]
    return torch.stack(sums).sum()


def sample(x: Tensor, count: int) -> Tensor:
    """The same few elements of any tensor of this size, in float32."""
    return x.take(_draws(x.device, count) % x.numel()).float()


@cache
def _draws(device: torch.device, count: int) -> Tensor:
    return TorchOps(device).upload(np.random.default_rng(0).integers(0, 2**62, count))
