"""The bytes that the state takes, and that a step adds."""

import tracemalloc

import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.tools.profiling.memory import PeakMeter, tensor_bytes
from tests.zoo import ADAMS, CLASSES, Zoo, train


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(
    ("moments", "shared", "own"), [("fp32", 4, 8), ("bf16", 2, 4), ("fp8", 1, 3)]
)
@pytest.mark.parametrize(
    ("dtype", "bits", "remainder"),
    [
        (torch.float32, 24, 0),
        (torch.bfloat16, 32, 2),
        (torch.float16, 24, 1),
        (torch.bfloat16, 16, 0),
    ],
)
def test_bytes_for_each_parameter(cls, moments, shared, own, dtype, bits, remainder):
    for model in (Zoo(dtype), nn.Embedding(300, 512, dtype=dtype)):
        optimizer = cls(model, moments=moments, master_bits=bits)
        train(model, optimizer, 1)
        assert tensor_bytes(optimizer) == optimizer.describe().state_bytes
    expected = (own if cls is mm.AdamW else shared) + remainder
    assert tensor_bytes(optimizer) / (300 * 512) == pytest.approx(expected, abs=0.025)


def added_by(action):
    """The peak that torch's allocator and NumPy's see, together."""
    tracemalloc.start()
    with PeakMeter("cpu") as meter:
        action()
        others = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return meter.added_bytes + others


@pytest.mark.slow
@pytest.mark.parametrize("cls", ADAMS)
@pytest.mark.parametrize("shape", [(8192, 8192), (1 << 26,)])
def test_a_step_on_64m_elements_adds_at_most_16_mib(cls, shape):
    options = {"moments": "fp8", "master_bits": 24, "max_grad_norm": 1.0}
    for size in ((2,) * len(shape), shape):  # the small one compiles the kernels
        parameter = nn.Parameter(torch.zeros(size, dtype=torch.bfloat16))
        parameter.grad = torch.ones_like(parameter)
        optimizer = cls([parameter], **options)
        added = added_by(optimizer.step) - tensor_bytes(optimizer)
    assert added < 16 << 20
    assert added_by(optimizer.step) < 1 << 20
    assert parameter.view(-1)[-1] < 0


def test_portable_steps_and_loads_in_bounded_chunks():
    parameter = nn.Parameter(torch.zeros(2048, 2048).t())
    parameter.grad = torch.ones_like(parameter)
    optimizer, fresh = (mm.AdamFactored([parameter], backend="portable") for _ in range(2))
    optimizer.step()
    assert added_by(optimizer.step) < 8 << 20
    saved = optimizer.state_dict()
    assert added_by(lambda: fresh.load_state_dict(saved)) - tensor_bytes(fresh) < 8 << 20
