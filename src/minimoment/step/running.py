"""What surrounds the kernels in every step."""

import math
from typing import Any

from minimoment.core.options import check_rates
from minimoment.kernels.coefficients import Hyperparameters


def hyperparameters(
    lr: Any, betas: Any, eps: Any, weight_decay: Any, max_grad_ratio: float | None
) -> Hyperparameters:
    """A group's numbers as they are now. A scheduler or the user may have set any of them."""
    ratio = math.inf if max_grad_ratio is None else float(max_grad_ratio)
    return Hyperparameters._make([*check_rates(lr, betas, eps, weight_decay), ratio])
