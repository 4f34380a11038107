"""Regression with a ridge, and its cross-validation."""

import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor.estimators.regression.cross_validation import _assign_folds
from tests.support import reference, regression_reference

# Each factor has more entries than there are samples.
SHAPE, RANK, N = (14, 12), 2, 20
X, Y = regression_reference.sample_problem(SHAPE, (RANK, RANK), N)[:2]
KEY = jax.random.key(0)


@settings(max_examples=8)
@given(ridge=st.floats(5, 500), scale=st.sampled_from([1e-8, 1.0, 1e8]))
def test_fit_is_a_stationary_point_of_the_penalised_loss(ridge, scale):
    fit = jt.tucker_regression(scale * X, Y, RANK, ridge=ridge * scale**2)
    coefficients = scale * np.asarray(fit.model.to_tensor(), float)
    residuals = Y - float(fit.intercept) - np.tensordot(X, coefficients, 2)
    gradient = np.tensordot(residuals, X, 1) - ridge * coefficients
    tolerance = 5e-3 * ridge * np.linalg.norm(coefficients)
    assert fit.info.converged
    np.testing.assert_allclose(fit.model.factors[0].T @ gradient, 0, atol=tolerance)
    np.testing.assert_allclose(gradient @ fit.model.factors[1], 0, atol=tolerance)
    np.testing.assert_allclose(fit.rss, residuals @ residuals, rtol=1e-3)
    np.testing.assert_allclose(fit.explained_variance_ratio, 1 - fit.rss / N / Y.var(), rtol=1e-4)


@pytest.mark.integration
@pytest.mark.parametrize("shape", [(3, 3), (5, 5)])
def test_full_rank_fit_is_ordinary_ridge_regression(shape, float64):
    covariates = X[:, : shape[0], : shape[1]]
    rows = (covariates - covariates.mean(0)).reshape(N, -1)
    expected = np.linalg.solve(rows.T @ rows + 3 * np.eye(rows.shape[1]), rows.T @ Y)
    fit = jt.tucker_regression(covariates, Y, shape, ridge=3)
    np.testing.assert_allclose(fit.model.to_tensor().ravel(), expected, atol=1e-10)


@pytest.mark.integration
@pytest.mark.parametrize("options", [{"tol": 1e-12}, {"tol": 0, "n_iter_max": 3, "init": "random"}])
def test_gradients_match_finite_differences(options, float64):
    def compute_loss(arguments):
        fit = jt.tucker_regression(*arguments[:2], RANK, ridge=arguments[2], key=KEY, **options)
        return (fit.predict(X[:3] + 1) ** 2).sum() + fit.rss + fit.explained_variance_ratio

    point, rng = [X, Y, np.array(20.0)], np.random.default_rng(0)
    for index, gradient in enumerate(jax.grad(compute_loss)(point)):
        direction = 1e-5 * rng.normal(size=gradient.shape)
        high, low = (
            compute_loss([*point[:index], point[index] + step, *point[index + 1 :]])
            for step in (direction, -direction)
        )
        np.testing.assert_allclose(np.sum(gradient * direction), (high - low) / 2, rtol=1e-4)


@pytest.mark.integration
@pytest.mark.parametrize("ridge", [0.25, 1e-4])
def test_small_ridge_reaches_the_loss_of_a_warm_started_path(ridge):
    ratios = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        factors = reference.random_factors(rng, (6, 5, 4), (2, 2, 2))
        truth = reference.expand(rng.normal(size=(2, 2, 2)), factors)
        covariates = rng.normal(size=(25, *truth.shape))
        y = np.tensordot(covariates, truth, 3) + 0.5 * rng.normal(size=25)
        fit = jt.tucker_regression(covariates, y, 2, ridge=ridge)
        path = jt.tucker_regression(covariates, y, 2, ridge=25.0)
        for value in np.geomspace(10, ridge, 8):
            path = jt.tucker_regression(covariates, y, 2, ridge=value, init=path)
        assert fit.info.converged and path.info.converged
        losses = [f.rss + ridge * np.sum(np.square(f.model.core)) for f in (fit, path)]
        ratios.append(losses[0] / losses[1])
    assert np.median(ratios) < 1.001 and max(ratios) < 1.2


def test_penalised_fit_gets_no_claim():
    fit = jt.tucker_regression(X, Y, RANK, ridge=20.0)
    inference = jt.infer_regression(fit, X, Y, noise="iid")
    assert not inference.checks.passed
    assert "No claim: The ridge biases" in str(inference.summary())
    entries = inference.entries()
    assert np.isinf(entries.standard_error).all()
    np.testing.assert_allclose(entries.value, fit.model.to_tensor(), atol=1e-5)
    with pytest.raises(ValueError, match="ridge=0"):
        jt.infer_regression(fit, noise="iid", method="asymptotic")


@pytest.mark.integration
def test_cross_validation_equals_refits_on_the_other_groups():
    groups, ridges = np.repeat(list("abcdefg"), [4, 4, 4, 2, 2, 3, 1]), [30.0, 300.0]
    labelled = xr.DataArray(X, {"group": ("scan", groups)}, ["scan", "row", "column"])
    scores = jt.cross_validate_regression(
        labelled, Y, [{"row": 1, "column": 1}], ridges, key=KEY, n_folds=3, groups="group"
    )
    folds = np.asarray(_assign_folds(KEY, np.unique(groups, return_inverse=True)[1], 7, 3))
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    for index, ridge in enumerate(ridges):
        errors = np.concatenate(
            [Y[folds == k] - predict_rank_one(folds != k, ridge)[folds == k] for k in range(3)]
        )
        np.testing.assert_allclose(scores.error[0, index], np.mean(errors**2) ** 0.5, rtol=3e-3)
    assert (scores.rank, scores.ridge) == ((1, 1), ridges[np.argmin(scores.error)])
    assert scores.to_frame().shape == (2, 4)


def predict_rank_one(is_training, ridge):
    """Alternate ridge regressions, from the singular vectors of the cross-product."""
    centred, y = X - X[is_training].mean(0), Y[is_training] - Y[is_training].mean()
    stack = centred[is_training]
    vector = np.linalg.svd(np.tensordot(y, stack, 1))[2][0]
    for _ in range(400):
        other = vector / np.linalg.norm(vector)
        rows, stack = stack @ other, stack.mT
        vector = np.linalg.solve(rows.T @ rows + ridge * np.eye(rows.shape[1]), rows.T @ y)
    return Y[is_training].mean() + centred @ vector @ other


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jt.tucker_regression(X, Y, RANK), "20 samples cannot .* ridge above 0"),
        (lambda: jt.tucker_regression(X, Y, RANK, ridge=-1.0), "ridge must be finite and at least"),
        (lambda: jt.tucker_regression(X, Y, RANK, ridge=1, solver="gradient"), "solver='als'"),
        (lambda: jt.cross_validate_regression(X, Y, [1], key=KEY), "16 samples cannot"),
        (lambda: jt.cross_validate_regression(X, Y, 1, [1], key=KEY), "ranks must list"),
        (lambda: jt.cross_validate_regression(X, Y, [1], [np.nan], key=KEY), "must be finite"),
        (lambda: jt.cross_validate_regression(X, Y, [1], 1, key=KEY, groups=[0]), "20 fixed"),
        (lambda: jt.cross_validate_regression(X, Y, [1], 1, key=KEY, groups=Y > 0), "2 groups"),
    ],
)
def test_invalid_arguments_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
