"""Outliers, skipped steps, options that change mid-run, and signals."""

import signal

import numpy as np
import pytest

from minimoment.kernels.cpu.kernel import NumbaKernel
from tests.logs import said
from tests.oracle import Oracle
from tests.paddle.kit import CLASSES, mp, nn, paddle, values


def step(layer, optimizer, gradient):
    layer.weight.grad = paddle.to_tensor(gradient, "float32")
    optimizer.step()


def gradients(count):
    return np.random.default_rng(0).standard_normal((count, 16, 24))


@pytest.mark.parametrize("backend", ["numba", "portable"])
def test_max_grad_ratio_follows_the_oracle(backend):
    layer, all_steps = nn.Linear(16, 24, bias_attr=False), gradients(4)
    optimizer = mp.AdamFactored(parameters=layer, moments="fp32", backend=backend)
    oracle, all_steps[2, 3, 5] = Oracle(values(layer.weight), "factored", ratio=10), 1e4
    for gradient in all_steps:
        step(layer, optimizer, gradient)
        oracle.step(gradient)
    np.testing.assert_allclose(values(layer.weight), oracle.w, rtol=0, atol=2e-7)


@pytest.mark.parametrize("backend", ["numba", "portable"])
@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("outlier", [1e20, np.nan])
def test_an_overflow_or_a_nan_hurts_no_weight_and_is_counted(cls, outlier, backend, caplog):
    layer, all_steps = nn.Linear(16, 24, bias_attr=False), gradients(3)
    optimizer, all_steps[1, 3, 5] = cls(parameters=layer, moments="fp8", backend=backend), outlier
    for gradient in all_steps:
        step(layer, optimizer, gradient)
    assert (abs(values(layer.weight)) < 1).all()
    assert optimizer.skipped_steps == 1
    assert ["'weight' was not finite" in line for line in said(caplog)] == [True]


def test_a_nan_in_a_weight_that_pipeline_stages_share_is_counted(caplog):
    layer, (gradient,) = nn.Linear(16, 24, bias_attr=False), gradients(1)
    layer.weight.is_firstly_shared, gradient[3, 5] = True, np.nan
    step(layer, optimizer := mp.AdamW(parameters=layer), gradient)
    assert optimizer.skipped_steps == 1
    assert ["'weight' was not finite" in line for line in said(caplog)] == [True]


def test_a_handler_sees_a_whole_backward_pass():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    optimizer, seen = mp.AdamFactored(parameters=model), []
    optimizer.step_in_backward()

    def handler(*_):
        seen.append([int(state["step"]) for state in optimizer._states.states.values()])

    model[1].weight.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        model(paddle.ones([2, 8])).sum().backward()
        assert (seen, signal.getsignal(signal.SIGUSR1)) == ([[1] * 8], handler)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_skipped_steps_are_counted_and_a_run_of_them_warns():
    layer = nn.Linear(16, 24, bias_attr=False)
    optimizer = mp.AdamMini(parameters=layer, grad_clip=nn.ClipGradByGlobalNorm(1.0))
    step(layer, optimizer, gradients(1)[0])
    with pytest.warns(UserWarning, match="skipped the last 10 steps"):
        [step(layer, optimizer, gradient * np.nan) for gradient in gradients(20)]
    assert optimizer.skipped_steps == 20


@pytest.mark.parametrize(("key", "value"), [("_learning_rate", -0.1), ("_beta1", 1.0)])
def test_a_value_set_mid_run_is_refused(key, value):
    layer = nn.Linear(16, 24, bias_attr=False)
    optimizer, before = mp.AdamMini(parameters=layer), values(layer.weight)
    setattr(optimizer, key, value)
    with pytest.raises(ValueError, match=r"lr must be|betas must be"):
        step(layer, optimizer, gradients(1)[0])
    assert (values(layer.weight) == before).all()


def test_ctrl_c_comes_after_all_groups_have_stepped(monkeypatch):
    layer = nn.Linear(3, 3)
    optimizer = mp.AdamW(parameters=[{"params": [p]} for p in layer.parameters()])
    layer(paddle.ones([3])).sum().backward()
    apply, handler = NumbaKernel.apply, signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(
        NumbaKernel, "apply", lambda *given: (signal.raise_signal(signal.SIGINT), apply(*given))
    )
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    signal.signal(signal.SIGINT, handler)
    assert (values(layer.bias) < 0).all()


def test_two_parameters_over_one_memory_both_step_as_in_torch():
    first, second = (nn.Linear(4, 4, bias_attr=False).weight for _ in range(2))
    first._share_buffer_to(second)
    before = values(first)
    for parameter in (first, second):
        parameter.grad = paddle.ones([4, 4])
    mp.AdamW(parameters=[first, second], weight_decay=0.0).step()
    np.testing.assert_allclose(values(first), before - 2e-3, atol=1e-6)
