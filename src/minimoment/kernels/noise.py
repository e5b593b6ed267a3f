"""The random bits for stochastic rounding.

They are a hash of the seed, the parameter's ordinal, the step, the element's index and the buffer.
They depend on nothing else, so every rank, thread and back end gets the same bits:

    key = step_key(stream(seed, ordinal), step)
    bits = random_bits(counter(key, index))

The key is a strong hash that changes with every step, so each element's bits are uniform and
independent over time. One round of mixing is then enough to decorrelate neighbouring elements.
"""

import zlib
from typing import NamedTuple

from minimoment.kernels.device_ops import Array

# Odd multipliers, written as the int32 values that they wrap to.
STRIDE = 0x9E3779B1 - (1 << 32)
MIX_A = 0x7FEB352D
MIX_B = 0x846CA68B - (1 << 32)


class RandomBits(NamedTuple):
    """16 uniform random bits, as an int32, for each buffer that is rounded."""

    m: Array
    weight: Array
    v: Array


def wrap(number: int) -> int:
    """The int32 that a Python integer wraps around to."""
    return (number + (1 << 31)) % (1 << 32) - (1 << 31)


def stream(seed: int, ordinal: int) -> int:
    """The int32 that identifies one parameter's sequence of random bits."""
    return wrap(zlib.crc32(f"{seed} {ordinal}".encode()))


def step_key(stream: Array, step: Array) -> Array:
    """The key of one parameter at one step."""
    x = _mix(stream + step * MIX_B)
    x = (x ^ _logical_shift(x, 15)) * MIX_B
    return x ^ _logical_shift(x, 16)


def counter(key: Array, index: Array) -> Array:
    """The hash's input for the element at row-major `index` (modulo 2**32) of the whole tensor.

    It is linear in the index, so `counter(counter(key, i), n)` is the counter of element i + n.
    """
    return index * STRIDE + key


def random_bits(counter: Array) -> RandomBits:
    word = _mix(counter)
    return RandomBits(
        m=_logical_shift(word, 16), weight=word & 0xFFFF, v=_logical_shift(word * MIX_B, 16)
    )


def _mix(x: Array) -> Array:
    return (x ^ _logical_shift(x, 16)) * MIX_A


def _logical_shift(x: Array, places: int) -> Array:
    """A right shift that fills with zeros. `>>` on an int32 copies the sign bit."""
    return (x >> places) & ((1 << (32 - places)) - 1)
