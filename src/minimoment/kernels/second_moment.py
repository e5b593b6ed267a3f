"""The arithmetic on a shared v, written once for all back ends. All of it is float32.

A `total` is a sum of the unscaled gradient's squares, over one block or one tensor.
"""

from minimoment.kernels.device_ops import SIGN, Arithmetic, Array

#: A total from here on counts as not finite. Below it, no moving average can round to infinity.
OVERFLOW = 3.3e38


def advance(
    ops: Arithmetic,
    v: Array,
    total: Array,
    size: Array,
    clip: Array,
    beta2: Array,
    one_minus_beta2: Array,
) -> Array:
    """The v of a block of `size` elements after one step. An overflow or a NaN adds nothing."""
    mean = ops.where(total < OVERFLOW, total, 0.0) / size
    return v * beta2 + mean * clip * clip * one_minus_beta2


def root(ops: Arithmetic, v: Array, correction: Array) -> Array:
    """The bias-corrected root of a block's v, or of a factored row's."""
    return ops.sqrt(v) * correction


def column_root(ops: Arithmetic, v: Array, mean: Array) -> Array:
    """A factored column's part of the root. A product of a row's and a column's v underflows."""
    return ops.sqrt(v / ops.where(mean > 0.0, mean, 1.0))


def flag_overflow(ops: Arithmetic, root: Array, total: Array) -> Array:
    """A block's root, with its sign bit set if the block's gradient must count as zero.

    Whole rows are updated before their tensor's total is known, so each block answers for itself.
    """
    return ops.where(total < OVERFLOW, root, ops.real(ops.bits(root) | SIGN))


def gradient_rms(ops: Arithmetic, total: Array, size: Array, clip: Array) -> Array:
    """The RMS of a tensor's gradient after the global clip, or 0 if that is not finite."""
    return ops.where(total < OVERFLOW, ops.sqrt(total / size) * clip, 0.0)


def usual_rms(
    ops: Arithmetic, mean_v: Array, last_correction: Array, last_rms: Array, earlier_rms: Array
) -> Array:
    """What a tensor's gradient is compared with: the root of its mean v before this step.

    v sees only clipped gradients, and would take thousands of steps to follow a lasting rise. So a
    size that both of the last two gradients had, before they were clipped, is usual too.
    """
    return ops.maximum(root(ops, mean_v, last_correction), ops.minimum(last_rms, earlier_rms))


def tensor_clip(
    ops: Arithmetic, total: Array, rms: Array, usual: Array, clip: Array, max_grad_ratio: Array
) -> Array:
    """The global `clip`, lowered until the gradient's `rms` is `max_grad_ratio` times the usual.

    A total that is not finite gives 0. It applies wherever a ratio is set, and to every factored
    matrix.
    """
    limit = usual * max_grad_ratio
    limited = ops.where(limit > 0.0, ops.minimum(limit / rms, 1.0), 1.0)
    return ops.where(total < OVERFLOW, limited * clip, 0.0)
