"""Default `fit_cp` calls on sparse masks, degenerate data and unusual sizes."""

import jax
import numpy as np
import pytest

import jaxtensor as jt
from benchmarks.cp_problems import BEST_KNOWN_ERRORS, compute_relative_error, load_data
from tests.support import cp_reference
from tests.support.cp_reference import expand, sample_problem
from tests.support.derivative_cases import STEP, reduce_to_scalar

pytestmark = pytest.mark.integration

SHAPE, WEIGHTS = (15, 13, 11), np.array([400.0, 300.0, 200.0])


def expand_fit(fit):
    return expand(fit.model.factors, fit.model.weights)


def sample_visits(seed, nonnegative):
    """Return weak-signal data on 80 subjects, who each miss about half of 4 visits."""
    rng, shape = np.random.default_rng(seed), (80, 30, 4)
    factors = [rng.normal(size=(size, 3)) for size in shape]
    signal = expand(list(map(np.abs, factors)) if nonnegative else factors)
    visits = rng.random((80, 1, 4)) < 0.5
    visits[np.arange(80), 0, rng.integers(4, size=80)] |= ~visits.any(axis=(1, 2))
    return 0.35 * signal / signal.std() + rng.normal(size=shape), np.broadcast_to(visits, shape)


def sample_sparse(seed, missing=0.85, weights=WEIGHTS):
    """Return a tensor with unit noise, a random mask, and a truth of congruence 0.4."""
    rng, root = np.random.default_rng(seed), np.linalg.cholesky(0.4 + 0.6 * np.eye(3))
    factors = [np.linalg.qr(rng.normal(size=(size, 3)))[0] @ root.T for size in SHAPE]
    tensor = expand(factors, weights) + rng.normal(size=SHAPE)
    return tensor, rng.random(SHAPE) > missing, jt.CP(weights, factors)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_weak_signal_predicts_missing_visits_no_worse_than_zero(nonnegative):
    for seed in range(4):
        tensor, mask = sample_visits(seed, nonnegative)
        fit = jt.fit_cp(tensor, 3, mask=mask, nonnegative=nonnegative)
        error = np.linalg.norm((tensor - expand_fit(fit))[~mask])
        assert fit.regularized and error < 1.1 * np.linalg.norm(tensor[~mask])


def test_well_observed_fit_is_least_squares():
    tensor, mask, truth = sample_sparse(0, missing=0.3)
    fit = jt.fit_cp(tensor, 3, mask=mask)
    start = [truth.factors[0] * truth.weights, *truth.factors[1:]]
    expected = cp_reference.fit_from_start(tensor, start, mask)[0]
    assert fit.info.converged and not fit.regularized
    np.testing.assert_allclose(expand_fit(fit), expected, atol=5e-3)


def test_sparse_mask_reaches_the_optimum_near_the_truth():
    failure_count = 0
    for seed in range(12):
        tensor, mask, truth = sample_sparse(seed)
        truth_rss = np.sum((tensor - expand(truth.factors, truth.weights))[mask] ** 2)
        failure_count += jt.fit_cp(tensor, 3, mask=mask).rss > truth_rss
    assert failure_count <= 1


def test_inference_removes_the_bias_of_the_ridge():
    tensor, mask, truth = sample_sparse(0, missing=0.8, weights=0.4 * WEIGHTS)
    fit = jt.fit_cp(tensor, 3, mask=mask)
    inference = jt.infer_cp(fit, tensor, noise="iid")
    start = [truth.factors[0] * truth.weights, *truth.factors[1:]]
    least_squares = cp_reference.fit_from_start(tensor, start, mask)[0]
    entries = inference.entries()
    before, after = (
        np.max(np.abs(values - least_squares) / entries.standard_error)
        for values in (expand_fit(fit), entries.value)
    )
    assert fit.regularized and inference.checks.passed
    assert after < 0.3 < before


@pytest.mark.parametrize("nonnegative", [False, True])
def test_regularized_gradient_matches_finite_differences(nonnegative, float64):
    tensor, factors = sample_problem((9, 8, 7), 2, seed=0, sigma=0.3)
    rng = np.random.default_rng(0)
    mask, direction = rng.random(tensor.shape) > 0.6, rng.normal(size=tensor.shape)
    mask[0, 1:], mask[0, 0] = False, True

    def compute_loss(tensor):
        fit = jt.fit_cp(tensor, 2, mask=mask, nonnegative=nonnegative, init=factors, tol=1e-22)
        return sum(map(reduce_to_scalar, jax.tree.leaves(fit.model))) + fit.rss, fit

    differentiate = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
    (_, fit), gradient = differentiate(tensor)
    high, low = (differentiate(tensor + step * direction)[0][0] for step in (STEP, -STEP))
    assert fit.regularized and fit.info.has_exact_derivative
    np.testing.assert_allclose(np.vdot(gradient, direction), (high - low) / 2 / STEP, rtol=1e-5)


@pytest.mark.parametrize("sigma", [0, 0.3])
def test_diverging_components_are_degenerate(sigma):
    for seed in range(3):
        rng, columns = np.random.default_rng(seed), ([0, 0, 1], [0, 1, 0], [1, 0, 0])
        factors = [rng.normal(size=(p, 2))[:, c] for p, c in zip(SHAPE, columns, strict=True)]
        tensor = expand(factors) + sigma * rng.normal(size=SHAPE)
        fit = jt.fit_cp(tensor, 2)
        assert fit.info.status == jt.Status.DEGENERATE and "DEGENERATE" in repr(fit)
        assert np.std(tensor - expand_fit(fit)) < sigma + 0.01


def test_cancelling_components_that_the_data_determine_converge():
    rng, root = np.random.default_rng(0), np.linalg.cholesky(0.95 + 0.05 * np.eye(2))
    factors = [np.linalg.qr(rng.normal(size=(size, 2)))[0] @ root.T for size in SHAPE]
    fit = jt.fit_cp(expand(factors, [1000, -900]) + 0.1 * rng.normal(size=SHAPE), 2)
    assert fit.info.converged
    np.testing.assert_allclose(fit.model.weights, [1000, 900], rtol=0.03)


def test_surplus_components_leave_a_missing_corner_intact():
    mask = np.ones(SHAPE, bool)
    mask[:7, :6] = False
    for seed in range(4):
        rng = np.random.default_rng(seed)
        tensor = expand([rng.normal(size=(size, 1)) for size in SHAPE])
        np.testing.assert_allclose(expand_fit(jt.fit_cp(tensor, 3, mask=mask)), tensor, atol=1e-3)


def test_exact_fit_with_an_unobserved_part_is_degenerate():
    rng, mask = np.random.default_rng(0), np.ones(SHAPE, bool)
    mask[:7, :6] = False
    start = [np.repeat(rng.normal(size=(size, 1)), 2, axis=1) for size in SHAPE]
    # Each component has its own rows, so the first one's values in the corner are arbitrary.
    start[0][7:, 0], start[0][:7, 1], start[1][:6, 0] = 0, 0, 5
    fit = jt.fit_cp(expand(start), 2, mask=mask, init=start)
    assert fit.info.status == jt.Status.DEGENERATE


@pytest.mark.parametrize("size", [2, 4])
def test_complete_tensor_with_few_entries_gets_an_exact_fit_and_no_claim(size):
    identity = np.eye(2)
    # The second is the tensor of 2x2 matrix multiplication, whose rank is 7.
    tensor, rank = {
        2: (expand(np.random.default_rng(0).normal(size=(3, 2, 2))), 2),
        4: (np.einsum("ab,cd,ef->afbcde", identity, identity, identity).reshape(4, 4, 4), 7),
    }[size]
    fit = jt.fit_cp(tensor, rank)
    np.testing.assert_allclose(expand_fit(fit), tensor, atol=1e-4)
    assert not jt.infer_cp(fit, tensor, noise="iid").checks.passed


@pytest.mark.extended
def test_default_key_finds_the_optimum_of_the_kinetic_data(float64):
    tensor, mask = load_data("Kinetic")
    error = compute_relative_error(jt.fit_cp(tensor, 4, mask=mask).model, tensor, mask)
    assert error < BEST_KNOWN_ERRORS["Kinetic", 4, False] * (1 + 1e-5)
