"""What is particular to the Numba back end: threads and the cache on disk."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.kernels.cpu import compiler, kernel, loops, threads
from tests.zoo import ADAMS, CLASSES, Zoo, distance, snapshot, train, weights


@pytest.mark.parametrize("cls", ADAMS)
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_the_number_of_threads_is_torchs_and_changes_no_bit(cls, max_grad_norm, monkeypatch):
    joined, run, before, found = [], kernel.NumbaKernel._run, torch.get_num_threads(), []

    def counted(self, *arguments):
        run(self, *arguments)
        joined.append(self._call["threads_joined"])

    monkeypatch.setattr(kernel.NumbaKernel, "_run", counted)
    try:
        for count, openmp in ((1, True), (3, True), (3, False)):
            if not openmp:
                monkeypatch.setattr(threads, "_openmp", lambda: None)
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(700, 1500), nn.ConvTranspose1d(900, 100, 7))
            optimizer = cls(model, max_grad_norm=max_grad_norm)
            torch.set_num_threads(count)
            joined.clear()
            train(model, optimizer, 2)
            assert max(joined) <= torch.get_num_threads() == count
            # All of torch's threads join. A Python thread may start after the work is done.
            assert max(joined) == count or not (openmp and sys.platform == "linux")
            found.append(snapshot(model, optimizer))
    finally:
        torch.set_num_threads(before)
    assert found[0] == found[1] == found[2]


def test_optimizers_step_from_several_threads_at_once():
    pairs = [(model, mm.AdamFactored(model)) for model in (Zoo(), Zoo(), Zoo())]
    train(*pairs[0], 50)
    workers = [threading.Thread(target=train, args=(*pair, 50)) for pair in pairs[1:]]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert snapshot(*pairs[0]) == snapshot(*pairs[1]) == snapshot(*pairs[2])


def test_a_schedule_builds_no_new_kernel(monkeypatch):
    model = Zoo()
    optimizer = mm.AdamMini(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
    train(model, optimizer, 1)
    monkeypatch.setattr(kernel, "NumbaKernel", None)
    for step in range(50):
        train(model, optimizer, 1, step)
        schedule.step()
    assert optimizer.state[model.gain]["step"] == 51


def test_the_cache_is_read_without_writing_and_repaired_when_damaged(tmp_path, monkeypatch):
    def compiles():
        """Whether asking for a loop, as a new process would, had to compile it."""
        loops.square_loop.__wrapped__("float32", False)
        return not compiler._compiled[-1].cache_hits

    monkeypatch.setenv("MINIMOMENT_CACHE_DIR", str(tmp_path / "kernels"))
    assert compiles()
    (file,) = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert compiles()
    monkeypatch.setattr(compiler.tempfile, "NamedTemporaryFile", None)
    assert not compiles()
    monkeypatch.setenv("MINIMOMENT_CACHE_DIR", str(file / "below-a-file"))
    with pytest.warns(UserWarning, match="MINIMOMENT_CACHE_DIR"):
        assert compiles()


def test_what_a_killed_process_left_in_the_cache_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIMOMENT_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as killed:
        killed.setattr(compiler.os, "replace", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            loops.square_loop.__wrapped__("float32", False)
    assert [file.suffix for file in tmp_path.iterdir()] == [".draft"]
    loops.square_loop.__wrapped__("float32", False)
    assert [file.suffix for file in tmp_path.iterdir()] == [".bin"]


@pytest.mark.slow
def test_a_processor_without_vector_extensions_and_a_forked_child(tmp_path):
    program = """
import os, torch, minimoment as mm
weight = torch.nn.Parameter(torch.ones(600, 600, dtype=torch.float16))
weight.grad = torch.ones_like(weight)
optimizer = mm.AdamMini([weight], lr=0.125, weight_decay=0, moments="fp8")
torch.set_num_threads(2)
optimizer.step()
if hasattr(os, "fork") and not os.fork():
    optimizer.step()
    os._exit(int(abs(weight[-1, -1].item() - 0.75) > 0.02))
print(weight[-1, -1].item(), os.wait()[1])
"""
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "MINIMOMENT_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert result.stdout.split() == ["0.875", "0"], result.stderr


@pytest.mark.parametrize("cls", CLASSES)
def test_narrow_rows_take_the_portable_step(cls):
    found = []
    for backend in ("numba", "portable"):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(width, 700) for width in (*loops.NARROW_COLUMNS, 4, 32)))
        start = weights(model)
        train(model, cls(model, moments="fp32", backend=backend), 3)
        found.append(weights(model))
    assert distance(*found, start) < 1e-5


@pytest.mark.parametrize("cls", [mm.AdamMini, mm.AdamFactored])
def test_stepping_a_small_tensor_at_once_changes_no_bit(cls, monkeypatch):
    found = []
    for limit in (0, kernel.MAX_CACHED_ELEMENTS):
        monkeypatch.setattr(kernel, "MAX_CACHED_ELEMENTS", limit)
        torch.manual_seed(0)
        model = nn.Sequential(Zoo(), nn.ConvTranspose1d(900, 100, 7))
        optimizer = cls(model, moments="fp8")
        train(model, optimizer, 3)
        found.append(snapshot(model, optimizer))
    assert found[0] == found[1]


@pytest.mark.parametrize("columns", [1, 8, 16, 29, 48, 640, 2100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_summing_rows_while_others_are_updated_changes_no_bit(columns, dtype):
    """A norm that is never reached makes the step sum all rows first."""
    found = []
    for max_grad_norm in (None, 1e30):
        torch.manual_seed(0)
        layers = {
            "rows": nn.Linear(columns, 301_000 // columns),
            "heads": nn.MultiheadAttention(96, 4),
        }
        model = nn.ModuleDict(layers).to(dtype)
        optimizer = mm.AdamMini(model, max_grad_norm=max_grad_norm)
        train(model, optimizer, 2)
        found.append(snapshot(model, optimizer))
    assert found[0] == found[1]
