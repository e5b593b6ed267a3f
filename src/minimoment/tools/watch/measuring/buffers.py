"""The two flat tensors that hold a step's measurements, and their conversion to a `Reading`.

One is all-reduced at every step. The other is all-gathered, at a check only. Their sizes depend
only on the number of rows, so a rank whose measuring has failed can still send zeros of the right
size, and leaves no other rank waiting.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from minimoment.tools.watch.measuring.reductions import PROJECTIONS
from minimoment.tools.watch.readings import Array, Check, Reading

#: How many backward passes of one step a check keeps apart.
MAX_PASSES = 8
Shapes = dict[str, tuple[int, ...]]


@dataclass
class StepInfo:
    """What the host knows of a step without asking the device.

    Attributes:
        passes: The backward passes that have ended.
        backward_order: An ordered set of the rows, as the backward passes reached them.
        skips_nonfinite: A NaN or inf in a gradient makes a scaler or the optimizer skip the step.
        in_fp16, scale_omitted: As in `Reading`.
    """

    step: int
    ranks: int
    is_check: bool
    passes: int = 0
    backward_order: dict[int, None] = field(default_factory=dict)
    optimizer_called: bool = False
    has_loss_scale: bool = False
    skips_nonfinite: bool = False
    in_fp16: bool = False
    scale_omitted: bool = False


def _summed_shapes(rows: int, *, is_check: bool) -> Shapes:
    """The fields that are added over the ranks. `Reading` and `Check` describe most of them."""
    shapes: Shapes = {
        "failed": (),
        "loss": (),
        "lr": (),
        "loss_scale": (),
        "backward_grad_squares": (rows,),
        "optimizer_grad_squares": (rows,),
        "stepped_numel": (rows,),  # how many of the row's elements this rank's optimizer has
    }
    if is_check:
        shapes |= {
            "incomparable": (rows,),  # above 0 for a sparse gradient, or one that differs by rank
            "update_squares": (rows,),
            "weight_squares": (rows,),
            "attempted_updates": (rows,),
            "lost_updates": (rows,),
            "backward_grad": (MAX_PASSES, rows, PROJECTIONS),
            "leftover_grad": (rows, PROJECTIONS),
            "optimizer_grad": (rows, PROJECTIONS),
        }
    return shapes


def _per_rank_shapes(rows: int) -> Shapes:
    """The fields that are gathered from the ranks. "extremes" has the bits of float32 values."""
    return {"checksums": (rows,), "shard_ids": (rows,), "extremes": (rows, 2), "peak_memory": ()}


def _numel(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def _named_views(flat: Any, shapes: Shapes) -> dict[str, Any]:
    """Split the last dimension of a tensor or an array into the named fields."""
    views, start = {}, 0
    for name, shape in shapes.items():
        end = start + math.prod(shape)
        views[name] = flat[..., start:end].reshape((*flat.shape[:-1], *shape))
        start = end
    return views


class Buffers:
    """Zeros for the meter to fill. `summed` and `per_rank` are named views of the flat tensors."""

    def __init__(self, rows: int, device: torch.device, *, is_check: bool) -> None:
        summed = _summed_shapes(rows, is_check=is_check)
        per_rank = _per_rank_shapes(rows) if is_check else {}
        self.flat_summed = torch.zeros(_numel(summed), dtype=torch.float32, device=device)
        self.flat_per_rank = torch.zeros(_numel(per_rank), dtype=torch.int64, device=device)
        self.summed = _named_views(self.flat_summed, summed)
        self.per_rank = _named_views(self.flat_per_rank, per_rank)


@np.errstate(all="ignore")
def to_reading(
    info: StepInfo, numels: Array, flat_summed: Array, flat_per_rank: Array
) -> Reading | None:
    """Turn the sums over the ranks into means, and undo the loss scale. None if a rank failed."""
    rows, ranks = len(numels), info.ranks
    shapes = _summed_shapes(rows, is_check=info.is_check)
    summed = _named_views(flat_summed.astype(np.float64), shapes)
    if summed["failed"]:
        return None
    loss_scale = float(summed["loss_scale"]) / ranks or None
    applied_scale = loss_scale if loss_scale and not info.scale_omitted else 1.0
    # How many ranks step each element: 1 where a tensor is sharded, and all of them under DDP.
    replicas = np.maximum(np.rint(summed["stepped_numel"] / numels), 1)
    optimizer_grad_norms = np.sqrt(summed["optimizer_grad_squares"] / replicas)
    overflowed = not np.isfinite(optimizer_grad_norms).all()

    check = None
    if info.is_check:
        per_rank = _named_views(flat_per_rank, _per_rank_shapes(rows))
        check = Check(
            backward_grad=summed["backward_grad"][: info.passes] / (ranks * applied_scale),
            leftover_grad=summed["leftover_grad"] / (ranks * applied_scale),
            optimizer_grad=summed["optimizer_grad"] / replicas[:, None],
            comparable=(summed["incomparable"] == 0) & (summed["stepped_numel"] > 0.999 * numels),
            extremes=per_rank["extremes"].astype(np.int32).view(np.float32).max(0),
            update_squares=summed["update_squares"],
            weight_squares=summed["weight_squares"],
            attempted_updates=summed["attempted_updates"],
            lost_updates=summed["lost_updates"],
            checksums=per_rank["checksums"],
            shard_ids=per_rank["shard_ids"],
            peak_memory=int(per_rank["peak_memory"].max()),
        )
    unreached = [row for row in reversed(range(rows)) if row not in info.backward_order]
    return Reading(
        step=info.step,
        passes=info.passes,
        ranks=ranks,
        loss=float(summed["loss"]) / (ranks * applied_scale) if info.passes else math.nan,
        lr=float(summed["lr"]) / ranks,
        loss_scale=loss_scale,
        skipped=not info.optimizer_called or (overflowed and info.skips_nonfinite),
        backward_grad_norms=np.sqrt(summed["backward_grad_squares"] / ranks) / applied_scale,
        optimizer_grad_norms=optimizer_grad_norms,
        backward_order=np.array([*info.backward_order, *unreached]),
        in_fp16=info.in_fp16,
        check=check,
        scale_omitted=info.scale_omitted,
    )
