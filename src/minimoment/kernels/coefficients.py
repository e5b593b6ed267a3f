"""The scalars of one tensor at one step, written once for all back ends."""

import math
from typing import NamedTuple, Protocol

from minimoment.kernels.device_ops import Array

#: Where an update is clamped, it is at most this many times lr.
MAX_UPDATE = 10.0


class Hyperparameters(NamedTuple):
    """A parameter group's at one step. Off the CPU, `lr` may be a float32 device scalar."""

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
    max_update: Array  # of one element, where it is clamped
    beta1: Array
    one_minus_beta1: Array
    beta2: Array
    one_minus_beta2: Array
    eps: Array
    correction: Array  # 1 / sqrt(1 - beta2 ** t)
    last_correction: Array  # the same at step t - 1, when beta2 may have been another
    unscale: Array  # 1 over the loss scale
    clip: Array  # what clipping multiplies the unscaled gradient by


class ScalarArithmetic(Protocol):
    """What `coefficients` needs besides operators."""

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
    last_correction: Array,
    unscale: Array,
    clip: Array,
) -> Coefficients:
    """The fused back ends give all up to `t` in float64, and round each result once."""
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
        correction=1.0 / ops.sqrt(ops.one_minus_power(beta2, t)),
        last_correction=last_correction,
        unscale=unscale,
        clip=clip,
    )
