"""`--fit` on real ranks: the first chooses, and all follow."""

from pathlib import Path

import pytest

from tests.ranks import launch


@pytest.mark.slow
def test_ddp_gets_layerwise_and_deepspeed_gets_advice(tmp_path):
    text = " ".join(launch(2, Path(__file__).with_name("on_ranks.py"), tmp_path).split())
    assert "minimoment --fit turns on layerwise" in text
    assert "minimoment turns on FSDP2, to offload" in text
    assert "Under DeepSpeed it can only turn on checkpointing" in text
    assert "The mildest change that fits" in text
