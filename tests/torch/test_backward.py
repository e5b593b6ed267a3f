"""`step_in_backward()`."""

import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import minimoment as mm
from minimoment.tools.profiling.memory import PeakMeter
from tests.models import tiny_llama
from tests.zoo import CLASSES, snapshot, weights


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("calls_step", [False, True])
@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_the_weights_are_those_of_the_ordinary_step(cls, reentrant, calls_step):
    found = []
    for early in (False, True):
        model = tiny_llama(tie_word_embeddings=True, use_cache=False).bfloat16()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        optimizer = cls(model, moments="fp8", master_bits=16)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if early:
            optimizer.step_in_backward()
        for step in range(3):
            tokens = torch.arange(step, step + 8)[None]
            model(tokens, labels=tokens).loss.backward()
            assert all((p.grad is None) == early for p in model.parameters())
            if calls_step or not early:
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
        found.append(snapshot(model, optimizer))
    assert found[0] == found[1]


@pytest.mark.slow
def test_training_holds_about_three_bytes_a_parameter():
    peaks = []
    for early in (False, True):
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(96))).bfloat16()
        optimizer = mm.AdamFactored(model, moments="fp8", master_bits=16)
        if early:
            optimizer.step_in_backward()
        for _ in range(2):
            with PeakMeter("cpu", held=[model, optimizer]) as meter:
                model(torch.ones(1, 256).bfloat16()).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        peaks.append(meter.peak_bytes / (96 * 256 * 256))
    assert peaks == pytest.approx([5, 3], abs=0.15)


@pytest.fixture
def layer():
    model = nn.Linear(3, 3)
    optimizer = mm.AdamMini(model)
    return model, optimizer, optimizer.step_in_backward()


def backward(model):
    model(torch.ones(3)).sum().backward()


def test_remove_and_a_later_group(layer):
    model, optimizer, handle = layer
    extra = nn.Parameter(torch.ones(2))
    optimizer.add_param_group({"params": [extra]})
    extra.sum().backward()
    assert extra.grad is None
    assert (extra < 1).all()
    handle.remove()
    before = weights(model)
    backward(model)
    assert torch.equal(weights(model), before)
    optimizer.step()
    assert (weights(model) < before).all()


def test_accumulation_is_refused(layer):
    model, optimizer, _ = layer
    backward(model)
    backward(model)
    with pytest.raises(ValueError, match="accumulation"):
        optimizer.step()
    backward(model)
    before = weights(model)
    with pytest.raises(ValueError, match="accumulation"):
        backward(model)
    assert torch.equal(weights(model), before)


def test_a_weight_shared_by_reentrant_checkpoints_is_refused(layer):
    hidden = torch.ones(3, requires_grad=True)
    for _ in range(2):
        hidden = checkpoint(layer[0], hidden, use_reentrant=True)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        hidden.sum().backward()


def test_a_loss_scaler_is_refused(layer):
    model, optimizer, _ = layer
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(3)).sum()).backward()
    with pytest.raises(ValueError, match="loss scaler that it was not given"):
        scaler.step(optimizer)


def test_clipping_and_a_waiting_gradient_are_refused():
    model = nn.Linear(3, 3)
    with pytest.raises(ValueError, match="max_grad_norm"):
        mm.AdamW(model, max_grad_norm=1).step_in_backward()
    backward(model)
    with pytest.raises(ValueError, match="zero_grad"):
        mm.AdamW(model).step_in_backward()


def test_a_parameter_that_is_unfrozen_later_steps():
    model = nn.Linear(3, 3)
    model.bias.requires_grad_(False)
    mm.AdamMini(model.parameters()).step_in_backward()
    gc.collect()  # the hooks alone keep this optimizer
    before = model.bias.clone()
    backward(model)
    assert torch.equal(model.bias, before)
    model.bias.requires_grad_()
    backward(model)
    assert model.bias.grad is None
    assert (model.bias < before).all()


def test_a_second_optimizer_takes_over_or_is_refused(layer):
    model, first, _ = layer
    second = mm.AdamMini(model)
    backward(model)
    with pytest.raises(ValueError, match="Another optimizer steps weight"):
        second.step()
    second.step_in_backward()
    backward(model)
    assert [int(each.state[model.weight]["step"]) for each in (first, second)] == [1, 1]


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())

    @staticmethod
    def backward(context, gradient):
        raise MemoryError


@pytest.mark.parametrize("where", ["plain", "inside a checkpoint", "after a checkpoint"])
def test_the_pass_after_a_failed_one_works(where, layer):
    model, optimizer, _ = layer

    def loss(fault):
        x = torch.ones(3, requires_grad=True)
        if where == "inside a checkpoint":
            return checkpoint(lambda x: model(fault(x)), x, use_reentrant=True).sum()
        run = model if where == "plain" else partial(checkpoint, model, use_reentrant=True)
        return run(fault(x)).sum()

    optimizer.step()
    kept = loss(Failing.apply)
    with pytest.raises(MemoryError):
        kept.backward()
    taken = int(optimizer.state[model.weight]["step"])
    for _ in range(2):
        loss(torch.clone).backward()
        optimizer.step()
    assert optimizer.state[model.weight]["step"] == taken + 2 == 3


def test_a_model_and_its_optimizer_are_freed_and_a_saved_model_has_no_optimizer():
    model = nn.Linear(3, 3)
    optimizer = mm.AdamMini(model)
    optimizer.step_in_backward()
    backward(model)
    assert b"minimoment.torch" not in pickle.dumps(model)
    alive = [weakref.ref(each) for each in (model.weight, optimizer)]
    del model, optimizer
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_weights_tied_through_data_are_refused():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight, which are tied"):
        mm.AdamW(model).step_in_backward()


@pytest.mark.slow
def test_the_trainers_idle_clipping_is_not_silent(tmp_path):
    from tests.trainers.common import arguments, trainer_for

    model = tiny_llama()
    optimizer = mm.AdamFactored(model)
    optimizer.step_in_backward()
    args = arguments(tmp_path, optim="adamw_torch", gradient_accumulation_steps=1, max_steps=1)
    with pytest.warns(UserWarning, match="max_grad_norm does nothing"):
        trainer_for(args, model, optimizers=(optimizer, None)).train()


def test_the_refusal_of_clipping_names_a_fix_that_the_optimizer_accepts():
    with pytest.raises(ValueError, match="take AdamFactored with max_grad_ratio=2"):
        mm.AdamW(nn.Linear(2, 2), max_grad_norm=1.0).step_in_backward()
