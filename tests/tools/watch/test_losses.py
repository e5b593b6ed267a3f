"""Faults of the loss in real loops: the step, the cause, the batch and the checkpoint."""

import json
import math
import shutil

import pytest
import torch
from transformers import Trainer, TrainerCallback

import minimoment as mm
from tests.tools.watch import kit
from tests.tools.watch.kit import batch, brief, effects, findings, recorded, said, train, watched
from tests.trainers import common

BAD_ROW = 37


def adamw(lr):
    return lambda model: torch.optim.AdamW(model.parameters(), lr)


@pytest.fixture(scope="module")
def pretrained():
    """Weights that have learnt to count, and so have a low loss."""
    model = kit.build()
    train(model, adamw(1e-2)(model), range(-150, 0))
    return model.state_dict()


def fine_tune(folder, weights, lr=1e-3):
    model, optimizer = watched(folder, adamw(lr))
    model.load_state_dict(weights)
    return model, optimizer


@pytest.mark.parametrize(
    ("rate_at", "steps", "words"),
    [
        (lambda step: 1.0, [2], "no warm-up"),
        (lambda step: 1e-3 * 1.5**step, range(6, 14), "too high. It was"),
        (lambda step: 1.0 if step >= 12 else 1e-3, [13], "had just jumped from 0.001 to 1"),
    ],
)
def test_a_rate_that_ruins_the_run_is_one_story(tmp_path, pretrained, rate_at, steps, words):
    model, optimizer = fine_tune(tmp_path, pretrained)
    train(model, optimizer, 22, before=lambda n: optimizer.param_groups[0].update(lr=rate_at(n)))
    (finding,) = findings(tmp_path)
    assert (finding["rule"], finding["severity"]) == ("loss-diverged", "error")
    assert finding["step"] in steps
    assert words in finding["message"]
    assert "The tensors that moved first were " in finding["message"]
    assert f"highest {max(recorded(tmp_path, 'loss').values()):.4g} at step" in said(tmp_path)


@pytest.mark.parametrize("lr", [1e4, 1e8, 1e15])
def test_a_divergence_that_ends_in_nan_is_told_from_its_start(tmp_path, caplog, lr):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    mm.watch(model, optimizer, tmp_path)
    for step in range(1, 41):
        optimizer.param_groups[0]["lr"] = 0.01 if step < 10 else lr
        model(torch.randn(64, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert brief(tmp_path) == [("loss-diverged", 11, None)]
    rules = [rule for rule, *_ in effects(tmp_path)]
    assert (rules[0], len(rules)) == ("gradient-spike", len(set(rules)))
    assert "non-finite-loss" in rules
    assert " at step 11: The loss went from about" in caplog.text


def test_weights_that_the_script_has_changed_are_blamed(tmp_path, pretrained):
    model, optimizer = fine_tune(tmp_path, pretrained)
    train(model, optimizer, 20, before=lambda step: step == 12 and model.lm_head.weight.data.neg_())
    (finding,) = findings(tmp_path)
    assert (finding["rule"], finding["step"]) == ("loss-diverged", 12)
    assert "had just been changed, and not by the optimizer" in finding["message"]


class Watching(TrainerCallback):
    def on_train_begin(self, args, *_, model, optimizer, **__):
        self.handle = mm.watch(model, optimizer, f"{args.output_dir}/watch")

    def on_train_end(self, *_, **__):
        self.handle.remove()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def rows_of_counting(count=64):
    return [dict.fromkeys(("input_ids", "labels"), batch(row)[0]) for row in range(count)]


def run_trainer(folder, weights, rows, resume=None, **options):
    model = kit.build()
    model.load_state_dict(weights)
    options = {"optim": "adamw_torch", "learning_rate": 1e-4, "max_steps": 16} | options
    args = common.arguments(folder, **{"per_device_train_batch_size": 2} | options)
    Trainer(model, args, train_dataset=rows, callbacks=[Watching()]).train(resume and str(resume))
    return folder / "watch"


@pytest.mark.parametrize(
    "options",
    [{}, {"dataloader_num_workers": 2}, {"stream": True}, {"max_steps": 32}],
    ids=["shuffled", "workers", "stream", "two-epochs"],
)
def test_the_trainers_rows_are_named_wherever_they_fall(tmp_path, pretrained, options):
    rows = rows_of_counting()
    rows[BAD_ROW] = rows[BAD_ROW] | {"labels": torch.full((8,), -100)}
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1} | options
    options["max_steps"] = 4 * options.get("max_steps", 16)
    data = Stream(rows) if options.pop("stream", False) else rows
    found = findings(run_trainer(tmp_path, pretrained, data, **options))
    assert len(found) == options["max_steps"] // len(rows)
    for finding in found:
        assert finding["rule"] == "non-finite-loss"
        assert "The batch has no labels" in finding["message"]
        assert f"length 8; 0 labels; row {BAD_ROW} of the data set)" in finding["message"]


def test_a_garbage_batch_is_named_with_the_checkpoint_before_it(tmp_path, pretrained):
    rows, secret = rows_of_counting(), torch.tensor([59, 3, 41, 17, 53, 7, 29, 2])
    rows[50] = rows[51] = dict.fromkeys(("input_ids", "labels"), secret)
    options = {"train_sampling_strategy": "sequential", "save_strategy": "steps", "save_steps": 4}
    folder = run_trainer(tmp_path, pretrained, rows, **options)
    (finding,) = findings(folder)
    assert (finding["rule"], finding["step"]) == ("loss-spike", 13)
    assert "The batch is to blame" in finding["message"]
    place = "micro-batch 2 of 2 on rank 0 (2 sequences of length 8; 16 labels; rows 50 and 51 of"
    assert place in finding["message"]
    assert finding["fix"].endswith(f"before it is {tmp_path / 'checkpoint-12'}, of step 12.")
    assert "59,3,41" not in (folder / "start-0001.jsonl").read_text()

    shutil.rmtree(tmp_path / "checkpoint-12")
    assert "checkpoint-8, of step 8." in findings(folder)[0]["fix"]
    run_trainer(tmp_path, pretrained, rows, resume=tmp_path / "checkpoint-8", **options)
    assert [place in each["message"] for each in findings(folder, notes=True)] == [True, True]


@pytest.mark.parametrize(
    ("first", "second", "severity", "lost"),
    [
        ({}, {}, None, []),
        ({"save_only_model": True}, {}, "warning", ["optimizer's state", "schedule"]),
        ({}, {"ignore_data_skip": True}, "note", ["data's place"]),
    ],
)
def test_what_a_trainer_did_not_get_back(tmp_path, pretrained, first, second, severity, lost):
    options = {"max_steps": 12, "save_strategy": "steps", "save_steps": 6}
    run_trainer(tmp_path, pretrained, rows_of_counting(), **options, **first)
    resume = tmp_path / "checkpoint-6"
    folder = run_trainer(tmp_path, pretrained, rows_of_counting(), resume, **options, **second)
    found = findings(folder, notes=True)
    assert [(f["rule"], f["severity"], f["step"]) for f in found] == [
        ("resume-incomplete", severity, 7)
    ] * bool(lost)
    for name in "optimizer's state", "schedule", "data's place":
        assert (f"The {name} did not come back" in said(folder)) == (name in lost)


def test_a_jump_after_a_resume_is_put_down_to_the_lost_optimizer(tmp_path):
    """Adam's first step moves every weight by the whole rate, however small its gradient is."""
    torch.manual_seed(0)
    model, teacher = torch.nn.Linear(256, 4), torch.nn.Linear(256, 4).requires_grad_(False)
    model.weight.data.normal_()
    for steps in 150, 12:
        optimizer = torch.optim.Adam(model.parameters(), 0.1, betas=(0.5, 0.999), amsgrad=True)
        handle = mm.watch(model, optimizer, tmp_path)
        for inputs in torch.randn(steps, 512, 256):
            (model(inputs) - teacher(inputs)).square().mean().mul(3).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save({"model": model.state_dict()}, tmp_path / f"after-{steps}.pt")
        handle.remove()
    (finding,) = findings(tmp_path)
    assert (finding["rule"], finding["step"]) == ("loss-diverged", 152)
    assert "resumed. The optimizer's state did not come back" in finding["message"]
    assert finding["fix"].endswith("after-150.pt, of step 150.")


def test_a_run_with_no_count_of_its_own_goes_on_from_the_step_that_left_its_weights(tmp_path):
    model, optimizer = watched(tmp_path, "sgd")
    train(model, optimizer, 3)
    saved = json.dumps({name: weight.tolist() for name, weight in model.state_dict().items()})
    train(model, optimizer, [4, 5])
    model, resumed = watched(tmp_path, "sgd")
    model.load_state_dict({name: torch.tensor(x) for name, x in json.loads(saved).items()})
    resumed.load_state_dict(optimizer.state_dict())
    train(model, resumed, [4, 5, 6])
    assert [list(start.steps) for start in kit.read_run(tmp_path).starts][1] == [4, 5, 6]
    assert findings(tmp_path, notes=True) == []


def test_only_a_save_of_the_weights_is_a_checkpoint_and_one_overwritten_is_none(tmp_path):
    model, optimizer = watched(tmp_path)
    train(model, optimizer, 2)
    torch.save(model.state_dict(), tmp_path / "last.pt")
    train(model, optimizer, [3])
    torch.save({"losses": torch.ones(3)}, tmp_path / "losses.pt")
    train(model, optimizer, [4], before=kit.Saboteur(model.get_parameter(kit.UP), math.nan, [4]))
    assert findings(tmp_path)[0]["fix"].endswith("last.pt, of step 2.")
    torch.save(model.state_dict(), tmp_path / "last.pt")
    assert findings(tmp_path)[0]["fix"].endswith("but it has been overwritten.")


@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [(math.nan, None, "NaN or an inf in its inputs"), (6e4, torch.float16, "overflowed fp16")],
)
def test_why_a_loss_is_not_finite(tmp_path, value, dtype, words):
    model = torch.nn.Linear(4, 4)
    model.weight.data.fill_(1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    mm.watch(model, optimizer, tmp_path)
    for step in range(1, 6):
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            loss = model(torch.full((3, 4), value if step == 3 else 1.0)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    (finding,) = findings(tmp_path)
    assert (finding["rule"], finding["step"]) == ("non-finite-loss", 3)
    assert words in finding["message"]
    assert "(3 examples). The update has left NaN in the weights." in finding["message"]


def test_adam_in_pure_fp16_is_blamed_and_not_the_batch(tmp_path):
    train(*watched(tmp_path, dtype=torch.float16), 3)
    (finding,) = findings(tmp_path)
    assert (finding["rule"], finding["step"]) == ("non-finite-loss", 2)
    assert "eps rounds to 0" in finding["fix"]


def test_a_loss_that_cannot_be_seen_is_missing_and_not_nan(tmp_path):
    model, optimizer = watched(tmp_path / "a")
    for step in range(3):
        logits = model(batch(step)).logits
        logits.backward(torch.randn_like(logits))
        optimizer.step()
        optimizer.zero_grad()
    report = said(tmp_path / "a", "--plot", tmp_path / "a.svg")
    assert report.startswith("No findings in the gradients. ")
    assert "The loss is missing in 3 of 3 steps" in report
    assert "The loss is missing." in (tmp_path / "a.svg").read_text()
