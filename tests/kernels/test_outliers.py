"""No gradient spoils more than it must."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import minimoment as mm
from tests.zoo import CLASSES, SOME_FORMATS, Zoo, master, set_gradients


def moves(cls, backend, outlier, steps, size=64, **options):
    """A matrix whose gradients are near 0.1, but for one element once. Its mean move, in lr."""
    weight, generator = nn.Parameter(torch.zeros(size, size)), torch.Generator().manual_seed(0)
    optimizer, found = cls([("w", weight)], weight_decay=0, backend=backend, **options), []
    for step in range(steps):
        gradient = 0.1 * torch.randn(size, size, generator=generator, device="cpu")
        if step == steps // 4:
            gradient[3, 5] = outlier
        before, weight.grad = weight.detach().clone(), gradient.to(weight.device)
        optimizer.step()
        found.append(float((weight.detach() - before).abs().mean()) / 1e-3)
    return weight.detach(), found


@pytest.mark.parametrize("outlier", [1e4, 1e20])
@pytest.mark.parametrize("moments", ["bf16", "fp8"])
def test_after_one_huge_element_the_others_go_on_as_before(outlier, moments):
    _, calm = moves(mm.AdamFactored, "auto", 0.1, 400, moments=moments)
    _, hit = moves(mm.AdamFactored, "auto", outlier, 400, moments=moments)
    # The clipped step counts as 10 ** 2 of the 100 before it, so mean(c) doubles and then decays.
    assert all(0.8 < ours / usual < 1.5 for ours, usual in zip(hit[100:], calm[100:], strict=True))
    assert hit[-1] / calm[-1] < 1.15


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        *((cls, {}) for cls in CLASSES),
        (mm.AdamFactored, {"max_grad_ratio": None}),
        (mm.AdamMini, {"max_grad_ratio": 10}),
        (mm.AdamMini, {"blocks": {"w": "tensor"}}),
    ],
)
@pytest.mark.parametrize("outlier", [1e20, -3e38, float("nan"), float("inf")])
@pytest.mark.parametrize("moments", ["bf16", "fp8"])
def test_an_overflow_or_a_nan_hurts_no_weight(cls, options, outlier, moments, backend):
    weight, found = moves(cls, backend, outlier, 4, size=24, moments=moments, **options)
    assert 0.1 < found[-1] < 1
    assert weight.abs().max() < 0.02
    assert weight[3].ne(0).all()


def step_sizes(cls, backend, sizes, **options):
    """The RMS of each step of a matrix, in lr, under gradients of these sizes."""
    model, generator = nn.Linear(16, 16, bias=False), torch.Generator().manual_seed(0)
    optimizer = cls([("w", model.weight)], weight_decay=0, backend=backend, **options)
    for size in sizes:
        model.weight.data.zero_()
        gradient = torch.randn(16, 16, generator=generator, device="cpu") * size
        model.weight.grad = gradient.to(model.weight.device)
        optimizer.step()
        yield float(model.weight.detach().square().mean().sqrt()) / 1e-3


RISES = {
    "from tiny": ([1e-12] * 100, [1e-3] * 40),
    "from zero": ([1e-3] * 20 + [0] * 300, [1e-3] * 40),
    "by 1e25": ([1e-15] * 10, [1e10] * 40),
    "tenfold": ([1e-3] * 100, [1e-2] * 40),
    "with gaps": ([1e-12] * 10, [1e-3, 0, 0] * 20),
}


@pytest.mark.parametrize("rise", RISES)
@pytest.mark.parametrize("beta2", [0.95, 0.999])
@pytest.mark.parametrize("cls", [mm.AdamFactored, mm.AdamMini, mm.Muon])
@pytest.mark.parametrize(("ratio", "momentum"), [(10, True), (2, False)])
def test_the_ratio_follows_a_lasting_rise_within_five_gradients(rise, beta2, cls, ratio, momentum):
    before, after = RISES[rise]
    options = {"betas": (0.9, beta2), "momentum": momentum}
    ours, free = (
        [*step_sizes(cls, "auto", before + after, max_grad_ratio=each, **options)][len(before) :]
        for each in (ratio, None)
    )
    ratios = [a / b for a, b, size in zip(ours, free, after, strict=True) if size]
    assert 0.5 < min(ratios[4:]) <= max(ratios[4:]) < 2


@pytest.mark.parametrize("cls", [mm.AdamFactored, mm.AdamMini])
def test_two_outliers_are_clipped_and_a_third_in_a_row_is_not(cls, backend):
    sizes = [1.0, 1e6, 1.0, 1e6, 1e6, 1e6]
    model = nn.Linear(8, 4, bias=False)
    optimizer, found = cls(model, max_grad_ratio=2, backend=backend), []
    for size in sizes:
        model.weight.grad = torch.full_like(model.weight, size)
        optimizer.step()
        found.append(float(optimizer.state[model.weight]["shared_sq"].max()))
    assert found[4] < 0.1
    assert found[5] == pytest.approx(1e9, rel=1e-3)


@pytest.mark.parametrize("cls", CLASSES)
def test_a_rare_row_without_momentum_steps_at_most_ten_rates(cls):
    table = nn.Embedding(4, 32)
    optimizer = cls(table, weight_decay=0, momentum=False)
    table.weight.grad = torch.zeros(4, 32)
    table.weight.grad[0] = 1
    for _ in range(3000):
        optimizer.step()
    table.weight.data.zero_()
    table.weight.grad[3, 5] = 1
    optimizer.step()
    assert float(table.weight.detach().abs().max()) == pytest.approx(10 * 1e-3)


def test_gradients_of_any_finite_size_give_finite_weights(backend):
    sizes = st.one_of(st.just(0.0), st.integers(-45, 38).map(lambda power: 3.0 * 10.0**power))

    @settings(max_examples=60 if backend == "numba" else 6)
    @given(
        st.sampled_from(CLASSES),
        st.sampled_from(SOME_FORMATS),
        st.sampled_from([{}, {"max_grad_ratio": None}, {"max_grad_norm": 1.0}]),
        st.lists(st.tuples(sizes, sizes, st.booleans()), min_size=2, max_size=5),
    )
    def check(cls, form, options, steps):
        model, largest = Zoo(form[0]), torch.finfo(form[0]).max
        optimizer = cls(model, moments=form[1], master_bits=form[2], backend=backend, **options)
        for step, (size, outlier, sparse) in enumerate(steps):
            set_gradients(model.parameters(), step)
            for parameter in model.parameters():
                gradient = parameter.grad.double().flatten() * size
                gradient[: len(gradient) // 2 * sparse] = 0
                gradient[-step % len(gradient)] = outlier
                parameter.grad.copy_(gradient.clamp(-largest, largest).view_as(parameter))
            optimizer.step()
        for parameter in model.parameters():
            assert abs(master(parameter, optimizer.state[parameter])).max() < 2

    check()


@pytest.mark.parametrize("cls", [mm.AdamW, mm.AdamFactored])
@pytest.mark.parametrize(("size", "eps"), [(1e-15, 1e-30), (1e-15, 0.0), (1e17, 1e-8)])
def test_fp8_takes_whole_steps_at_the_ends_of_the_range(cls, size, eps, backend):
    """Its one division is by the product of two roots."""
    weight = nn.Parameter(torch.zeros(6, 9))
    weight.grad = torch.full_like(weight, size)
    weight.grad[2] = 0
    optimizer = cls([weight], lr=1.0, eps=eps, weight_decay=0, moments="fp8", backend=backend)
    for _ in range(2):
        optimizer.step()
    torch.testing.assert_close(weight.detach(), -2 * weight.grad.sign(), rtol=0.05, atol=0)
