"""Data sources, at sizes that select the blocked code paths."""

import jax
import numpy as np
import pytest

import jaxtensor as jt
from jaxtensor.core.data.source import Dense
from tests.support.model_cases import sample_model_and_data


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [(jt.Tucker, (71, 60, 50)), (jt.CP, (3, 270, 260)), (jt.CP, (701, 300))],
)
def test_blocked_residual_norm_and_gradient_match_numpy(model_type, shape, float64):
    model, tensor = sample_model_and_data(model_type, shape)
    residual = tensor - np.asarray(model.to_tensor())
    expected_norm = np.linalg.norm(residual)
    norm = jax.jit(lambda tensor: Dense(tensor).compute_residual_norm(None, model))
    np.testing.assert_allclose(norm(tensor), expected_norm, rtol=1e-12)
    np.testing.assert_allclose(jax.grad(norm)(tensor), residual / expected_norm, atol=1e-14)
