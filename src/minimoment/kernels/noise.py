"""The random bits: a hash of seed, parameter, step, element and buffer, and of nothing else.

The key is a strong hash that changes with every step, so each element's draws are uniform and
independent over time. One round of mixing is then enough to decorrelate neighbours.
"""

import zlib
from typing import NamedTuple

from minimoment.kernels.device_ops import Array

# Odd multipliers, written as the int32 values that they wrap to.
STRIDE = 0x9E3779B1 - (1 << 32)
MIX_A = 0x7FEB352D
MIX_B = 0x846CA68B - (1 << 32)


class Draws(NamedTuple):
    """16 random bits for each buffer that rounds."""

    momentum: Array
    weight: Array
    variance: Array


def wrap(number: int) -> int:
    """A Python integer as the int32 that it wraps to."""
    return (number + (1 << 31)) % (1 << 32) - (1 << 31)


def stream(seed: int, ordinal: int) -> int:
    """The int32 that stands for a seed and a parameter."""
    return wrap(zlib.crc32(f"{seed} {ordinal}".encode()))


def step_key(stream: Array, step: Array) -> Array:
    """The key of one parameter at one step."""
    x = _mix(stream + step * MIX_B)
    x = (x ^ _shift(x, 15)) * MIX_B
    return x ^ _shift(x, 16)


def counter(key: Array, index: Array) -> Array:
    """What is hashed for the element at `index` (modulo 2**32) of the whole tensor."""
    return index * STRIDE + key


def draws(counter: Array) -> Draws:
    word = _mix(counter)
    return Draws(_shift(word, 16), word & 0xFFFF, _shift(word * MIX_B, 16))


def _mix(x: Array) -> Array:
    return (x ^ _shift(x, 16)) * MIX_A


def _shift(x: Array, places: int) -> Array:
    """A logical right shift."""
    return (x >> places) & ((1 << (32 - places)) - 1)
