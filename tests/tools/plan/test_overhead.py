"""torch's allocator replayed, and the overhead that a verdict adds to the tensors."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimoment.tools.plan.allocator import peak_reserved, requests_of_two_steps
from minimoment.tools.plan.overhead import CUDA_CONTEXT_BYTES, is_thin
from tests.tools.plan.cases import plan_of, write_model

MIB, GIB = 2**20, 2**30


def reserved(*changes, capacity=GIB, expandable=False):
    """In MiB. A negative size frees the newest block of that size."""
    requests, live = [], []
    for number, size in enumerate(changes):
        if size < 0:
            number, _ = next(block for block in reversed(live) if block[1] == -size)
            live.remove((number, -size))
        else:
            live.append((number, size))
        requests.append((number, int(size * MIB)))
    return peak_reserved(requests, capacity, expandable=expandable) / MIB


@pytest.mark.parametrize(
    ("changes", "segments"),
    [
        ([1 / 1024], 2),
        ([1, 1, 1], 4),
        ([1.5], 20),
        ([9, 9, 9], 40),
        ([10.5], 12),
        ([30, -30, 12, 18], 30),  # A cached block is split,
        ([30, -30, 12, 18, -12, -18, 30], 30),  # and its parts merge,
        ([30, 30, -30, -30, 60], 120),  # but two segments never do.
        ([30, -30, 1], 32),  # Small requests have a pool of their own.
        ([30, 40, -30, -40, 28, 40], 70),  # The smallest block that is enough is taken.
    ],
)
def test_segments_follow_torchs_rules(changes, segments):
    assert reserved(*changes) == segments


def test_a_margin_is_thin_within_the_planners_error():
    assert [is_thin(100, memory) for memory in (99, 100, 109, 111)] == [False, True, True, False]


def test_a_full_gpu_gets_back_only_idle_segments():
    assert reserved(30, 30, -30, -30, 60, capacity=60 * MIB) == 60
    pinned = 100, -100, 12, 100
    assert reserved(*pinned, capacity=120 * MIB) == 200
    assert reserved(*pinned, capacity=120 * MIB, expandable=True) == 120


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 64 * MIB), st.integers(0, 9)), max_size=40), st.booleans())
def test_the_allocator_holds_at_least_what_lives(steps, expandable):
    requests, live, most = [], [], 0
    for number, (size, freed) in enumerate(steps):
        live.append((number, size))
        requests.append(live[-1])
        most = max(most, sum(size for _, size in live))
        if freed < len(live):
            number, size = live.pop(freed)
            requests.append((number, -size))
    assert peak_reserved(requests, 0, expandable=expandable) >= most


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return f"--model {write_model(tmp_path_factory.mktemp('models'), 'large-head')} --seq_len 2048"


@pytest.mark.parametrize(
    "flags", ["", "--zero_stage 2 --gpus 2", "--zero_stage 3 --gpus 2", "--fsdp_version 2 --gpus 2"]
)
def test_the_replayed_steps_reach_the_plans_peak(model, flags):
    plan, total, most = plan_of(model, flags), 0, 0
    for _, size in requests_of_two_steps(plan.timeline):
        total += size
        most = max(most, total)
    assert most == pytest.approx(plan.peak, rel=1e-3)


def test_the_verdict_adds_the_overhead_and_the_peak_is_tensors_alone(model):
    plan = plan_of(model)
    assert plan.needed == plan.peak + CUDA_CONTEXT_BYTES + plan.overhead["allocator_slack"].size
    assert plan_of(model, "--gpu_memory", 1.001 * plan.needed / GIB).fits is True
    tight = plan_of(model, "--gpu_memory", (plan.peak + CUDA_CONTEXT_BYTES) / GIB)
    assert (tight.peak, tight.fits) == (plan.peak, False)
    assert plan_of(model, "--expandable_segments true").needed < plan.needed
    assert "nccl" in plan_of(model, "--gpus 2").overhead.keys() - plan.overhead.keys()
