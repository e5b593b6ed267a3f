"""Orders a window's segments so that all the calls of one block run together, from the top."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from minimoment.torch.layerwise.tape import Segment, all_below


class Stage(NamedTuple):
    """The backward passes of one block, over the window's micro-batches.

    Attributes:
        passes: The segments of each call of the block, in the order of the calls. So gradients are
            summed in the order of ordinary accumulation.
        blocks: The indices of the blocks that it may recompute.
        leaves: The ids of the tensors to which it gives gradients.
    """

    passes: list[list[Segment]]
    blocks: set[int]
    leaves: set[int]


def schedule(reached: Iterable[Segment]) -> list[Stage]:
    """A segment runs after all that give it a gradient.

    A block gets more than one stage only if it feeds itself, as a shared layer does.
    """
    segments = all_below(reached)
    waits_for = Counter(lower for segment in segments for lower in segment.below)
    remaining = Counter(segment.block for segment in segments)
    ready: dict[int, list[Segment]] = defaultdict(list)
    for segment in segments:
        if not waits_for[segment]:
            ready[segment.block].append(segment)

    def priority(block: int) -> tuple[bool, int]:
        return len(ready[block]) == remaining[block], max(each.call for each in ready[block])

    stages = []
    while ready:
        block = max(ready, key=priority)
        chosen = sorted(ready.pop(block), key=lambda segment: segment.call)
        remaining[block] -= len(chosen)
        stages.append(
            Stage(
                passes=[list(same) for _, same in groupby(chosen, lambda segment: segment.call)],
                blocks=set().union(*(segment.blocks for segment in chosen)),
                leaves={id(leaf) for segment in chosen for leaf in segment.leaves},
            )
        )
        for lower in (lower for segment in chosen for lower in segment.below):
            waits_for[lower] -= 1
            if not waits_for[lower]:
                ready[lower.block].append(lower)
    return stages
