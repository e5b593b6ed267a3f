"""The peak of a whole Trainer run of 100M bf16 parameters that steps in the backward pass."""

import pytest

from tests.trainers.common import bytes_a_parameter

SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 32}


@pytest.mark.parametrize(("bits", "most"), [(20, 2.7), (16, 2.2)])
def test_bytes_a_parameter(tmp_path, bits, most):
    options = f"step_in_backward=true,momentum=false,master_bits={bits}"
    found = bytes_a_parameter(tmp_path, options, tokens=32, **SIZES)
    print(f"master_bits={bits}: {found:.3f} bytes a parameter")
    assert bits / 8 < found <= most
