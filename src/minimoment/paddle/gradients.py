"""Finding, clearing and clipping gradients as Paddle's optimizers do."""

from collections.abc import Sequence
from typing import Any

from paddle import Tensor, nn

from minimoment.core.errors import InputError

Pairs = Sequence[tuple[Tensor, Tensor]]


def of(parameter: Tensor) -> Tensor | None:
    """The float32 `main_grad` that fleet's mixed precision keeps, or else the gradient."""
    main = getattr(parameter, "main_grad", None)
    return parameter._grad_ivar() if main is None else main


def is_present(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient._is_initialized()


def is_nonzero(gradient: Tensor | None) -> bool:
    """Whether a gradient holds anything. `clear_grad()` leaves one of zeros by default."""
    return gradient is not None and is_present(gradient) and bool(gradient.any())


def clear(parameter: Tensor, set_to_zero: bool) -> None:
    if getattr(parameter, "main_grad", None) is None:
        parameter.clear_gradient(set_to_zero)
    elif set_to_zero:
        parameter.main_grad.zero_()
    else:
        parameter.main_grad = None


def prepare(optimizer: Any, pairs: Pairs, clip: Any, *, sliced: bool) -> tuple[Pairs, float | None]:
    """Clip and regularise. Returns the pairs, and the global norm that the kernels must clip to.

    A plain `ClipGradByGlobalNorm` is left to the kernels, which need only one more read of the
    gradients for it. Any other clipping is done here, by Paddle.
    """
    regularised = any(getattr(p, "regularizer", None) is not None for p, _ in pairs)
    plain = type(clip) is nn.ClipGradByGlobalNorm and not regularised
    if plain and all(getattr(p, "need_clip", True) for p, _ in pairs):
        return pairs, float(clip.clip_norm)
    if sliced and isinstance(clip, nn.ClipGradByNorm | nn.ClipGradByGlobalNorm):
        raise InputError(
            f"Under split_param, this {type(clip).__name__} would see only a slice of each "
            "gradient. Use ClipGradByGlobalNorm with fleet.distributed_optimizer."
        )
    if clip is not None:
        pairs = clip(list(pairs))
    return optimizer.append_regularization_ops(pairs) if regularised else pairs, None
