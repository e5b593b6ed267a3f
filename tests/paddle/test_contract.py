"""Paddle's arguments mean what they mean to its own AdamW, or are refused by name."""

import doctest
import inspect

import numpy as np
import pytest

from minimoment.core.errors import InputError
from tests.paddle import kit
from tests.paddle.kit import assert_same, llama, mp, nn, paddle, train


def two_groups(parameters):
    second = {"learning_rate": 0.3, "beta1": 0.5, "weight_decay": 0.4, "epsilon": 1e-3}
    clip = {"grad_clip": nn.ClipGradByValue(0.2)}
    return [{"params": parameters[:4]}, {"params": parameters[4:], **second, **clip}]


def with_attributes(parameters):
    parameters[1].optimize_attr["learning_rate"] = 0.25
    parameters[2].need_clip = False
    parameters[3].regularizer = paddle.regularizer.L2Decay(0.5)
    parameters[4].stop_gradient = True
    return parameters


CASES = {
    "defaults": (list, {}),
    "decay": (list, {"weight_decay": 0.5, "apply_decay_param_fun": lambda name: "b_" in name}),
    "global norm": (list, {"grad_clip": nn.ClipGradByGlobalNorm(1.0), "epsilon": 1e-2}),
    "norm": (list, {"grad_clip": nn.ClipGradByNorm(1.0), "epsilon": 1e-2}),
    "groups": (two_groups, {"grad_clip": nn.ClipGradByGlobalNorm(1.0), "epsilon": 1e-2}),
    "attributes": (with_attributes, {"grad_clip": nn.ClipGradByGlobalNorm(1.0), "epsilon": 1e-2}),
    "tensor betas": (list, {"beta1": paddle.to_tensor([0.9]), "beta2": paddle.to_tensor([0.999])}),
}


@pytest.mark.parametrize("case", CASES)
def test_steps_as_paddles_adamw_does(case):
    arrange, options = CASES[case]
    results = []
    for cls, own in ((paddle.optimizer.AdamW, {}), (mp.AdamW, {"moments": "fp32"})):
        model, schedule = llama(), paddle.optimizer.lr.LinearWarmup(0.01, 3, 0.0, 0.01)
        optimizer = cls(schedule, parameters=arrange(model.parameters()), **options, **own)
        for step in range(6):
            kit.feed(model, step)
            if step in (0, 3):
                model.parameters()[5].clear_gradient(False)
            optimizer.step()
            schedule.step()
        results.append(kit.weights(model))
    assert_same(*results, 1e-6)


def test_has_the_signature_of_paddles_adamw():
    theirs, ours = (inspect.signature(c).parameters for c in (paddle.optimizer.AdamW, mp.AdamMini))
    assert [(p.name, p.default) for p in theirs.values()] == [
        (p.name, p.default) for p in ours.values() if p.kind is not p.KEYWORD_ONLY
    ]


def test_minimize_set_lr_lr_ratio_and_clear_grad():
    layer = nn.Linear(3, 2)
    start = kit.weights(layer)
    optimizer = mp.AdamMini(parameters=layer, weight_decay=0, lr_ratio=lambda p: p.ndim)
    optimizer.set_lr(0.125)
    loss = layer(paddle.ones([3])).sum()
    loss.backward()
    optimizer.minimize(loss)
    moved = {"weight": start["weight"] - 0.25, "bias": start["bias"] - 0.125}
    assert_same(kit.weights(layer), moved, 1e-6)
    layer.bias.main_grad = paddle.ones([2])
    optimizer.clear_grad()
    assert not layer.weight.grad.numpy().any()
    assert not layer.bias.main_grad.numpy().any()
    optimizer.clear_gradients(False)
    assert layer.weight.grad is layer.bias.main_grad is None


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({}, 0),
        ({"multi_precision": True}, 2),
        ({"master_bits": 32}, 2),
        ({"multi_precision": True, "master_bits": 24}, 1),
        ({"multi_precision": True, "master_bits": 16}, 0),
    ],
)
def test_master_bits_follows_multi_precision_unless_given(options, extra):
    layer = nn.Linear(10, 10, bias_attr=False).to(dtype="bfloat16")
    optimizer = mp.AdamMini(parameters=layer, **options)
    train(layer, optimizer, [0])
    assert optimizer.describe().state_bytes == 100 * (2 + extra) + 4 * 10 + 20
    assert ("master_weights" in optimizer.state_dict()) == optimizer._multi_precision == (extra > 0)


def test_follows_a_model_that_is_cast_and_a_group_that_is_added():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    model = nn.Sequential(first, second)
    groups = [{"params": first.parameters()}]
    optimizer = mp.AdamMini(0.01, parameters=groups, model=model, multi_precision=True)
    oracle = kit.oracle(mp.AdamMini, "weight", kit.values(first.weight), lr=0.01)
    before = train(model, optimizer, [0])
    model.to(dtype="float16")
    optimizer._add_param_group({"params": second.parameters()})
    after = train(model, optimizer, [1, 2])
    for step in range(3):
        oracle.step(kit.gradients(model, step)["0.weight"])
    np.testing.assert_allclose(after["0.weight"], oracle.w, 0, 1e-3)
    assert np.abs(after["1.weight"] - before["1.weight"]).max() > 0.01
    assert optimizer.describe()[2].name == "1.weight"


def test_a_stale_backward_pass_fares_as_under_paddles_adamw():
    outcomes = []
    for cls in (paddle.optimizer.AdamW, mp.AdamW):
        layer = nn.Linear(3, 3)
        loss = layer(layer(paddle.ones([3]))).sum()
        loss.backward(retain_graph=True)
        cls(parameters=layer.parameters()).step()
        try:
            loss.backward()
            outcomes.append("ran")
        except RuntimeError:
            outcomes.append("refused")
    assert outcomes[0] == outcomes[1]


def test_a_gradient_that_is_not_finite_skips_a_clipped_step():
    layer = nn.Linear(3, 2)
    optimizer = mp.AdamMini(parameters=layer, grad_clip=nn.ClipGradByGlobalNorm(1.0))
    before = train(layer, optimizer, [0])
    layer.bias.grad = paddle.to_tensor([1.0, float("inf")])
    optimizer.step()
    assert_same(kit.weights(layer), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": True}, "amsgrad"),
        ({"lazy_mode": True}, "lazy_mode"),
        ({"use_lowprecision_moment": True}, "moments="),
        ({"moments": "fp16"}, "Choose from"),
        ({"master_bits": 8}, "master_bits"),
        ({"backend": "cuda"}, "backend"),
        ({"learning_rate": -1.0}, "0 or more"),
        ({"beta2": 1.0}, "below 1"),
        ({"weight_decay": None}, "weight_decay"),
        ({"parameters": []}, "no parameter"),
        ({"blocks": {"*.q": "head"}}, "matches no parameter"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        mp.AdamMini(**{"parameters": nn.Linear(2, 2), **options})


def test_bad_parameters_are_refused():
    with pytest.raises(InputError, match="weight is float64"):
        mp.AdamW(parameters=nn.Linear(2, 2).to(dtype="float64"))
    with pytest.raises(InputError, match="not of one group"):
        mp.AdamW(parameters=[{"params": nn.Linear(2, 2).parameters(), "moments": "fp8"}])
    with pytest.raises(InputError, match="both named"):
        mp.AdamW(parameters=llama().parameters() + llama().parameters())


def test_a_refused_step_changes_nothing():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 3))
    groups = [{"params": model[1].parameters()}, {"params": model[0].parameters()}]
    optimizer, before = mp.AdamW(parameters=groups), kit.weights(model)
    model(paddle.to_tensor([1, 2])).sum().backward()
    with pytest.raises(InputError, match="sparse=False"):
        optimizer.step()
    assert_same(kit.weights(model), before)


def test_static_graphs_are_refused():
    paddle.enable_static()
    try:
        with pytest.raises(InputError, match="static graphs"):
            mp.AdamW()
    finally:
        paddle.disable_static()


def test_docstrings():
    assert doctest.testmod(mp.optimizers) == (0, 10)
