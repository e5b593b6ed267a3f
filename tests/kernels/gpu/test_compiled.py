"""The code that Triton's compiler makes of the kernels, for GPUs that need not be there."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

TARGETS = ["sm_70", "sm_75", "sm_80", "sm_90", "sm_100", "gfx942"]


@pytest.fixture(scope="module")
def report(pytestconfig, tmp_path_factory):
    command = [sys.executable, "-m", "tests.kernels.gpu.compiling"]
    command += ["--all"] if pytestconfig.getoption("all_cases") else []
    cache = str(tmp_path_factory.mktemp("triton"))
    environment = {"TRITON_CACHE_DIR": cache, **os.environ, "TRITON_INTERPRET": "0"}
    result = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


@pytest.mark.parametrize("target", TARGETS)
def test_the_main_loop_moves_every_buffer_in_whole_vectors(target, report):
    """A vector is 8 elements: 16 bytes or more at a time, and 8 for a buffer of bytes."""
    wide = [kernel for kernel in report[target] if kernel["wide"]]
    assert len(wide) >= 3
    for kernel in wide:
        found, elements = Counter(kernel["accesses"]), kernel["elements"]
        assert not {"ld 1", "ld 2", "st 1", "st 2"} & set(found), kernel
        moved = {kind: 16 * found[f"{kind} 16"] + 32 * found[f"{kind} 32"] for kind in ("ld", "st")}
        stored = elements * sum(size for size in kernel["buffers"] if size > 1)
        assert moved["st"] >= stored, kernel
        assert moved["ld"] >= stored + elements * kernel["gradient"], kernel
        assert 8 * found["st 8"] >= elements * kernel["buffers"].count(1), kernel


def test_no_register_spills_on_sm_90(report):
    assert [kernel["name"] for kernel in report["sm_90"] if kernel["spilled"]] == []


def test_a_programs_registers_fit_one_multiprocessor(report):
    """ptxas obeys a limit that is too high for the threads, and only the launch would fail."""
    for kernel in report["sm_90"]:
        assert kernel["registers"] * kernel["threads"] <= 2**16, kernel["name"]


@pytest.mark.parametrize("target", TARGETS[:-1])
def test_no_atomics_and_only_narrow_moments_take_a_fast_reciprocal_and_root(target, report):
    for kernel in report[target]:
        allowed = {"rcp.approx.ftz.f32", "sqrt.approx.f32"} if kernel["narrow_moments"] else set()
        assert set(kernel["inexact"]) <= allowed, kernel["name"]


def test_code_is_loaded_once_for_each_device_and_launched_on_the_stream_without_torch(report):
    """On device 0, the third code to be loaded replaces one that spills."""
    assert report["loaded"] == [1, 0, 0]
    assert report["launches"] == [
        [[5, 1, 1], 77, 1, [2**40, 16, 1]],
        [[5, 1, 1], 0, 1, [3, 0, 5]],
        [[5, 1, 1], 9, 3, [1, 1, 1]],
    ]
    assert not report["torch"]
