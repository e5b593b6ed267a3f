"""What watching promises of any run: no changed bit, no wait, little memory, and no failure."""

import copy
import gc
import io
import math
import tracemalloc
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import minimoment as mm
from minimoment.tools.profiling.memory import PeakMeter
from minimoment.tools.watch.measuring import meter
from minimoment.tools.watch.measuring.ranks import Exchange
from tests.heap import frozen_heap  # noqa: F401
from tests.tools.watch.kit import (
    OPTIMIZERS,
    UP,
    Saboteur,
    brief,
    build,
    loss_of,
    norms,
    read_run,
    recorded,
    scaler,
    train,
    watched,
)


def outcome(optimizer, folder=None, *, dtype=torch.float32, scaled=False, in_backward=False):
    """The weights and the random state after a run with dropout."""
    model = build().to(dtype)
    model.model.norm.register_forward_hook(lambda _, __, x: torch.dropout(x, 0.1, True))
    optimizer, scale = OPTIMIZERS[optimizer](model), scaler() if scaled else None
    if in_backward:
        optimizer.step_in_backward(accumulate=2)
    if folder:
        mm.watch(model, optimizer, folder, every=2)
    torch.manual_seed(1)
    train(model, optimizer, 4, passes=2, clip=None if in_backward else 0.1, scaler=scale)
    return [*model.parameters(), torch.get_rng_state()]


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("torch", {}),
        ("fused", {"scaled": True}),
        ("ours", {}),
        ("muon", {}),
        ("ours", {"dtype": torch.bfloat16, "in_backward": True}),
    ],
)
def test_no_bit_of_the_training_changes(tmp_path, optimizer, options):
    ours, plain = outcome(optimizer, tmp_path, **options), outcome(optimizer, **options)
    assert all(map(torch.equal, ours, plain))
    assert list(recorded(tmp_path, "gradient_error")) == [2, 4]


@pytest.mark.parametrize("optimizer", ["torch", "ours", "muon"])
def test_the_recorded_sizes_are_the_gradients_norms(tmp_path, optimizer):
    model, optimizer = watched(tmp_path, optimizer, "qwen2")
    loss = loss_of(model, 0)
    loss.backward()
    expected = {name: weight.grad.norm().item() for name, weight in model.named_parameters()}
    optimizer.step()
    assert norms(tmp_path, 1) == pytest.approx(expected, rel=1e-4)
    assert recorded(tmp_path, "loss") == {1: pytest.approx(loss.item())}


class Reads(TorchDispatchMode):
    """Counts the operators that would make the host wait for a device."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.count += not waits.isdisjoint(operator.tags)
        return operator(*args, **kwargs or {})


def test_an_ordinary_step_reads_no_value_of_a_tensor(tmp_path):
    model, scale = torch.nn.Linear(4, 4), scaler()
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.1), fused=True)
    mm.watch(model, optimizer, tmp_path)
    for _ in range(2):  # The first step also reads the settings.
        with Reads() as reads:
            scale.scale(model(torch.ones(4)).sum()).backward()
            scale.step(optimizer)
            scale.update()
            optimizer.zero_grad()
    assert reads.count == 0
    with reads:
        assert model.bias.sum().item()
    assert reads.count == 1
    assert list(recorded(tmp_path, "loss_scale")) == [1, 2]


def test_all_measuring_stays_on_the_device(tmp_path, monkeypatch):
    """Meta tensors take the path of a GPU's, and have no values that the host could read."""
    sent = []
    monkeypatch.setattr(Exchange, "send", lambda _, __, buffers: sent.append(buffers.flat_summed))
    monkeypatch.setattr(meter, "_peak_memory", lambda _: 0)
    model = torch.nn.Linear(4, 4, device="meta", dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters())
    mm.watch(model, optimizer, tmp_path, every=2)
    for _ in range(2):
        model(model.bias.detach()).sum().backward()
        optimizer.step()
    assert [each.device.type for each in sent] == ["meta", "meta"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_large_tensor_is_copied(tmp_path, dtype):
    model = torch.nn.Embedding(4096, 4096, dtype=dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    mm.watch(model, optimizer, tmp_path, every=1)
    with PeakMeter() as peak:
        model(torch.arange(4)).sum().backward()
        optimizer.step()
    assert peak.added_bytes - model.weight.nbytes < 8 << 20
    assert recorded(tmp_path, "gradient_error")[1] < 1e-6


def test_reading_the_earlier_records_reserves_no_memory(tmp_path):
    train(*watched(tmp_path), 1)
    model, optimizer = watched(tmp_path)
    tracemalloc.start()
    train(model, optimizer, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def only_warning(recwarn):
    (message,) = [str(each.message) for each in recwarn if "minimoment.watch" in str(each.message)]
    recwarn.clear()
    return message


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_gives_one_warning_and_faults_are_still_said(tmp_path, recwarn, caplog):
    model, optimizer = watched(tmp_path)
    train(model, optimizer, 2)
    (file,) = tmp_path.iterdir()
    kept = file.rename(tmp_path / "kept")
    file.symlink_to("/dev/full")
    train(model, optimizer, range(3, 7), before=Saboteur(model.get_parameter(UP), math.nan, [6]))
    assert "No space left on device" in only_warning(recwarn)
    assert "non-finite-gradient at step 6" in caplog.text
    assert list(recorded(kept, "loss")) == [1, 2]


def test_a_folder_that_cannot_be_made_gives_one_warning(tmp_path, recwarn):
    (tmp_path / "file").touch()
    assert all(map(torch.equal, outcome("torch", tmp_path / "file/a"), outcome("torch")))
    assert "cannot write to" in only_warning(recwarn)


@pytest.mark.parametrize(
    "method", ["add_backward_grad", "end_pass", "add_optimizer_grads", "finish"]
)
def test_a_failure_of_its_own_gives_one_warning(tmp_path, recwarn, monkeypatch, method):
    monkeypatch.setattr(meter.Meter, method, lambda *_, **__: 1 / 0)
    assert all(map(torch.equal, outcome("torch", tmp_path), outcome("torch")))
    assert "ZeroDivisionError" in only_warning(recwarn)


def test_an_optimizer_of_another_model_gives_one_warning(tmp_path, recwarn):
    model = build()
    other = OPTIMIZERS["torch"](build())
    mm.watch(model, other, tmp_path)
    train(model, OPTIMIZERS["torch"](model), 2)
    assert "none of the model's trained parameters" in only_warning(recwarn)


def test_a_failure_spares_the_other_hooks_and_watches(tmp_path, recwarn, monkeypatch):
    model, optimizer = watched(tmp_path / "a")
    called = []
    optimizer.register_step_post_hook(lambda *_: called.append(True))
    monkeypatch.setattr(Exchange, "send", lambda *_: 1 / 0)
    train(model, optimizer, 2)
    assert called == [True, True]
    assert "ZeroDivisionError" in only_warning(recwarn)

    monkeypatch.undo()
    mm.watch(model, stranger := OPTIMIZERS["torch"](build()), tmp_path / "b")
    mm.watch(model, optimizer, tmp_path / "c")
    train(model, optimizer, 1)
    assert not stranger.state
    assert math.isfinite(*recorded(tmp_path / "c", "loss").values())
    assert "none of the model's trained parameters" in only_warning(recwarn)


def test_a_stop_after_a_write_failure_is_reported_too(tmp_path, recwarn, monkeypatch):
    (tmp_path / "file").touch()
    model, optimizer = watched(tmp_path / "file/a")
    train(model, optimizer, 1)
    monkeypatch.setattr(meter.Meter, "finish", lambda *_: 1 / 0)
    train(model, optimizer, 1)
    first, second = (str(each.message) for each in recwarn if each.category is RuntimeWarning)
    assert "cannot write to" in first
    assert "ZeroDivisionError" in second
    recwarn.clear()


def test_remove_leaves_nothing_behind(tmp_path):
    gc.collect()

    def patched():
        return torch.autograd.backward, torch.amp.GradScaler.step, torch.save

    model, functions = build(), patched()
    optimizer = OPTIMIZERS["ours"](model)
    handle = mm.watch(model, optimizer, tmp_path)
    train(model, optimizer, 2)
    handle.remove()
    handle.remove()
    train(model, optimizer, 2)
    assert list(recorded(tmp_path, "loss")) == [1, 2]
    assert functions == patched()
    assert not any(weight._backward_hooks for weight in model.parameters())
    assert not optimizer._update_hooks
    assert not model._forward_pre_hooks


def test_a_watched_model_can_be_copied_saved_and_freed(tmp_path):
    model, optimizer = watched(tmp_path)
    train(model, optimizer, 1)
    train(*copy.deepcopy((model, optimizer)), 2)
    torch.save((model, optimizer), saved := io.BytesIO())
    assert b"minimoment" not in saved.getvalue()
    assert list(recorded(tmp_path, "loss")) == [1]
    weight = weakref.ref(model.get_parameter(UP))
    del model, optimizer
    gc.collect()
    assert weight() is None


def test_two_runs_in_one_process_keep_apart(tmp_path):
    first, second = watched(tmp_path / "a"), watched(tmp_path / "b", "sgd")
    for step in range(1, 5):
        train(*first, [step])
        train(*second, [step], passes=2)
    for name in "ab":
        assert brief(tmp_path / name) == []
        assert list(recorded(tmp_path / name, "gradient_error")) == [4]


@pytest.mark.parametrize("optimizer", ["torch", "ours"])
def test_a_resumed_run_goes_on_counting(tmp_path, optimizer):
    model, first = watched(tmp_path, optimizer)
    train(model, first, 3)
    model, second = watched(tmp_path, optimizer)
    second.load_state_dict(first.state_dict())
    train(model, second, 2)
    assert [list(start.steps) for start in read_run(tmp_path).starts] == [[1, 2, 3], [4, 5]]


def test_a_parameter_that_thaws_is_watched_from_then_on(tmp_path):
    model, optimizer = watched(tmp_path)
    weight = model.get_parameter(UP)
    train(model, optimizer, 8, before=lambda step: weight.requires_grad_(step > 5))
    assert UP not in norms(tmp_path, 5)
    assert norms(tmp_path, 6)[UP] > 0
    assert brief(tmp_path) == []


def test_a_closure_and_a_sparse_gradient(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    mm.watch(model, optimizer, tmp_path, every=2)

    def closure():
        optimizer.zero_grad()
        model(torch.tensor([1, 1, 2])).square().sum().backward()

    optimizer.step(closure)
    optimizer.step(closure=closure)
    expected = model[0].weight.grad.to_dense().norm().item()
    assert norms(tmp_path, 2)["0.weight"] == pytest.approx(expected, rel=1e-4)
    assert brief(tmp_path) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": "gpt2"}, "torch.nn.Module"),
        ({"optimizer": "adamw"}, "torch optimizer"),
        ({"optimizer": None}, "on_train_begin"),
        ({"folder": ""}, "Name a folder"),
        ({"folder": __file__}, "is a file"),
        *[({"every": every}, "whole number") for every in (0, 2.5, True, "10")],
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, change, words):
    model = torch.nn.Linear(1, 1)
    good = {"model": model, "optimizer": OPTIMIZERS["sgd"](model), "folder": tmp_path / "a"}
    with pytest.raises(ValueError, match=words):
        mm.watch(**good | change)
    assert not (tmp_path / "a").exists()
