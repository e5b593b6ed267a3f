"""With fp32 moments we take the steps of the implementations that people already use."""

import copy

import pytest
import torch

import minimoment as mm
from tests.models import tiny_qwen2
from tests.zoo import distance, weights

OPTIONS = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}


def gap(build_theirs, build_ours):
    """The distance after 30 steps on the real gradients of their model."""
    theirs = tiny_qwen2()
    ours, start = copy.deepcopy(theirs), weights(theirs)
    optimizers = build_theirs(theirs), build_ours(ours)
    for step in range(30):
        tokens = torch.randint(257, (2, 16), generator=torch.Generator().manual_seed(step))
        theirs.zero_grad()
        theirs(tokens, labels=tokens).loss.backward()
        for source, target in zip(theirs.parameters(), ours.parameters(), strict=True):
            target.grad = source.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    return distance(weights(ours), weights(theirs), start)


def test_adamw_is_torchs():
    def ours(model):
        return mm.AdamW(model.parameters(), moments="fp32", **OPTIONS)

    assert gap(lambda model: torch.optim.AdamW(model.parameters(), **OPTIONS), ours) < 1e-4


def test_adam_mini_is_the_packages():
    package = pytest.importorskip("adam_mini")

    def theirs(model):
        sizes = {"dim": 64, "n_heads": 4, "n_kv_heads": 2}
        return package.Adam_mini(model.named_parameters(), **sizes, **OPTIONS)

    assert gap(theirs, lambda model: mm.AdamMini(model, moments="fp32", **OPTIONS)) < 1e-4


@pytest.mark.parametrize("cls", [mm.AdamW, mm.AdamMini, mm.AdamFactored])
def test_the_defaults_and_a_scalar_step_are_torchs(cls):
    found = []
    for build in (torch.optim.AdamW, cls):
        scalar = torch.nn.Parameter(torch.tensor(1.0))
        defaults = build([scalar]).defaults
        scalar.grad = torch.tensor(0.3)
        build([scalar], lr=0.1, weight_decay=0.5).step()
        found.append(([defaults[key] for key in OPTIONS], scalar.item()))
    assert found[1] == (found[0][0], pytest.approx(found[0][1], rel=2e-7))
