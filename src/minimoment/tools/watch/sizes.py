"""Every tensor's gradient norm at one step, as a short text.

Each is a logarithm in a few base-64 digits. A run's first steps, where two runs are compared, get
four. Later ones get two, and a model of very many tensors has them only at every few steps.
"""

import re
import string

import numpy as np

from minimoment.tools.watch.readings import Array

_DIGITS = np.frombuffer(f"{string.digits}{string.ascii_letters}+-".encode(), np.uint8)
_VALUES = np.zeros(256, int)
_VALUES[_DIGITS] = range(64)
#: The range of log2. The lowest code stands for 0, and the highest for NaN or inf.
_LOWEST, _SPAN = -40, 64
#: The characters of all the fine steps, and those that a later step may take on average.
_FINE_TOTAL, _LATER_EACH = 3_000_000, 700


def digits_at(step: int, count: int) -> int:
    """The digits for each of `count` tensors at this step, or 0. It is the same for any run."""
    if 4 * count * step <= _FINE_TOTAL:
        return 4
    return 0 if step % -(-2 * count // _LATER_EACH) else 2


def precision(digits: int) -> float:
    """The ratio of neighbouring codes, less 1."""
    return 2 ** (_SPAN / 64**digits) - 1


@np.errstate(all="ignore")
def encode(sizes: Array, digits: int) -> str:
    top = 64**digits - 1
    codes = np.clip(np.rint((np.log2(sizes) - _LOWEST) * (top + 1) / _SPAN), sizes > 0, top - 1)
    codes = np.where(np.isfinite(sizes), codes, top).astype(int)
    return _DIGITS[codes[:, None] // 64 ** np.arange(digits)[::-1] % 64].tobytes().decode()


def fits(text: str, count: int) -> bool:
    """Whether `encode` could have made it for so many tensors."""
    return len(text) in (2 * count, 4 * count) and bool(re.fullmatch("[0-9a-zA-Z+-]+", text))


def decode(text: str, count: int) -> Array:
    values = _VALUES[np.frombuffer(text.encode(), np.uint8)]
    digits = len(values) // count
    codes = values.reshape(count, digits) @ 64 ** np.arange(digits)[::-1]
    sizes = np.exp2(codes * (_SPAN / 64**digits) + _LOWEST)
    return np.where(codes == 64**digits - 1, np.nan, sizes * (codes > 0))
