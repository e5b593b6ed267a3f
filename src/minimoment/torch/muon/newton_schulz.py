"""Orthogonalise batches of matrices with torch's matrix products."""

import torch
from torch import Tensor

from minimoment.core.roles import Axis

#: Each of the five steps is X = (A + B R + C R²) X, where R is the Gram matrix X Xᵀ.
A, B, C = 3.4445, -4.775, 2.0315
#: A matrix is divided by its norm, or by this if that is larger.
MIN_NORM = 1e-7
#: The RMS that AdamW's updates tend to have, for a rate of 1.
RMS = 0.2

#: Several steps can be taken on R alone, and applied to X together. That is cheaper for a matrix
#: this many times as wide as it is high.
_WIDE = 1.5
#: How the five steps are grouped, by dtype. In bf16, only the first two can be grouped with no
#: loss of accuracy. In fp32, R is recomputed once: under TF32 it has negative eigenvalues, which
#: would grow.
_STEP_GROUPS = {torch.bfloat16: (2, 1, 1, 1), torch.float32: (3, 2)}
#: At this ratio or more, as for a LoRA factor, fp32's two passes over X beat bf16's four.
_VERY_WIDE = 16
#: A symmetric product is computed in about `_BANDS` bands, each a multiple of this many rows.
_BANDS, _BAND_ON_DEVICE = 8, 1024
_BAND_ON_CPU = {torch.bfloat16: 128, torch.float32: 192}
#: On a GPU, a product of fewer multiplications saves less by bands than their copies cost.
_LEAST_WORK_FOR_BANDS = 1 << 36


def working_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the device multiplies it faster than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            fast = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu" and hasattr(torch.cpu, "get_capabilities"):
        fast = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    else:
        fast = False
    return torch.bfloat16 if fast else torch.float32


def orthogonalise(batch: Tensor, axis: Axis, parts: tuple[int, ...]) -> None:
    """Replace each matrix of `[count, rows, columns]` by Muon's update for a rate of 1.

    `axis` and `parts` are those of their role. An element that is not finite counts as zero, and
    is a NaN in the result.
    """
    lines = batch.mT if parts and axis == "columns" else batch
    parts = parts or (lines.shape[1],)
    with torch.autocast(batch.device.type, enabled=False):
        for part in lines.unflatten(1, (-1, sum(parts))).split(parts, 2):
            matrices = part.flatten(1, 2)
            if matrices.shape[1] <= matrices.shape[2]:
                update = _newton_schulz(matrices.clone(memory_format=torch.contiguous_format))
            elif matrices.is_cpu:
                update = _transposed(_newton_schulz(_transposed(matrices)))
            else:  # A GPU multiplies a transposed view as fast, and transposes slowly.
                update = _newton_schulz(matrices.mT.clone()).mT
            # 0 * part carries a NaN or an inf of the input over into the result.
            torch.add(update.unflatten(1, part.shape[1:3]), part, alpha=0, out=part)
            del update


def _transposed(batch: Tensor) -> Tensor:
    """A contiguous copy. On a CPU, torch has a fast way to make one only in two dimensions."""
    result = batch.new_empty(batch.mT.shape)
    (result[0] if len(batch) == 1 else result).copy_(batch.mT.squeeze(0))
    return result


def _newton_schulz(x: Tensor) -> Tensor:
    """The five steps, for matrices with no more rows than columns. `x` is overwritten."""
    short, long = x.nan_to_num_(0.0, 0.0, 0.0).shape[1:]
    x = x.float() if long >= _VERY_WIDE * short else x
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=MIN_NORM))
    spare = torch.empty_like(x)
    step_groups = _STEP_GROUPS[x.dtype] if long >= _WIDE * short else (1,) * 5
    for number, steps in enumerate(step_groups, 1):
        factor = _factor(_symmetric(x, x), steps)
        scale = RMS * long**0.5 if number == len(step_groups) else 1.0
        x, spare = torch.baddbmm(x, factor, x, beta=A**steps * scale, alpha=scale, out=spare), x
        del factor
    return x


def _factor(gram: Tensor, steps: int) -> Tensor:
    """The matrix F for which this many steps turn X into (A ** steps * I + F) X.

    The identity's share is kept apart, because adding it to a bf16 diagonal would lose precision.
    All the matrices here are polynomials in R, so they are symmetric and commute.
    """
    first = _symmetric(gram, gram, gram, B, C)
    if steps == 1:
        return first
    for _ in range(2):
        gram = _symmetric(gram, first, gram, A)
    rest = _factor(gram, steps - 1)
    return _symmetric(rest, first, rest.add(first, alpha=A ** (steps - 2)), A)


def _symmetric(
    left: Tensor, right: Tensor, term: Tensor | None = None, beta: float = 0.0, alpha: float = 1.0
) -> Tensor:
    """beta * term + alpha * left @ rightᵀ, for a result that is known to be symmetric.

    Of a large one, only the lower half is computed, and the upper half is its mirror image.
    """
    size = left.shape[1]
    min_band = _BAND_ON_CPU[left.dtype] if left.is_cpu else _BAND_ON_DEVICE
    band = min_band * max(1, size // (min_band * _BANDS))
    result = left.new_empty(len(left), size, size)
    term = result if term is None else term
    is_quick = not left.is_cpu and size * size * left.shape[2] < _LEAST_WORK_FOR_BANDS
    if is_quick or size <= 2 * min_band:
        return torch.baddbmm(term, left, right.mT, beta=beta, alpha=alpha, out=result)
    for out, rows, columns, added in zip(result, left, right, term, strict=True):
        for start in range(0, size, band):
            stop = start + band
            factors = rows[start:], columns[start:stop].T
            below = out[start:, start:stop]
            torch.addmm(added[start:, start:stop], *factors, beta=beta, alpha=alpha, out=below)
            out[start:stop, stop:] = below[band:].T
    return result
