"""verl's FSDP engine, which builds, clips, offloads and saves the optimizer. No rollouts run."""

from pathlib import Path

import pytest

from tests import ranks


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_optimizer_impl_trains_and_resumes_on_two_ranks(strategy, model_folder, tmp_path):
    rank = Path(__file__).with_name("verl_rank.py")
    assert "resumed exactly" in ranks.launch(2, rank, model_folder, strategy, tmp_path)
