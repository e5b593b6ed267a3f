"""`minimoment report`: its order, its causes, damaged records, two runs, and the plot."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from minimoment.core.errors import InputError
from minimoment.tools.doctor.rules import RULES
from minimoment.tools.watch.reporting.causes import SUSPECTS
from minimoment.tools.watch.reporting.heatmap import _grid_of
from tests.tools.watch import kit
from tests.tools.watch.kit import DOWN, UP, Saboteur, brief, findings, recorded, report, said, train

FILE = "start-0001.jsonl"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A sound run, one with a spike at step 7 and a NaN at 9, and one that drops micro-batches."""
    root = tmp_path_factory.mktemp("runs")
    train(*kit.watched(root / "sound"), 10, clip=0.1)
    model, optimizer = kit.watched(root / "faulty")
    train(model, optimizer, 8, clip=0.1, before=Saboteur(model.get_parameter(UP), 100, [7]))
    train(model, optimizer, [9, 10], before=Saboteur(model.get_parameter(DOWN), math.nan, [9]))
    model, optimizer = kit.watched(root / "drops", every=1)
    for part in range(4):
        optimizer.zero_grad()
        kit.loss_of(model, part).backward()
    optimizer.step()
    return root


def edited(source, folder, change):
    (folder / FILE).write_bytes(change((source / FILE).read_bytes()))
    return folder


def with_header(source, folder, **changes):
    def change(raw):
        header, rest = raw.split(b"\n", 1)
        return json.dumps(json.loads(header) | changes).encode() + b"\n" + rest

    return edited(source, folder, change)


def test_it_starts_with_what_went_wrong_first_and_exits_as_doctor_does(runs):
    assert said(runs / "faulty").startswith(f"warning gradient-spike: step 7, {UP} ")
    assert brief(runs / "faulty") == [("gradient-spike", 7, UP), ("non-finite-gradient", 9, DOWN)]
    keys = ["rule", "severity", "step", "parameter", "message", "fix"]
    assert [list(each) for each in findings(runs / "faulty")] == [keys, keys]
    assert [report(runs / name).exit_code for name in ("sound", "faulty")] == [0, 1]
    assert said(runs / "sound").startswith("No findings. ")
    assert "Checks of the engine's gradients: 2," in said(runs / "sound")


@pytest.mark.parametrize(
    ("release", "zero", "cause"),
    [
        ("0.18.0", {}, "only the last of each 4"),
        ("0.16.4", {"offload_optimizer": {"device": "cpu"}}, "only the first and the last"),
        ("0.20.3", {}, None),
    ],
)
def test_doctor_names_the_cause_from_the_recorded_release(runs, tmp_path, release, zero, cause):
    config = {"zero_optimization": {"stage": 2, **zero}, "gradient_accumulation_steps": 4}
    header = {"releases": {"deepspeed": release}, "settings": {"deepspeed": config}}
    (finding,) = findings(with_header(runs / "drops", tmp_path, **header), notes=True)
    assert ("Likely cause" in finding["message"]) == bool(cause)
    assert (cause or "") in finding["message"]
    assert finding["fix"].startswith("Upgrade DeepSpeed") == bool(cause)
    # In a run that does not show it, a known fault is only a note.
    with_header(runs / "sound", tmp_path, **header)
    assert [each["severity"] for each in findings(tmp_path, notes=True)] == ["note"] * bool(cause)


def test_every_suspect_is_a_rule_of_doctor():
    assert {rule for rules in SUSPECTS.values() for rule in rules} <= set(RULES)


@pytest.mark.parametrize("tail", [b"", b"\0" * 4096], ids=["killed", "power-cut"])
def test_records_may_end_anywhere(runs, tmp_path, tail):
    raw = (runs / "faulty" / FILE).read_bytes()
    for size in range(raw.index(b"\n"), len(raw), 211):
        edited(runs / "faulty", tmp_path, lambda raw, size=size: raw[:size] + tail)
        (run,) = json.loads(report(tmp_path, "--json").stdout)["runs"]
        lines = (raw[: size + 1]).split(b"\n")[:-1]
        assert run["steps"] == sum(line.startswith(b'{"step"') for line in lines)


def test_a_damaged_line_is_named_and_the_rest_is_read(runs, tmp_path):
    edited(runs / "faulty", tmp_path, lambda raw: raw.replace(b'{"step":2,', b'{"step":[2],'))
    assert brief(tmp_path) == brief(runs / "faulty")
    assert "left out as damaged, with any finding there: line 3" in said(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_records_that_went_through_windows(runs, tmp_path, encoding):
    edited(runs / "faulty", tmp_path, lambda x: x.decode().replace("\n", "\r\n").encode(encoding))
    assert findings(tmp_path) == findings(runs / "faulty")


def test_unknown_keys_are_passed_over(runs, tmp_path):
    edited(runs / "faulty", tmp_path, lambda raw: raw.replace(b'"step":', b'"by":"me","step":'))
    assert findings(tmp_path) == findings(runs / "faulty")
    assert len(recorded(tmp_path, "loss")) == 10


def test_what_is_no_run_is_refused_with_the_cause(runs, tmp_path):
    (other := tmp_path / "other.jsonl").write_text('{"loss": 1}\n')
    later = with_header(runs / "sound", tmp_path, minimoment_watch=3)
    for path, words in [
        (tmp_path / "none", "does not exist"),
        (runs, "Did you mean .*faulty"),
        (other, "does not begin as the records"),
        (later, "later release"),
    ]:
        with pytest.raises(InputError, match=words):
            report(path)


def test_a_fault_that_a_later_start_has_redone_is_a_note(runs, tmp_path):
    shutil.copy(runs / "faulty" / FILE, tmp_path)
    header, *steps = (runs / "sound" / FILE).read_text().splitlines(keepends=True)
    (tmp_path / "start-0002.jsonl").write_text("".join([header, *steps[7:]]))
    assert brief(tmp_path) == [("gradient-spike", 7, UP)]
    assert findings(tmp_path, notes=True)[1]["message"].endswith("has redone this step.")
    assert math.isfinite(recorded(tmp_path, "loss")[10])


def test_one_bad_byte_costs_one_line_wherever_it_is(runs, tmp_path):
    raw = (runs / "faulty" / FILE).read_bytes()
    for place in (*range(5, len(raw), 397), len(raw) - 2):
        if raw[place] == ord("\n"):
            continue
        edited(runs / "faulty", tmp_path, lambda x, at=place: x[:at] + b"\xff" + x[at + 1 :])
        (run,) = json.loads(report(tmp_path, "--json").stdout)["runs"]
        line = raw[:place].count(b"\n") + 1
        assert run["steps"] >= 9
        assert f"line {line}" in run["notes"][0]


def test_a_first_line_that_does_not_parse_hides_no_finding(runs, tmp_path):
    edited(runs / "faulty", tmp_path, lambda raw: b"x" + raw[1:])
    assert brief(tmp_path) == brief(runs / "faulty")
    assert "line 1, with the names" in said(tmp_path, "--plot", tmp_path / "a.svg")


def test_another_run_in_the_folder_is_kept_apart(runs, tmp_path):
    shutil.copy(runs / "faulty" / FILE, tmp_path)
    model, optimizer = kit.watched(tmp_path, kind="qwen2")
    train(model, optimizer, 10)
    model, optimizer = kit.watched(tmp_path)
    model.lm_head.weight.data.neg_()  # the first run's shapes, with other weights
    train(model, optimizer, 10)
    result = report(tmp_path, "--json")
    assert result.exit_code == 1
    assert [run["starts"] for run in json.loads(result.stdout)["runs"]] == [1, 1, 1]
    assert brief(tmp_path) == brief(runs / "faulty")


def test_the_same_run_begun_again_has_redone_its_faults(runs, tmp_path):
    shutil.copy(runs / "faulty" / FILE, tmp_path)
    train(*kit.watched(tmp_path), 10)
    assert report(tmp_path).exit_code == 0
    assert "steps 1 to 10 in 2 starts" in said(tmp_path)


def test_a_watch_that_saw_no_step_does_not_say_no_findings(tmp_path):
    model, _ = watch = kit.watched(tmp_path)
    kit.loss_of(model, 0).backward()
    assert said(tmp_path).startswith("Nothing to judge yet. ")
    del watch


def test_records_of_version_1_are_read_and_judged_by_their_loss(tmp_path):
    """Release d1388a6 wrote these: a run at too high a rate, and one with a vector as its loss."""
    folder = Path(__file__).with_name("version_1")
    assert brief(folder / "diverged.jsonl") == [("loss-diverged", 7, None)]
    assert "had just jumped from 0.01 to 30" in said(folder / "diverged.jsonl")
    assert list(recorded(folder / "diverged.jsonl", "loss")) == [*range(1, 17)]
    report(folder / "diverged.jsonl", "--plot", tmp_path / "a.svg")
    assert "at the optimizer, after any clip" in (tmp_path / "a.svg").read_text()
    assert brief(folder / "no-loss.jsonl") == []
    assert "The loss is missing in 3 of 3 steps" in said(folder / "no-loss.jsonl")


def test_names_stay_text(runs, tmp_path):
    name = json.dumps("[red]$\\x$\x1b[2J").encode()
    edited(runs / "faulty", tmp_path, lambda raw: raw.replace(json.dumps(UP).encode(), name))
    assert r"step 7, [red]$\x$\x1b[2J" in said(tmp_path, "--plot", tmp_path / "a.svg")


def test_two_runs_part_in_the_tensor_that_a_clip_does_not_explain(runs):
    assert brief(runs / "sound", runs / "faulty", notes=True)[0] == ("runs-part", 7, UP)
    assert "The runs agree to rounding" in said(runs / "sound", runs / "sound")


def test_two_runs_differ_in_a_setting(runs, tmp_path):
    other = kit.watched(tmp_path, lambda model: torch.optim.AdamW(model.parameters(), lr=2e-3))
    train(*other, 4, clip=0.1)
    result = json.loads(report(runs / "sound", tmp_path, "--json").stdout)
    assert result["settings"] == {"optimizer.groups.0.lr": [1e-3, 2e-3]}
    assert result["findings"][0]["step"] == 2
    assert "learning rates have differed since step 1" in result["findings"][0]["message"]


def test_the_plot_marks_the_findings_and_names_the_layers(runs, tmp_path):
    report(runs / "sound", runs / "faulty", "--plot", tmp_path / "a.svg")
    drawn = (tmp_path / "a.svg").read_text()
    for words in ("gradient-spike, step 7", "non-finite-gradient, step 9", "model.layers.1"):
        assert words in drawn
    assert "before the clip" in drawn


def test_the_map_has_the_gradients_before_the_clip(runs):
    norms = _grid_of(kit.read_run(runs / "faulty")).norms
    assert norms[:, :8].max(0).argmax() == 6  # the spike at step 7, which the clip hid
    assert norms[1, 6] > 5 * norms[1, :6].max()
    assert math.isinf(norms[2, 8])
