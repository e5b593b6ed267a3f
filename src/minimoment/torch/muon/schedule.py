"""Decide which rank orthogonalises which matrices, and when. Every rank comes to the same answer.

A job is a batch of matrices of one shape. In a round, each rank has at most one job.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from minimoment.core.roles import Axis, Role

#: Small matrices are batched up to this many elements, even if the largest has fewer.
CPU_BATCH, DEVICE_BATCH = 1 << 19, 1 << 24
#: In one round, a rank holds its shards of at most so many batches' elements.
HELD_BATCHES = 2

#: For each rank, the matrices of its job.
Round = list[Sequence[int]]


class Shape(NamedTuple):
    """What the matrices of a batch have in common."""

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
        """Proportional to the arithmetic, were it one part."""
        short, long = sorted(self[:2])
        return short * short * (2 * long + short)


class _Job(NamedTuple):
    cost: int
    #: How many jobs of this cost come before it with the same `holder`.
    turn: int
    matrices: Sequence[int]
    held: Counter[int]
    holder: int | None


def batch_limit(shapes: Iterable[Shape], on_cpu: bool) -> int:
    """The most elements in a job."""
    return max(CPU_BATCH if on_cpu else DEVICE_BATCH, *(shape.numel for shape in shapes))


def schedule(
    shapes: Sequence[Shape], held: Sequence[Mapping[int, int]], ranks: int, workers: int, limit: int
) -> list[Round]:
    """The rounds, dearest first, so that the jobs of each take about as long as one another.

    Args:
        held: For each matrix, the elements that each rank has of it, if any.
        workers: The ranks, times the replicas that will share out the rounds.
    """
    jobs = sorted(_jobs(shapes, held, workers, limit), key=lambda job: (-job.cost, job.turn))
    together: list[list[_Job]] = []
    while jobs:
        chosen, later, holding = list[_Job](), list[_Job](), Counter[int]()
        for job in jobs:
            shares = (holding[rank] + elements for rank, elements in job.held.items())
            if len(chosen) == ranks or max(shares, default=0) > HELD_BATCHES * limit:
                later.append(job)
            else:
                chosen.append(job)
                holding.update(job.held)
        together.append(chosen)
        jobs = later
    load = [0] * ranks
    return [_deal(each, load) for each in together]


def _jobs(
    shapes: Sequence[Shape], held: Sequence[Mapping[int, int]], workers: int, limit: int
) -> Iterable[_Job]:
    alike: dict[Shape, list[int]] = defaultdict(list)
    for index in sorted(range(len(shapes)), key=lambda at: _holder(held[at]) or 0):
        alike[shapes[index]].append(index)
    turns: Counter[tuple[int, int | None]] = Counter()
    for shape, matrices in alike.items():
        size = min(limit // shape.numel, -(-len(matrices) // workers))
        for start in range(0, len(matrices), size):
            batch, shares = matrices[start : start + size], Counter[int]()
            for index in batch:
                shares.update(held[index])
            cost, holder = len(batch) * shape.cost, _holder(shares)
            yield _Job(cost, turns[cost, holder], batch, shares, holder)
            turns[cost, holder] += 1


def _holder(held: Mapping[int, int]) -> int | None:
    """The rank that has more than half, as one mostly does under ZeRO-1, ZeRO-2 and FSDP1."""
    half = sum(held.values()) / 2
    return next((rank for rank, elements in held.items() if elements > half), None)


def _deal(jobs: Sequence[_Job], load: list[int]) -> Round:
    """Jobs stay with their holders if they can. The dearest other goes to the least loaded rank."""
    owned = {job.holder: job for job in reversed(jobs) if job.holder is not None}
    free = sorted(set(range(len(load))) - owned.keys(), key=lambda rank: (load[rank], rank))
    left = [job for job in jobs if job.holder is None or owned[job.holder] is not job]
    owned.update(zip(free, left, strict=False))
    for rank, job in owned.items():
        load[rank] += job.cost
    return [owned[rank].matrices if rank in owned else () for rank in range(len(load))]
