"""Sound loops that are not one pass and one step for each batch."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils import clip_grad_norm_

import minimoment as mm
from tests.tools.watch import kit
from tests.tools.watch.kit import UP, Saboteur, brief, loss_of, recorded, said, watched


def gan(critic, maker, optimizers, real):
    critic.zero_grad()
    softplus(-critic(real)).mean().backward()
    fake = maker(torch.randn(16, 4))
    softplus(critic(fake.detach())).mean().backward()
    optimizers[critic].step()
    maker.zero_grad()
    softplus(-critic(fake)).mean().backward()
    optimizers[maker].step()


def attack(critic, _, optimizers, real):
    for _ in range(10):  # more passes than a check keeps apart
        real = real.detach().requires_grad_()
        softplus(critic(real)).mean().backward()
        real = real + 0.01 * real.grad.sign()
    critic.zero_grad(set_to_none=False)
    softplus(critic(real.detach())).mean().backward()
    optimizers[critic].step()
    critic.zero_grad()


def sharpness_aware(critic, _, optimizers, real):
    softplus(critic(real)).mean().backward()
    weights = list(critic.parameters())
    with torch.no_grad():
        torch._foreach_add_(weights, changes := [0.05 * weight.grad for weight in weights])
    critic.zero_grad()
    softplus(critic(real)).mean().backward()
    with torch.no_grad():
        torch._foreach_sub_(weights, changes)
    optimizers[critic].step()
    critic.zero_grad()


def a_clip_for_each_module(critic, _, optimizers, real):
    softplus(critic(real)).mean().backward()
    clip_grad_norm_(critic[0].parameters(), 0.01)
    clip_grad_norm_(critic[2].parameters(), 0.3)
    optimizers[critic].step()
    critic.zero_grad()


def run(folder, loop, watch_maker=False):
    torch.manual_seed(0)
    critic, maker = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)), nn.Linear(4, 8)
    optimizers = {model: torch.optim.Adam(model.parameters(), 1e-3) for model in (critic, maker)}
    model = maker if watch_maker else critic
    mm.watch(model, optimizers[model], folder, every=4)
    for _ in range(12):
        loop(critic, maker, optimizers, torch.randn(16, 8) + 1)


@pytest.mark.parametrize(
    ("loop", "watch_maker"),
    [
        (gan, True),
        *((each, False) for each in (gan, attack, sharpness_aware, a_clip_for_each_module)),
    ],
)
def test_it_has_no_finding_and_is_still_checked(tmp_path, loop, watch_maker):
    run(tmp_path, loop, watch_maker)
    assert brief(tmp_path, notes=True) == []
    errors = recorded(tmp_path, "worst_gradient_error")
    assert list(errors) == [4, 8, 12]
    assert max(errors.values()) < 1e-4
    assert ("Two models train against each other" in said(tmp_path)) == (loop is gan)


def test_a_step_has_only_the_losses_of_the_passes_that_it_keeps(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = kit.OPTIMIZERS["sgd"](model)
    mm.watch(model, optimizer, tmp_path)
    for step in range(1, 12):
        (100 + 0 * model(torch.ones(4, requires_grad=True))).backward()
        optimizer.zero_grad()
        ((20 if step == 9 else 1) + 0 * model(torch.ones(4))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert recorded(tmp_path, "loss")[8] == 1
    batch = kit.read_run(tmp_path).records()[9].batch
    assert (batch.number, batch.loss) == (2, 20)


@pytest.mark.parametrize("loop", [gan, a_clip_for_each_module])
def test_a_wrong_gradient_is_still_found_in_it(tmp_path, loop):
    def faulty(critic, maker, optimizers, real):
        step = optimizers[critic].step
        optimizers[critic].step = lambda: (critic[0].weight.grad.mul_(0.5), step())
        loop(critic, maker, optimizers, real)
        del optimizers[critic].step

    run(tmp_path, faulty)
    assert brief(tmp_path)[0][:2] == ("engine-gradients-wrong", 4)


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("calls_step", [False, True])
def test_steps_in_the_backward_pass_count_with_or_without_step(tmp_path, passes, calls_step):
    model, optimizer = watched(tmp_path, "ours")
    optimizer.step_in_backward(accumulate=passes)
    saboteur = Saboteur(model.get_parameter(UP), math.nan, [3])
    for step in range(1, 5):
        saboteur(step)
        for part in range(passes):
            loss_of(model, step, part).backward()
        if calls_step:
            optimizer.step()
    assert list(recorded(tmp_path, "loss")) == [1, 2, 3, 4]
    assert brief(tmp_path) == [("non-finite-gradient", 3, UP)]


def test_steps_whose_rewards_are_all_equal_are_no_missing_gradient(tmp_path):
    model, optimizer = watched(tmp_path)
    for step in range(1, 17):
        loss = loss_of(model, step)
        ((loss - loss.detach()) * (step > 12)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert brief(tmp_path) == []


def test_the_batch_of_a_module_in_lightnings_style_is_that_of_its_network(tmp_path):
    class Wrapper(nn.Module):
        def training_step(self, inputs):
            return self.network(inputs).sum()

    model = Wrapper()
    model.network = nn.Linear(4, 1)
    optimizer = kit.OPTIMIZERS["sgd"](model)
    mm.watch(model, optimizer, tmp_path)
    model.training_step(torch.full((2, 4), math.nan)).backward()
    optimizer.step()
    assert "in its inputs. It came from micro-batch 1 on rank 0 (2 examples)" in said(tmp_path)


def test_a_compiled_model_keeps_its_one_graph(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = kit.OPTIMIZERS["sgd"](model)
    mm.watch(model, optimizer, tmp_path)
    compiled = torch.compile(lambda x: model(x).sum(), backend="eager", fullgraph=True)
    for _ in range(2):
        compiled(torch.ones(2, 4)).backward()
        optimizer.step()
    assert list(recorded(tmp_path, "loss")) == [1, 2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_watched_model_can_be_exported_to_torchscript(tmp_path):
    model, inputs = nn.Linear(4, 1), torch.ones(2, 4)
    optimizer = kit.OPTIMIZERS["sgd"](model)
    mm.watch(model, optimizer, tmp_path)
    for exported in torch.jit.script(model), torch.jit.trace(model, inputs):
        assert torch.equal(exported(inputs), inputs @ model.weight.T + model.bias)
    (model(inputs).sum() * math.nan).backward()
    optimizer.step()
    assert "(2 examples)" in said(tmp_path)
