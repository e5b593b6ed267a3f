"""Check the options that every optimizer takes, and turn a group's into `Hyperparameters`."""

import math
from typing import Any

from minimoment.core.algorithms import OPTIMIZERS
from minimoment.core.errors import InputError, check_choice
from minimoment.kernels.coefficients import Hyperparameters

BACKENDS = ("auto", "numba", "triton", "portable")


def checked_hyperparameters(
    lr: Any,
    betas: Any,
    eps: Any,
    weight_decay: Any,
    max_grad_ratio: float | None,
    *,
    momentum: bool,
) -> Hyperparameters:
    """A group's options as checked floats. A scheduler or the user may have set any of them."""
    lr, beta1, beta2, eps, weight_decay = check_hyperparameters(lr, betas, eps, weight_decay)
    ratio = math.inf if max_grad_ratio is None else float(max_grad_ratio)
    return Hyperparameters(lr, beta1 if momentum else 0.0, beta2, eps, weight_decay, ratio)


def per_backward_pass(whole_step: Hyperparameters, passes: int) -> Hyperparameters:
    """The hyperparameters of a small step, when `passes` of those replace one ordinary step.

    Under noisy gradients, the small steps together move a weight as far as the ordinary one. The
    moments forget as fast, and the weight decays as much.
    """
    if passes == 1:
        return whole_step
    lr, beta1, beta2, eps, weight_decay, ratio = whole_step
    root, share = math.sqrt(passes), 1 / passes
    # The decay of a step is lr * weight_decay, so that comes to 1 / passes of the whole step's.
    return Hyperparameters(lr / root, beta1**share, beta2**share, eps, weight_decay / root, ratio)


def check_hyperparameters(lr: Any, betas: Any, eps: Any, weight_decay: Any) -> tuple[float, ...]:
    """These five numbers as floats, if AdamW is defined for them."""
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise InputError(f"betas must be a pair such as (0.9, 0.999), not {betas!r}.")
    beta1, beta2 = _number("each of betas", betas[0]), _number("each of betas", betas[1])
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise InputError(f"Each of betas must be at least 0 and below 1, not {betas}.")
    return (
        _non_negative("lr", lr),
        beta1,
        beta2,
        _non_negative("eps", eps),
        _non_negative("weight_decay", weight_decay),
    )


def check_muon_beta(beta: Any) -> float:
    if not 0 <= (number := _number("muon_beta", beta)) < 1:
        raise InputError(f"muon_beta must be at least 0 and below 1, not {beta}.")
    return number


def _non_negative(name: str, value: Any) -> float:
    if not 0 <= (number := _number(name, value)) < math.inf:
        raise InputError(f"{name} must be a finite number of 0 or more, not {value}.")
    return number


def check_settings(backend: Any, seed: Any, momentum: Any) -> None:
    if not isinstance(momentum, bool):
        raise InputError(f"momentum must be True or False, not {momentum!r}. Its decay is beta1.")
    check_choice("backend", backend, BACKENDS)
    if not hasattr(seed, "__index__"):
        raise InputError(f"seed must be a whole number, not {seed!r}.")


def check_factoring(algorithm: str, factor_embeddings: Any) -> None:
    if not isinstance(factor_embeddings, bool):
        raise InputError(f"factor_embeddings must be True or False, not {factor_embeddings!r}.")
    spec = OPTIMIZERS[algorithm]
    if not factor_embeddings and spec.second_moment != "factored":
        raise InputError(
            f"factor_embeddings is for AdamFactored and Muon, not for {spec.class_name}. "
            "Leave it out."
        )


def check_clipping(algorithm: str, max_grad_norm: Any, max_grad_ratio: Any) -> None:
    for name, limit in (("max_grad_norm", max_grad_norm), ("max_grad_ratio", max_grad_ratio)):
        if limit is not None and not _number(name, limit) > 0:
            raise InputError(f"{name} must be above 0, not {limit}. None turns clipping off.")
    spec = OPTIMIZERS[algorithm]
    if max_grad_ratio is not None and spec.second_moment == "adamw":
        raise InputError(
            f"max_grad_ratio needs a shared v, which {spec.class_name} does not have. Leave it "
            "out, or use AdamFactored or AdamMini."
        )


def _number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"{name} must be one number, not {value!r}.")
