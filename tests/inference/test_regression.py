"""Inference for Tucker regression: formulas, coverage, checks and invalid input."""

import dataclasses
import re

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import jaxtensor as jt
from jaxtensor.studies import regression_coverage
from tests.support import reference, regression_reference

SHAPE, RANK, N = (7, 5, 6), (2, 2, 2), 300
WHITE, NOISY, TRUTH, FACTORS = regression_reference.sample_problem(SHAPE, RANK, N, strength=50.0)
NOISE = NOISY - regression_reference.compute_inner_products(WHITE, TRUTH)
X = 1 + WHITE + 0.5 * np.roll(WHITE, 1, axis=1)
SIGNAL = regression_reference.compute_inner_products(X, TRUTH)
Y = 3 + SIGNAL + NOISE * np.abs(WHITE[:, 0, 0, 0])


def run_inference(X, y, **options):
    return jt.infer_regression(jt.tucker_regression(X, y, RANK), X, y, **{"noise": "iid"} | options)


@pytest.fixture(scope="module")
def fit():
    return jt.tucker_regression(X, Y, RANK)


@pytest.fixture(scope="module")
def inference(fit):
    return jt.infer_regression(fit, X, Y, noise="iid")


@pytest.mark.parametrize("sandwich", [False, True])
def test_high_signal_standard_errors_match_delta_method(fit, inference, sandwich):
    if sandwich:
        # A bare model, in another basis.
        bare = fit.model.core / 8, [2 * np.asarray(factor) for factor in fit.model.factors]
        inference = jt.infer_regression(bare, X, Y, noise="heteroskedastic")
        with pytest.raises(ValueError, match="new_response=True needs noise='iid'"):
            inference.predict(X, new_response=True)
    covariance, sigma = regression_reference.compute_covariance(X, Y, *fit.model, sandwich)
    tensor = np.asarray(fit.model.to_tensor())
    parameters = np.append(fit.intercept, tensor)
    np.testing.assert_allclose(inference.model.to_tensor(), tensor, atol=1e-3)

    def assert_matches_delta_method(estimate, weights, extra=0):
        variances = np.einsum("...i,ij,...j", weights, covariance, weights) + extra
        np.testing.assert_allclose(estimate.value, weights @ parameters, atol=2e-3)
        np.testing.assert_allclose(estimate.standard_error, np.sqrt(variances), rtol=2e-3)

    units, new = np.eye(len(parameters)), WHITE[0]
    np.testing.assert_allclose(inference.sigma, sigma, rtol=1e-4)
    assert_matches_delta_method(inference.intercept, units[0])
    assert_matches_delta_method(inference.entries(), units[1:].reshape(*SHAPE, -1))
    assert_matches_delta_method(inference.predict(new), np.append(1, new))
    if not sandwich:
        assert_matches_delta_method(inference.entries([[0, 0, 2], [-1, -1, -1]]), units[[3, -1]])
        assert_matches_delta_method(
            inference.functional(WHITE[:3]), np.c_[np.zeros(3), WHITE[:3].reshape(3, -1)]
        )
        assert_matches_delta_method(
            inference.predict(new, new_response=True), np.append(1, new), sigma**2
        )

    factor = np.asarray(fit.model.factors[0])
    inverse = np.linalg.pinv(reference.unfold(tensor, 0), rtol=1e-4)
    rotation = np.kron(np.eye(7) - factor @ factor.T, inverse.T)
    mean = np.trace(rotation @ covariance[1:, 1:] @ rotation.T)
    np.testing.assert_allclose(inference.subspace(0).expected_distance, mean, rtol=2e-3)


@pytest.mark.integration
def test_asymptotic_regions_match_published_formula():
    fit = jt.tucker_regression(WHITE, NOISY, RANK)
    true_values = [np.linalg.svdvals(reference.unfold(TRUTH, mode))[:2] for mode in range(3)]
    holdout_count = 19  # ceil(7 ** 1.5)
    kept, responses = WHITE[holdout_count:], NOISY[holdout_count:]
    refit = regression_reference.run_als(
        kept - kept.mean(0), responses - responses.mean(), FACTORS, 6, True
    )
    errors = (
        NOISY
        - responses.mean()
        - regression_reference.compute_inner_products(WHITE - kept.mean(0), refit)
    )
    split = np.sqrt(np.mean(errors[:holdout_count] ** 2))
    for options, values, sigma in [
        ({}, fit.model.singular_values(), np.sqrt(fit.rss / (N - 33))),
        ({"sigma": 2.0, "singular_values": true_values}, true_values, 2.0),
        ({"sigma": "split", "X": WHITE, "y": NOISY}, fit.model.singular_values(), split),
    ]:
        inference = jt.infer_regression(
            fit, noise="iid", check_residual=False, method="asymptotic", **options
        )
        for mode, size in enumerate(SHAPE):
            expected = regression_reference.compute_published_radius(values[mode], size, N, sigma)
            np.testing.assert_allclose(inference.subspace(mode).radius(), expected, rtol=2e-3)


def test_standard_gaussian_design_needs_no_data():
    y = 0.02 * regression_reference.compute_inner_products(WHITE, TRUTH) + NOISE
    fit = dataclasses.replace(jt.tucker_regression(WHITE, y, RANK), standard_gaussian=True)
    without_data, measured = (
        jt.infer_regression(fit, noise="iid", check_residual=False),
        run_inference(WHITE, y),
    )
    np.testing.assert_allclose(
        without_data.subspaces().radius(), measured.subspaces().radius(), rtol=0.15
    )
    assert without_data.checks.passed


@given(st.integers(-15, 15), st.integers(-15, 15))
def test_inference_is_scale_equivariant(inference, x_power, y_power):
    scaled = run_inference(X * 10.0**x_power, Y * 10.0**y_power)
    np.testing.assert_allclose(
        scaled.subspaces().radius(), inference.subspaces().radius(), rtol=2e-3
    )
    errors = scaled.entries().standard_error / 10.0 ** (y_power - x_power)
    np.testing.assert_allclose(errors, inference.entries().standard_error, rtol=2e-3)
    errors = scaled.intercept.standard_error / 10.0**y_power
    np.testing.assert_allclose(errors, inference.intercept.standard_error, rtol=2e-3)


def test_noiseless_regions_include_rounding_error():
    inference = run_inference(X, SIGNAL)
    assert inference.checks.passed
    assert inference.subspaces().contains(FACTORS)
    assert (inference.subspaces().radius() < 1e-8).all()


@pytest.mark.integration
def test_rounding_error_does_not_fail_convergence_check():
    rng = np.random.default_rng(0)
    for _ in range(300):
        rows = rng.permutation(N)
        inference = run_inference(X[rows], 3 + SIGNAL[rows])
        assert inference.checks.passed
    assert inference.subspaces().contains(FACTORS)


def build_response(weights):
    return (
        regression_reference.compute_inner_products(
            WHITE, reference.sample_orthogonal_cp(SHAPE, weights)[0]
        )
        + NOISE
    )


@pytest.mark.parametrize(
    ("X", "y", "reason"),
    [
        (X, NOISE, "too weak"),
        (X, 0 * Y, "too weak"),
        (WHITE, build_response([9.0]), "too weak"),
        (WHITE, build_response([9.0, 9.0, 9.0]), "residual holds|too weak"),
        (np.concatenate([X[:, :6], X[:, :1]], axis=1), Y, "do not determine"),
        (np.concatenate([X[:, :6], 0 * X[:, :1] + 5], axis=1), Y, "do not determine"),
    ],
    ids=["noise", "zeros", "rank-too-high", "tie-at-the-cut", "repeated-slice", "constant-slice"],
)
def test_failed_checks_give_infinite_errors_and_reason(X, y, reason):
    inference = run_inference(X, y)
    assert re.search(f"No claim: .*({reason})", repr(inference.summary()))
    assert np.isinf(inference.subspaces().radius()).all()
    assert np.isinf(inference.entries().standard_error).all()
    assert inference.intercept.confidence_interval() == (-np.inf, np.inf)


def test_mismatched_data_or_too_few_samples_fail_checks(fit, inference):
    other = jt.infer_regression(fit, X, Y + NOISE, noise="iid")
    assert "not converged" in other.checks.reasons()[0]
    assert inference.checks.required_samples == 2 * 33
    assert "too few samples" in dataclasses.replace(inference.checks, n_samples=65).reasons()[0]


def test_mode_names_propagate_to_summary(fit):
    labelled = xr.DataArray(X, dims=("subject", "row", "column", "time"))
    inference = jt.infer_regression(fit, labelled, Y, noise="iid")
    assert inference.subspace("time").center is inference.subspace(2).center
    assert re.match(r"Tucker regression, 300 samples, 33 .*column", repr(inference.summary()), re.S)


def test_labelled_covariates_are_aligned_by_name(fit, inference):
    labelled = xr.DataArray(X, dims=("subject", "row", "column", "time"))
    transposed = labelled.transpose("time", "subject", "column", "row")
    named = dataclasses.replace(fit, mode_names=labelled.dims[1:])
    np.testing.assert_array_equal(named.predict(transposed[:, 0]), fit.predict(X[0]))
    with pytest.raises(ValueError, match="X has 210 NaN"):
        fit.predict(np.full(SHAPE, np.nan))
    named = jt.infer_regression(named, transposed, Y, noise="iid")
    np.testing.assert_allclose(named.sigma, inference.sigma, rtol=1e-5)
    np.testing.assert_allclose(named.predict(transposed[:, 0]).value, fit.predict(X[0]), rtol=1e-5)


@pytest.mark.extended
@pytest.mark.parametrize("noise", ["iid", "heteroskedastic"])
def test_inference_is_independent_of_dtype_and_container(noise):
    def compute_outputs(X, y):
        result = run_inference(X, y, noise=noise)
        return np.r_[result.sigma, result.subspaces().radius(), result.predict(X[0]).standard_error]

    counts = np.round(20 * X + 100).clip(0, 255)
    y = np.round(regression_reference.compute_inner_products(counts, TRUTH) + 20 * NOISE)
    expected = compute_outputs(counts, y)
    assert np.isfinite(expected).all()
    for covariates in counts.astype(np.uint8), counts.tolist(), np.asfortranarray(counts):
        for responses in y.astype(int), y[:, None], y.tolist():
            np.testing.assert_array_equal(compute_outputs(covariates, responses), expected)
    np.testing.assert_allclose(compute_outputs(counts + 3000, y + 1e6), expected, rtol=0.01)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("shape", "rank"),
    [((6, 1, 5), (2, 1, 2)), ((2, 6, 5), (2, 2, 2)), ((7, 6), (2, 2)), ((3, 2, 3, 2, 3), (1,) * 5)],
)
def test_any_dimension_and_order_is_supported(shape, rank):
    X, y, _, factors = regression_reference.sample_problem(shape, rank, N, strength=50.0)
    inference = jt.infer_regression(jt.tucker_regression(X, y, rank), X, y, noise="iid")
    assert inference.checks.passed and abs(inference.sigma - 1) < 0.2
    assert inference.subspaces().contains(factors, 0.999)
    assert np.isfinite(inference.entries().standard_error).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"noise": None}, TypeError, "needs a noise model"),
        ({"noise": "clustered"}, ValueError, "'iid' or 'heteroskedastic'"),
        ({"noise": "heteroskedastic", "method": "asymptotic"}, ValueError, "only for noise='iid'"),
        ({"check_residual": None}, TypeError, "check_residual must be True or False"),
        ({"fit": jt.Tucker(np.ones(RANK), FACTORS), "X": None, "y": None}, TypeError, "bare model"),
        ({"y": None}, TypeError, "both X and y"),
        ({"X": X[:, 1:]}, ValueError, r"shape \(6, 5, 6\)"),
        ({"X": X[1:], "y": Y[1:]}, ValueError, "the fit had 300"),
        ({"y": np.append(Y[1:], np.nan)}, ValueError, "y has 1 NaN"),
        ({"intercept": False}, ValueError, "contradicts"),
        ({"sigma": 1.0}, ValueError, "only to method='asymptotic'"),
    ],
)
def test_invalid_arguments_raise(fit, change, error, message):
    with pytest.raises(error, match=message):
        jt.infer_regression(**{"fit": fit, "X": X, "y": Y, "noise": "iid"} | change)


def test_invalid_functionals_and_indices_raise(inference):
    with pytest.raises(ValueError, match=r"Q has shape \(5, 6\)"):
        inference.functional(np.ones((5, 6)))
    with pytest.raises(ValueError, match="X has 210 NaN"):
        inference.predict(np.full(SHAPE, np.nan))
    with pytest.raises(ValueError, match="outside shape"):
        inference.entries([7, 0, 0])


@pytest.mark.extended
def test_calibrated_regions_reach_nominal_coverage_unlike_asymptotic():
    design = [c for c in regression_coverage.design(4) if c["level"] == 3]
    result = jt.simulate(regression_coverage.replicate, design, n_replicates=1000, seed=0)
    for condition, claims in enumerate(result["claim"]):
        assert claims.mean() > 0.8
        for name in "calibrated", "loadings", "entries", "response":
            # Three standard errors of a proportion.
            assert abs(result[name][condition][claims].mean() - 0.95) < 0.023
    assert result["asymptotic"][1][claims].mean() < 0.9
    assert "region, calibrated" in regression_coverage.report(result)
    regression_coverage.draw(result, figure := Figure())
    assert len(figure.axes) == 2
