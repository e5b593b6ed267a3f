"""Skipped steps, torch's switches, options that change mid-run, signals and forks."""

import signal
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.kernels.cpu.kernel import NumbaKernel
from tests.zoo import CLASSES, Zoo, set_gradients, snapshot, train


def test_skipped_steps_are_counted_and_a_run_of_them_warns_once(backend):
    model = nn.Linear(2, 2, bias=False)
    optimizer = mm.AdamFactored(model, max_grad_norm=1.0, backend=backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(50):
            bad = step >= 20 or step % 4 == 0
            model.weight.grad = torch.full((2, 2), float("nan") if bad else 1.0)
            optimizer.step()
            assert step >= 29 or not [each for each in caught if "skipped" in str(each.message)]
    assert len([each for each in caught if "skipped the last" in str(each.message)]) == 1
    assert optimizer.skipped_steps == 35


@pytest.mark.parametrize("cls", CLASSES)
def test_a_negated_view_is_read_as_torch_reads_it(cls, backend):
    found = []
    for view in (lambda g: g, lambda g: torch._neg_view(-g)):
        model = nn.Linear(8, 3)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        optimizer = cls(model, backend=backend)
        set_gradients(model.parameters(), 0)
        model.weight.grad = view(model.weight.grad)
        optimizer.step()
        found.append(snapshot(model, optimizer))
    assert found[0] == found[1]


@pytest.mark.slow
def test_accelerates_scheduler_waits_at_an_overflow():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), nn.Linear(2, 2)
    accelerator.scaler = torch.amp.GradScaler("cpu")
    ours = mm.AdamFactored(model, lr=1.0)
    optimizer, schedule = accelerator.prepare(ours, torch.optim.lr_scheduler.StepLR(ours, 1, 0.5))
    rates = []
    for size in (1.0, float("inf"), 1.0):
        accelerator.backward(model(torch.full((2,), size)).sum())
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        rates.append(ours.param_groups[0]["lr"])
    accelerator.state._reset_state(reset_partial_state=True)
    assert (rates, ours.skipped_steps) == ([0.5, 0.5, 0.25], 1)


@pytest.mark.parametrize("cls", CLASSES)
def test_torchs_switches_are_accepted_where_they_change_nothing(cls):
    found = []
    for switches in ({}, {"fused": True, "foreach": False, "amsgrad": False, "capturable": True}):
        model = Zoo()
        train(model, optimizer := cls(model, **switches), 2)
        found.append(snapshot(model, optimizer))
    assert found[0] == found[1]
    for name in ("amsgrad", "maximize", "differentiable"):
        with pytest.raises(ValueError, match=f"no {name}=True"):
            cls(Zoo(), **{name: True})
    with pytest.raises(TypeError, match="fusde"):
        cls(Zoo(), fusde=True)


@pytest.mark.parametrize("cls", CLASSES)
def test_an_update_hook_sees_each_sum_of_squares_and_changes_no_bit(cls):
    (model, optimizer), (steady, reference) = ((m, cls(m)) for m in (Zoo(), Zoo()))
    seen = {}

    def observe(inputs, norms):
        for each in norms:
            names = (info.name for info in each.parameters)
            seen.update(zip(names, each.values.tolist(), strict=True))

    optimizer.register_update_hook(observe)
    train(model, optimizer, 2), train(steady, reference, 2)
    squares = {name: float(p.grad.square().sum()) for name, p in model.named_parameters()}
    assert seen == pytest.approx(squares, rel=1e-5)
    assert snapshot(model, optimizer) == snapshot(steady, reference)


def test_max_grad_ratio_has_a_default_for_each_class():
    assert [cls(Zoo()).max_grad_ratio for cls in CLASSES] == [None, None, 10, 10]
    with pytest.raises(ValueError, match="needs a shared v"):
        mm.AdamW(Zoo(), max_grad_ratio=2)


@pytest.mark.parametrize(
    ("where", "key", "value"),
    [
        ("group", "lr", -1e-2),
        ("group", "betas", (1.0, 0.9)),
        ("group", "eps", float("nan")),
        ("group", "weight_decay", "0.1"),
        ("group", "maximize", True),
        ("group", "max_grad_norm", 0),
        ("optimizer", "max_grad_norm", 0),
        ("optimizer", "max_grad_ratio", -1),
    ],
)
def test_a_value_set_mid_run_is_refused_as_the_constructor_would(where, key, value):
    model = Zoo()
    train(model, optimizer := mm.AdamMini(model), 1)
    (optimizer.param_groups[1] if where == "group" else vars(optimizer))[key] = value
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=key):
        optimizer.step()
    assert snapshot(model, optimizer)[0] == before[0]


def test_ctrl_c_comes_after_the_whole_step(monkeypatch):
    (model, optimizer), (steady, reference) = ((m, mm.AdamMini(m)) for m in (Zoo(), Zoo()))
    train(steady, reference, 1)
    apply, handler = NumbaKernel.apply, signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        apply(*arguments)

    monkeypatch.setattr(NumbaKernel, "apply", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, 1)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert snapshot(model, optimizer) == snapshot(steady, reference)


def test_work_grows_in_step_with_the_number_of_groups():
    def calls(count):
        named = [(f"w{i}", nn.Parameter(torch.ones(2, 2))) for i in range(count)]
        set_gradients([p for _, p in named], 0)
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace if "minimoment" in frame.f_code.co_filename else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            optimizer = mm.AdamMini([{"params": [pair]} for pair in named])
            optimizer.step(), optimizer.step(), optimizer.describe()
            optimizer.load_state_dict(optimizer.state_dict())
        finally:
            sys.settrace(before)
        return lines

    calls(1)
    assert calls(200) < 4.1 * calls(50)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_child_that_is_forked_before_the_first_step_steps():
    program = """
import os, signal, torch
torch.set_num_threads(2)
weights = [torch.nn.Parameter(torch.ones(128, 128)) for _ in range(160)]
torch.ones(1 << 22).exp()
if not os.fork():
    signal.alarm(120)
    import minimoment as mm
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    mm.AdamFactored(weights, lr=0.25, weight_decay=0).step()
    os._exit(int(abs(weights[-1][-1, -1].item() - 0.75) > 1e-4))
print(os.wait()[1])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["0"], result.stderr
