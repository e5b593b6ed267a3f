"""The peaks of whole Trainer runs, with hundreds of millions of bf16 parameters."""

import json
import sys
from pathlib import Path

import pytest

from integration.trainers.commands import run
from tests.models import tiny_causal_lm
from tests.trainers.common import bytes_a_parameter

SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 32}


@pytest.mark.parametrize(("bits", "most"), [(20, 2.7), (16, 2.2)])
def test_bytes_a_parameter(tmp_path, bits, most):
    options = f"step_in_backward=true,momentum=false,master_bits={bits}"
    found = bytes_a_parameter(tmp_path, options, tokens=32, **SIZES)
    print(f"master_bits={bits}: {found:.3f} bytes a parameter")
    assert bits / 8 < found <= most


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("family", "sizes", "options", "held"),
    [
        ("llama", {"intermediate_size": 5632}, "momentum=false,master_bits=20", 2.5),
        ("llama", {"intermediate_size": 5632}, "", 6),
        (
            "qwen3_moe",
            {"num_experts": 8, "num_experts_per_tok": 2},
            "momentum=false,master_bits=20",
            2.5,
        ),
    ],
)
def test_offload_never_has_the_model_or_its_state_twice(tmp_path, family, sizes, options, held):
    model = tiny_causal_lm(family, hidden_size=512, num_hidden_layers=32, **sizes).bfloat16()
    model.save_pretrained(tmp_path / "model")
    script = Path(__file__).with_name("offload_memory.py")
    command = "python", script, tmp_path, f"offload=true,clip=predicted,{options}"
    for checkpoint in [], [tmp_path / "checkpoint-1"]:
        output = run(tmp_path, *command, *checkpoint)
        peaks = json.loads(output.splitlines()[-1])
        print(f"{model.num_parameters():,} parameters, {len(checkpoint)} resumed: {peaks}")
        assert held < peaks["step"]["anonymous"] < held + 1.5  # A copy of the weights would add 2.
        for peak in peaks.values():
            assert peak["anonymous"] < peaks["step"]["anonymous"] + 0.2
            assert peak["resident"] < peaks["step"]["resident"] + 0.2
