"""Adam's update (Kingma and Ba, arXiv 1412.6980)."""

from minimoment.kernels.coefficients import Coefficients
from minimoment.kernels.device_ops import Arithmetic, Array
from minimoment.kernels.rules import Moments


def adam(ops: Arithmetic, coef: Coefficients, moments: Moments) -> Array:
    """lr * m_hat / (sqrt(v_hat) + eps).

    The update is clamped in two cases where it could be far larger than AdamW's. A factored v can
    be far too small for one element. And without a momentum, so can the v of an element that rarely
    has a gradient.
    """
    update = moments.normalized(coef.step_size)
    if moments.is_factored or not moments.has_momentum:
        update = ops.maximum(ops.minimum(update, coef.max_update), -coef.max_update)
    return update
