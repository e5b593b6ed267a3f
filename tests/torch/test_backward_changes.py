"""`step_in_backward()` when the groups, the tensors or the process change under it."""

import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import minimoment as mm
from tests.logs import said
from tests.zoo import CLASSES, snapshot, weights


def build(passes, cls=mm.AdamFactored, **options):
    """With no passes, the ordinary step."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    optimizer = cls(model, lr=1e-2, **options)
    if passes:
        optimizer.step_in_backward(accumulate=passes)
    return model, optimizer


def window(model, optimizer, passes=1, value=1.0):
    for _ in range(passes):
        model(torch.full((2, 8), value)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def counts(optimizer):
    return [int(state["step"]) for state in optimizer.state.values()]


def replace_the_groups(optimizer):
    optimizer.param_groups = [{**group, "lr": 0.5} for group in optimizer.param_groups]


def move_a_tensor(optimizer):
    first, second = optimizer.param_groups
    second["params"].append(first["params"].pop())


@pytest.mark.parametrize(
    "change",
    [
        replace_the_groups,
        move_a_tensor,
        lambda optimizer: optimizer.param_groups.pop(),
        lambda optimizer: optimizer.param_groups[0]["params"].pop(),
    ],
)
def test_changed_groups_step_as_in_the_ordinary_step(change):
    found = []
    for passes in (0, 1):
        model, optimizer = build(passes)
        window(model, optimizer)
        change(optimizer)
        for _ in range(2):
            window(model, optimizer)
        found.append(weights(model))
    assert torch.equal(*found)


def test_swapped_tensors_keep_their_hooks(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    found = []
    for moves in (0, 2):
        model, optimizer = build(4)
        window(model, optimizer, 4)
        for _ in range(moves):
            model.to("cpu")
            model.load_state_dict(model.state_dict())
        window(model, optimizer, 4)
        found.append(snapshot(model, optimizer))
    assert found[0] == found[1]
    assert counts(optimizer) == [8] * 8


@pytest.fixture
def handled():
    """Sets a handler of SIGTERM for one test."""
    before = signal.getsignal(signal.SIGTERM)
    yield partial(signal.signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_handler_sees_a_whole_pass(reentrant, handled):
    (model, optimizer), seen = build(1), []
    handled(handler := lambda *_: seen.append(counts(optimizer)))
    model[1].weight.register_hook(lambda _: signal.raise_signal(signal.SIGTERM))
    inputs = torch.ones(2, 8, requires_grad=True)
    checkpoint(model[1:], model[0](inputs), use_reentrant=reentrant).sum().backward()
    assert seen == [[1] * 8]
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_pass_that_fails_loses_no_signal(handled):
    (model, _), seen = build(1), []

    def fail(gradient):
        signal.raise_signal(signal.SIGTERM)
        raise MemoryError

    handled(handler := lambda *_: seen.append("handled"))
    model[1].weight.register_hook(fail)
    with pytest.raises(MemoryError):
        model(torch.ones(8)).sum().backward()
    assert seen == ["handled"]
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_compiled_training_step_trains():
    found = []
    for wrap in (lambda step: step, torch.compile(backend="eager")):
        model, optimizer = build(1)
        step = wrap(window)
        for _ in range(2):
            step(model, optimizer)
        found.append(snapshot(model, optimizer))
    assert found[0] == found[1]


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("how", ["plain", "clip_grad_norm_", "max_grad_norm", "in backward"])
def test_a_nan_batch_is_counted_logged_once_and_spoils_nothing(cls, how, caplog):
    options = {"max_grad_norm": 1.0} if how == "max_grad_norm" else {}
    model, optimizer = build(int(how == "in backward"), cls, **options)
    if how == "clip_grad_norm_":

        def clip(*_):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        optimizer.register_step_pre_hook(clip)
    for value in (1.0, torch.nan, 1.0, torch.inf):
        window(model, optimizer, value=value)
    assert optimizer.skipped_steps == 2
    (line,) = said(caplog)
    assert any(f"{name!r} was not finite" in line for name, _ in model.named_parameters())
    with pytest.warns(UserWarning, match="the last 10 steps"):
        [window(model, optimizer, value=torch.nan) for _ in range(9)]
    moments = optimizer.export_state_dict()["state"].values()
    assert all(x.isfinite().all() for state in moments for x in state.values())
    assert weights(model).isfinite().all()
