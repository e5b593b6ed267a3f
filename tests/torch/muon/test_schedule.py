"""The rounds, for more ranks and larger models than the tests can start."""

from collections import Counter

import pytest

from minimoment.core.shards import overlap
from minimoment.torch.muon.schedule import HELD_BATCHES, Shape, batch_limit, schedule

LAYER = [
    (4096, 4096),
    (1024, 4096),
    (1024, 4096),
    (4096, 4096),
    *[(14336, 4096)] * 2,
    (4096, 14336),
]
LLAMA_8B = [Shape(*sizes, "rows", ()) for sizes in LAYER * 32]


def each_matrix_cut(ranks):
    return [dict.fromkeys(range(ranks), shape.numel // ranks) for shape in LLAMA_8B]


def one_buffer_cut(ranks):
    """As under ZeRO-2, where an embedding comes first and an output head last."""
    at, held = 128256 * 4096, []
    size = -(-(2 * at + sum(shape.numel for shape in LLAMA_8B)) // ranks)
    for shape in LLAMA_8B:
        shards = (overlap(shape.numel, at, r * size, (r + 1) * size)[0] for r in range(ranks))
        held.append({rank: shard.numel for rank, shard in enumerate(shards) if shard.numel})
        at += shape.numel
    return held


@pytest.mark.parametrize("cut", [each_matrix_cut, one_buffer_cut])
@pytest.mark.parametrize("ranks", [1, 3, 8, 32])
def test_each_matrix_has_one_owner_in_rounds_that_are_bounded_and_balanced(cut, ranks):
    held, limit = cut(ranks), batch_limit(LLAMA_8B, on_cpu=False)
    rounds = schedule(LLAMA_8B, held, ranks, ranks, limit)
    assert sorted(at for jobs in rounds for job in jobs for at in job) == list(range(len(held)))
    waited = stayed = 0
    for jobs in rounds:
        holding = sum((Counter(held[at]) for job in jobs for at in job), Counter())
        assert max(holding.values()) <= HELD_BATCHES * limit
        assert all(len({LLAMA_8B[at] for at in job}) <= 1 for job in jobs)
        assert all(sum(LLAMA_8B[at].numel for at in job) <= limit for job in jobs)
        waited += max(sum(LLAMA_8B[at].cost for at in job) for job in jobs)
        stayed += sum(held[at].get(owner, 0) for owner, job in enumerate(jobs) for at in job)
    assert waited <= 1.15 * sum(shape.cost for shape in LLAMA_8B) / ranks
    assert cut is each_matrix_cut or stayed > 0.5 * sum(shape.numel for shape in LLAMA_8B)
