"""What the rule gradient-spike remembers: the recent norms, and how far a sound batch may stray."""

from collections import deque
from statistics import median

import numpy as np

from minimoment.tools.watch.readings import Array, Reading

#: A norm is a spike if it is more than this many times the largest of the tensor's recent norms.
SPIKE_RATIO = 10
#: A rare batch of sound data gives spikes of up to these ratios, in a calm run and in a noisy one.
_CALM_LIMIT, _NOISY_LIMIT = 30.0, 100.0


class NormHistory:
    """Each tensor's last few gradient norms. Zeros are left out: an expert may be idle for long."""

    LENGTH = 20

    def __init__(self, row_count: int) -> None:
        self._norms = np.zeros((row_count, self.LENGTH))
        self._counts = np.zeros(row_count, int)

    def add(self, norms: Array) -> Array:
        """Store the norms. Returns each over its history's largest, or 0 if that is too short."""
        # A gradient that is 0 but for rounding, as a key's bias has, may be of any tiny size.
        largest = np.maximum(self._norms.max(1), 1e-7 * self._norms.max())
        # Five earlier norms are enough to show a spike, and three to show a huge one.
        is_huge = norms > SPIKE_RATIO**2 * largest
        has_history = (self._counts >= 5) | ((self._counts >= 3) & is_huge)
        ratios = np.where(has_history, norms / largest, 0)
        # A spike is capped, so that it does not hide the next. A lasting rise still gets through.
        capped = np.where(ratios > SPIKE_RATIO, 2 * largest, norms)
        rows = np.flatnonzero(norms)
        self._norms[rows, self._counts[rows] % self.LENGTH] = capped[rows]
        self._counts[rows] += 1
        return ratios


class RareBatches:
    """Tells the spikes that an unusual batch of sound data gives. They are only notes."""

    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=NormHistory.LENGTH)
        self._labels: deque[int] = deque(maxlen=NormHistory.LENGTH)
        self._highest_loss, self._limit = 0.0, _CALM_LIMIT

    def explain(self, reading: Reading, ratios: Array) -> bool:
        """Take a step, with its `NormHistory` ratios. Returns whether its batch explains them."""
        # A tensor with a tiny gradient, as a query has at first, varies most and matters least.
        squares = reading.backward_grad_norms**2
        is_tiny = squares[ratios > SPIKE_RATIO].sum() < 0.1 * squares.sum()
        limit = _NOISY_LIMIT if is_tiny else self._limit
        # Once a loss is near 0, one wrong answer raises it and the gradient by a large ratio.
        loss, recent = reading.loss or 0.0, max(self._losses, default=0)
        if 0 < recent < loss < 5 * self._highest_loss:
            limit *= loss / recent
        if reading.labels:  # A mean over fewer labels is larger.
            self._labels.append(reading.labels)
            limit *= max(1, median(self._labels) / reading.labels) ** 0.5
        self._losses.append(loss)
        self._highest_loss = max(self._highest_loss, loss)

        is_explained = bool(ratios.max() <= limit)
        if is_explained:  # A run whose gradients vary much has larger rare ones too.
            self._limit = max(self._limit, min(SPIKE_RATIO * ratios.max(), _NOISY_LIMIT))
        return is_explained
