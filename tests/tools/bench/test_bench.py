"""What `bench` counts and reports. No test here depends on how fast anything is."""

import json
import subprocess
import sys
from statistics import median

import pytest
import torch
from typer.testing import CliRunner

from minimoment import AdamMini
from minimoment.cli import app
from minimoment.core.errors import InputError
from minimoment.tools.bench.bench import bench
from minimoment.tools.bench.shapes import build_meta_model, materialize, parse_size
from minimoment.tools.bench.third_party import THIRD_PARTY, ThirdPartyOptimizer

SMALL = {"size": "2M", "rounds": 2, "peers": ["none"]}


def per_parameter(timings, key):
    count = timings["settings"]["parameters"]
    return [result[key] / count for result in timings["results"]]


def test_the_shapes_have_the_promised_sizes():
    for size in ("50M", "500M", "7B"):
        count = sum(p.numel() for p in build_meta_model("llama", parse_size(size)).parameters())
        assert parse_size(size) <= count < 1.1 * parse_size(size)
    assert sum(p.numel() for p in build_meta_model("in_out").parameters()) >= 50_000_000
    assert [p.shape for p in build_meta_model("lora").parameters()] == [(8, 4096), (4096, 8)] * 224


@pytest.mark.filterwarnings("error:No attention heads")
@pytest.mark.parametrize("shapes", ["llama", "in_out"])
def test_the_shapes_have_the_roles_of_a_real_model(shapes):
    model = build_meta_model(shapes, 2_000_000)
    materialize(model, torch.float32, torch.device("cpu"))
    blocks = {row.name: (row.rule, row.blocks) for row in AdamMini(model).describe()}
    assert blocks["layers.0.self_attn.q_proj.weight"] == ("head", 2)
    assert blocks["layers.0.mlp.up_proj.weight"] == ("neuron", 384)
    assert blocks["lm_head.weight"] == blocks["embed_tokens.weight"] == ("token", 1024)


# In the order torch, AdamW, AdamMini, AdamFactored. With "in_out", the embedding and the output
# head, an eighth of this model, still have rows for blocks.
@pytest.mark.parametrize(
    ("flags", "state", "moved"),
    [
        ({}, [8, 4, 2, 2], [28, 20, 16, 20]),
        ({"max_grad_norm": 1.0}, [8, 4, 2, 2], [40, 24, 20, 20]),
        ({"shapes": "in_out"}, [8, 4, 2, 2], [28, 20, 19.5, 20]),
        (
            {"dtype": "bf16", "optim_args": "moments=fp8,master_bits=24"},
            [4, 4, 2, 2],
            [14, 14, 10, 12],
        ),
    ],
)
def test_bytes_for_each_parameter(flags, state, moved):
    timings = bench(**SMALL, **flags)
    assert per_parameter(timings, "state_bytes") == pytest.approx(state, abs=0.1)
    assert per_parameter(timings, "moved_bytes") == pytest.approx(moved, abs=0.15)


@pytest.mark.slow
def test_json_from_a_process_without_the_hf_extra():
    script = (
        "import sys; from minimoment.cli import main; "
        "sys.modules.update(transformers=None, matplotlib=None, psutil=None, peft=None); main()"
    )
    flags = "bench --shapes lora --size 200K --rounds 3 --optim adamw_mini --peers adam-mini --json"
    done = subprocess.run([sys.executable, "-c", script, *flags.split()], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    timings = json.loads(done.stdout)
    theirs, ours, peer = timings["results"]
    assert (theirs["speedup"], ours["backend"], peer["version"]) == (1, "numba", "1.1.1")
    assert len(ours["samples"]) == 3
    assert ours["step_seconds"] == median(ours["samples"])
    assert ours["speedup"] == theirs["step_seconds"] / ours["step_seconds"]
    rate = ours["moved_bytes"] / ours["step_seconds"]
    assert ours["bandwidth_share"] == rate / timings["bandwidth"]["bytes_per_second"]


class FailsLater(torch.optim.AdamW):
    steps = 0

    def step(self):
        print("noise")
        self.steps += 1
        if self.steps > 3:
            raise RuntimeError("no [/kernel]\nand a long trace")


def test_a_peer_that_is_missing_or_fails_is_listed_with_its_reason(monkeypatch):
    monkeypatch.setattr(torch.optim, "FailsLater", FailsLater, raising=False)
    monkeypatch.setitem(THIRD_PARTY, "late", ThirdPartyOptimizer("torch", "torch.optim.FailsLater"))
    monkeypatch.setitem(THIRD_PARTY, "early", ThirdPartyOptimizer("torch", "torch.optim.Absent"))
    monkeypatch.setitem(
        THIRD_PARTY, "absent", ThirdPartyOptimizer("an-absent-peer", "an_absent_peer.AdamW")
    )
    flags = "--size 100K --rounds 3 --peers late,early --peers absent,flashoptim,adam-mini"
    done = CliRunner().invoke(app, ["bench", *flags.split()])
    assert done.exit_code == 0, done.output
    lines = done.stdout.splitlines()
    assert "late: failed with RuntimeError: no [/kernel]" in lines
    assert "absent: not installed (pip install an-absent-peer)" in lines
    assert "flashoptim: runs only on cuda" in lines
    assert any(line.startswith("early: failed with AttributeError") for line in lines)
    timed = [line.split()[0] for line in lines if " ms " in line]
    assert timed == [
        "adamw_torch",
        "adamw_16bit_moment",
        "adamw_mini",
        "adamw_factored",
        "adam-mini",
    ]
    assert "noise" not in done.stdout


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_on_a_gpu_the_probe_is_a_copy():
    timings = bench(**SMALL, device="cuda")
    assert timings["bandwidth"]["operation"] == "copy"
    assert all(result["step_seconds"] > 0 for result in timings["results"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"size": "50"}, "from 100K to 100B"),
        ({"size": "big"}, "from 100K to 100B"),
        ({"size": "100B"}, "Lower --size"),
        ({"shapes": "lama"}, "Did you mean llama"),
        ({"peers": ["adam_mini"]}, "Did you mean adam-mini"),
        ({"rounds": 0}, "rounds must be above 0"),
        ({"max_grad_norm": 1.0, "optim_args": "max_grad_norm=2"}, "Keep one"),
        ({"device": "gpu"}, "device='gpu' is not known"),
    ],
)
def test_bad_input_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        bench(**{**SMALL, **flags})
