"""The sweeps, tables and command line of `make quality`, on a tiny model."""

import json
import math
from dataclasses import replace

import pytest
import transformers

from benchmarks.quality.__main__ import main
from benchmarks.quality.results import Results
from benchmarks.quality.sweep import (
    ENTRANTS,
    FACTORED,
    FORMATS,
    MINI,
    SMALLEST,
    TORCH,
    Entrant,
    Task,
    llama,
)
from benchmarks.quality.tables import gap_table, sweep_table
from minimoment.core.errors import InputError
from minimoment.tools.bench.data import builtin_documents
from minimoment.tools.bench.models import ModelSource
from tests.heap import frozen_heap  # noqa: F401

TINY = Task("tiny", "Tiny", {TORCH: [1e-2]}, 4, 2, 16, 1, factor=4, noise_seeds=2, evaluations=2)
EXACT = Entrant("AdamW", "fp32")
TINY = replace(TINY, entrants=(*ENTRANTS, EXACT))


@pytest.fixture
def run(monkeypatch, tmp_path):
    """`run` on a little text, with a back end that compiles nothing."""
    data = tmp_path / "text.txt"
    data.write_text(builtin_documents()[0][0].text[:9000], "utf-8")
    for options in FORMATS.values():
        monkeypatch.setitem(options, "backend", "portable")

    def run(path, *flags):
        main(["run", "--results", str(path), "--data", str(data), "--width", "24", *flags], [TINY])
        return Results(path)

    return run


@pytest.mark.slow
def test_a_sweep_runs_resumes_and_reports(run, tmp_path, capsys):
    path = tmp_path / "new" / "results.jsonl"
    first = run(path)
    assert "| `AdamFactored`, smallest |" in capsys.readouterr().out
    assert path.with_name("loss.png").read_bytes().startswith(b"\x89PNG")
    best = [first.best(TINY, entrant) for entrant in ENTRANTS]
    assert len({record["curve"][0][1] for record in best}) == 1
    assert all(record["curve"][-1][1] < record["curve"][0][1] for record in best)
    assert first.final(TINY, EXACT) == pytest.approx(first.final(TINY, TORCH), abs=1e-4)
    state = [record["state_bytes"] // record["parameters"] for record in best]
    assert state == [8, 2, 1, 3, 0, 2, 1]

    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:-2]))
    curves = [[each["curve"] for each in runs.records.values()] for runs in (first, run(path))]
    assert curves[0] == curves[1]
    assert len(path.read_text().splitlines()) == len(lines)

    with pytest.raises(SystemExit, match="2"):
        run(path, "--steps", "5")
    assert "Name a new file" in capsys.readouterr().err


@pytest.mark.slow
def test_flags_alone_set_up_a_run_as_for_a_gpu(run, tmp_path):
    flags = "--passes bf16 --batch_size 4 --accumulation 2 --layers 1 --vocabulary 300 --rate 0.02"
    results = run(tmp_path / "results.jsonl", *flags.split())
    record = results.best(TINY, SMALLEST)
    assert 0.02 in results.sweep(TINY, TORCH)
    assert (record["job"]["passes"], record["parameters"]) == ("bf16", 21_384)
    assert record["curve"][-1][1] < record["curve"][0][1]


def test_the_documented_flags_make_a_llama_of_a_billion_parameters():
    config = transformers.LlamaConfig(**llama(2048, 18, 32_000))
    assert ModelSource(config).count_parameters() == pytest.approx(1e9, rel=0.05)


def filled(path, task, loss):
    results = Results(path)
    for _, entrant, rate, seed in results.missing(task):
        record = {"task": task.name, **entrant._asdict(), "rate": rate, "seed": seed}
        results.append(
            {**record, "curve": [[0, 9], [4, loss(entrant, rate, seed)]], "parameters": 1}
        )
    return results


def test_each_sweep_widens_until_its_best_is_inside(tmp_path):
    def loss(entrant, rate, seed):
        best = 1e-3 if entrant == MINI else 4e-2
        return math.nan if rate > 0.05 else 2 + abs(math.log2(rate / best)) + seed / 10

    task = replace(TINY, sweeps={TORCH: [1e-2], MINI: [4e-3]}, factor=2, noise_seeds=3)
    results = filled(tmp_path / "results.jsonl", task, loss)
    assert list(results.sweep(task, TORCH)) == [5e-3, 1e-2, 2e-2, 4e-2, 8e-2]
    assert list(results.sweep(task, FACTORED)) == [4e-2]
    assert "| `AdamMini` | 3.000 | **2.000** | 3.000 | 4.000 |  |" in sweep_table(results, task)
    assert results.noise(task) == pytest.approx(0.1)


def test_a_sweep_with_no_best_rate_stops(tmp_path):
    with pytest.raises(InputError, match="still best at the end of its sweep"):
        filled(tmp_path / "results.jsonl", TINY, lambda entrant, rate, seed: rate)


def test_gaps_use_the_shared_seeds_and_are_bold_above_the_noise(tmp_path):
    def loss(entrant, rate, seed):
        return 2 + (rate != 1e-2) + seed / 10 + {MINI: 0.5, FACTORED: 0.05}.get(entrant, 0)

    task = replace(TINY, noise_seeds=3)
    table = gap_table(filled(tmp_path / "results.jsonl", task, loss), [task])
    assert "at the end | 2.000 |\n| seed noise | 0.100 |\n| `AdamFactored` | +0.050 |" in table
    assert "| `AdamMini` | **+0.500** |" in table


def test_the_standard_error_is_that_of_each_seeds_own_gap(tmp_path):
    def loss(entrant, rate, seed):
        gap = {MINI: 0.1 + 0.2 * seed, SMALLEST: math.nan if seed else 0}.get(entrant, 0)
        return 2 + (rate != 1e-2) + seed + gap

    task = replace(TINY, seeds=2)
    table = gap_table(filled(tmp_path / "results.jsonl", task, loss), [task])
    assert "| `AdamFactored` | +0.000 ± 0.000 |" in table
    assert "| `AdamMini` | +0.200 ± 0.100 |" in table
    assert "| `AdamFactored`, smallest | **+inf** ± inf |" in table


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
