"""Count the steps whose gradients were not finite, on the device, so that the host never waits."""

import logging
import warnings
from collections.abc import Sequence

from minimoment.core.errors import not_warmed_up_error
from minimoment.kernels.device_ops import Array, DeviceOps
from minimoment.step.parameters import ParameterInfo

#: The user is warned after this many skipped steps in a row.
_STREAK_TO_WARN = 10
#: On an accelerator, the host looks at the counters once in this many steps.
_CHECK_EVERY = 5
_ADVICE = (
    "Look for a NaN or an inf in the loss, the data or the weights. optimizer.skipped_steps has "
    "the count."
)

_logger = logging.getLogger("minimoment")


class SkipCounter:
    """Counts the steps that left out one gradient, or all of them, because it was not finite.

    Args:
        parameters: The optimizer's own list, which may grow.

    Attributes:
        host_count: The part of the total that is not on the device, such as a checkpoint's count.
    """

    def __init__(self, parameters: Sequence[ParameterInfo]) -> None:
        self.host_count, self._parameters = 0, parameters
        self._flags: dict[DeviceOps, Array] = {}
        # What the updates of the present step have been given: see `KernelArgs`.
        self._step_flags: dict[DeviceOps, Array] = {}
        self._step_skips: list[Array] = []
        #: On the device: the total, the present streak, and the first bad tensor's `Entry.label`.
        self._counters: Array = None
        self._steps = self._streak = 0
        self._has_scaler = self._logged = False

    def total(self) -> int:
        """This waits for the device."""
        if self._counters is None:
            return self.host_count
        total, streak, first_label = self._counters.tolist()
        self._tell_user(streak, first_label)
        return self.host_count + int(total)

    def set_total(self, count: int) -> None:
        self.host_count += count - self.total()

    def nonfinite_flag(self, ops: DeviceOps) -> Array:
        """The `KernelArgs.nonfinite` of this device, which `end_step` reads and clears."""
        if ops not in self._flags:
            if ops.is_capturing():
                raise not_warmed_up_error()
            self._flags[ops] = ops.zeros(1, "float32")
        return self._step_flags.setdefault(ops, self._flags[ops])

    def record(self, skip: Array | None, *, has_scaler: bool) -> None:
        """Record an update's `KernelArgs.skip`. A loss scaler's overflows get no warning."""
        self._has_scaler = has_scaler
        if skip is not None:
            self._step_skips.append(skip)

    def end_step(self) -> None:
        """Count the step if any of its updates met a gradient that was not finite."""
        flags, self._step_flags = self._step_flags, {}
        skips, self._step_skips = self._step_skips, []
        if not flags:
            return
        (ops, label), *other_devices = flags.items()
        if self._counters is None:
            self._counters = ops.zeros(3, "float32")
        # On the CPU, reading the flags is quicker than the tensor arithmetic below.
        on_cpu = all(each.kind == "cpu" for each in flags) and not ops.is_capturing()
        if on_cpu and not self._streak and not any(map(_is_set, (*flags.values(), *skips))):
            return
        for _, other_label in other_devices:
            label = ops.maximum(label, ops.fetch(other_label))
        skipped = ops.cast(sum(map(ops.fetch, skips), label) != 0, "float32")
        counters = self._counters = ops.fetch(self._counters)
        total, streak, first_label = counters[:1] + skipped, counters[1:2], counters[2:]
        if not self._has_scaler:
            streak = (streak + 1.0) * skipped
            first_label = ops.where(first_label > 0.0, first_label, label)
        ops.write(counters, 0, ops.concat([total, streak, first_label]))
        for flag in flags.values():
            flag.zero_()
        self._steps += 1
        if on_cpu or (self._steps % _CHECK_EVERY == 0 and not ops.is_capturing()):
            self._tell_user(*ops.peek(counters)[1:])

    def _tell_user(self, streak: float, first_label: float) -> None:
        if first_label and not self._logged:
            self._logged = True
            _logger.warning(
                "minimoment: the gradient of %r was not finite, and perhaps others were not. No "
                "weight or moment took it in. %s",
                next(info.name for info in self._parameters if info.label == first_label),
                _ADVICE,
            )
        previous, self._streak = self._streak, int(streak)
        if previous < _STREAK_TO_WARN <= streak:
            warnings.warn(
                f"minimoment has skipped the last {self._streak} steps, in whole or in part, "
                f"because their gradients were not finite: the model is not learning. {_ADVICE}",
                stacklevel=2,
            )


def _is_set(flag: Array) -> bool:
    return flag.tolist() not in (0.0, [0.0])
