"""Small updates survive narrow formats. These take thousands of steps, so they use one back end;
the last test holds the others to the same bits."""

import pytest
import torch

import minimoment as mm
from tests.zoo import ADAMS, CLASSES, SOME_FORMATS, Zoo, master, train, weights

NARROW = [(dtype, bits) for dtype in (torch.bfloat16, torch.float16) for bits in (32, 24, 16)]


def movement(cls, dtype, start, gradient_at, steps, **options):
    """The mean change of a matrix whose weights begin around `start`."""
    spread = torch.linspace(0.6, 1.4, 256 * 128).view(256, 128)
    parameter = torch.nn.Parameter((start * spread).bfloat16().to(dtype))
    before = parameter.double().mean().item()
    optimizer = cls([parameter], **options)
    parameter.grad = torch.zeros_like(parameter)
    for step in range(steps):
        if step == 0 or gradient_at(step) != gradient_at(step - 1):
            parameter.grad.fill_(gradient_at(step))
        optimizer.step()
    return master(parameter, optimizer.state[parameter]).mean() - before


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "bits"), NARROW)
@pytest.mark.parametrize(
    ("start", "gradient", "options"),
    [
        (1.0, 0.0, {"lr": 1e-3, "weight_decay": 0.1}),
        (0.02, 0.0, {"lr": 2e-5, "weight_decay": 0.1}),
        (1.0, 1.0, {"lr": 1e-5, "weight_decay": 0}),
        (0.02, 1.0, {"lr": 2e-6, "weight_decay": 0}),
        (0.02, 1.0, {"lr": 6e-7, "weight_decay": 0}),
    ],
)
def test_decay_and_small_rates_move_16_bit_weights(dtype, bits, start, gradient, options):
    found = movement(
        mm.AdamMini, dtype, start, lambda _: gradient, 2000, master_bits=bits, **options
    )
    decay = (1 - options["lr"] * options["weight_decay"]) ** 2000 - 1
    assert found == pytest.approx(start * decay - gradient * options["lr"] * 2000, rel=0.05)


@pytest.mark.parametrize("cls", ADAMS)
@pytest.mark.parametrize("moments", ["bf16", "fp8"])
def test_v_follows_gradients_that_shrink_tenfold(cls, moments):
    def gradient_at(step):
        return 1.0 if step < 300 else 0.1

    options = {"lr": 1e-4, "weight_decay": 0}
    expected = movement(torch.optim.AdamW, torch.float32, 1.0, gradient_at, 3000, **options)
    found = movement(cls, torch.bfloat16, 1.0, gradient_at, 3000, moments=moments, **options)
    assert found == pytest.approx(expected, rel=0.01)


def test_a_bf16_v_decays():
    parameter = torch.nn.Parameter(torch.ones(4096))
    parameter.grad = torch.zeros(4096)
    optimizer = mm.AdamW([parameter])
    optimizer.step()
    v = optimizer.state[parameter]["exp_avg_sq"].fill_(1)
    for _ in range(1000):
        optimizer.step()
    assert v.dtype == torch.bfloat16
    assert v.float().mean().item() == pytest.approx(0.999**1000, rel=0.01)


def test_bf16_with_a_16_bit_remainder_is_exactly_fp32(backend):
    narrow = Zoo(torch.bfloat16)
    wide = Zoo(torch.bfloat16).float()
    optimizers = [mm.AdamMini(model, backend=backend) for model in (narrow, wide)]
    for step in range(5):
        train(narrow, optimizers[0], 1, step)
        for source, target in zip(narrow.parameters(), wide.parameters(), strict=True):
            target.grad = source.grad.float()
        optimizers[1].step()
    for short, long in zip(narrow.parameters(), wide.parameters(), strict=True):
        remainder = optimizers[0].state[short]["remainder"]
        assert torch.equal(short.float().view(torch.int32) + remainder, long.view(torch.int32))


@pytest.mark.parametrize(("dtype", "bits"), NARROW)
def test_an_overwritten_weight_stays_where_the_user_put_it(dtype, bits, backend):
    model = Zoo(dtype)
    optimizer = mm.AdamMini(model, master_bits=bits, backend=backend)
    train(model, optimizer, 2)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    for value in (0.0, -0.0, 1.0):
        for parameter in model.parameters():
            parameter.data.fill_(value)
        train(model, optimizer, 1)
        assert (weights(model) == value).all()


def test_the_seed_alone_decides_the_rounding():
    def run(seed):
        model = Zoo(torch.bfloat16)
        before = torch.get_rng_state()
        train(model, mm.AdamMini(model, master_bits=16, seed=seed), 3)
        assert torch.equal(torch.get_rng_state(), before)
        return weights(model)

    assert torch.equal(run(1), run(1))
    assert (run(1) != run(2)).double().mean() > 0.2


@pytest.mark.usefixtures("exact_muon")
@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(("dtype", "moments", "bits"), SOME_FORMATS[1:])
def test_all_back_ends_draw_the_same_bits(cls, dtype, moments, bits, backend):
    stored = []
    for name, model in (("numba", Zoo(dtype).cpu()), (backend, Zoo(dtype))):
        optimizer = cls(model, moments=moments, master_bits=bits, backend=name, seed=7)
        train(model, optimizer, 3)
        codes = [optimizer.state[p]["exp_avg"].cpu().double().flatten() for p in model.parameters()]
        stored.append(torch.cat(codes + ([] if dtype == torch.float32 else [weights(model)])))
    assert (stored[0] != stored[1]).double().mean() < 2e-3
