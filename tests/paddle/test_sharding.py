"""Fleet's own wrappers on two gloo ranks. The cases are in rank_cases.py."""

import pytest

from tests.paddle.fleet_stand_ins import launch_paddle

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def output():
    return launch_paddle(2, "-m", "tests.paddle.rank_cases", timeout=300)


@pytest.mark.parametrize(
    "case",
    [
        "a missing collective is noticed",
        "matches_one_process, whole",
        "matches_one_process, slices",
        "draws_the_same_bits_and_resumes, whole",
        "draws_the_same_bits_and_resumes, slices",
        "no momentum and 20 bits, whole",
        "no momentum and 20 bits, slices",
        "stage 2",
        "a_slice_does_not_load_in_one_process",
        "stage_3_is_refused",
        "tensor_fusion_is_refused",
        "auto_parallel_is_refused",
        "tensor_parallelism_is_refused",
    ],
)
def test_on_both_ranks(case, output):
    assert f"PASSED {case}." in output
