"""The iteration against float64, on every path that a shape can take."""

import pytest
import torch

from minimoment.torch.muon import newton_schulz
from minimoment.torch.muon.newton_schulz import orthogonalise
from tests.oracle import orthogonalised

#: Square, wide, tall, very wide, and large enough to be multiplied in bands.
SHAPES = [(40, 40), (48, 130), (130, 48), (4, 300), (300, 300), (300, 460)]


def spectrum(shape, power):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, s, vt = torch.linalg.svd(values, full_matrices=False)
    return (u * s * torch.arange(1.0, len(s) + 1) ** -power) @ vt


def error(found, matrix):
    expected = torch.from_numpy(orthogonalised(matrix.double().numpy()))
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("shape", SHAPES)
def test_fp32_is_exact_for_each_matrix_of_a_batch(shape):
    matrices = torch.stack([spectrum(shape, 0), 1e4 * spectrum(shape, 1)])
    orthogonalise(batch := matrices.clone(), "rows", ())
    assert max(map(error, batch, matrices)) < 2e-4


@pytest.mark.parametrize("shape", [(130, 48), (48, 130), (100, 100)])
@pytest.mark.parametrize("least_work", [0, 1 << 60], ids=["in bands", "whole"])
def test_a_gpu_gives_the_same_without_transposing(any_gpu, monkeypatch, shape, least_work):
    monkeypatch.setattr(newton_schulz, "_BAND_ON_DEVICE", 16)
    monkeypatch.setattr(newton_schulz, "_LEAST_WORK_FOR_BANDS", least_work)
    matrices = torch.stack([spectrum(shape, 0), 1e4 * spectrum(shape, 1)])
    orthogonalise(batch := matrices.to(any_gpu), "rows", ())
    assert max(map(error, batch.cpu(), matrices)) < 2e-4


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("power", [0, 1])
def test_bf16_is_as_accurate_as_torchs(shape, power):
    matrix, weight = spectrum(shape, power), torch.zeros(shape, requires_grad=True)
    weight.grad = matrix
    torch.optim.Muon([weight], lr=1, momentum=0, adjust_lr_fn="match_rms_adamw").step()
    with torch.autocast("cpu", torch.float16):
        orthogonalise(batch := matrix.bfloat16()[None], "rows", ())
    assert error(batch[0], matrix) < 1.3 * error(-weight.detach(), matrix)


@pytest.mark.parametrize("axis", ["rows", "columns"])
def test_interleaved_parts_are_matrices_of_their_own(axis):
    matrix = spectrum((30, 8), 0)
    batch = (matrix if axis == "rows" else matrix.T).contiguous()[None].clone()
    orthogonalise(batch, axis, (4, 1))
    found, second = batch[0] if axis == "rows" else batch[0].T, torch.arange(30) % 5 == 4
    assert max(error(found[rows], matrix[rows]) for rows in (second, ~second)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES[:4])
@pytest.mark.parametrize("rank", [0, 1, 3])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e15])
def test_a_deficient_rank_gives_a_bounded_update(dtype, shape, rank, size):
    left, right = spectrum((shape[0], 3), 0), spectrum((3, shape[1]), 0)
    batch = (size * left[:, :rank] @ right[:rank]).to(dtype)[None]
    orthogonalise(batch, "rows", ())
    largest = torch.linalg.matrix_norm(batch[0].float(), 2) / (0.2 * max(shape) ** 0.5)
    assert (0.6 < largest < 1.25) if rank and size >= 1 else largest < 1e-10
