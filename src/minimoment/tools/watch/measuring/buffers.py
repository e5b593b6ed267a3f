"""The two flat tensors that hold a step's measurements, and their conversion to a `Reading`.

One is all-reduced at every step. The other is all-gathered, at a check only. Their sizes depend
only on the numbers of rows and ranks, so a rank whose measuring has failed can still send zeros of
the right size, and leaves no other rank waiting.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from minimoment.tools.watch.measuring.batches import DESCRIPTION_SIZE, highest_of_ranks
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
        discarded_passes: The first of them, whose gradients the script has set to None.
        side_passes: At a check, the indices of those that served something else too.
        skips_nonfinite: A NaN or inf in a gradient makes a scaler or the optimizer skip the step.
        in_fp16 and the fields after it: As in `Reading`.
    """

    step: int
    rank: int
    ranks: int
    is_check: bool
    passes: int = 0
    discarded_passes: int = 0
    backward_order: dict[int, None] = field(default_factory=dict)
    side_passes: set[int] = field(default_factory=set)
    optimizer_called: bool = False
    has_loss_scale: bool = False
    skips_nonfinite: bool = False
    in_fp16: bool = False
    scale_omitted: bool = False
    adversarial: bool = False
    fresh_optimizer: bool = False
    drops_non_finite: bool = False


def entry_of_pass(index: int, passes: int) -> int:
    """Where a check keeps a pass. The last has its own entry, since engines treat it specially."""
    return min(passes, MAX_PASSES) - 1 if index >= passes - 1 else min(index, MAX_PASSES - 2)


def _summed_shapes(rows: int, info: StepInfo) -> Shapes:
    """The fields that are added over the ranks. `Reading` and `Check` describe most of them."""
    shapes: Shapes = {
        "failed": (),
        "loss": (),
        "passes_without_loss": (),
        "labels": (),  # NaN if those of any pass are not known
        "lr": (),
        "loss_scale": (),
        "backward_grad_squares": (rows,),
        "optimizer_grad_squares": (rows,),
        "stepped_numel": (rows,),  # how many of the row's elements this rank's optimizer has
        "update_squares": (rows,),
        "weight_squares": (rows,),
        "suspects": (info.ranks, 2, DESCRIPTION_SIZE),  # Each rank fills its own entry.
        # Only rank 0 fills these.
        "weights_before": (2,),
        "weights": (2,),
        "data": (2,),
    }
    if info.is_check:
        shapes |= {
            "incomparable": (rows,),  # above 0 for a sparse gradient, or one that differs by rank
            "clip_factors": (rows,),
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

    def __init__(self, rows: int, device: torch.device, info: StepInfo) -> None:
        summed = _summed_shapes(rows, info)
        per_rank = _per_rank_shapes(rows) if info.is_check else {}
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
    summed = _named_views(flat_summed.astype(np.float64), _summed_shapes(rows, info))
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
            side_passes=_side_passes(info),
            clip_factors=summed["clip_factors"] / ranks,
            leftover_grad=summed["leftover_grad"] / (ranks * applied_scale),
            optimizer_grad=summed["optimizer_grad"] / replicas[:, None],
            comparable=(summed["incomparable"] == 0) & (summed["stepped_numel"] > 0.999 * numels),
            extremes=per_rank["extremes"].astype(np.int32).view(np.float32).max(0),
            attempted_updates=summed["attempted_updates"],
            lost_updates=summed["lost_updates"],
            checksums=per_rank["checksums"],
            shard_ids=per_rank["shard_ids"],
            peak_memory=int(per_rank["peak_memory"].max()),
        )
    unreached = [row for row in reversed(range(rows)) if row not in info.backward_order]
    has_loss = info.passes > 0 and not summed["passes_without_loss"]
    labels = int(summed["labels"]) if info.passes and np.isfinite(summed["labels"]) else None
    highest_loss, score, is_per_label = highest_of_ranks(summed["suspects"][:, 0])
    kept_passes = info.passes - info.discarded_passes
    own_loss = score * ((labels or 0) / ranks if is_per_label else kept_passes) / applied_scale
    if highest_loss and has_loss and math.isfinite(own_loss):
        highest_loss = replace(highest_loss, loss=float(f"{own_loss:.4g}"))
    update_ratios = np.sqrt(summed["update_squares"] / summed["weight_squares"])
    update_ratios[summed["weight_squares"] == 0] = np.inf
    update_ratios[~np.isfinite(summed["update_squares"])] = np.nan
    largest_gradient, its_squares, _ = highest_of_ranks(summed["suspects"][:, 1])
    gave_most = (
        its_squares == math.inf or its_squares >= 0.5 * summed["backward_grad_squares"].sum()
    )
    return Reading(
        step=info.step,
        passes=info.passes,
        ranks=ranks,
        loss=float(summed["loss"]) / (ranks * applied_scale) if has_loss else None,
        lr=float(summed["lr"]) / ranks,
        loss_scale=loss_scale,
        skipped=not info.optimizer_called or (overflowed and info.skips_nonfinite),
        backward_grad_norms=np.sqrt(summed["backward_grad_squares"] / ranks) / applied_scale,
        optimizer_grad_norms=optimizer_grad_norms,
        update_ratios=update_ratios,
        backward_order=np.array([*info.backward_order, *unreached]),
        in_fp16=info.in_fp16,
        check=check,
        scale_omitted=info.scale_omitted,
        weights_are_finite=bool(np.isfinite(summed["weight_squares"]).all()),
        labels=labels,
        drops_non_finite=info.drops_non_finite,
        highest_loss=highest_loss,
        largest_gradient=largest_gradient if gave_most else None,
        weights_before=_as_hex(summed["weights_before"]),
        weights=_as_hex(summed["weights"]),
        data=_as_hex(summed["data"][:1]),
        adversarial=info.adversarial,
        fresh_optimizer=info.fresh_optimizer,
    )


def _side_passes(info: StepInfo) -> Array:
    """For each entry of "backward_grad", whether all its passes were side passes."""
    entries = np.ones(min(info.passes, MAX_PASSES), bool)
    for index in set(range(info.passes)) - info.side_passes:
        entries[entry_of_pass(index, info.passes)] = False
    return entries


def _as_hex(fingerprint: Array) -> str | None:
    return "".join(f"{int(part):05x}" for part in fingerprint) if fingerprint.any() else None
