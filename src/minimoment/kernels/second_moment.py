"""The arithmetic on a shared v, in float32. Every back end runs these functions.

Adam-mini (Zhang et al., arXiv 2406.16793) keeps one v for each block:

    v = beta2 * v + (1 - beta2) * mean(g² over the block)

A factored v (Shazeer and Stern, "Adafactor", arXiv 1804.04235) keeps such an average for each row
and for each column of a matrix, and estimates an element's v from the two:

    v[i, j] = v_row[i] * v_col[j] / mean(v_col)

A `total` is a sum of g² over one block or one tensor. The loss scale has been divided out of that
g, but it has not been clipped.
"""

from minimoment.kernels.device_ops import SIGN, Arithmetic, Array

#: A total of this size or more counts as not finite. A smaller one cannot round v to infinity.
OVERFLOW = 3.3e38


def advance_v(
    ops: Arithmetic,
    v: Array,
    total: Array,
    size: Array,
    clip: Array,
    beta2: Array,
    one_minus_beta2: Array,
) -> Array:
    """The v of a block of `size` elements after one step. A non-finite `total` counts as 0."""
    mean_square = ops.where(total < OVERFLOW, total, 0.0) / size
    return v * beta2 + mean_square * clip * clip * one_minus_beta2


def corrected_root(ops: Arithmetic, v: Array, bias_correction: Array) -> Array:
    """sqrt(v_hat) for the v of a block, or for the v_row of a factored matrix."""
    return ops.sqrt(v) * bias_correction


def column_root(ops: Arithmetic, v_col: Array, mean_v_col: Array) -> Array:
    """sqrt(v_col / mean(v_col)): a column's factor in the root of a factored v.

    Rows and columns have separate roots because the product v_row * v_col can underflow.
    """
    return ops.sqrt(v_col / ops.where(mean_v_col > 0.0, mean_v_col, 1.0))


def flag_overflow(ops: Arithmetic, root: Array, total: Array) -> Array:
    """A block's root, with its sign bit set if the block's gradient must count as zero.

    The fast back ends update a block before the total of its tensor is known, so the decision is
    made for each block. `Formula.step` reads the sign.
    """
    return ops.where(total < OVERFLOW, root, ops.from_bits(ops.bits(root) | SIGN))


def gradient_rms(ops: Arithmetic, total: Array, size: Array, clip: Array) -> Array:
    """The RMS of a tensor's gradient after the global clip, or 0 if that is not finite."""
    return ops.where(total < OVERFLOW, ops.sqrt(total / size) * clip, 0.0)


def reference_rms(
    ops: Arithmetic, mean_v: Array, prev_bias_correction: Array, prev_rms: Array, earlier_rms: Array
) -> Array:
    """The RMS that `max_grad_ratio` compares a tensor's gradient with.

    This is normally the root of the tensor's mean v before this step. But v sees only clipped
    gradients, and would take thousands of steps to follow a lasting rise. So if both of the last
    two gradients were larger before `max_grad_ratio` scaled them, the smaller of their RMS is used.
    """
    rms_from_v = corrected_root(ops, mean_v, prev_bias_correction)
    return ops.maximum(rms_from_v, ops.minimum(prev_rms, earlier_rms))


def tensor_clip(
    ops: Arithmetic, total: Array, rms: Array, reference: Array, clip: Array, max_grad_ratio: Array
) -> Array:
    """One tensor's clip factor: `clip * min(1, max_grad_ratio * reference / rms)`.

    It is 0 if `total` is not finite. The back ends use it in place of the global `clip` wherever
    `max_grad_ratio` is set, and for every factored matrix.
    """
    limit = reference * max_grad_ratio
    factor = ops.where(limit > 0.0, ops.minimum(limit / rms, 1.0), 1.0)
    return ops.where(total < OVERFLOW, factor * clip, 0.0)
