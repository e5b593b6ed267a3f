"""The integer codecs against torch's own number formats."""

import pytest
import torch

from minimoment.kernels import noise
from minimoment.kernels.codecs.base import FLOATS
from minimoment.kernels.formats import Format
from minimoment.torch.device_ops import TorchOps

OPS = TorchOps(torch.device("cpu"))
DRAWS = torch.arange(1 << 16, dtype=torch.int32)
FP8, ONE = Format(moments="fp8"), torch.tensor(1.0)


def test_fp8_codes_are_e4m3():
    codes = torch.arange(-128, 128).to(torch.int8)
    codes = codes[codes & 0x7F != 0x7F]
    values = FP8.decode_momentum(OPS, codes.int(), ONE, 1.0)
    assert torch.equal(values, codes.view(torch.float8_e4m3fn).float())
    for draw in (0, 0xFFFF):
        assert torch.equal(
            FP8.m_codec.encode(OPS, FP8.momentum_for_codec(values, ONE), draw), codes.int()
        )


@pytest.mark.parametrize("value", [1e-4, -3e-3, 0.0157, 0.3, -447.0, 1e9])
def test_fp8_rounds_without_bias_and_saturates(value):
    codes = FP8.m_codec.encode(OPS, FP8.momentum_for_codec(torch.tensor(value), ONE), DRAWS)
    mean = FP8.decode_momentum(OPS, codes, ONE, 1.0).double().mean()
    assert mean == pytest.approx(min(value, 448), rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("bits", [32, 24, 16])
def test_weights_round_without_bias_and_keep_special_values(dtype, bits):
    form, kind = Format(dtype, "bf16", bits), getattr(torch, dtype)
    for value in (1.2345678, -0.0199999, 0.99999, 3.3e-5, -1.1e-7):
        stored = form.encode_weight(OPS, torch.full((1 << 16,), value), DRAWS)
        decoded = form.decode_weight(OPS, *stored)
        assert decoded.double().mean() == pytest.approx(value, rel=2e-7, abs=1e-11)
        if bits > 16:
            error = (stored[0].short().view(kind).float() - decoded).abs()
            assert (error <= (decoded.to(kind).float() - decoded).abs()).all()
    nans = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    special = torch.cat([torch.tensor([0.0, float("inf"), -float("inf"), 2.0**20]), nans])
    weight = form.encode_weight(OPS, special, 0xFFFF)[0].short().view(kind)
    torch.testing.assert_close(weight, special.to(kind), rtol=0, atol=0, equal_nan=True)


def test_nvidias_nan_stays_one_in_a_bf16_moment():
    nan, codec = torch.tensor([0x7FFFFFFF], dtype=torch.int32), Format().v_codec
    assert codec.decode(OPS, codec.encode(OPS, nan.view(torch.float32), 0xFFFF)).isnan()


def test_every_float16_decodes_with_integers_alone():
    codes = DRAWS - (1 << 15)
    found = FLOATS["float16"].from_fixed(OPS, codes << 16)
    torch.testing.assert_close(found, OPS.half(codes), rtol=0, atol=0, equal_nan=True)


def test_draws_are_uniform_and_uncorrelated():
    steps = torch.arange(1, 257, dtype=torch.int32)[:, None]
    keys = noise.step_key(noise.stream(0, 0), steps)
    draws = torch.stack(noise.random_bits(noise.counter(keys, DRAWS[:4096]))) / 65536 - 0.5
    assert draws.mean((1, 2)).abs().max() < 1e-3
    others = [draws.roll(1, 0), draws.roll(1, 1), *(draws.roll(lag, 2) for lag in (1, 2, 64, 987))]
    for other in others:
        assert (12 * draws * other).mean((1, 2)).abs().max() < 1e-2


def test_the_random_bits_are_frozen():
    """A checkpoint resumes bit for bit only for as long as these stay the same."""
    key = noise.step_key(noise.stream(3, 5), torch.tensor(7, dtype=torch.int32))
    assert [int(draw) for draw in noise.random_bits(noise.counter(key, DRAWS[11]))] == [
        20874,
        16425,
        8439,
    ]
