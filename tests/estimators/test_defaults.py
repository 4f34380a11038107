"""Default estimator options on sparse masks, slow convergence and non-iid noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtensor as jt
from tests.support import reference

SHAPE = 20, 15, 12
MASKED_ESTIMATORS = [jt.hooi, pytest.param(jt.orthogonal_cp, marks=pytest.mark.integration)]


def load_dataset(name):
    return getattr(pytest.importorskip("tensorly").datasets, f"load_{name}")()


def compute_relative_error(fit, signal):
    return np.linalg.norm(fit.model.to_tensor() - signal) / np.linalg.norm(signal)


@pytest.mark.integration
@pytest.mark.parametrize("estimator", [jt.hooi, jt.orthogonal_cp])
def test_sparsely_observed_slices_have_bounded_predictions(estimator):
    tensor = np.asarray(load_dataset("covid19_serology").tensor)
    for seed in range(60):
        mask = np.random.default_rng(seed).random(tensor.shape) > 1 / 3
        predictions = np.asarray(estimator(tensor, 3, mask=mask).model.to_tensor())
        # The residual of a fit to the complete data has a root mean square of 0.73.
        assert np.sqrt(np.mean((predictions - tensor)[~mask] ** 2)) < 0.9
        assert np.abs(predictions).max() < 9


@pytest.mark.parametrize("estimator", MASKED_ESTIMATORS)
@pytest.mark.integration
def test_ridge_bounds_sparse_fits_and_vanishes_without_noise_or_sparsity(estimator):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        signal = reference.sample_orthogonal_cp(SHAPE, [150, 100], seed=seed)[0]
        tensor, draws = signal + rng.normal(size=SHAPE), rng.random(SHAPE)
        sparse = estimator(tensor, 2, mask=draws < 0.07)
        # Predicting zeros has an error of 1.
        assert sparse.regularized and compute_relative_error(sparse, signal) < 1.5
        assert not estimator(tensor, 2, mask=draws < 0.8).regularized
        assert compute_relative_error(estimator(signal, 2, mask=draws < 0.15), signal) < 2e-3


def test_underdetermined_fit_reports_too_few_entries():
    first, second, third = np.indices(SHAPE)
    mask = ((first + second) % 15 < 1) & ((first + third) % 12 < 4)
    signal = reference.sample_orthogonal_cp(SHAPE, [150, 100])[0]
    # Every slice has two entries or more, but the model has 90 parameters.
    assert mask.sum() == 80
    assert jt.hooi(signal, 2, mask=mask).info.status == jt.Status.TOO_FEW_ENTRIES


@pytest.mark.integration
def test_slow_cp_fit_converges_only_near_its_optimum():
    """The third weight of the float64 optimum is 131,000."""
    kinetic = load_dataset("kinetic")
    tensor = np.ma.masked_array(kinetic.tensor, kinetic.missing_values_position)
    fit = jt.orthogonal_cp(tensor, 3)
    assert fit.info.converged
    np.testing.assert_allclose(fit.model.weights[2], 131_000, rtol=0.01)


def test_select_rank_rejects_correlated_and_unequal_noise():
    rng = np.random.default_rng(0)
    signal, noise = reference.sample_orthogonal_cp(SHAPE, [150, 100])[0], rng.normal(size=SHAPE)
    correlated = np.cumsum(noise, axis=0)
    unequal = noise * np.geomspace(0.3, 3, SHAPE[1])[:, None]
    assert jt.select_rank(signal + noise) == (2, 2, 2)
    for other in correlated, unequal:
        with pytest.raises(ValueError, match=r"iid noise model is rejected.*cross_validate_rank"):
            jt.select_rank(signal + other)


@pytest.mark.integration
def test_select_rank_rejects_measured_data_and_flags_it_in_a_batch():
    tensor = np.asarray(load_dataset("covid19_serology").tensor)
    with pytest.raises(ValueError, match=r"rejected: rank \(64, 6, 11\)"):
        jt.select_rank(tensor)
    ranks = jax.jit(jax.vmap(jt.select_rank))(
        np.stack([tensor, reference.sample_tucker(tensor.shape, (3, 3, 3), strength=100)[0]])
    )
    assert np.array(ranks).tolist() == [[-1, 3]] * 3


COVARIATES = np.random.default_rng(0).normal(size=(60, 5, 5, 5)).astype(np.float32)


def fit_regression(tensor, rank, **options):
    return jt.tucker_regression(COVARIATES, jnp.tensordot(COVARIATES, tensor, 3), rank, **options)


@pytest.mark.integration
@pytest.mark.parametrize("tol", [None, 0], ids=["implicit", "unrolled"])
@pytest.mark.parametrize(
    "estimator",
    [
        jt.hooi,
        functools.partial(jt.hooi, mask=COVARIATES[1] < 0.3),
        jt.orthogonal_cp,
        jt.symmetric_cp,
        fit_regression,
    ],
    ids=["hooi", "masked", "orthogonal_cp", "symmetric_cp", "tucker_regression"],
)
def test_unconverged_and_degenerate_fits_have_finite_gradients(estimator, tol):
    def compute_loss(tensor):
        fit = estimator(tensor, 2, n_iter_max=3, tol=tol)
        return jnp.sum(fit.model.to_tensor() * COVARIATES[0]) + fit.residual_norm, fit.info

    identity = np.einsum("ij,jk->ijk", np.eye(5), np.eye(5))
    noise = [reference.symmetrize(tensor) for tensor in COVARIATES[2:]]
    batch = np.stack([0 * identity, 0 * identity + 1, identity, *noise]).astype(np.float32)
    gradients, info = jax.jit(jax.vmap(jax.grad(compute_loss, has_aux=True)))(batch)
    assert not info.converged.all()
    assert np.isfinite(gradients).all() and np.any(gradients[1:], axis=(1, 2, 3)).all()


@pytest.mark.integration
def test_failed_implicit_solve_is_flagged_and_has_finite_nonzero_derivative():
    def compute_loss(matrix):
        fit = jt.hooi(matrix, 1)
        return jnp.sum(fit.model.to_tensor() * COVARIATES[0, 0]), fit.info

    # The first matrix ties its kept singular value with a discarded one.
    batch = np.stack([np.diag([2.0, 2, 1, 1, 1]), np.diag([3.0, 2, 1, 1, 1])])
    gradients, info = jax.jit(jax.vmap(jax.grad(compute_loss, has_aux=True)))(batch)
    assert info.converged.all() and info.has_exact_derivative.tolist() == [False, True]
    assert 0 < np.abs(gradients[0]).max() < 10 * np.abs(gradients[1]).max()


@pytest.mark.integration
@pytest.mark.parametrize(
    "estimator",
    [
        jt.hosvd,
        functools.partial(jt.hooi, tol=0, n_iter_max=2),
        functools.partial(jt.power_iteration, tol=0, n_iter_max=2),
    ],
    ids=["hosvd", "hooi", "power_iteration"],
)
def test_tied_spectral_start_has_no_exact_derivative(estimator):
    def compute_loss(tensor):
        fit = estimator(tensor, 1)
        return jnp.sum(fit.model.to_tensor()), fit.info

    differentiate, flags = jax.jit(jax.grad(compute_loss, has_aux=True)), []
    for weights in [2, 2, 1], [2, 1, 1], [2, 0, 0]:
        info = differentiate(jt.CP(np.float32(weights), [np.eye(4, 3)] * 3).to_tensor())[1]
        flags.append((bool(info.has_exact_derivative), int(info.n_failed_solves)))
    assert flags == [(False, 1), (True, 0), (True, 0)]


@pytest.mark.parametrize("estimator", [jt.hooi, jt.orthogonal_cp, jt.symmetric_cp])
def test_init_accepts_model_tuple(estimator):
    tensor = reference.spiked(9, [20, 10], 0.3)[0].astype(np.float32)
    core_or_weights, factors = jax.device_get(estimator(tensor, 2, init=[np.eye(9, 2)] * 3).model)
    assert (
        estimator(tensor, 2, init=(core_or_weights, factors)).rss
        == estimator(tensor, 2, init=factors).rss
    )
