"""Groups a model's tensors into the layers whose gradient norms are recorded and plotted."""

import math
import re
from collections.abc import Sequence

import numpy as np

from minimoment.tools.watch.readings import Array

#: A model with more layers has neighbours taken together, which keeps the records small.
_MAX_LAYERS = 48


class Layers:
    """A numbered block is one layer, and so is each module outside the blocks.

    Attributes:
        names: In the model's order. Layers that are taken together have the name of the first.
    """

    def __init__(self, parameters: Sequence[str]) -> None:
        numbers: dict[str, int] = {}
        of_rows = [numbers.setdefault(_layer_of(name), len(numbers)) for name in parameters]
        together = math.ceil(len(numbers) / _MAX_LAYERS) or 1
        self.names = list(numbers)[::together]
        self._layer_of_row = np.array(of_rows, int) // together

    def norms(self, tensor_norms: Array) -> Array:
        return np.sqrt(np.bincount(self._layer_of_row, tensor_norms**2))


def _layer_of(name: str) -> str:
    """A parameter's name up to its first number, as in "model.layers.3", or else its module."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.|$)", name)
    if numbered:
        return numbered[0]
    return name.rpartition(".")[0] or name
