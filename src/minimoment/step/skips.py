"""Counting skipped steps on the device, so that the host need not wait for any."""

import warnings

from minimoment.core.errors import not_warmed_up
from minimoment.kernels.arrays import Array, Arrays

#: So many skips in a row get a warning. The host looks at the count every `_PERIOD` steps.
_LONG_RUN, _PERIOD = 10, 5


class SkipCounter:
    """The steps that were skipped for a gradient that was not finite."""

    def __init__(self) -> None:
        self.earlier, self._steps, self._warned = 0, 0, False
        self._total: Array = None
        self._run: Array = None

    def __int__(self) -> int:
        return self.earlier + (0 if self._total is None else int(self._total.item()))

    def record(self, arrays: Arrays, skip: Array, *, expected: bool) -> None:
        """Note a step that was skipped unless `skip` is zero. A loss scaler's are `expected`."""
        if self._total is None:
            if arrays.is_capturing():
                raise not_warmed_up()
            self._total, self._run = arrays.zeros(1, "float32"), arrays.zeros(1, "float32")
        flag = arrays.cast(skip != 0, "float32")
        self._total = arrays.fetch(self._total)
        self._total[:] = self._total + flag
        if expected:
            return
        self._run = arrays.fetch(self._run)
        self._run[:] = (self._run + 1.0) * flag
        self._steps += 1
        if self._steps % _PERIOD == 0 and not arrays.is_capturing():
            run = int(arrays.peek(self._run))
            if run >= _LONG_RUN and not self._warned:
                warnings.warn(
                    f"minimoment has skipped the last {run} steps, because their gradient norm was "
                    "not finite: the model is not learning. Look for a NaN or an inf in the loss, "
                    "the data or the weights. optimizer.skipped_steps has the count.",
                    stacklevel=2,
                )
            self._warned = run >= _LONG_RUN
