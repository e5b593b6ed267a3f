"""Adam (arXiv 1412.6980)."""

from minimoment.kernels.arrays import Arithmetic, Array
from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.rules import Moments


def adam(ops: Arithmetic, c: Coefficients, moments: Moments) -> Array:
    """lr * m_hat / (sqrt(v_hat) + eps), clamped where v is factored."""
    update = moments.normalized(c.step_size)
    if moments.factored:
        update = ops.maximum(ops.minimum(update, c.max_update), -c.max_update)
    return update
