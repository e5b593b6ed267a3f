"""Our step takes over a trainer's clip, and no other code can tell."""

import copy
import math
import weakref
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from transformers import TrainerCallback

import minimoment as mm
from minimoment.torch.deferred_clip import defer_clip
from minimoment.trainers import use_optimizer
from tests.models import tiny_qwen2
from tests.trainers.common import arguments, grad_norms, trainer_for, weights

LIMIT = 0.05


@pytest.fixture
def passes():
    """Counts the norms that torch takes of the gradients."""
    with mock.patch.object(torch, "_foreach_norm", wraps=torch._foreach_norm) as norm:
        yield norm


def torchs_clip(optimizer, parameters, max_norm):
    return torch.nn.utils.clip_grad_norm_(parameters, max_norm)


def nothing(model, norm):
    return None


def loop(clip, before=nothing, after=nothing, cls=mm.AdamFactored, limit=LIMIT, **options):
    """The weights after three steps, the norms, and what `before` and `after` the step saw."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
    optimizer, seen = cls(model, 0.01, eps=1e-3, moments="fp32", **options), []
    for batch in torch.randn(3, 5, 8):
        model(batch).square().sum().backward()
        norm = clip(optimizer, model.parameters(), limit)
        seen.append(before(model, norm))
        optimizer.step()
        seen.append(after(model, norm))
        if after is not keep_the_gradients:
            optimizer.zero_grad()
        seen.append(torch.tensor(norm.item()))
    return weights(model), [each + 0 for each in seen if each is not None]


def keep_the_gradients(model, norm):
    """The next backward pass adds to them."""


def drop_one(model, norm):
    model[0].weight.grad = None


USES = {
    "nothing": nothing,
    "the norm": lambda model, norm: float(norm),
    "values": lambda model, norm: model[0].weight.grad.clone(),
    "numpy": lambda model, norm: model[2].bias.grad.numpy(),
    "a list": lambda model, norm: torch.cat([model[0].bias.grad, model[2].bias.grad]),
    "a copy": lambda model, norm: copy.deepcopy(model[0].bias.grad),
    "kept for later": lambda model, norm: model[0].weight.grad,
    "an edit": lambda model, norm: model[0].weight.grad.data.add_(0.01).sum(),
    "dropped": drop_one,
    "a backward pass": lambda model, norm: model[0].weight.square().sum().backward(),
    "a second clip": lambda model, norm: torchs_clip(None, model.parameters(), LIMIT / 2),
}


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_gradients_finds_them_clipped(moment, use):
    uses = {moment: USES[use]}
    torch.testing.assert_close(loop(defer_clip, **uses), loop(torchs_clip, **uses))


def test_gradients_that_are_never_cleared_add_up_as_clipped_ones():
    found = loop(defer_clip, after=keep_the_gradients)
    torch.testing.assert_close(found, loop(torchs_clip, after=keep_the_gradients))


@pytest.mark.usefixtures("exact_muon")
@pytest.mark.parametrize("cls", [mm.AdamW, mm.AdamMini, mm.AdamFactored, mm.Muon])
@pytest.mark.parametrize(
    "options", [{}, {"limit": math.inf}, {"max_grad_norm": LIMIT / 2}, {"max_grad_norm": 1.0}]
)
def test_the_step_takes_the_norm_itself(passes, cls, options):
    found = loop(defer_clip, cls=cls, **options)
    assert not passes.called
    torch.testing.assert_close(found, loop(torchs_clip, cls=cls, **options))


def test_a_clip_of_other_gradients_is_left_to_torch():
    model = torch.nn.Linear(4, 4)
    model(torch.ones(4)).sum().backward()
    assert defer_clip(mm.AdamW([model.weight]), model.parameters(), 1.0) is None
    assert defer_clip(mm.AdamW(model), [model.weight], 1.0) is None
    assert type(model.weight.grad) is torch.Tensor


def test_zero_grad_frees_the_gradients():
    model = torch.nn.Linear(4, 4)
    optimizer = mm.AdamW(model)
    model(torch.ones(4)).sum().backward()
    gradient, norm = weakref.ref(model.weight.grad), defer_clip(optimizer, model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    assert gradient() is None
    assert norm.item() == pytest.approx(20**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0.25, 0])
@pytest.mark.parametrize("way", ["register", "use_optimizer"])
def test_the_trainer_has_the_same_weights_and_log(tmp_path, passes, way, limit):
    class Reader(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            norms.append(torch.cat([each.grad.view(-1) for each in model.parameters()]).norm())

    def run(*callbacks):
        optim = "adamw_factored" if way == "register" else "adamw_torch"
        args = arguments(tmp_path, optim=optim, optim_args="moments=fp32", max_grad_norm=limit)
        trainer = trainer_for(args, callbacks=list(callbacks))
        if way == "use_optimizer":
            use_optimizer(trainer, "adamw_factored")
        trainer.train()
        return weights(trainer.model), grad_norms(trainer)

    mm.register()
    norms, found = [], run()
    assert not passes.called
    with mock.patch("minimoment.torch.deferred_clip.defer_clip", return_value=None):
        expected = run()
    assert passes.called
    torch.testing.assert_close([found, run(Reader())], [expected] * 2, rtol=1e-5, atol=1e-5)
    assert norms == pytest.approx([limit] * len(norms) if limit else expected[1], rel=1e-4)


@pytest.mark.slow
def test_accelerate_clips_at_once_while_it_accumulates(passes):
    mm.register()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = tiny_qwen2()
    model, optimizer = accelerator.prepare(model, mm.AdamFactored(model))
    tokens = torch.arange(8)[None]
    for expected in (1, 1, 2, 2):
        with accelerator.accumulate(model):
            accelerator.backward(model(tokens, labels=tokens).loss)
            accelerator.clip_grad_norm_(model.parameters(), LIMIT)
            optimizer.step()
            optimizer.zero_grad()
        assert passes.call_count == expected
