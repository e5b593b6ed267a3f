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
        found.append(float((weight.detach() - before).abs().nanmean()) / 1e-3)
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
@pytest.mark.parametrize(("outlier", "lost"), [(1e20, 0), (-3e38, 0), (float("nan"), 1)])
@pytest.mark.parametrize("moments", ["bf16", "fp8"])
def test_an_overflow_hurts_no_weight_and_a_nan_only_its_own(
    cls, options, outlier, lost, moments, backend
):
    weight, found = moves(cls, backend, outlier, 4, size=24, moments=moments, **options)
    assert int((~weight.isfinite()).sum()) == lost
    assert 0.1 < found[-1] < 1
    assert weight.nan_to_num().abs().max() < 0.02
    assert weight[3].ne(0).all()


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
