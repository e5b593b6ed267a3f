"""Fleet's own wrappers on two gloo ranks. The cases are in rank_cases.py."""

from tests.paddle.fleet_stand_ins import launch_paddle


def test_stages_1_and_2_match_one_process_and_other_sharding_is_refused():
    output = launch_paddle(2, "-m", "tests.paddle.rank_cases", timeout=300)
    assert output.count("PASSED") == 11
