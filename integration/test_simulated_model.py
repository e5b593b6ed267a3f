"""A pretrained model fine-tunes alike on the CPU kernels and through the compiled PTX."""

import os

import pytest

from tests.simulation.test_processes import ROOT, assert_fine_tunes_alike


@pytest.mark.parametrize(("dtype", "within"), [("float32", 1e-4), ("bfloat16", 1e-3)])
def test_the_held_out_loss_is_the_same(dtype, within):
    text = os.environ.get("DATA") or ROOT / "LICENSE"
    assert_fine_tunes_alike(
        "distilbert/distilgpt2", text, 4, "--dtype", dtype, within=within, fall=0.05
    )
