"""A new update rule, storage format or engine is one file. This is that file."""

import numpy as np
import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.core.algorithms import OPTIMIZERS, Algorithm
from minimoment.core.shards import FlatShard
from minimoment.kernels.codecs.base import MOMENTS, Codec
from minimoment.step.parameters import Fragment, Layout
from minimoment.torch import engines
from minimoment.torch.engines.base import ShardingEngine
from tests.zoo import Zoo, distance, set_gradients, snapshot, train, weights


def signum(ops, c, moments):
    """lr times the sign of the momentum (arXiv 1802.04434)."""
    return ops.where(moments.m < 0.0, -c.lr, c.lr)


@pytest.fixture
def toy_rule(monkeypatch):
    row = Algorithm("Signum", ("signum",), "mini", rule=f"{__name__}:signum")
    monkeypatch.setitem(OPTIMIZERS, "signum", row)


@pytest.fixture
def toy_format():
    class Sixteenths(Codec):
        """The momentum in sixteenths of the root of v, as a signed byte."""

        dtype, moments, relative = "int8", "sixteenths", True

        def decode(self, ops, stored):
            return (ops.from_bits(stored + 0x4B400000) - 12582912.0) * (1 / 16)

        def encode(self, ops, value, draw):
            # Beside 384, a float32 counts in 2 ** -15.
            count = ops.maximum(ops.minimum(value * 16.0, 127.0), -127.0) + 384.0
            return (ops.bits(count) - 0x43C00000 + (draw >> 1)) >> 15

    yield "sixteenths"
    del MOMENTS["sixteenths"]


def test_a_toy_rule_runs_on_every_back_end(toy_rule, backend):
    weight = nn.Parameter(torch.zeros(5, 9))
    optimizer = mm.Signum([weight], lr=0.25, weight_decay=0, moments="fp32", backend=backend)
    momentum, expected = 0, 0
    for step in range(4):
        set_gradients([weight], step)
        optimizer.step()
        momentum = 0.9 * momentum + 0.1 * weight.grad
        expected -= 0.25 * momentum.sign()
    assert torch.equal(weight.detach(), expected)


def test_a_toy_format_trains_resumes_and_converts(toy_format, backend):
    def start(moments):
        model = Zoo()
        return model, mm.AdamFactored(model, moments=moments, backend=backend)

    toy, exact, resumed, converted = map(start, [toy_format, "fp32", toy_format, "fp32"])
    for pair in (toy, exact):
        train(*pair, 2)
    assert toy[1].state[toy[0].embed.weight]["exp_avg"].dtype == torch.int8
    assert toy[1].describe()[1].state_bytes == 19 * 21 + 4 * (19 + 21) + 20
    for model, optimizer in (resumed, converted):
        model.load_state_dict(toy[0].state_dict())
        optimizer.load_state_dict(toy[1].state_dict())
    for pair in (toy, exact, resumed, converted):
        train(*pair, 1, 2)
    assert snapshot(*resumed) == snapshot(*toy)
    for model, _ in (toy, converted):
        assert 0 < distance(weights(model), weights(exact[0]), weights(Zoo())) < 0.2


def test_both_run_in_paddle(toy_rule, toy_format):
    paddle = pytest.importorskip("paddle")
    from minimoment.paddle.optimizers import optimizer_class

    layer = paddle.nn.Linear(3, 4, bias_attr=False)
    before, layer.weight.grad = layer.weight.numpy(), -paddle.ones([3, 4])
    optimizer_class("signum")(0.25, parameters=layer, weight_decay=0, moments=toy_format).step()
    np.testing.assert_allclose(layer.weight.numpy(), before + 0.25, atol=1e-6)


def test_a_toy_engine(monkeypatch):
    class Flattener(ShardingEngine):
        """Makes each parameter a vector, and notes its shape."""

        def whole_shape(self, parameter):
            return getattr(parameter, "toy_shape", None)

        def layout(self, tensor, info):
            whole = Fragment(info, FlatShard(0, tensor.numel()))
            return Layout((whole,), flat="toy") if hasattr(tensor, "toy_shape") else None

    monkeypatch.setattr(engines, "ENGINES", [*engines.ENGINES, Flattener()])
    plain, flat = Zoo(), Zoo()
    for parameter in flat.parameters():
        parameter.toy_shape, parameter.data = tuple(parameter.shape), parameter.data.flatten()
    train(plain, mm.AdamMini(plain), 1)
    for source, target in zip(plain.parameters(), flat.parameters(), strict=True):
        target.grad = source.grad.flatten()
    mm.AdamMini(flat).step()
    assert torch.equal(weights(flat), weights(plain))
