"""What a user is told when Triton, its compilers or the driver fail."""

import sys

import pytest

from minimoment.kernels.gpu import failures

PTXAS = """PTXAS error: Internal Triton PTX codegen error
`ptxas` stderr:
ptxas a.ptx, line 88; error   : Modifier '.evict_first' requires .target sm_70 or higher
ptxas fatal   : Ptx assembly aborted due to errors

Repro command: ptxas -v --gpu-name=sm_60 a.ptx
"""
CUDA = """CUDA error: an illegal memory access was encountered
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""


@pytest.mark.parametrize(
    ("text", "told", "fault"),
    [
        (PTXAS, "requires .target sm_70 or higher", False),
        (CUDA, "an illegal memory access", True),
        ("Triton Error [CUDA]: device kernel image is invalid", "needs driver 580", False),
        ("at 3:4:\n    x = y\nNameError('y is not defined')", "y is not defined", False),
    ],
)
def test_the_cause_is_found_among_the_advice(text, told, fault):
    error = RuntimeError(text)
    assert told in failures.cause(error)
    assert "\n" not in failures.cause(error)
    assert failures.is_device_fault(error) == fault


def test_the_advice_never_upgrades_triton_past_the_driver(monkeypatch):
    assert failures.install_command().startswith('pip install "triton==3.')
    monkeypatch.setattr(sys, "platform", "win32")
    assert failures.install_command() == "pip install triton-windows"
