"""A step's figures as they travel between ranks and to the host, and what they mean there.

Their sizes follow from the number of tensors alone, so a rank whose own measuring has failed can
still take its part, and leaves no other waiting.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from minimoment.tools.watch.measuring.reductions import PROBES
from minimoment.tools.watch.readings import Array, Check, Reading

#: The backward passes of one step that are told apart.
PASSES = 8
Shapes = dict[str, tuple[int, ...]]


@dataclass
class Facts:
    """What the host knows of a step.

    Attributes:
        order: Its keys are the rows, as the backward passes came to them.
        guarded: A gradient that is not finite makes the optimizer skip the step.
    """

    step: int
    ranks: int
    checking: bool
    passes: int = 0
    order: dict[int, None] = field(default_factory=dict)
    stepped: bool = False
    scaled: bool = False
    guarded: bool = False
    in_fp16: bool = False
    scale_omitted: bool = False


def _summed_shapes(n: int, checking: bool) -> Shapes:
    shapes: Shapes = dict.fromkeys(("failed", "loss", "lr", "loss_scale"), ())
    shapes |= dict.fromkeys(("made", "received", "held"), (n,))
    if checking:
        shapes |= dict.fromkeys(("unknown", "updates", "weights", "tried", "lost"), (n,))
        shapes |= {"terms": (PASSES, n, PROBES), "leftover": (n, PROBES), "probes": (n, PROBES)}
    return shapes


def _own_shapes(n: int) -> Shapes:
    return {"checksums": (n,), "shards": (n,), "extremes": (n, 2), "peak_memory": ()}


def _views(flat: Any, shapes: Shapes) -> dict[str, Any]:
    """The named parts of a tensor's or an array's last dimension."""
    views, start = {}, 0
    for name, shape in shapes.items():
        part = flat[..., start : (start := start + math.prod(shape))]
        views[name] = part.reshape((*flat.shape[:-1], *shape))
    return views


class Buffers:
    """Zeros to fill: `sums`, which are added over the ranks, and at a check each rank's `own`."""

    def __init__(self, rows: int, checking: bool, device: torch.device) -> None:
        summed, own = _summed_shapes(rows, checking), _own_shapes(rows) if checking else {}
        sizes = [sum(map(math.prod, shapes.values())) for shapes in (summed, own)]
        self.flat_sums = torch.zeros(sizes[0], dtype=torch.float32, device=device)
        self.flat_own = torch.zeros(sizes[1], dtype=torch.int64, device=device)
        self.sums, self.own = _views(self.flat_sums, summed), _views(self.flat_own, own)


@np.errstate(all="ignore")
def read(facts: Facts, numels: Array, flat_sums: Array, flat_own: Array) -> Reading | None:
    """The reading in all ranks' buffers, or None if any rank has failed."""
    sums = _views(flat_sums.astype(np.float64), _summed_shapes(len(numels), facts.checking))
    if sums["failed"]:
        return None
    ranks, loss_scale = facts.ranks, float(sums["loss_scale"]) / facts.ranks or None
    scale = 1.0 if facts.scale_omitted else loss_scale or 1.0
    copies = np.maximum(np.rint(sums["held"] / numels), 1)
    made, received = np.sqrt(sums["made"] / ranks) / scale, np.sqrt(sums["received"] / copies)
    overflowed = not np.isfinite(received).all()
    check = None
    if facts.checking:
        own = _views(flat_own, _own_shapes(len(numels)))
        check = Check(
            terms=sums["terms"][: facts.passes] / (ranks * scale),
            leftover=sums["leftover"] / (ranks * scale),
            received=sums["probes"] / copies[:, None],
            comparable=(sums["unknown"] == 0) & (sums["held"] > 0.999 * numels),
            extremes=own["extremes"].astype(np.int32).view(np.float32).max(0),
            checksums=own["checksums"],
            shards=own["shards"],
            peak_memory=int(own["peak_memory"].max()),
            **{name: sums[name] for name in ("updates", "weights", "tried", "lost")},
        )
    return Reading(
        step=facts.step,
        passes=facts.passes,
        ranks=ranks,
        loss=float(sums["loss"]) / (ranks * scale) if facts.passes else math.nan,
        lr=float(sums["lr"]) / ranks,
        loss_scale=loss_scale,
        skipped=not facts.stepped or (overflowed and facts.guarded),
        made=made,
        received=received,
        order=np.array([*(facts.order | dict.fromkeys(reversed(range(len(numels)))))]),
        in_fp16=facts.in_fp16,
        check=check,
        scale_omitted=facts.scale_omitted,
    )
