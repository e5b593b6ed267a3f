"""Encodes all tensors' gradient norms at one step as a short string: "sizes" in the records.

Each norm is stored as its logarithm, in a fixed number of base-64 digits. A run's first steps get
four digits, because two runs are compared there. Later steps get two, and a model with very many
tensors stores them only at every few steps.
"""

import math
import re
import string

import numpy as np

from minimoment.tools.watch.readings import Array

_CHARACTER_OF_DIGIT = np.frombuffer(f"{string.digits}{string.ascii_letters}+-".encode(), np.uint8)
_DIGIT_OF_CHARACTER = np.zeros(256, int)
_DIGIT_OF_CHARACTER[_CHARACTER_OF_DIGIT] = range(64)
#: The range of log2(norm). The lowest code stands for 0, and the highest for NaN or inf.
_LOG2_MIN, _LOG2_SPAN = -40, 64
#: The characters that all steps with four digits may take together.
_FOUR_DIGIT_BUDGET = 3_000_000
#: The characters that a later step may take on average.
_LATER_STEP_BUDGET = 590


def digits_at(step: int, count: int) -> int:
    """The digits for each of `count` tensors at this step, or 0 if the step stores no norms.

    It depends on nothing else, so two runs of one model store their norms at the same steps.
    """
    if 4 * count * step <= _FOUR_DIGIT_BUDGET:
        return 4
    interval = math.ceil(2 * count / _LATER_STEP_BUDGET)
    return 2 if step % interval == 0 else 0


def precision(digits: int) -> float:
    """The relative difference between the norms of two neighbouring codes."""
    return 2 ** (_LOG2_SPAN / 64**digits) - 1


@np.errstate(all="ignore")
def encode(norms: Array, digits: int) -> str:
    non_finite_code = 64**digits - 1
    codes = np.rint((np.log2(norms) - _LOG2_MIN) * 64**digits / _LOG2_SPAN)
    lowest_code = norms > 0  # 1 for a tiny norm, since code 0 means exactly 0
    codes = np.clip(codes, lowest_code, non_finite_code - 1)
    codes = np.where(np.isfinite(norms), codes, non_finite_code).astype(int)
    return _CHARACTER_OF_DIGIT[codes[:, None] // _place_values(digits) % 64].tobytes().decode()


def is_valid(text: str, count: int) -> bool:
    """Whether `encode` could have produced the text for `count` tensors."""
    return len(text) in (2 * count, 4 * count) and bool(re.fullmatch("[0-9a-zA-Z+-]+", text))


def decode(text: str, count: int) -> Array:
    values = _DIGIT_OF_CHARACTER[np.frombuffer(text.encode(), np.uint8)]
    digits = len(values) // count
    codes = values.reshape(count, digits) @ _place_values(digits)
    norms = np.exp2(codes * (_LOG2_SPAN / 64**digits) + _LOG2_MIN)
    norms[codes == 0] = 0
    norms[codes == 64**digits - 1] = np.nan
    return norms


def _place_values(digits: int) -> Array:
    return 64 ** np.arange(digits)[::-1]
