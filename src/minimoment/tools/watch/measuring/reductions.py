"""The reductions that the meter takes of a tensor. None needs more memory than one chunk of it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from minimoment.core.roles import View
from minimoment.core.shards import FlatShard, Shard
from minimoment.kernels.table import split
from minimoment.torch.device_ops import TorchOps

#: The number of random projections that are taken of each gradient.
PROJECTIONS = 8
#: The random signs repeat after this many rows or columns. No layer's size divides this prime.
_SIGN_PERIOD = 16381
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def like(values: Tensor, target: Tensor) -> Tensor:
    """`values` on the device and in the dtype of `target`."""
    # Only on CUDA is a non-blocking copy safe when its source is a temporary.
    return values.to(target.device, target.dtype, non_blocking=target.is_cuda)


def _chunk_numel(x: Tensor) -> int:
    """How many elements are cast to float32 at once: a CPU cache's worth, or a GPU launch's."""
    return 1 << (18 if x.is_cpu else 24)


def _chunks(x: Tensor) -> Iterator[Tensor]:
    """A tensor's elements in row-major order, as flat pieces of about `_chunk_numel`."""
    if x.is_contiguous():
        yield from x.view(-1).split(_chunk_numel(x))
    else:
        rows = max(1, _chunk_numel(x) * len(x) // x.numel())
        yield from (part.reshape(-1) for part in x.split(rows))


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each tensor's 2-norm, as a float32 scalar."""
    if not tensors:
        return []
    dense = [x.coalesce().values() if x.is_sparse else x for x in tensors]
    if all(not x.is_cpu and x.dtype != torch.float64 for x in dense):
        return torch._foreach_norm(dense, 2, dtype=torch.float32)
    # On a CPU, torch's norm would cast the whole tensor, and lose digits in one long sum.
    return [_chunked_norm(x) for x in dense]


def _chunked_norm(x: Tensor) -> Tensor:
    squares = []
    for chunk in _chunks(x):
        chunk = chunk.float()
        squares.append(chunk.dot(chunk))
    total = squares[0] if len(squares) == 1 else torch.stack(squares).sum()
    return total.sqrt()


def project(x: Tensor, view: View, shard: Shard) -> Tensor:
    """This shard's part of aᵀ X b, for each of `PROJECTIONS` fixed pairs of random ±1 vectors.

    X is the whole tensor as the matrix `view`, and `x` holds the elements in `shard`. The result is
    linear in X. So it can be summed over shards, micro-batches and ranks, and then equals the
    projection of the summed gradient, however that is sharded.
    """
    total = x.new_zeros(PROJECTIONS, dtype=torch.float32)
    if isinstance(shard, FlatShard) and not x.is_contiguous():
        start = shard.start
        for chunk in _chunks(x):
            end = start + len(chunk)
            total += project(chunk.contiguous(), view, FlatShard(start, end))
            start = end
        return total

    flat = x.reshape(-1)
    row_signs, column_signs = _random_signs(x.device)
    with _autocast_off(x.device.type):
        for slab in shard.slabs(view):
            matrix = flat[slab.offset :][: slab.rows * slab.columns].view(slab.rows, slab.columns)
            tile_columns = min(slab.columns, _SIGN_PERIOD)
            tile_rows = min(_SIGN_PERIOD, _chunk_numel(x) // tile_columns)
            for tile in split(slab, tile_rows, tile_columns):
                values = matrix[tile.row - slab.row :, tile.column - slab.column :]
                values = values[: tile.rows, : tile.columns]
                first_row = tile.stack * view.rows + tile.row
                a = row_signs[first_row % _SIGN_PERIOD :][: tile.rows]
                b = column_signs[tile.column % _SIGN_PERIOD :][: tile.columns]
                total += (values.float() @ b * a).sum(0)
    return total


def _autocast_off(device_type: str) -> AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


@cache
def _random_signs(device: torch.device) -> Tensor:
    """[rows or columns, position, projection]. With two periods, a tile may begin anywhere."""
    bits = np.random.default_rng(0).integers(0, 2, (2, _SIGN_PERIOD, PROJECTIONS), dtype=np.int8)
    return TorchOps(device).upload(np.tile(2 * bits - 1, (1, 2, 1))).float()


def extremes(x: Tensor) -> Tensor:
    """The absolute values of the highest and the lowest element."""
    return torch.stack([x.amax(), x.amin()]).abs().float()


def checksum(x: Tensor) -> Tensor:
    """The sum of the elements' bits as integers, which does not depend on the order of adding."""
    integer = _INTEGER_OF_SIZE[x.element_size()]
    return torch.stack([chunk.view(integer).sum(dtype=torch.int32) for chunk in _chunks(x)]).sum()


def sample(x: Tensor, count: int) -> Tensor:
    """`count` elements, from the same positions for every tensor of this size."""
    return x.take(_random_indices(x.device, count, x.numel()))


@lru_cache(maxsize=256)
def _random_indices(device: torch.device, count: int, numel: int) -> Tensor:
    return _random_integers(device)[:count] % numel


@cache
def _random_integers(device: torch.device) -> Tensor:
    return TorchOps(device).upload(np.random.default_rng(0).integers(0, 2**62, _SIGN_PERIOD))


def fingerprint(x: Tensor) -> Tensor:
    """A hash of up to `_SIGN_PERIOD` elements, as two numbers of 20 bits that float32 can hold."""
    x = x.reshape(-1)[:: math.ceil(x.numel() / _SIGN_PERIOD)]
    integers = x.float().contiguous().view(torch.int32) if x.is_floating_point() else x
    total = (integers.long() * _random_integers(x.device)[: len(x)]).sum()
    return torch.stack([total >> 44, total >> 24]) & 0xFFFFF
