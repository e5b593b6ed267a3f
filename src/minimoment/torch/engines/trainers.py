"""What training frameworks read from an optimizer, and what they must be told."""

import sys
from typing import Any

from minimoment.core.errors import InputError


class TrainerAware:
    """Two attributes of `torch.optim.Optimizer` whose answer depends on who asks."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then hands over its scale and verdict as tensors, and the host never waits.

        Lightning refuses to clip for such an optimizer. Told no, it unscales the gradients first.
        """
        return (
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
