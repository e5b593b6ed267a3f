"""Count the steps whose gradients were not finite, on the device, so that the host never waits."""

import logging
import warnings

from minimoment.core.errors import not_warmed_up
from minimoment.kernels.arrays import Array, Arrays

#: So many in a row get a warning. Off the CPU, the host looks every `_PERIOD` steps.
_LONG_RUN, _PERIOD = 10, 5
_ADVICE = (
    "Look for a NaN or an inf in the loss, the data or the weights. optimizer.skipped_steps has "
    "the count."
)

_logger = logging.getLogger("minimoment")


class SkipCounter:
    """The steps in which a gradient, or all of them, was left out because it was not finite.

    Attributes:
        earlier: The count that a checkpoint brought, and whatever the host has counted itself.
        names: Each tensor's, by its `Entry.label`.
    """

    def __init__(self) -> None:
        self.earlier, self.names = 0, dict[int, str]()
        self._nonfinite: dict[Arrays, Array] = {}
        self._used: dict[Arrays, Array] = {}
        self._skips: list[Array] = []
        #: The total, the length of the present run, and the label of the first tensor.
        self._counts: Array = None
        self._steps = self._run = 0
        self._scaled = self._logged = False

    def __int__(self) -> int:
        if self._counts is None:
            return self.earlier
        total, *others = self._counts.tolist()
        self._tell(*others)
        return self.earlier + int(total)

    def restart(self, count: int) -> None:
        """Go on from a checkpoint's count."""
        self.earlier += count - int(self)

    def nonfinite(self, arrays: Arrays) -> Array:
        """`Step.nonfinite` for this device."""
        if arrays not in self._nonfinite:
            if arrays.is_capturing():
                raise not_warmed_up()
            self._nonfinite[arrays] = arrays.zeros(1, "float32")
        return self._used.setdefault(arrays, self._nonfinite[arrays])

    def note(self, skip: Array | None, *, scaled: bool) -> None:
        """Note a `Step.skip`. Under a loss scaler, overflows are expected and only counted."""
        self._scaled = scaled
        if skip is not None:
            self._skips.append(skip)

    def end_step(self) -> None:
        """Count the step if any of its kernels found a gradient that was not finite."""
        used, skips, self._used, self._skips = self._used, self._skips, {}, []
        if not used:
            return
        arrays, label = next(iter(used.items()))
        # On the CPU, reading a number is quicker than computing with it.
        at_hand = all(each.kind == "cpu" for each in used) and not arrays.is_capturing()
        if self._counts is None:
            self._counts = arrays.zeros(3, "float32")
        if at_hand and not self._run and not any(map(_is_set, (*used.values(), *skips))):
            return
        for other in [*used.values()][1:]:
            label = arrays.maximum(label, arrays.fetch(other))
        found = arrays.cast(sum(map(arrays.fetch, skips), label) != 0, "float32")
        counts = self._counts = arrays.fetch(self._counts)
        total, run, first = counts[:1] + found, counts[1:2], counts[2:]
        if not self._scaled:
            run, first = (run + 1.0) * found, arrays.where(first > 0.0, first, label)
        arrays.write(counts, 0, arrays.concat([total, run, first]))
        for each in used.values():
            each.zero_()
        self._steps += 1
        if at_hand or (self._steps % _PERIOD == 0 and not arrays.is_capturing()):
            self._tell(*arrays.peek(counts)[1:])

    def _tell(self, run: float, first: float) -> None:
        if first and not self._logged:
            self._logged = True
            _logger.warning(
                "minimoment: the gradient of %r was not finite, and perhaps others were not. No "
                "weight or moment took it in. %s",
                self.names[int(first)],
                _ADVICE,
            )
        before, self._run = self._run, int(run)
        if before < _LONG_RUN <= run:
            warnings.warn(
                f"minimoment has skipped the last {self._run} steps, in whole or in part, because "
                f"their gradients were not finite: the model is not learning. {_ADVICE}",
                stacklevel=2,
            )


def _is_set(flag: Array) -> bool:
    return flag.tolist() not in (0.0, [0.0])
