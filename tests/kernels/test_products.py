"""Blocked matrix products and their gradients, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtensor.core import kernels


@pytest.mark.parametrize("shape", [(5, 7), (41, 400), (45, 20_003)])
def test_gram_matrix_matches_numpy(shape, float64):
    matrix = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_allclose(kernels.compute_gram(matrix), matrix @ matrix.T, atol=1e-9)


@pytest.mark.parametrize("rank", [8, 9])
def test_large_mode_product_gradient_matches_numpy(rank):
    rng = np.random.default_rng(0)
    tensor, matrix = rng.normal(size=(90, 80, 75)), rng.normal(size=(rank, 80))
    gradient = jax.grad(lambda *both: jnp.sum(kernels.mode_product(*both, 1) ** 2) / 2, (0, 1))
    gradients, product = jax.jit(gradient)(tensor, matrix), np.einsum("ijk,rj->irk", tensor, matrix)
    expected = np.einsum("irk,rj->ijk", product, matrix), np.einsum("irk,ijk->rj", product, tensor)
    for actual, expected_gradient in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(
            actual, expected_gradient, atol=1e-5 * np.abs(expected_gradient).max()
        )
