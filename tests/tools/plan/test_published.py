"""A plan against another project's GPU figure. `make planning-published` has twenty."""

import pytest

from tests.tools.plan.published import qwen_rows


@pytest.mark.slow
def test_the_longest_of_qwens_runs_is_within_10_percent(tmp_path):
    *_, row = qwen_rows("Qwen-14B")
    assert row.planned(tmp_path) == pytest.approx(row.figure, rel=0.1)
