import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.quality import runner
from benchmarks.quality.__main__ import main
from benchmarks.quality.results import Results
from benchmarks.quality.sweep import ENTRANTS, FORMATS, TASKS, TORCH, Entrant, Task, runs
from benchmarks.quality.tables import format_table, task_table
from minimoment.benchmark.batches import Batch, Batches
from minimoment.benchmark.data import builtin_documents
from minimoment.benchmark.models import find_model
from minimoment.benchmark.optimizers import BASELINE
from minimoment.benchmark.training import TrainingConfig, train
from tests.heap import frozen_heap  # noqa: F401

ROOT = Path(__file__).parent.parent
TINY = Task("tiny", "Tiny", (3e-3,), (0,), 4, 2, 16, 1, evaluations=2, noise_seeds=(1,))


@pytest.fixture
def quick(monkeypatch):
    """Less text to learn a tokenizer from, and a back end that compiles nothing."""
    text = builtin_documents()[0][0]
    monkeypatch.setattr(runner, "_documents", lambda data: [(text._replace(text=text[0][:9000]),)])
    for form in ("fp32", "fp8"):
        monkeypatch.setitem(FORMATS[form], "backend", "portable")


@pytest.mark.slow
def test_a_sweep_runs_resumes_and_reports(quick, tmp_path, capsys):
    path = tmp_path / "new" / "results.jsonl"
    main(["run", "--results", str(path)], [TINY])
    assert "| `AdamFactored`, fp8 |" in capsys.readouterr().out
    assert path.with_name("loss.png").read_bytes().startswith(b"\x89PNG")
    first = Results(path)
    curves = {run: first.curve(run) for run in runs([TINY])}
    assert len({curve[0][1] for run, curve in curves.items() if run.seed == 0}) == 1
    assert all(curve[-1][1] < curve[0][1] for curve in curves.values())
    ours = first.loss(TINY, Entrant("AdamW", "fp32"), 3e-3)
    assert ours == pytest.approx(first.loss(TINY, TORCH, 3e-3), abs=1e-4)
    state = [round(first.state_bytes(TINY, entrant)) for entrant in ENTRANTS]
    assert state == [8, 8, 3, 4, 1, 4, 1]

    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:-2]))
    main(["run", "--results", str(path)], [TINY])
    assert len(path.read_text().splitlines()) == len(lines)
    assert {run: Results(path).curve(run) for run in curves} == curves

    with pytest.raises(SystemExit, match="2"):
        main(["run", "--results", str(path)], [replace(TINY, steps=5)])
    assert "Name a new file" in capsys.readouterr().err


def test_upcast_computes_in_fp32_and_keeps_the_weights_in_bf16():
    narrow = find_model(None).build()
    narrow.lm_head.weight = narrow.model.embed_tokens.weight
    for weight in narrow.parameters():
        weight.data = weight.data.bfloat16()
    wide = copy.deepcopy(narrow).float()
    tokens = torch.randint(1024, (2, 9))
    batch = Batch(tokens[:, :-1], tokens[:, 1:])
    settings, batches = TrainingConfig(1e-3, upcast=True), Batches([batch], [batch])
    ours, theirs = (
        train(model, BASELINE, batches, settings, measure_peak=False) for model in (narrow, wide)
    )
    assert ours.training_loss == theirs.training_loss
    assert ours.curve[1][1] < ours.curve[0][1] == theirs.curve[0][1]
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}
    assert ours.peak_bytes is None


def test_gaps_use_the_shared_seeds_and_noise_uses_all(tmp_path):
    task, results = replace(TINY, noise_seeds=(1, 2)), Results(tmp_path / "results.jsonl")
    gaps = {Entrant("AdamMini", "fp8"): 0.5, Entrant("AdamW", "fp8"): -0.5}
    for _, entrant, rate, seed in runs([task]):
        curve = [[4, 2 + seed / 10 + gaps.get(entrant, 0)]]
        results.append(
            {"task": "tiny", **entrant._asdict(), "rate": rate, "seed": seed, "curve": curve}
        )
    table = task_table(results, task)
    assert "loss | 2.0000 |\n| seed noise | 0.1000 |" in table
    assert "| `AdamMini`, fp8 | **+0.5000** |" in table
    assert "| Tiny, 3e-3 | 0.1000 | -0.5000 | +0.0000 | **+0.5000** |" in format_table(
        results, [task]
    )


@pytest.mark.parametrize(
    ("command", "content", "message"),
    [
        ("run", "", "needs --data"),
        ("report", "", "no finished task"),
        ("report", '\n{"task": "pre', "line 2 is not a run's record"),
        ("report", json.dumps([1]), "line 1 is not a run's record"),
    ],
)
def test_bad_input_is_explained(command, content, message, tmp_path, capsys):
    path = tmp_path / "results.jsonl"
    path.write_text(content)
    with pytest.raises(SystemExit, match="2"):
        main([command, "--results", str(path)])
    assert message in capsys.readouterr().err
    assert path.read_text() == content


def test_the_docs_show_the_published_results():
    results = Results(ROOT / "benchmarks/quality/published/results.jsonl")
    page = (ROOT / "docs/quality.md").read_text("utf-8")
    assert len(results.records) == len(list(runs(TASKS)))
    for task in TASKS:
        assert task_table(results, task) in page
    assert format_table(results, TASKS) in page
