"""Under `layerwise`, most gradients appear inside `optimizer.step()`, and may appear twice."""

import math

import pytest
import torch

import minimoment as mm
from minimoment.tools.profiling.memory import PeakMeter
from tests.models import tiny_llama
from tests.tools.watch.kit import (
    DOWN,
    Saboteur,
    brief,
    build,
    findings,
    norms,
    recorded,
    scaler,
    train,
)


def watched(folder, model, clip="exact", scale=None, limit=0.1, every=2):
    """`clip=None` is the ordinary step."""
    optimizer = mm.AdamFactored(model, lr=1e-3, eps=1e-5, moments="fp32", max_grad_norm=limit)
    if clip:
        mm.layerwise(model, optimizer, clip=clip, scaler=scale)
    if folder:
        mm.watch(model, optimizer, folder, every=every)
    return optimizer


@pytest.mark.parametrize(
    ("kind", "passes", "limit", "scaled"),
    [
        ("llama", 10, None, False),
        ("lora", 2, 0.1, False),  # `loss.backward()` gives no parameter a gradient.
        ("qwen2", 2, 0.1, True),  # It is tied.
    ],
)
def test_the_records_are_those_of_the_ordinary_step(tmp_path, kind, passes, limit, scaled):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for folder, clip in [(ours, "exact"), (theirs, None)]:
        model, scale = build(kind), scaler() if scaled else None
        optimizer = watched(folder, model, clip, scale, limit)
        unscale = (lambda: None) if scaled else None  # `train` calls `unscale_` before a clip.
        train(model, optimizer, 4, passes=passes, scaler=scale, clip=unscale)
    assert findings(ours, theirs, notes=True) == []
    assert norms(ours, 4) == pytest.approx(norms(theirs, 4), rel=1e-3)
    for figure in "loss", "optimizer_norm", "update_ratio", "backward_norm":
        # A tied weight's two gradients come apart, and are measured so.
        tolerance = 0.1 if (kind, figure) == ("qwen2", "backward_norm") else 1e-4
        assert recorded(ours, figure) == pytest.approx(recorded(theirs, figure), rel=tolerance)
    errors = recorded(ours, "worst_gradient_error")
    assert list(errors) == [2, 4]
    assert max(errors.values()) < 1e-4


def test_no_bit_of_a_predicted_clip_changes(tmp_path):
    plain, ours = build(), build()
    for model, folder in [(plain, None), (ours, tmp_path)]:
        train(model, watched(folder, model, "predicted"), 4, passes=2)
    assert all(map(torch.equal, ours.parameters(), plain.parameters()))
    assert findings(tmp_path, notes=True) == []


def test_a_nan_in_a_block_is_found(tmp_path):
    model = build()
    saboteur = Saboteur(model.get_parameter(DOWN), math.nan, {3})
    train(model, watched(tmp_path, model), 4, passes=2, before=saboteur)
    assert brief(tmp_path) == [("non-finite-gradient", 3, DOWN)]
    assert "The step was skipped" in findings(tmp_path)[0]["message"]


def test_a_lost_micro_batch_of_a_block_is_found(tmp_path):
    model, calls = build(), []

    def lose_the_first_of_three(weight):
        calls.append(None)
        if len(calls) % 3 == 1:
            weight.grad.zero_()

    model.get_parameter(DOWN).register_post_accumulate_grad_hook(lose_the_first_of_three)
    train(model, watched(tmp_path, model), 2, passes=3)
    assert brief(tmp_path) == [("engine-gradients-wrong", 2, DOWN)]
    assert "weights 0, 1, 1" in findings(tmp_path)[0]["message"]


def test_it_keeps_no_gradient_alive(tmp_path):
    def peak(folder):
        model = tiny_llama(hidden_size=256, intermediate_size=768, num_hidden_layers=6)
        optimizer = watched(folder, model, limit=None, every=1)
        with PeakMeter(held=model) as meter:
            train(model, optimizer, 2, passes=2)
        return meter.peak_bytes / model.num_parameters()

    assert peak(tmp_path) - peak(None) < 0.5  # All the gradients take 4.
