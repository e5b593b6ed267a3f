"""The two element-wise halves of Muon. `torch/muon` orthogonalises what lies between them."""

from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.device_ops import Arithmetic, Array
from minimoment.kernels.rules import Moments


def nesterov(ops: Arithmetic, c: Coefficients, moments: Moments) -> Array:
    """Leaves (1 - beta) * g + beta * m in a "weight" of zero."""
    return 0.0 - ops.multiply_add(moments.gradient, c.one_minus_beta1, moments.momentum * c.beta1)


def nesterov_in_bfloat16(ops: Arithmetic, c: Coefficients, moments: Moments) -> Array:
    """The same, rounded to the nearest. Newton-Schulz would magnify a stochastic store's noise."""
    return ops.real((ops.bits(nesterov(ops, c, moments)) + 0x8000) & -0x10000)


def descend(ops: Arithmetic, c: Coefficients, moments: Moments) -> Array:
    """lr times a "gradient" that is the finished direction."""
    return moments.gradient * c.lr
