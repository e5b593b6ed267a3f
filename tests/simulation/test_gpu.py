"""The first step on the simulated GPU, with faults planted in the compiled PTX."""

import re
import warnings

import pytest
import torch
from torch import nn

import minimoment as mm
from minimoment.kernels import backends
from tests.simulation.device import counters
from tests.simulation.ptx.memory import DeviceFaultError
from tests.zoo import set_gradients

pytest.importorskip("triton")
from minimoment.kernels.gpu import check, compiler


@pytest.fixture
def gpu(simulated_gpu, monkeypatch):
    """The driver of a GPU that has not been used before."""
    for module, name in ((backends, "_warned"), (check, "_passed"), (compiler, "_plain")):
        monkeypatch.setattr(module, name, set())
    monkeypatch.setattr(compiler, "_loaded", {})
    for name in ("arch", "edit", "warp_order"):
        monkeypatch.setattr(simulated_gpu, name, getattr(simulated_gpu, name))
    return simulated_gpu


def stepped(backend="auto", cls=mm.AdamFactored, **options):
    weight = nn.Parameter(torch.ones(16, 64, dtype=torch.bfloat16))
    optimizer = cls([("w", weight)], lr=0.1, backend=backend, **options)
    set_gradients([weight], 0)
    optimizer.step()
    return optimizer, weight


@pytest.mark.parametrize("warp_order", [0, 1, -1])
def test_the_first_steps_check_passes_in_any_order_of_the_warps(warp_order, gpu):
    gpu.warp_order = warp_order
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert stepped()[0].backends == ("triton",)
    assert check._passed


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (r"(shfl\.sync\.bfly\.b32\s+\S+, \S+), 16,", r"\1, 8,"),
        (r"bar\.sync\s+0;", ""),
        (r"\bmul\.rn\.f32", "add.rn.f32"),
    ],
    ids=["a shuffle", "the barriers", "an opcode"],
)
def test_a_wrong_kernel_never_touches_a_model(right, wrong, gpu):
    gpu.warp_order, gpu.edit = 1, lambda ptx: re.sub(right, wrong, ptx)
    with pytest.raises(ValueError, match="differs from the portable"):
        stepped("triton")


@pytest.mark.parametrize("wrong", ["sqrt.approx.f32", "rcp.unknown.f32"])
def test_plain_triton_comes_before_portable_if_the_inline_ptx_fails(wrong, gpu):
    gpu.edit = lambda ptx: ptx.replace("rcp.approx.ftz.f32", wrong)
    with pytest.warns(UserWarning, match="plain Triton on GPU 0.*inline PTX failed"):
        optimizer, weight = stepped()
    assert optimizer.backends == ("triton",)
    torch.testing.assert_close(weight, stepped("portable")[1])


@pytest.mark.parametrize(("offset", "error"), [(2, "misaligned"), (1 << 40, "illegal memory")])
def test_no_fallback_is_promised_after_a_device_fault(offset, error, gpu):
    gpu.edit = lambda ptx: re.sub(r"(ld\.global\S*\.v4.*\+ )0", rf"\g<1>{offset}", ptx)
    with pytest.raises(RuntimeError, match=f"GPU 0 faulted.*{error}.*Start anew") as caught:
        stepped()
    assert isinstance(caught.value.__cause__, DeviceFaultError)
    assert not backends._warned


def test_an_old_card_is_named_before_anything_is_compiled(gpu):
    gpu.arch = 60
    with pytest.warns(UserWarning, match=r"capability 7\.0 or more, and this one has 6\.0"):
        assert stepped()[0].backends == ("portable",)
    assert not compiler._loaded


def test_nvidias_nan_stays_a_nan_in_bf16(gpu):
    """The GPU's arithmetic gives 0x7FFFFFFF, which rounding would carry into -0."""
    optimizer, weight = stepped(master_bits=16)
    weight.data[0, 0] = torch.nan
    optimizer.step()
    assert weight.isnan().nonzero().tolist() == [[0, 0]]


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
def test_the_host_does_not_wait_after_the_first_step(options, gpu):
    optimizer, _ = stepped(**options)
    counters.reset()
    for _ in range(6):
        optimizer.step()
    assert not counters.waits
