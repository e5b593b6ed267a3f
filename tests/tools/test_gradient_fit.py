"""The least-squares fit that `verify` and `watch` share."""

import numpy as np
import pytest

from minimoment.tools.gradient_fit import fit_weights

TERMS = np.random.default_rng(0).normal(size=(4, 10, 8)).astype(np.float32)


def test_the_weights_of_a_weighted_sum_come_back():
    fit = fit_weights(2 * TERMS[0] + TERMS[3], TERMS)
    assert fit.weights == pytest.approx([2, 0, 0, 1], abs=1e-6)
    assert np.abs(fit.residual).max() < 1e-6


def test_a_term_of_zeros_gets_no_weight():
    terms = np.concatenate([TERMS, np.zeros_like(TERMS[:1])])
    assert fit_weights(TERMS.sum(0), terms).weights == pytest.approx([1, 1, 1, 1, 0], abs=1e-6)


def test_an_unrelated_gradient_stays_in_the_residual():
    fit = fit_weights(TERMS[0], TERMS[1:])
    assert np.linalg.norm(fit.residual) > 0.9 * np.linalg.norm(TERMS[0])
