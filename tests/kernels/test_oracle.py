"""Every optimizer, format and back end against float64."""

import numpy as np
import pytest
import torch

import minimoment as mm
from tests.oracle import Oracle, by_rows
from tests.zoo import CLASSES, DTYPES, Zoo, as_matrix, master, oracles, set_gradients

pytestmark = pytest.mark.usefixtures("exact_muon")
OPTIONS = {"lr": 3e-3, "betas": (0.85, 0.98), "eps": 1e-3, "weight_decay": 0.3}
FORMATS = [(d, bits) for d in DTYPES for bits in ((32,) if d == torch.float32 else (32, 24, 16))]


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("moments", ["fp32", "bf16", "fp8"])
@pytest.mark.parametrize(("dtype", "bits"), FORMATS)
def test_steps_follow_the_oracle(cls, moments, dtype, bits, backend):
    model = Zoo(dtype)
    optimizer = cls(model, moments=moments, master_bits=bits, backend=backend, **OPTIONS)
    expected = oracles(model, cls, **OPTIONS)
    start = {name: oracle.w for name, oracle in expected.items()}
    for step in range(6):
        set_gradients(model.parameters(), step, scale=0.01)
        optimizer.step()
        for name, parameter in model.named_parameters():
            expected[name].step(as_matrix(parameter.grad))
    # What the rounding of each format costs, as a share of the update.
    limit = {"fp32": 1e-5, "bf16": 4e-3, "fp8": 6e-2}[moments]
    limit += {32: 0, 24: 4e-4, 16: 8e-2}[bits] / (8 if dtype == torch.float16 else 1)
    for name, parameter in model.named_parameters():
        assert parameter.dtype == dtype
        error = master(parameter, optimizer.state[parameter]) - expected[name].w
        # Muon's steps are smaller than Adam's first ones, so the same rounding is a larger share.
        slack = 3 if parameter.numel() == 1 else 1.5 if cls is mm.Muon else 1
        assert np.linalg.norm(error) < slack * limit * np.linalg.norm(
            expected[name].w - start[name]
        ), name
    assert optimizer.backends == (backend,)


@pytest.mark.parametrize("cls", CLASSES)
def test_clipping_follows_the_oracle(cls, backend):
    model = Zoo()
    optimizer = cls(model, moments="fp32", max_grad_norm=2.0, backend=backend, **OPTIONS)
    expected = oracles(model, cls, **OPTIONS)
    for step, scale in enumerate([1.0, 1e-3, 10.0]):
        set_gradients(model.parameters(), step, scale)
        norm = np.sqrt(sum((as_matrix(p.grad) ** 2).sum() for p in model.parameters()))
        optimizer.step()
        assert float(optimizer.grad_norm) == pytest.approx(norm, rel=1e-6)
        for name, parameter in model.named_parameters():
            expected[name].step(as_matrix(parameter.grad) * min(1, 2.0 / norm))
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(as_matrix(parameter), expected[name].w, rtol=0, atol=1e-7)


@pytest.mark.parametrize("cls", [mm.AdamMini, mm.AdamFactored, mm.Muon])
@pytest.mark.parametrize("max_grad_norm", [None, 500.0])
def test_max_grad_ratio_follows_the_oracle(cls, max_grad_norm, backend):
    model, options = Zoo(), {"max_grad_norm": max_grad_norm, "backend": backend}
    optimizer = cls(model, moments="fp32", max_grad_ratio=2, **options, **OPTIONS)
    expected = oracles(model, cls, ratio=2, **OPTIONS)
    for step, scale in enumerate([0.0, 0.1, 0.15, 100.0, 0.1]):
        set_gradients(model.parameters(), step, scale)
        optimizer.step()
        clip = min(1, max_grad_norm / float(optimizer.grad_norm + 1e-6)) if max_grad_norm else 1
        for name, parameter in model.named_parameters():
            expected[name].step(as_matrix(parameter.grad) * clip)
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(as_matrix(parameter), expected[name].w, rtol=0, atol=2e-7)


def follow(cls, rule, gradients, backend, **options):
    parameter = torch.nn.Parameter(torch.zeros(gradients[0].shape))
    oracle = Oracle(as_matrix(parameter), rule, ratio=10 if cls is mm.AdamFactored else None)
    optimizer = cls([("w", parameter)], moments="fp32", backend=backend, **options)
    for gradient in gradients:
        parameter.grad = gradient
        optimizer.step()
        oracle.step(as_matrix(gradient))
    np.testing.assert_allclose(as_matrix(parameter), oracle.w, rtol=1e-4, atol=1e-8)
    return parameter.detach().cpu()


def test_factored_clamps_an_element_that_the_factors_miss(backend):
    gradient = torch.full((30, 30), 1e-3)
    gradient[1:, 1:], gradient[0, 0] = 10.0, 1.0
    assert follow(mm.AdamFactored, "factored", [gradient], backend)[0, 0] == pytest.approx(-1e-2)


def test_factored_survives_zero_and_tiny_gradients(backend):
    """LoRA's A has no gradient on the first step, and a row's v times a column's underflows."""
    gradients = [torch.zeros(4, 9), torch.full((4, 9), 1e-13)]
    assert follow(mm.AdamFactored, "factored", gradients, backend).ne(0).all()


@pytest.mark.parametrize("shape", [(3, 70_001), (4_100, 67), (70_001, 3)])
def test_tensors_of_many_tiles(shape, backend):
    generator = torch.Generator().manual_seed(0)
    gradient = torch.randn(shape, generator=generator, device="cpu").to(torch.empty(0).device)
    follow(mm.AdamFactored, "factored", [gradient], backend)
    follow(mm.AdamMini, by_rows(shape[0]), [gradient], backend)
    follow(mm.AdamMini, np.array(0), [gradient], backend, blocks={"w": "tensor"})
