"""What training frameworks read from an optimizer, and what they must be told."""

import sys
import warnings
from typing import Any

from minimoment.core.errors import InputError
from minimoment.torch.engines.callers import frames


class TrainerAware:
    """Two attributes of `torch.optim.Optimizer` whose answer depends on who asks."""

    _registry: Any

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then hands over its scale and verdict as tensors, and the host never waits.

        Lightning refuses to clip for such an optimizer. Told no, it unscales the gradients first.
        FSDP1's scaler, likewise, agrees on a verdict between the ranks only if it is told no.
        """
        return not self._registry.flattened and (
            not sys._getframe(1)
            .f_globals.get("__name__", "")
            .startswith(("lightning.", "lightning_fabric.", "pytorch_lightning."))
        )

    @property
    def defaults(self) -> dict[str, Any]:
        # Reading this is the only sign that Accelerate is building another optimizer in our place.
        if sys._getframe(1).f_code.co_name == "map_pytorch_optim_to_deepspeed":
            raise InputError(
                "Accelerate would replace this optimizer by DeepSpeedCPUAdam. Set "
                '"zero_force_ds_cpu_optimizer": false in the DeepSpeed config, or call '
                "minimoment.register() first."
            )
        return vars(self)["defaults"]

    @defaults.setter
    def defaults(self, value: dict[str, Any]) -> None:
        vars(self)["defaults"] = value


def warn_of_idle_clipping() -> None:
    """Warn if a Trainer that clips is calling. It has told the optimizer nothing of itself."""
    for module, frame in frames():
        arguments = getattr(frame.f_locals.get("self"), "args", None)
        if module == "transformers.trainer" and getattr(arguments, "max_grad_norm", None):
            warnings.warn(
                "With step_in_backward(), the gradients are gone before the Trainer clips them: "
                "its max_grad_norm does nothing, and it logs a grad_norm of 0. Set max_grad_norm "
                "to 0, and give the optimizer max_grad_ratio=2 in its place.",
                stacklevel=2,
            )
            return
