"""`make gpu-report`, on the CPU."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu_report.__main__ import LARGE, OFFLOADED, SETUPS, main
from benchmarks.gpu_report.processes import Task, run

ROOT = Path(__file__).parents[2]
#: What a development environment has, and the report must do without.
ABSENT = [
    *("tree_sitter", "tree_sitter_bash", "matplotlib"),
    *("deepspeed", "paddle", "xdist", "bitsandbytes", "adam_mini"),
]
TESTS = """
import os, pytest

def test_crashes(): os.kill(os.getpid(), 9)
def test_fails(): assert 1 == 2
def test_skips(): pytest.skip()
def test_passes(): assert True
"""


def test_a_deadline_ends_what_runs_and_starts_nothing_more(tmp_path):
    scripts = ["raise SystemExit(3)", *["import time; time.sleep(600)"] * 3]
    tasks = [
        Task("", [sys.executable, "-S", "-c", script], tmp_path / f"{number}.log")
        for number, script in enumerate(scripts)
    ]
    tasks[1].limit = 0
    ended = []
    run(tasks[:2], 2, float("inf"), ended.append)
    run(tasks[2:], 1, time.monotonic() + 0.5, ended.append)
    assert [task.status for task in tasks] == ["failed", *["out of time"] * 2, "not started"]
    assert len(ended) == 3


def test_an_earlier_report_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "report.json").write_text("{}")
    with pytest.raises(SystemExit, match="2"):
        main(["tests", "--results", str(tmp_path)])
    assert "holds a report already" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("children_without_onednn_bf16")
def test_it_needs_few_packages_and_goes_on_past_failures(tmp_path, monkeypatch):
    blocking = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(blocking)
    (tmp_path / "test_four.py").write_text(TESTS)
    (tmp_path / "test_broken.py").write_text("import tree_sitter")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (tmp_path, ROOT, ROOT / "src"))))
    monkeypatch.setenv("OUT", str(out := tmp_path / "out"))
    monkeypatch.chdir(tmp_path)
    words = ["--device", "cpu", "test_broken.py", "test_four.py"]
    assert main(words, ["--dtype fp32"], [SETUPS[-1]], LARGE[:1], OFFLOADED[:1]) == 1

    report = json.loads((out / "report.json").read_text())
    logs = "".join(log.read_text() for log in (out / "logs").iterdir())
    assert [(task["name"].split()[0], task["status"]) for task in report["tasks"]] == [
        *(("machine", "ok"), ("first_steps", "ok")),
        *(("tests", "crashed (signal 9)"), ("tests", "ok")),
        *((part, "ok") for part in ("steps", "peers", "trainers", "peaks", "one_card")),
        *(("gradients", "ok"), ("offload", "ok")),
    ], logs
    assert {test.rpartition("_")[2]: outcome for test, outcome in report["tests"].items()} == {
        "crashes": "unfinished",
        "fails": "failed",
        "skips": "skipped",
        "passes": "passed",
        "broken.py": "failed",
    }
    (peak,) = report["peaks"].values()
    assert peak["backend"] == "numba"
    assert peak["planned_bytes"] == pytest.approx(peak["measured_bytes"], rel=0.1)
    page = (out / "report.md").read_text()
    assert "| Over torch | torch, ms | `AdamW` | `AdamMini` | `AdamFactored` |" in page
    assert "| `test_four.py` | 1 | 1 | 1 | 1 | 0 |" in page
    assert "| blocks stay | " in page
    assert "Tokens a second" in page
    assert "| `tests` | crashed (signal 9) |" in page
