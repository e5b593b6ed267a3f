"""Where a step's gradients lie, for the back ends that read them through raw addresses."""

from array import array
from collections.abc import Sequence

import numpy as np

from minimoment.kernels.arrays import Array, Arrays, pack_strides


def locate(gradients: Sequence[Array | None], arrays: Arrays, missing: int) -> np.ndarray:
    """Two int64 words for each gradient, and then the packed strides of those that have any.

    The first word is its address, or `missing`. The second is the distance of its strides from
    the beginning of the whole, in bytes, or 0 if it is contiguous.
    """
    words = np.frombuffer(array("q", (missing, 0)) * len(gradients), np.int64)
    if (survey := arrays.survey(gradients, words)) and survey.contiguous:
        return words
    numbers, packed = [missing, 0] * len(gradients), list[int]()
    for index, each in enumerate(gradients):
        if each is not None:
            numbers[2 * index] = arrays.address(each)
            if strides := arrays.strides(each):
                numbers[2 * index + 1] = 8 * (len(numbers) + len(packed))
                packed += pack_strides(strides)
    return np.array(numbers + packed, np.int64)
