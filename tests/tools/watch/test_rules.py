"""Planted faults, one process: each is found with its tensor and step. Sound runs have none."""

import logging
import math
import statistics

import pytest
import torch

import minimoment as mm
from tests.tools.watch.kit import (
    DOWN,
    OPTIMIZERS,
    UP,
    Saboteur,
    brief,
    build,
    effects,
    findings,
    loss_of,
    recorded,
    scaler,
    train,
    watched,
)


@pytest.mark.parametrize(
    ("optimizer", "kind", "options"),
    [
        ("sgd", "qwen2", {"passes": 3, "clip": 0.1}),
        ("torch", "lora", {"passes": 2, "cast": torch.bfloat16}),
        ("muon", "moe", {"clip": 0.1}),
        ("torch", "llama", {"cast": torch.float16, "scale": 2.0**24, "clip": 0.1}),
        ("fused", "llama", {"cast": torch.float16, "scale": 2.0**24}),
        ("ours", "llama", {"cast": torch.float16, "scale": 2.0**24, "passes": 2}),
    ],
)
def test_a_sound_run_has_no_findings(tmp_path, optimizer, kind, options):
    model, optimizer = watched(tmp_path, optimizer, kind)
    scaled = "scale" in options
    steps = 16 if scaled else 8
    train(model, optimizer, steps, **options, scaler=scaler(options["scale"]) if scaled else None)
    assert brief(tmp_path) == []
    assert recorded(tmp_path, "worst_gradient_error")[steps] < 1e-4
    assert all(3 < loss < 4.3 for loss in recorded(tmp_path, "loss").values())
    if scaled:
        assert recorded(tmp_path, "loss_scale")[2] == 2**23
        assert [each[:2] for each in brief(tmp_path, notes=True)] == [("non-finite-gradient", 1)]


def test_what_a_script_may_do_to_its_gradients_is_no_finding(tmp_path):
    model, optimizer = watched(tmp_path)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    weight = model.get_parameter(DOWN)

    def before(step):
        if step == 2:
            weight.register_hook(lambda gradient: gradient.triu())
        torch.autograd.grad(loss_of(model.eval(), -step), [weight])
        model.train()

    def by_value():
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)

    train(model, optimizer, 8, passes=2, before=before, clip=by_value)
    assert brief(tmp_path) == []
    assert list(recorded(tmp_path, "gradient_error")) == [4, 8]


@pytest.mark.parametrize("optimizer", ["torch", "ours"])
@pytest.mark.parametrize(
    ("factor", "rule"), [(math.nan, "non-finite-gradient"), (100, "gradient-spike")]
)
def test_a_fault_of_the_backward_pass_is_traced_through_a_clip(tmp_path, optimizer, factor, rule):
    model, optimizer = watched(tmp_path, optimizer)
    before = Saboteur(model.get_submodule(DOWN.removesuffix(".weight")), factor, [7])
    train(model, optimizer, 9, passes=2, clip=1.0, before=before)
    assert brief(tmp_path) == [(rule, 7, DOWN)]


@pytest.mark.parametrize(
    ("factor", "rule"), [(math.inf, "non-finite-gradient"), (100, "gradient-spike")]
)
def test_a_fault_after_the_backward_pass_is_told_apart(tmp_path, factor, rule):
    model, optimizer = watched(tmp_path)
    weight = model.get_parameter(UP)
    train(model, optimizer, 7, after=lambda step: step == 7 and weight.grad.mul_(factor))
    assert brief(tmp_path) == [(rule, 7, UP)]
    assert "between backward() and the optimizer" in findings(tmp_path)[0]["fix"]


def test_between_two_checks_an_overwritten_bucket_of_all_tensors_is_a_spike(tmp_path):
    model, optimizer = watched(tmp_path, every=10)
    weights = list(model.parameters())
    train(model, optimizer, 7, after=lambda n: n == 7 and [p.grad.mul_(99) for p in weights])
    (finding,) = findings(tmp_path)
    assert (finding["rule"], finding["step"]) == ("gradient-spike", 7)
    assert "not in the backward pass. The spike is in all 21 tensors" in finding["message"]


def test_a_finding_is_said_at_once_in_one_line(tmp_path, caplog):
    model, optimizer = watched(tmp_path)
    before = Saboteur(model.get_parameter(UP), math.nan, [3])
    train(model, optimizer, 3, before=before)
    ((_, level, line),) = caplog.record_tuples
    assert level == logging.ERROR
    assert line.startswith(
        f"minimoment: error non-finite-gradient at step 3, {UP}: The loss is fin"
    )
    assert "\n" not in line
    train(model, optimizer, range(4, 7), before=before)
    assert len(caplog.records) == 1


def test_a_spike_that_a_rare_batch_could_give_is_a_note(tmp_path):
    model, optimizer = watched(tmp_path)
    train(model, optimizer, 8, before=Saboteur(model.get_parameter(UP), 20, [7]))
    assert (brief(tmp_path), brief(tmp_path, notes=True)) == ([], [("gradient-spike", 7, UP)])


def test_each_of_several_spikes_is_found(tmp_path):
    model, optimizer = watched(tmp_path)
    train(model, optimizer, 12, before=Saboteur(model.get_parameter(UP), 100, [7, 11]))
    assert brief(tmp_path) == [("gradient-spike", 7, UP), ("gradient-spike", 11, UP)]


@pytest.mark.parametrize("optimizer", ["torch", "fused", "ours"])
def test_frequent_skips_and_a_collapsed_scale(tmp_path, optimizer):
    model, optimizer = watched(tmp_path, optimizer)
    before = Saboteur(model.get_parameter(UP), math.inf, [2, 4, 5, 7, *range(8, 99)])
    train(model, optimizer, 13, scaler=scaler(), before=before)
    assert brief(tmp_path) == [("steps-skipped", 8, UP), ("steps-skipped", 12, UP)]
    assert "collapsed to 4" in findings(tmp_path)[1]["message"]


def test_a_step_that_our_clip_skips_is_counted(tmp_path):
    model, optimizer = watched(tmp_path, lambda model: mm.AdamW(model, max_grad_norm=1.0))
    train(model, optimizer, 6, before=Saboteur(model.get_parameter(UP), math.nan, range(2, 7)))
    assert brief(tmp_path) == [("non-finite-gradient", 2, UP)]
    assert effects(tmp_path) == [("steps-skipped", 6, UP)]
    assert optimizer.skipped_steps == 5


def test_no_gradient_until_one_comes(tmp_path):
    model = build()
    model.spare = torch.nn.Linear(3, 1, bias=False)
    optimizer = OPTIMIZERS["torch"](model)
    mm.watch(model, optimizer, tmp_path, every=4)
    train(model, optimizer, 8)
    assert brief(tmp_path) == [("no-gradient", 4, "spare.weight")]
    train(model, optimizer, 4, before=lambda _: model.spare(torch.ones(3)).sum().backward())
    assert brief(tmp_path) == []


@pytest.mark.parametrize(("optimizer", "lost"), [("torch", True), ("ours", False)])
def test_bf16_weights_lose_small_updates_without_a_remainder(tmp_path, optimizer, lost):
    model, optimizer = watched(tmp_path, optimizer, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        weight.data.mul_(1000 if name == UP else 0.02 if "norm" in name else 1)
    train(model, optimizer, 4)
    assert brief(tmp_path) == [("updates-lost", 4, UP)] * lost


def test_the_ends_of_a_schedule_lose_no_updates(tmp_path):
    model, optimizer = watched(tmp_path, every=1)
    rates = [1e-13, 1e-12, 1e-3, 1e-3, 1e-12, 0]
    weights_before = {}

    def before(step):
        optimizer.param_groups[0].update(lr=rates[step - 1])
        weights_before[step] = [weight.detach().clone() for weight in model.parameters()]

    train(model, optimizer, 6, before=before)
    assert brief(tmp_path) == []
    pairs = zip(weights_before[4], weights_before[5], strict=True)
    exact = statistics.median(((new - old).norm() / old.norm()).item() for old, new in pairs)
    # The watch samples 512 elements of each tensor, so each of the two norms is off by about
    # 1 / sqrt(2 * 512) = 3%. The median over the tensors is closer than a single ratio.
    assert recorded(tmp_path, "update_ratio")[4] == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda weight: weight.grad[:8].normal_(std=0.01), "overwritten"),
        (lambda weight: weight.grad.zero_(), "no gradient for them"),
        (lambda weight: setattr(weight, "grad", None), "no gradient for them"),
        (lambda weight: weight.grad.mul_(0.5), "0.5 times as large"),
    ],
)
def test_a_gradient_that_is_changed_on_its_way(tmp_path, change, words):
    model, optimizer = watched(tmp_path)
    train(model, optimizer, 4, clip=0.1, after=lambda n: n == 4 and change(model.get_parameter(UP)))
    assert brief(tmp_path) == [("engine-gradients-wrong", 4, UP)]
    assert words in findings(tmp_path)[0]["message"]


@pytest.mark.parametrize(
    ("passes", "words"),
    [(3, "weights 0, 0, 1: only the last is kept"), (12, "0, 0 (5 times), 1: only the last")],
)
def test_dropped_micro_batches_are_counted(tmp_path, passes, words):
    model, optimizer = watched(tmp_path, every=1)
    for part in range(passes):
        optimizer.zero_grad()
        loss_of(model, part).backward()
    optimizer.step()
    assert words in findings(tmp_path)[0]["message"]


def test_a_forgotten_zero_grad(tmp_path):
    model, optimizer = watched(tmp_path, every=2)
    optimizer.zero_grad = lambda: None
    train(model, optimizer, 2, passes=2)
    assert findings(tmp_path)[0]["fix"] == "Call zero_grad() after each step."


@pytest.mark.parametrize("scaled", [False, True])
def test_steps_in_the_backward_pass(tmp_path, scaled):
    model, optimizer = watched(tmp_path, "ours")
    scale = scaler() if scaled else None
    optimizer.step_in_backward(accumulate=2, scaler=scale)
    train(
        model,
        optimizer,
        9,
        passes=2,
        scaler=scale,
        before=Saboteur(model.get_parameter(UP), 99, [9]),
    )
    assert brief(tmp_path) == [("gradient-spike", 9, UP)]
    assert max(recorded(tmp_path, "worst_gradient_error").values()) < 1e-4
    assert recorded(tmp_path, "optimizer_norm") == pytest.approx(
        recorded(tmp_path, "backward_norm"), rel=2e-3
    )
    assert recorded(tmp_path, "update_ratio")[4] > 0


def test_a_huge_spike_needs_only_a_short_history(tmp_path):
    model, optimizer = watched(tmp_path)
    train(model, optimizer, 4, before=Saboteur(model.get_parameter(UP), 1000, [4]))
    assert brief(tmp_path) == [("gradient-spike", 4, UP)]


def test_a_nan_that_the_script_discards_needs_no_rollback(tmp_path):
    model, optimizer = watched(tmp_path)
    (loss_of(model, 0) * math.nan).backward()
    optimizer.zero_grad()
    train(model, optimizer, 1)
    (finding,) = findings(tmp_path)
    assert finding["message"].endswith("The weights stayed finite.")
    assert "resume" not in finding["fix"]


def test_in_fp32_a_bias_before_a_norm_is_no_warning_and_a_tiny_rate_is(tmp_path):
    for lr, severity in [(0.1, "note"), (1e-12, "warning")]:
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32))
        model[0].bias.data.fill_(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        mm.watch(model, optimizer, tmp_path / severity, every=2)
        for _ in range(2):
            (model(torch.randn(16, 32)) - torch.randn(16, 32)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        (finding,) = findings(tmp_path / severity, notes=True)
        assert (finding["rule"], finding["severity"]) == ("updates-lost", severity)
