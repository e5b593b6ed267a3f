"""What the optimizer classes of both frameworks have in common."""

import sys
from typing import Any, ClassVar

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.step.backward import BackwardSteps
from minimoment.step.kernel_cache import KernelCache
from minimoment.step.options import check_clipping
from minimoment.step.skips import SkipCounter


class CommonOptimizer:
    """A subclass names its row of `OPTIMIZERS` in `_algorithm`.

    Attributes:
        max_grad_ratio: As given, or the class's default. It may be changed between steps.
    """

    _algorithm: ClassVar[str]
    _kernels: KernelCache
    _skips: SkipCounter
    _backward_steps: BackwardSteps | None
    max_grad_ratio: float | None

    @classmethod
    def _for_algorithm(cls, algorithm: str, module: str) -> Any:
        """The class for this row of `OPTIMIZERS` in a framework's module.

        If the module does not define it, as for an algorithm that a user has added, it is created.
        """
        name, namespace = OPTIMIZERS[algorithm].class_name, vars(sys.modules[module])
        if name not in namespace:
            namespace[name] = type(name, (cls,), {"_algorithm": algorithm, "__module__": module})
        return namespace[name]

    def _set_max_grad_ratio(self, max_grad_ratio: Any) -> None:
        default = OPTIMIZERS[self._algorithm].max_grad_ratio
        self.max_grad_ratio = default if max_grad_ratio == "auto" else max_grad_ratio
        check_clipping(self._algorithm, None, self.max_grad_ratio)

    @property
    def _passes(self) -> int:
        """Into how many small steps `step_in_backward(accumulate=)` divides a step."""
        return self._backward_steps._accumulate if self._backward_steps else 1

    @property
    def backends(self) -> tuple[str, ...]:
        """The back ends that have stepped so far, such as `("numba",)`."""
        return self._kernels.backends_used

    @property
    def skipped_steps(self) -> int:
        """The steps that left out a gradient, or all of them, because it was not finite."""
        return self._skips.total()
