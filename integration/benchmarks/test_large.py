"""The benchmark that trains Llama-3-8B's shape, on a tiny one."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("children_without_onednn_bf16")
@pytest.mark.parametrize("mode", ["layerwise", "step_in_backward"])
def test_the_command_trains_and_meets_its_plan(mode):
    command = [sys.executable, "-m", "benchmarks.one_card.large", "--tiny", "--mode", mode]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    figures = json.loads(ended.stdout)
    assert figures["matrices_moved"] == 4 * 7 + 2
    assert figures["planned_bytes"] == pytest.approx(figures["measured_bytes"], rel=0.05)
    assert figures["peak_rss_bytes"] > figures["measured_bytes"]


def test_nothing_runs_without_the_memory(monkeypatch, capfd):
    from benchmarks.one_card import large

    monkeypatch.setattr(large.psutil, "virtual_memory", lambda: SimpleNamespace(available=2**29))
    assert large.main(["--tiny"]) == 75
    assert "and 512.00 MiB are free" in capfd.readouterr().err
