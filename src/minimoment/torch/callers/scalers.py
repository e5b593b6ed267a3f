"""Loss scalers, and Lightning, which asks their question for another purpose."""

import sys
from typing import Any

_LIGHTNING = ("lightning.", "lightning_fabric.", "pytorch_lightning.")


class ScalerAware:
    _registry: Any

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then hands over its scale and verdict as tensors, and the host never waits.

        FSDP1's scaler agrees on a verdict between the ranks only if it is told no. Lightning
        refuses to clip unless it is told no, and then unscales first; it reads this same attribute
        of the bare optimizer, so only the caller tells the two apart.
        """
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return not (self._registry.flattened or caller.startswith(_LIGHTNING))
