"""The scalars of one tensor at one step. Every back end computes them with `coefficients`."""

import math
from typing import NamedTuple, Protocol

from minimoment.kernels.device_ops import Array

#: `rules.adam` clamps some updates to this many times lr.
MAX_UPDATE = 10.0


class Hyperparameters(NamedTuple):
    """A parameter group's options at one step. On an accelerator, `lr` may be a tensor."""

    lr: float | Array
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_grad_ratio: float = math.inf


class Coefficients(NamedTuple):
    """The float32 scalars of one tensor at step t."""

    lr: Array
    decay: Array  # 1 - lr * weight_decay
    step_size: Array  # lr / (1 - beta1 ** t)
    max_update: Array  # lr * MAX_UPDATE
    beta1: Array
    one_minus_beta1: Array
    beta2: Array
    one_minus_beta2: Array
    eps: Array
    bias_correction: Array  # 1 / sqrt(1 - beta2 ** t), which turns sqrt(v) into sqrt(v_hat)
    prev_bias_correction: Array  # the same at step t - 1; stored, because beta2 may change
    unscale: Array  # 1 / loss_scale
    # The factor for the unscaled gradient. At first it is that of `max_grad_norm`. When v advances,
    # `second_moment.tensor_clip` folds in that of `max_grad_ratio`, or sets 0 after an overflow.
    clip: Array


class ScalarArithmetic(Protocol):
    """The functions that `coefficients` needs in addition to Python's operators."""

    def sqrt(self, x: Array) -> Array: ...

    def one_minus_power(self, beta: Array, t: Array) -> Array:
        """1 - beta ** t, without the cancellation that float32 would suffer near beta = 1."""


def coefficients(
    ops: ScalarArithmetic,
    lr: Array,
    beta1: Array,
    beta2: Array,
    eps: Array,
    weight_decay: Array,
    t: Array,
    prev_bias_correction: Array,
    unscale: Array,
    clip: Array,
) -> Coefficients:
    """Compute the scalars for step `t`, which counts from 1.

    The CPU and GPU back ends pass the arguments from `lr` to `t` in float64, and round each result
    to float32 once.
    """
    return Coefficients(
        lr=lr,
        decay=1.0 - lr * weight_decay,
        step_size=lr / ops.one_minus_power(beta1, t),
        max_update=lr * MAX_UPDATE,
        beta1=beta1,
        one_minus_beta1=1.0 - beta1,
        beta2=beta2,
        one_minus_beta2=1.0 - beta2,
        eps=eps,
        bias_correction=1.0 / ops.sqrt(ops.one_minus_power(beta2, t)),
        prev_bias_correction=prev_bias_correction,
        unscale=unscale,
        clip=clip,
    )
