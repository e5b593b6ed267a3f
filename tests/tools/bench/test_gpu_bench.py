"""`minimoment bench` on the Triton kernels."""

import json
import subprocess
import sys

import pytest
import torch

from minimoment.step.recipes import Recipe
from minimoment.tools.bench import bench, shapes

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys("accelerate peft matplotlib psutil deepspeed paddle".split()))
from minimoment.cli import main
main()
"""


@pytest.mark.parametrize("kind", ["llama", "lora"])
@pytest.mark.slow
def test_bench_needs_no_extras_and_a_gpu_steps_with_triton(kind, triton_device):
    if (triton_device, kind) == ("cpu", "lora"):
        pytest.skip("needs a GPU")
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "bench", "--device", triton_device, "--json"]
    command += ["--shapes", kind, "--size", "200K", "--rounds", "2", "--peers", "none"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    timings = json.loads(result.stdout)
    backend, probe = {"cuda": ("triton", "copy"), "cpu": ("numba", "in-place add")}[triton_device]
    assert [each["backend"] for each in timings["results"]] == ["fused", *[backend] * 3]
    assert timings["bandwidth"]["operation"] == probe
    assert all(each["bandwidth_share"] > 0 for each in timings["results"])


def test_a_gpu_reads_the_gradients_of_heads_twice():
    model = shapes.build_meta_model("llama", 10**5)
    assert bench._reread_gradient_bytes(Recipe("mini", {}), model, "numba") == 0
    assert bench._reread_gradient_bytes(Recipe("mini", {}), model, "triton") == 4 * 2 * 64 * 64


@pytest.mark.parametrize(("free", "size"), [(24 << 30, 2**28), (140 << 30, 10**9)])
def test_the_default_size_follows_the_gpus_free_memory(free, size, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))
    assert bench._default_size("llama", torch.device("cuda")) == size
    assert bench._default_size("lora", torch.device("cuda")) is None
