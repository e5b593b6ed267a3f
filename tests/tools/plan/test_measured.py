"""Plans against the tensors of real runs. `make planning-measured` runs every case."""

import pytest

from tests.heap import frozen_heap  # noqa: F401
from tests.tools.plan.cases import ALONE_LAYERWISE, ONE_PROCESS, RANKS, RANKS_LAYERWISE
from tests.tools.plan.measure import measure, measure_on_ranks

pytestmark = pytest.mark.slow
#: Of the last cases, which are Muon's, one is enough here.
ALONE = ONE_PROCESS[:19] + [ALONE_LAYERWISE[number] for number in (4, 6, 8, 15)]
ON_RANKS = [RANKS[number] for number in (0, 3, 4, 6, 8, 10, 11, 15, 16, 20, 21)]
ON_RANKS += [RANKS_LAYERWISE[number] for number in (0, 4)]


def check(result):
    planned, measured = result["planned"], result["measured"]
    assert planned["peak"] == pytest.approx(measured["peak"], rel=0.05)
    for category in ("optimizer_state", "master_weights"):
        assert planned[category] == measured[category], category
    # ZeRO pads its flat buffers by a few elements.
    assert planned["weights"] == pytest.approx(measured["weights"], abs=64)


@pytest.mark.parametrize("case", ALONE, ids=str)
def test_one_process(case):
    check(measure(case))


@pytest.fixture(scope="module")
def on_ranks():
    pytest.importorskip("deepspeed")
    return measure_on_ranks(ON_RANKS)


@pytest.mark.parametrize("number", range(len(ON_RANKS)), ids=map(str, ON_RANKS))
def test_two_ranks(on_ranks, number):
    check(on_ranks[number])
