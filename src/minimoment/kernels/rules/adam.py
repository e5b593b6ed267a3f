"""Adam (arXiv 1412.6980)."""

from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.device_ops import Arithmetic, Array
from minimoment.kernels.rules import Moments


def adam(ops: Arithmetic, c: Coefficients, moments: Moments) -> Array:
    """lr * m_hat / (sqrt(v_hat) + eps), clamped where it could be far larger than AdamW's.

    A factored v can be far too small for one element. Without a momentum, so is the v of an element
    that rarely has a gradient.
    """
    update = moments.normalized(c.step_size)
    if moments.factored or not moments.averaged:
        update = ops.maximum(ops.minimum(update, c.max_update), -c.max_update)
    return update
