"""Contractions, solves and eigenproblems against NumPy, on both sides of each size threshold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import jaxtensor as jt
from jaxtensor.core.kernels import factorizations
from jaxtensor.core.linalg import contract, gauss_newton, orthogonal
from jaxtensor.core.linalg.eigenpairs import compute_eigenpairs
from jaxtensor.core.linalg.solve import invert_matrix, solve, solve_gram
from jaxtensor.core.linalg.subspace import compute_leading_subspace
from tests.support import cp_reference, reference

seeds = st.integers(0, 2**32 - 1)
shapes = st.lists(st.sampled_from([1, 2, 5, 17]), min_size=2, max_size=4)
EPS = np.finfo(np.float32).eps


@given(st.sampled_from([1, 2, 3, 8, 9]), st.booleans(), seeds)
def test_inverse_error_is_bounded_by_condition_number(size, zero_pivot, seed):
    matrix = np.random.default_rng(seed).normal(size=(size, size)).astype(np.float32)
    matrix[0, 0] *= size == 1 or not zero_pivot
    expected = np.linalg.inv(matrix.astype(float))
    error = np.linalg.norm(invert_matrix(matrix) - expected) / np.linalg.norm(expected)
    assert error < 4 * EPS * np.linalg.cond(matrix)


@pytest.mark.parametrize("size", [2, 4])
def test_solve_hessian_matches_jax(size, float64):
    matrix, right = np.random.default_rng(0).normal(size=(2, size, size))
    actual, expected = (
        jax.jit(jax.hessian(f))(matrix, right[0]) for f in (solve, jnp.linalg.solve)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("size", [2, 3])
def test_singular_gram_solve_splits_weight_equally(size):
    weights = solve_gram(jnp.ones((size, size)), jnp.ones(size))
    np.testing.assert_allclose(weights, 1 / size, rtol=0.3)


def test_batched_eigenpairs_handle_ties_and_isolate_nan():
    size, count = 72, 3
    flat = np.linspace(1.001, 1, size)
    spectra = np.array(
        [
            np.r_[9, 5, 3, flat[3:]],
            np.r_[5, 5, 5, flat[3:]],
            np.r_[1e4, 2, 1.5, flat[3:]],
            np.r_[2, 1, np.zeros(size - 2)],
            flat**100,
            flat * 0,
            flat * np.nan,
        ]
    )
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    grams = (rotation * spectra[:, None] @ rotation.T).astype(np.float32)
    values, vectors = jax.jit(jax.vmap(lambda gram: compute_eigenpairs(gram, count)))(grams)
    assert np.isnan(values[-1]).all()
    for gram, spectrum, actual, basis in zip(grams[:-1], spectra, values, vectors, strict=False):
        np.testing.assert_allclose(actual, spectrum[:count], atol=20 * EPS * spectrum[0])
        np.testing.assert_allclose(gram @ basis, basis * actual, atol=10 * EPS * spectrum[0])
        np.testing.assert_allclose(basis.T @ basis, np.eye(count), atol=20 * EPS)


@given(st.sampled_from([0, 1e-3, 0.3, 1, 30]), st.floats(0, 3), seeds)
@settings(max_examples=20)
def test_large_leading_subspace_matches_the_svd_at_any_noise(noise, log_condition, seed):
    rng = np.random.default_rng(seed)
    left, right = reference.random_factors(rng, (70, 600), (3, 3))
    signal = left * [30 * 10**log_condition, 40, 30] @ right.T
    matrix = (signal + noise * rng.normal(size=signal.shape)).astype(np.float32)
    vectors, values, _ = np.linalg.svd(matrix.astype(float), full_matrices=False)
    error = (
        reference.compute_distance(compute_leading_subspace(matrix, 3, True), vectors[:, :3]) ** 0.5
    )
    assert error < 50 * EPS * values[0] / (values[2] - values[3])


@given(st.sampled_from([2, 6, 7]), seeds)
@settings(max_examples=12)
def test_alignment_finds_optimal_permutation(rank, seed):
    rng = np.random.default_rng(seed)
    own, other = (reference.random_factors(rng, (9, 8), (rank, rank)) for _ in range(2))
    similarity = np.abs((other[0].T @ own[0]) * (other[1].T @ own[1]))
    order = linear_sum_assignment(similarity, maximize=True)[1]
    aligned = jt.align(jt.CP(np.arange(1.0, rank + 1), own), other)
    np.testing.assert_array_equal(np.abs(aligned.weights), order + 1)


@given(shapes, st.integers(1, 10), seeds)
@settings(max_examples=15)
def test_projection_and_expansion_match_numpy(shape, rank, seed):
    rng = np.random.default_rng(seed)
    tensor, skip = rng.normal(size=shape), int(rng.integers(len(shape)))
    factors = [rng.normal(size=(size, min(size, rank))) for size in shape]
    core = reference.project(tensor, factors)
    with jax.enable_x64(True):
        projected = jax.jit(contract.project, static_argnums=2)(tensor, factors, skip)
        expanded = jt.Tucker(core, factors).to_tensor()
    np.testing.assert_allclose(projected, reference.project(tensor, factors, skip), atol=1e-10)
    np.testing.assert_allclose(expanded, reference.expand(core, factors), atol=1e-7)


@pytest.mark.parametrize(
    "compute_basis",
    [
        orthogonal.orthonormalize,
        jax.jit(factorizations.compute_basis_unrolled),
        jax.jit(factorizations.compute_basis_in_loop),
    ],
)
@given(st.sampled_from([(1, 1), (4, 4), (30, 3)]), st.integers(0, 4), st.integers(-30, 30), seeds)
def test_qr_routines_span_the_columns_at_any_rank(compute_basis, shape, rank, exponent, seed):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    basis = np.asarray(compute_basis(jnp.asarray(columns * 10.0**exponent, jnp.float32)))
    np.testing.assert_allclose(basis.T @ basis, np.eye(shape[1]), atol=3e-6)
    np.testing.assert_allclose(basis @ np.triu(basis.T @ columns), columns, atol=2e-5)


@given(st.sampled_from([(8, 30), (30, 8), (50, 500)]), st.floats(0, 4), st.integers(-25, 25), seeds)
def test_leading_subspace_is_as_accurate_as_an_svd(shape, log_condition, exponent, seed):
    left, right = reference.random_factors(np.random.default_rng(seed), shape, (5, 5))
    values = np.array([10**log_condition, 10 ** (log_condition / 2), 1, 0.5, 0.1])
    matrix = jnp.asarray(left * values @ right.T * 10.0**exponent, jnp.float32)
    error = (
        reference.compute_distance(compute_leading_subspace(matrix, 3, True), left[:, :3]) ** 0.5
    )
    assert error < 50 * np.finfo(np.float32).eps * values[0]


def test_gauss_newton_matrices_match_the_jacobian(float64):
    rng, shape = np.random.default_rng(0), (3, 5, 2, 4)
    factors = [rng.normal(size=(size, 3)) for size in shape]
    factors = [factor / np.linalg.norm(factor, axis=0) for factor in factors]
    jacobian, mask = cp_reference.compute_jacobian(factors), rng.random(shape) > 0.3
    matrix, observed = jacobian.T @ jacobian, jacobian[mask.ravel()]
    np.testing.assert_allclose(
        jax.jit(gauss_newton.build_gauss_newton)(factors), matrix, atol=1e-13
    )
    masked = jax.jit(gauss_newton.build_masked_gauss_newton)(mask * 1.0, factors)
    np.testing.assert_allclose(masked, observed.T @ observed, atol=1e-13)
    null_projector = np.eye(len(matrix)) - np.linalg.pinv(jacobian, 1e-10) @ jacobian
    np.testing.assert_allclose(
        jax.jit(gauss_newton.build_gauge)(factors), null_projector, atol=1e-10
    )
