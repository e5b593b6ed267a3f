"""The one way that a step goes: reduce, share, clip, apply."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from minimoment.kernels.arrays import Array, Arrays
from minimoment.kernels.table import Kernel, Step


class KernelCall(NamedTuple):
    """A kernel of `size` entries, and its input for this step."""

    kernel: Kernel
    arrays: Arrays
    size: int
    step: Step


class Outcome(NamedTuple):
    """The gradient norm if it was clipped, and `Step.skip`. Both are on the first job's device."""

    norm: Array | None
    skip: Array | None


def take_step(
    jobs: Sequence[KernelCall], share: Callable[[], None], max_grad_norm: float | None
) -> Outcome:
    """Step all kernels together.

    `share` adds up each kernel's `sums` over the ranks that hold its other shards.
    """
    steps = [job.step._replace(clipping=max_grad_norm is not None) for job in jobs]
    for job, step in zip(jobs, steps, strict=True):
        job.kernel.reduce(step)
    share()
    norm = None
    if max_grad_norm is not None and jobs:
        first = jobs[0].arrays
        totals = [first.fetch(job.kernel.sums[job.size : 2 * job.size]) for job in jobs]
        norm = first.sqrt(first.concat(totals).sum(0))
        # The same small term as in `torch.nn.utils.clip_grad_norm_`.
        clip = first.minimum(max_grad_norm / (norm + 1e-6), 1.0)
        skip = 1.0 - first.cast(norm < math.inf, "float32")
        if steps[0].skip is not None:
            skip = skip + steps[0].skip
        steps = [
            step._replace(clip=job.arrays.fetch(clip), skip=job.arrays.fetch(skip))
            for job, step in zip(jobs, steps, strict=True)
        ]
    for job, step in zip(jobs, steps, strict=True):
        job.kernel.apply(step)
    return Outcome(norm, steps[0].skip if steps else None)
