"""The element-wise parts of Muon (Jordan et al., https://kellerjordan.github.io/posts/muon/).

    direction = (1 - beta) * g + beta * m         `nesterov`
    direction = newton_schulz(direction)          in `torch/muon/`
    weight = weight * decay - lr * direction      `descend`

`torch/muon/` runs the first and the last line as separate kernels.
"""

from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.device_ops import Arithmetic, Array
from minimoment.kernels.rules import Moments


def nesterov(ops: Arithmetic, coef: Coefficients, moments: Moments) -> Array:
    """Minus the direction. The kernel subtracts it from a zeroed buffer, given as the weight."""
    return 0.0 - ops.multiply_add(moments.gradient, coef.one_minus_beta1, moments.m * coef.beta1)


def nesterov_in_bfloat16(ops: Arithmetic, coef: Coefficients, moments: Moments) -> Array:
    """`nesterov`, rounded to the nearest bfloat16.

    The store would otherwise round stochastically, and Newton-Schulz would magnify that noise.
    """
    return ops.from_bits((ops.bits(nesterov(ops, coef, moments)) + 0x8000) & -0x10000)


def descend(ops: Arithmetic, coef: Coefficients, moments: Moments) -> Array:
    """lr * direction. The orthogonalized direction is given to the kernel as the gradient."""
    return moments.gradient * coef.lr
