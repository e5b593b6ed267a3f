"""The pool of host memory in which tensors wait."""

from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from minimoment.core.integers import ceil_div
from minimoment.torch.layerwise import pinned

SLAB = 100


@mock.patch.object(pinned, "SLAB_BYTES", SLAB)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3 * SLAB)), max_size=30))
def test_leases_never_overlap_and_the_pool_is_as_large_as_their_peak(requests):
    grown, leases, sizes, peak = [], {}, {}, 0
    pool = pinned.Pool(torch.device("cpu"), grown.append)
    for slot, size in requests:
        leases.pop(slot, None)
        leases[slot], sizes[slot] = pool.lease(size), size
        peak = max(peak, sum(sizes.values()))
        for piece in leases[slot].pieces:
            piece.fill_(slot)
        found = {key: [x for p in each.pieces for x in p.tolist()] for key, each in leases.items()}
        assert found == {key: [key] * count for key, count in sizes.items()}
    leases.clear()
    pool.merge()
    assert pool.free_bytes == sum(grown) == SLAB * ceil_div(peak, SLAB)
    assert len(pool.lease(sum(grown)).pieces) == len(grown)
