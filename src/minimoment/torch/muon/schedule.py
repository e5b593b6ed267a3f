"""Decide which rank orthogonalises which matrices, and when. Every rank comes to the same answer.

A job is a batch of matrices of one shape. In a round, each rank has at most one job.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from minimoment.core.integers import ceil_div
from minimoment.core.roles import Axis, Role

#: Small matrices are batched up to this many elements, even if the largest has fewer.
CPU_BATCH, DEVICE_BATCH = 1 << 19, 1 << 24
#: In one round, a rank holds at most this many times `batch_limit` elements.
HELD_BATCHES = 2

#: For each rank, the matrices of its job.
Round = list[Sequence[int]]


class Shape(NamedTuple):
    """What the matrices of a batch have in common. `axis` and `parts` are those of their role."""

    rows: int
    columns: int
    axis: Axis
    parts: tuple[int, ...]

    @classmethod
    def of(cls, role: Role) -> "Shape":
        return cls(*role.view[1:], role.axis if role.parts else "rows", role.parts)

    @property
    def numel(self) -> int:
        return self.rows * self.columns

    @property
    def cost(self) -> int:
        """Proportional to the arithmetic of one Newton-Schulz step, ignoring `parts`."""
        short, long = sorted(self[:2])
        return short * short * (2 * long + short)


class _Job(NamedTuple):
    cost: int
    #: How many jobs of this cost come before it with the same `majority_rank`.
    position: int
    matrices: Sequence[int]
    counts: Counter[int]
    majority_rank: int | None


def batch_limit(shapes: Iterable[Shape], on_cpu: bool) -> int:
    """The most elements in a job."""
    return max(CPU_BATCH if on_cpu else DEVICE_BATCH, *(shape.numel for shape in shapes))


def schedule(
    shapes: Sequence[Shape],
    counts: Sequence[Mapping[int, int]],
    ranks: int,
    workers: int,
    limit: int,
) -> list[Round]:
    """The rounds, costliest first, so that the jobs within a round take about equally long.

    Args:
        counts: For each matrix, how many of its elements each rank holds.
        workers: The number of ranks times the number of replicas, which divide up the rounds.
        limit: The most elements in a job.
    """
    jobs = sorted(_jobs(shapes, counts, workers, limit), key=lambda job: (-job.cost, job.position))
    rounds: list[list[_Job]] = []
    while jobs:
        chosen, later, elements_by_rank = list[_Job](), list[_Job](), Counter[int]()
        for job in jobs:
            shares = (elements_by_rank[rank] + elements for rank, elements in job.counts.items())
            if len(chosen) == ranks or max(shares, default=0) > HELD_BATCHES * limit:
                later.append(job)
            else:
                chosen.append(job)
                elements_by_rank.update(job.counts)
        rounds.append(chosen)
        jobs = later
    load = [0] * ranks
    return [_assign_ranks(each, load) for each in rounds]


def _jobs(
    shapes: Sequence[Shape], counts: Sequence[Mapping[int, int]], workers: int, limit: int
) -> Iterable[_Job]:
    by_shape: dict[Shape, list[int]] = defaultdict(list)
    for index in sorted(range(len(shapes)), key=lambda matrix: _majority_rank(counts[matrix]) or 0):
        by_shape[shapes[index]].append(index)
    positions: Counter[tuple[int, int | None]] = Counter()
    for shape, matrices in by_shape.items():
        size = min(limit // shape.numel, ceil_div(len(matrices), workers))
        for start in range(0, len(matrices), size):
            batch, shares = matrices[start : start + size], Counter[int]()
            for index in batch:
                shares.update(counts[index])
            cost, majority_rank = len(batch) * shape.cost, _majority_rank(shares)
            yield _Job(cost, positions[cost, majority_rank], batch, shares, majority_rank)
            positions[cost, majority_rank] += 1


def _majority_rank(counts: Mapping[int, int]) -> int | None:
    """The rank that holds more than half. Under ZeRO-1, ZeRO-2 and FSDP1 there usually is one."""
    half = sum(counts.values()) / 2
    return next((rank for rank, elements in counts.items() if elements > half), None)


def _assign_ranks(jobs: Sequence[_Job], load: list[int]) -> Round:
    """Give each job a rank, and add its cost to that rank's `load`.

    A job goes to its majority rank if that is free. The others go, costliest first, to the least
    loaded ranks.
    """
    owned = {job.majority_rank: job for job in reversed(jobs) if job.majority_rank is not None}
    free = sorted(set(range(len(load))) - owned.keys(), key=lambda rank: (load[rank], rank))
    left = [job for job in jobs if job.majority_rank is None or owned[job.majority_rank] is not job]
    owned.update(zip(free, left, strict=False))
    for rank, job in owned.items():
        load[rank] += job.cost
    return [owned[rank].matrices if rank in owned else () for rank in range(len(load))]
