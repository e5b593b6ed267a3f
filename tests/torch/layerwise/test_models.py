"""`layerwise` against ordinary accumulation and clipping."""

import pytest
import torch

from tests.torch.layerwise.subjects import MODELS, trained


@pytest.mark.parametrize("max_grad_norm", [0.05, None])
@pytest.mark.parametrize("name", MODELS)
def test_the_weights_are_those_of_the_ordinary_step(name, max_grad_norm):
    expected, expected_norms = trained(name, max_grad_norm=max_grad_norm)
    found, norms = trained(name, {}, max_grad_norm=max_grad_norm)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-6)
    if max_grad_norm:
        assert min(norms) > max_grad_norm
        assert norms == pytest.approx(expected_norms, rel=1e-5)
