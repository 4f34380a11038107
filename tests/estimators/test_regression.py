"""Tucker regression: its solvers, the estimator interface, and edge-case inputs."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor.core.data.samples import as_samples, project_samples
from jaxtensor.core.data.source import Design
from tests.support import reference, regression_reference

SHAPE, RANK, N = (7, 5, 6), (2, 2, 2), 300
X64, Y64, TRUTH, FACTORS = regression_reference.sample_problem(SHAPE, RANK, N)
X, Y = X64.astype(np.float32), Y64.astype(np.float32)


@pytest.fixture(scope="module")
def fit():
    return jt.tucker_regression(X, Y, RANK)


def assert_coefficients(fit, expected, tolerance):
    actual, expected = np.asarray(fit.model.to_tensor(), float), np.asarray(expected, float)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("shape", "rank", "options", "run_reference"),
    [
        (SHAPE, RANK, {"update": "parallel"}, regression_reference.run_als),
        (SHAPE, RANK, {"solver": "gradient"}, regression_reference.run_gradient_descent),
        (
            (2, 4, 3, 9),
            (2, 2, 1, 3),
            {},
            functools.partial(regression_reference.run_als, sequential=True),
        ),
    ],
    ids=["algorithm-2", "algorithm-6", "sequential-order-4"],
)
def test_solver_iterates_match_reference(shape, rank, options, run_reference, float64):
    X, y, _, factors = regression_reference.sample_problem(shape, rank, N)
    rng = np.random.default_rng(5)
    start = [np.linalg.qr(u + 0.2 * rng.normal(size=u.shape))[0] for u in factors]
    fit = jt.tucker_regression(
        X, y, rank, intercept=False, init=start, n_iter_max=2, tol=0, **options
    )
    assert_coefficients(fit, run_reference(X, y, start, 2), 1e-11)
    for other_count in 1, 3:
        assert np.abs(fit.model.to_tensor() - run_reference(X, y, start, other_count)).max() > 1e-5
    residuals = y - regression_reference.compute_inner_products(X, run_reference(X, y, start, 2))
    np.testing.assert_allclose(fit.rss, residuals @ residuals, rtol=1e-10)
    assert (fit.intercept, fit.info.n_iter, fit.model.core.dtype) == (0, 2, np.float64)


def test_default_solver_returns_canonical_least_squares_fit(fit):
    tensorly = pytest.importorskip("tensorly")
    best = regression_reference.run_als(X64 - X64.mean(0), Y64 - Y64.mean(), FACTORS, 12, True)
    assert_coefficients(fit, best, 1e-3)
    assert re.fullmatch(
        r"Fit\(Tucker\(shape=\(7, 5, 6\).*Info\(CONVERGED, n_iter=\d+\)\)", repr(fit)
    )
    assert isinstance(fit, jt.Fit)
    for mode, factor in enumerate(fit.model.factors):
        np.testing.assert_allclose(factor.T @ factor, np.eye(2), atol=1e-6)
        rows = reference.unfold(np.asarray(fit.model.core), mode)
        np.testing.assert_allclose(rows @ rows.T, np.diag(np.linalg.svdvals(rows) ** 2), atol=1e-3)
        assert (factor.max(axis=0) >= -factor.min(axis=0)).all()
    rebuilt = tensorly.tucker_to_tensor(jax.tree.map(np.asarray, fit.model))
    predictions = fit.intercept + regression_reference.compute_inner_products(X, rebuilt)
    np.testing.assert_allclose(fit.predict(X), predictions, atol=1e-4)
    np.testing.assert_allclose(fit.predict(X[3].tolist()), predictions[3], atol=1e-4)
    np.testing.assert_allclose(fit.rss, np.sum((Y - predictions) ** 2), rtol=1e-5)
    assert abs(np.mean(Y - predictions)) < 1e-5


@pytest.mark.integration
@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["default", "line-search"])
def test_gradient_descent_finds_the_same_optimum_of_a_scaled_matrix_problem(optimizer):
    X, y, _, factors = regression_reference.sample_problem((6, 4), (1, 1), 80)
    X, y = (1e3 * (X + X[:, ::-1] / 2 + 3)).astype(np.float32), (1e-4 * y).astype(np.float32)
    init = "svd" if optimizer is None else factors
    fit = jt.tucker_regression(X, y, 1, solver="gradient", optimizer=optimizer, init=init)
    centred = (X - X.mean(0)).astype(float), (y - y.mean()).astype(float)
    assert fit.info.converged
    assert_coefficients(fit, regression_reference.run_als(*centred, factors, 30, True), 2e-3)
    np.testing.assert_allclose(np.mean(fit.predict(X)), y.mean(), atol=1e-7)


@given(st.integers(-20, 20), st.integers(-12, 12), st.floats(-100, 100), st.floats(-100, 100))
def test_fit_is_shift_and_scale_equivariant(fit, x_power, y_power, x_shift, y_shift):
    x_scale, y_scale = 10.0**x_power, 10.0 ** (x_power // 2 + y_power)
    transformed = jt.tucker_regression((X + x_shift) * x_scale, (Y + y_shift) * y_scale, RANK)
    tensor = np.asarray(fit.model.to_tensor(), float)
    assert transformed.info.converged
    assert_coefficients(transformed, tensor * y_scale / x_scale, 1e-3)
    np.testing.assert_allclose(
        transformed.residual_norm, float(fit.residual_norm) * y_scale, rtol=1e-4
    )
    constant = float(fit.intercept) + y_shift - x_shift * tensor.sum()
    np.testing.assert_allclose(
        transformed.intercept / y_scale, constant, atol=1e-2 * (1 + abs(x_shift))
    )


def test_noiseless_ill_conditioned_data_has_residual_at_rounding_level():
    tensor = reference.sample_orthogonal_cp(SHAPE, [1, 1e-4])
    y = regression_reference.compute_inner_products(X, tensor[0])
    fit = jt.tucker_regression(X, y, RANK)
    assert fit.info.converged
    assert fit.residual_norm < 1e-6 * np.linalg.norm(y)
    assert reference.worst_distance(fit.model.factors, tensor[1]) < 1e-5


@pytest.mark.parametrize(
    ("X", "y"),
    [
        (X, 0 * Y),
        (0 * X, Y),
        (X, X[:, 0, 0, 0]),
        (np.concatenate([X[:, :5], X[:, :1], 0 * X[:, :1] + 5], axis=1), Y),
    ],
    ids=["zero-y", "zero-X", "rank-too-high", "repeated-and-constant-slices"],
)
def test_degenerate_data_gives_finite_orthonormal_factors(X, y):
    fit = jt.tucker_regression(X, y, RANK)
    assert fit.residual_norm <= 1.0001 * np.linalg.norm(y - y.mean())
    np.testing.assert_allclose(np.linalg.norm(y - fit.predict(X)), fit.residual_norm, atol=1e-3)
    for factor in fit.model.factors:
        np.testing.assert_allclose(factor.T @ factor, np.eye(2), atol=1e-5)


def test_default_init_reaches_optimum_under_strong_correlation():
    truth = jt.Tucker(reference.project(TRUTH, FACTORS), FACTORS)
    for key in jax.random.split(jax.random.key(0), 20):
        X, y = jt.random.regression(key, truth, N, 0.01, correlation=0.9, mean=2.0)
        assert jt.tucker_regression(X, y, RANK).rss < 1.2e-4 * N


def test_dtype_and_container_preserve_fit_without_retracing():
    counts = np.round(20 * X + 128).astype(np.uint8)
    expected = jt.tucker_regression(counts.astype(np.float32), Y, RANK).model.to_tensor()
    labelled = xr.DataArray(counts, dims=("subject", "a", "b", "c"))
    strided = np.repeat(counts, 2, axis=1)[:, ::2]
    for covariates in counts, counts.tolist(), np.asfortranarray(counts), strided, labelled:
        for y in Y.tolist(), Y[:, None]:
            fit = jt.tucker_regression(covariates, y, np.int64(2))
            assert_coefficients(fit, expected, 0)
    assert fit.mode_names == ("a", "b", "c")
    with jax.no_tracing(True):
        assert jt.tucker_regression(X + 1, Y, list(RANK)).info.converged


@pytest.mark.integration
def test_jitted_vmap_flags_non_finite_members_and_preserves_float32(fit, float64):
    covariates, responses = np.stack([X] * 4), np.stack([Y] * 4)
    covariates[1, 7, 3, 2, 1], responses[2, 0] = np.nan, np.inf
    fits = jax.jit(jax.vmap(lambda X, y: jt.tucker_regression(X, y, RANK)))(covariates, responses)
    ok, bad = jt.Status.CONVERGED, jt.Status.NON_FINITE
    assert fits.info.status.tolist() == [ok, bad, bad, ok]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(fits)} == {"float32", "int32"}
    last = jax.tree.map(lambda leaf: leaf[3], fits)
    for actual, expected in zip(last.model.factors, fit.model.factors, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    with pytest.raises(ValueError, match="vmap"):
        fits.predict(X)


def test_traced_rank_raises():
    with pytest.raises(TypeError, match="static_argnames"):
        jax.jit(jt.tucker_regression)(X, Y, 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProjectionOnlyDesign(Design):
    """Supports only projections, and returns NaN after `n_sweeps` of them in a mode."""

    array: jax.Array
    n_samples, shape, dtype = N, SHAPE, np.dtype(np.float32)

    def create_state(self, rank, n_sweeps):
        return jnp.full(len(rank), n_sweeps)

    def project(self, state, factors, skip):
        projected = project_samples(self.array, factors, skip)
        return jnp.where(state[skip] > 0, projected, jnp.nan), state.at[skip].add(-1)

    def compute_moments(self, y, centred):
        raise AssertionError


def test_warm_start_uses_only_projections_and_converges_in_one_sweep(fit):
    refit = jt.tucker_regression(ProjectionOnlyDesign(X), Y, RANK, init=fit, n_iter_max=1)
    assert refit.info.converged
    assert_coefficients(refit, fit.model.to_tensor(), 1e-3)
    noise = jt.tucker_regression(
        ProjectionOnlyDesign(X), Y, RANK, init="random", key=jax.random.key(0), n_iter_max=1
    )
    assert noise.info.status == jt.Status.MAX_ITERATIONS


def test_large_arrays_are_read_without_copy_at_any_alignment():
    shape, rng = (1200, 50, 40), np.random.default_rng(0)
    buffer = rng.integers(0, 9, np.prod(shape) + 16).astype(np.float32)
    factors = [rng.integers(-2, 3, (size, 2)).astype(np.float32) for size in shape[1:]]
    y = rng.normal(size=shape[0]).astype(np.float32)
    read = jax.jit(
        lambda design: (design.project(None, factors, 0)[0], design.compute_moments(y, True))
    )
    views = [buffer[shift:][: np.prod(shape)].reshape(shape) for shift in range(16)]
    for view in views:
        assert 0 <= as_samples(view).rows.unsafe_buffer_pointer() - view.ctypes.data < 64
    for array in *views, jnp.asarray(views[0]), views[1].astype(np.uint8), views[2].astype(float):
        projected, (cross, _) = read(as_samples(array))
        array = np.asarray(array, np.float32)
        np.testing.assert_array_equal(projected, array @ factors[1])
        expected = np.tensordot(y - y.mean(), array, 1) / len(y)
        np.testing.assert_allclose(cross, expected, atol=1e-5)


def replace_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"y": np.stack([Y] * 3, 1)}, ValueError, r"y has shape \(300, 3\)"),
        ({"y": Y[1:]}, ValueError, "300 samples"),
        ({"X": X[:32], "y": Y[:32]}, ValueError, "32 samples cannot determine the 33 parameters"),
        ({"X": X[:, 0, 0]}, ValueError, "at least two modes"),
        ({"X": X + 1j}, TypeError, "complex"),
        ({"X": np.ma.masked_greater(X, 3)}, ValueError, "masked"),
        ({"X": replace_entry(X, (9, 1, 2, 3), np.nan)}, ValueError, r"X has 1 NaN.*\(9, 1, 2, 3\)"),
        ({"y": replace_entry(Y, 4, np.inf)}, ValueError, r"y has 1 NaN.*\(4,\)"),
        ({"X": X * 1e-25, "y": Y * 1e25}, ValueError, "overflow"),
        ({"rank": (2, 2)}, ValueError, "2 entries"),
        ({"rank": (3, 1, 1)}, ValueError, "no tensor has rank"),
        ({"rank": 6}, ValueError, "exceeds its dimension"),
        ({"init": FACTORS[::-1]}, ValueError, "factor 0 of init"),
        ({"init": "random"}, ValueError, "needs a key"),
        ({"solver": "newton"}, ValueError, "'als' or 'gradient'"),
        ({"intercept": 3.0}, TypeError, "True or False"),
        ({"optimizer": optax.sgd(1.0)}, ValueError, "only to solver='gradient'"),
        ({"solver": "gradient", "optimizer": "adam"}, TypeError, "optax"),
    ],
)
def test_invalid_arguments_raise(change, error, message):
    with pytest.raises(error, match=message):
        jt.tucker_regression(**{"X": X, "y": Y, "rank": RANK} | change)


def test_random_samples_have_requested_distribution():
    truth, sigma = np.arange(6.0).reshape(2, 3), np.repeat([0.0, 2.0], 20_000)
    options = {"intercept": 5.0, "correlation": [0.5, -0.8], "mean": truth}
    X, y = map(
        np.asarray, jt.random.regression(jax.random.key(0), truth, len(sigma), sigma, **options)
    )
    lags = np.abs(np.subtract.outer(range(3), range(3)))
    expected = np.kron(0.5 ** lags[:2, :2], (-0.8) ** lags)
    np.testing.assert_allclose(np.cov(X.reshape(-1, 6).T), expected, atol=0.03)
    np.testing.assert_allclose(X.mean(axis=0), truth, atol=0.02)
    noise = (y - 5 - regression_reference.compute_inner_products(X, truth)).reshape(2, -1)
    np.testing.assert_allclose(np.sqrt(np.mean(noise**2, axis=1)), [0, 2], atol=0.04)
    for bad in {"correlation": 1.0}, {"sigma": -1.0}, {"mean": np.ones(3)}:
        with pytest.raises(ValueError, match=next(iter(bad))):
            jt.random.regression(jax.random.key(0), truth, 10, **bad)
