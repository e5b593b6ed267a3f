"""The rules about the loss, on made-up series: each shape gets its rule, its step and its cause."""

import math

import numpy as np
import pytest

from minimoment.tools.watch.losses.rules import LossRules
from minimoment.tools.watch.readings import MicroBatch
from minimoment.tools.watch.reporting.story import _without_mixture
from minimoment.tools.watch.step_record import StepRecord

SEEDS = range(20)


def noisy(seed, level, noise=0.08):
    return np.asarray(level) * np.random.default_rng(seed).lognormal(0, noise, len(level))


def judged(losses, batches=None, **metrics):
    """The errors and warnings. A metric is one number, or one for each step."""
    metrics = {"loss": losses, "lr": 1e-4, "update_ratio": 1e-4, "backward_norm": 1} | metrics
    columns = {name: np.broadcast_to(values, len(losses)) for name, values in metrics.items()}
    rules, troubles = LossRules({}, 1), []
    for index in range(len(losses)):
        values = {name: float(column[index]) for name, column in columns.items()}
        troubles += rules.add(StepRecord(index + 1, values, batch=(batches or {}).get(index + 1)))
    troubles = _without_mixture([*troubles, *rules.ongoing()], len(losses))
    return [each.finding for each in troubles if each.finding.severity != "note"]


def only(findings):
    (finding,) = findings
    return finding


def sound_series(seed):
    random, steps = np.random.default_rng(seed), np.arange(300)
    labels = random.choice([1, 200], 300, p=[0.03, 0.97])
    cycle = 1 - steps % 100 / 100
    return {
        "a batch of 1": (noisy(seed, [2] * 300, 0.35), {}),
        "few labels": (np.where(labels == 1, 9, noisy(seed, [2] * 300)), {"labels": labels}),
        "blocks, with LoRA": (noisy(seed, 1.2 + 2 * (steps // 60 % 2)), {"update_ratio": 0.01}),
        "a rare data set": (noisy(seed, np.where(labels == 1, 3.5, 1.2), 0.03), {}),
        "two data sets, far apart": (
            noisy(
                seed, 0.1 + 5 * 0.95**steps + 3 * random.integers(2, size=300) * (1 - 0.95**steps)
            ),
            {"update_ratio": 0.01},
        ),
        "a new task": (
            noisy(
                seed,
                np.where(steps < 150, 2 + 3 * 0.9**steps, 2 + 4 * 0.9 ** (steps - 150.0)),
                0.03,
            ),
            {"update_ratio": 0.01},
        ),
        "a rare hard data set": (noisy(seed, np.where(steps % 37 == 9, 5, 0.8), 0.05), {}),
        "epochs": (noisy(seed, 3 - steps // 100), {}),
        "restarts": (noisy(seed, 0.1 + cycle), {"lr": cycle, "update_ratio": cycle / 100}),
        "sorted by length": (
            noisy(seed, 1.2 * 2.5 ** (steps % 50 / 50)),
            {"labels": 500 / 10 ** (steps % 50 / 50), "update_ratio": 0.01},
        ),
        "rare wrong answers": (0.7 * 0.97**steps + 2.5 * (labels == 1), {}),
        "DPO with a batch of 1": (
            np.logaddexp(0, -random.normal(steps / 100, steps / 110)),
            {"update_ratio": 0.01},
        ),
        "around zero": (random.normal(0, 0.3, 300) * (steps > 20), {}),
        "a KL term from zero": (noisy(seed, steps / 200, 0.4), {"update_ratio": 0.01}),
        "negative": (random.normal(-10 + steps / 30, 1), {"update_ratio": 0.01}),
    }


@pytest.mark.parametrize("name", sound_series(0))
def test_a_sound_series_raises_no_alarm(name):
    for seed in SEEDS:
        losses, metrics = sound_series(seed)[name]
        assert judged(losses, **metrics) == [], seed


def test_the_noise_of_a_long_run_raises_no_alarm():
    assert judged(noisy(0, [2] * 40_000, 0.25), update_ratio=0.01) == []


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_bad_batches_are_blamed(length, noise):
    for seed in SEEDS:
        losses = noisy(seed, [2] * 80, noise)
        losses[40 : 40 + length] = 13
        finding = only(judged(losses))
        assert (finding.rule, finding.severity, finding.step) == ("loss-spike", "warning", 41)
        assert "to blame" in finding.message
        assert "The weights are" not in finding.message


@pytest.mark.parametrize("after", [[3.9], [2, 2, 3.9]])
def test_a_hard_batch_soon_after_a_spike_is_not_counted_with_it(after):
    finding = only(judged(noisy(0, [2] * 40 + [13, *after] + [2] * 9)))
    assert "The batch is to blame" in finding.message


def test_a_hard_batch_soon_before_a_spike_does_not_date_it():
    assert only(judged(noisy(0, [2] * 40 + [3.9, 2, 13] + [2] * 9))).step == 43


def test_a_spike_that_fades_is_of_the_weights():
    for seed in SEEDS:
        losses = noisy(seed, [2] * 40 + [9, 6, 4, 3] + [2] * 20, 0.03)
        finding = only(judged(losses))
        assert (finding.rule, finding.step) == ("loss-spike", 41)
        assert "The weights are to blame" in finding.message


def test_a_spike_at_the_last_step_is_not_blamed_yet():
    assert "The next steps will tell" in only(judged([2] * 20 + [13])).message


def test_each_of_several_bad_batches_is_found():
    losses = noisy(0, [2] * 80)
    losses[[20, 30, 60]] = 13
    assert [finding.step for finding in judged(losses)] == [21, 31, 61]


def test_one_bad_micro_batch_of_four_is_found_by_its_own_loss():
    losses = noisy(0, [2] * 40 + [4.75] + [2] * 9)
    batches = {41: MicroBatch(rank=1, number=2, labels=500, loss=13.0)}
    assert judged(losses) == []
    assert "micro-batch 2 of 2 on rank 1" in only(judged(losses, batches, passes=2)).message


def test_a_slow_divergence_is_dated_from_where_it_left_the_noise():
    for seed in SEEDS:
        losses = noisy(seed, np.interp(np.arange(400), [0, 100, 300], [2.5, 2.5, 7.5]), 0.03)
        finding = only(judged(losses, update_ratio=3e-3))
        assert (finding.rule, finding.severity) == ("loss-diverged", "error")
        assert 100 < finding.step < 125
        assert "too high. It was 0.0001 when the rise began, and not warming up" in finding.message
        assert finding.fix == "Try a peak learning rate of 3e-5."


def test_a_divergence_is_not_dated_from_the_high_losses_of_the_start():
    for seed in SEEDS:
        level = np.interp(np.arange(300), [0, 60, 150, 250], [10, 3, 2.5, 7])
        assert 150 < only(judged(noisy(seed, level, 0.03), update_ratio=0.01)).step < 170


def test_a_batch_that_scores_worse_than_the_untrained_model_did_is_a_warning():
    losses = noisy(0, np.interp(np.arange(100), [0, 30], [4.9, 3]), 0.03)
    losses[70] = 6.3
    assert only(judged(losses)).step == 71


def test_a_jump_while_the_rate_climbs_is_not_put_down_to_the_data():
    losses = [2.4, 1.7, 1.5, 3, 3.1, 3, 10.4, 6.7, 12.5, 9.2, 11, 10.4, 11.2, 15.5, 12.4, 15]
    finding = only(judged(losses, lr=np.arange(16) / 1000, update_ratio=0.01))
    assert finding.step in range(4, 8)
    assert "too high" in finding.message


def test_a_divergence_that_heals_is_a_warning():
    finding = only(judged([2] * 30 + [*np.geomspace(20, 2, 40)] + [2] * 30))
    assert (finding.rule, finding.severity, finding.step) == ("loss-diverged", "warning", 31)
    assert "was back at step 6" in finding.message


def test_garbage_from_some_step_on_is_put_down_to_the_data():
    for seed in SEEDS:
        finding = only(judged(noisy(seed, [2] * 50 + [12] * 30, 0.05)))
        assert (finding.rule, finding.step) == ("loss-diverged", 51)
        assert "the data changed here" in finding.message


def test_a_loss_around_zero_that_explodes_is_found():
    losses = np.random.default_rng(0).normal(0, 0.1, 60)
    losses[40] = 500
    assert only(judged(losses)).step == 41


@pytest.mark.parametrize("seed", range(50))
def test_no_series_breaks_the_rules(seed):
    random = np.random.default_rng(seed)
    values = [0, -1, 1e-30, 1e38, -1e38, math.nan, 1, 2, 2, 2, 30]

    def series():
        return np.repeat(random.choice(values, 40), random.integers(1, 12, 40))[:40].tolist() * 4

    findings = judged(series(), lr=series(), update_ratio=series(), labels=series())
    assert all(1 <= finding.step <= 160 and finding.fix for finding in findings)
