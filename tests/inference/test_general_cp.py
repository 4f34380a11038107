"""The formulas of inference for general CP fits, which need no data."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxtensor as jt
from jaxtensor.core.fit import Objective
from jaxtensor.core.kernels import thresholds
from jaxtensor.core.status import Info
from jaxtensor.inference.common import cp_covariance
from jaxtensor.inference.common.calibration import compute_required_margin
from jaxtensor.inference.common.estimate import Estimate
from tests.support import cp_inference_reference as reference

SHAPE = (20, 15, 10)


def draw_factors(shape, rank, congruence=0.0, seed=0):
    """Return unit vectors, with that exact congruence in each mode that has room for it."""
    rng, factors = np.random.default_rng(seed), []
    root = np.linalg.cholesky((1 - congruence) * np.eye(rank) + congruence)
    for size in shape:
        draws = rng.normal(size=(size, rank))
        columns = np.linalg.qr(draws)[0] @ root.T if size >= rank else draws
        factors.append(columns / np.linalg.norm(columns, axis=0))
    return factors


def build_fit(weights, factors, mask=None, sigma=1.0, nonnegative=(), dtype=np.float32):
    """Return a converged `fit_cp` fit whose residual gives exactly `sigma`."""
    shape = [len(factor) for factor in factors]
    count = math.prod(shape) if mask is None else mask.sum()
    df = count - len(weights) * (sum(shape) - len(shape) + 1)
    model = jt.CP(np.asarray(weights, dtype), [factor.astype(dtype) for factor in factors])
    info = Info(np.int32(0), np.int32(1), dtype(0))
    objective = Objective(orthogonal_start=False, nonnegative=nonnegative)
    return jt.Fit(model, dtype(sigma * math.sqrt(df)), info, objective, mask=mask)


def infer_without_data(weights, factors, **options):
    return jt.infer_cp(build_fit(weights, factors, **options), noise="iid", check_residual=False)


def test_correlated_components_match_known_values():
    inference = infer_without_data([60, 40], draw_factors(SHAPE, 2, 0.7))
    distances = [inference.vector(mode, 1).expected_distance for mode in range(3)]
    assert_allclose(distances, [0.018959, 0.014805, 0.010523], rtol=5e-5)
    assert_allclose(inference.vector(0, 1).radius(), 0.031636, rtol=5e-5)
    assert_allclose(inference.weights.value, [59.4566, 39.1735], rtol=1e-5)
    assert_allclose(inference.weights.standard_error, [3.1864, 3.2101], rtol=5e-5)
    checks = inference.checks
    statistics = checks.margin, checks.weight_z_score, checks.curvature_ratio, checks.congruence
    assert_allclose(statistics, [2.93782, 14.7875, 0.115322, 0.7**3], rtol=5e-5)
    assert checks.passed
    assert "General components, iid noise" in str(inference.summary())


@given(
    seed=st.integers(0, 2**16),
    congruence=st.floats(-0.6, 0.8),
    exponent=st.integers(-20, 20),
    sign=st.sampled_from([-1, 1]),
)
def test_errors_are_equivariant_to_scale_order_and_sign(seed, congruence, exponent, sign):
    factors, scale = draw_factors(SHAPE, 2, congruence, seed), 10.0**exponent
    expected = infer_without_data([90, 60], factors)
    swapped = [factor[:, ::-1] for factor in factors]
    swapped[1] = swapped[1] * [sign, 1]
    actual = infer_without_data([60 * sign * scale, 90 * scale], swapped, sigma=scale)
    assert expected.checks.passed and actual.checks.passed
    assert_allclose(
        actual.weights.standard_error / scale, expected.weights.standard_error[::-1], 1e-3
    )
    assert_allclose(actual.vector(2, 0).radius(), expected.vector(2, 1).radius(), rtol=1e-3)
    assert_allclose(actual.checks.congruence, congruence**3, atol=1e-5)


@pytest.mark.parametrize(
    ("weights", "congruences", "reason"),
    [
        ([60, 8], (0, 0, 0), "signal is too weak"),
        ([60, 55], (0.85, 0.85, 0.85), "too similar for this noise level"),
        ([300, 290], (0.99, 0.99, -0.99), "degenerate"),
        ([6e3, 5e3], (1 - 1e-7, 0.3, 0.3), "not unique"),
        ([1e7, 5e6], (0.3, 0.3, 0.3), "jax_enable_x64"),
    ],
)
def test_failed_check_withholds_claims_and_names_its_cause(weights, congruences, reason):
    factors = [draw_factors([p], 2, c)[0] for p, c in zip(SHAPE, congruences, strict=True)]
    inference = infer_without_data(weights, factors)
    assert reason in inference.checks.reasons()[0]
    assert inference.checks.degenerate == (reason == "degenerate")
    assert np.isinf(inference.weights.confidence_interval()).all()
    assert inference.vector(0).radius() == np.inf


def test_well_determined_cancelling_components_keep_their_claims():
    factors = [draw_factors([p], 2, c)[0] for p, c in zip(SHAPE, (0.95, 0.95, -0.95), strict=True)]
    checks = infer_without_data([3000, 2500], factors).checks
    assert checks.congruence < -0.8
    assert checks.passed


def test_unconverged_fit_makes_no_claim():
    fit = build_fit([60, 40], draw_factors(SHAPE, 2, 0.7))
    stopped = dataclasses.replace(fit, info=dataclasses.replace(fit.info, status=np.int32(1)))
    assert (
        "not converged"
        in jt.infer_cp(stopped, noise="iid", check_residual=False).checks.reasons()[0]
    )


def test_nonnegative_estimate_clips_only_finite_intervals():
    estimate = Estimate(np.float32([0, 3, 1]), np.float32([1, 1, np.inf]), nonnegative=True)
    low, high = estimate.confidence_interval()
    assert_allclose(low, [0, 3 - 1.959964, -np.inf], rtol=1e-5)
    assert_allclose(high, [1.959964, 3 + 1.959964, np.inf], rtol=1e-5)


def assert_matches_reference(shape, weights, mask, method):
    rank, rng = len(weights), np.random.default_rng(1)
    factors = draw_factors(shape, rank, 0.4)
    fit = build_fit(weights, factors, mask, dtype=np.float64)
    # A known sigma leaves the standard errors free of any allowance for its estimation.
    inference = jt.infer_cp(fit, noise="iid", check_residual=False, method=method, sigma=1.0)
    assert inference.checks.passed
    if mask is not None:
        df = int(mask.sum()) - rank * (sum(shape) - len(shape) + 1)
        complete_margin = compute_required_margin(shape, (1,) * len(shape), df)
        gain = 0.25 * np.sqrt((1 - mask.mean()) / 0.3)
        assert_allclose(inference.checks.required_margin, complete_margin * (1 + gain), rtol=2e-3)
    covariance = plain = reference.compute_plain_covariance(factors, mask)
    if method == "calibrated":
        covariance = reference.compute_calibrated_covariance(weights, factors, mask)
    jacobian = reference.compute_jacobian(factors)
    entry_errors = np.sqrt(np.sum(jacobian @ covariance * jacobian, axis=1)).reshape(shape)
    assert_allclose(inference.entries().standard_error, entry_errors, rtol=1e-7)
    indices = rng.integers(0, shape, (2, 3, len(shape)))
    chosen, positions = inference.entries(indices), tuple(np.moveaxis(indices, -1, 0))
    assert_allclose(chosen.standard_error, entry_errors[positions], rtol=1e-7)
    assert_allclose(chosen.value, fit.model.to_tensor()[positions], rtol=1e-7)
    contrast = rng.normal(size=shape)
    gradient, functional = contrast.ravel() @ jacobian, inference.functional(contrast)
    assert_allclose(functional.standard_error**2, gradient @ covariance @ gradient, rtol=1e-7)
    assert_allclose(functional.value, np.sum(contrast * fit.model.to_tensor()), rtol=1e-7)
    assert_allclose(
        (inference.weights.standard_error * inference.weights.value / weights) ** 2,
        reference.compute_weight_variances(covariance, factors),
        rtol=1e-7,
    )
    margins = np.abs(weights) / np.sqrt(reference.compute_traces(plain, factors)).sum(axis=0)
    assert_allclose(inference.checks.margin, margins.min(), rtol=1e-7)

    for mode in np.argmax(shape).item(), np.argmin(shape).item():
        block = reference.compute_vector_covariance(covariance, factors, mode, 1) / weights[1] ** 2
        trace, squared_norm = np.trace(block), np.sum(block**2)
        degrees = trace**2 / squared_norm
        expected_radius = trace * stats.chi2.ppf(0.95, degrees) / degrees
        assert_allclose(inference.vector(mode, 1).radius(), expected_radius, rtol=1e-5)
        is_calibrated = method == "calibrated"
        directions = np.vstack([np.eye(shape[mode]), rng.normal(size=shape[mode])])
        squared_cosine = 1 - is_calibrated * trace
        values = directions @ factors[mode][:, 1] / np.sqrt(squared_cosine)
        variances = np.diag(directions @ block @ directions.T) / squared_cosine
        variances += is_calibrated * values**2 * squared_norm / (2 * squared_cosine**2)
        estimates = inference.loadings(mode)[:, 1], inference.linear_form(mode, directions[-1])[1:2]
        assert_allclose(np.concatenate([e.value for e in estimates]), values, rtol=1e-7)
        assert_allclose(np.concatenate([e.standard_error**2 for e in estimates]), variances, 1e-6)


@pytest.mark.parametrize(
    ("shape", "missing", "method"),
    [
        pytest.param((7, 9, 2), 0.2, "calibrated", marks=pytest.mark.integration),
        pytest.param((4, 6, 3, 5), 0, "asymptotic", marks=pytest.mark.extended),
    ],
)
def test_statements_match_dense_reference(shape, missing, method, float64):
    mask = np.random.default_rng(0).random(shape) > missing if missing else None
    assert_matches_reference(shape, np.array([150.0, -110.0, 90.0]), mask, method)


def test_entry_variances_are_equal_in_batches_of_slices(monkeypatch):
    error_model = infer_without_data([60, 40], draw_factors(SHAPE, 2, 0.7)).error_model

    def compute_variances():
        function = jax.jit(lambda *parts: cp_covariance.compute_entry_variances(*parts))
        return function(error_model.covariance, error_model.model.factors)

    expected = compute_variances()
    # Batches of at most 7 of the 20 slices need padding.
    sizes = thresholds.get_block_sizes()._replace(refit_entries=7 * 4 * 15)
    monkeypatch.setattr(cp_covariance, "get_block_sizes", lambda: sizes)
    assert_allclose(compute_variances(), expected, rtol=1e-4)


@pytest.mark.extended
def test_gradient_with_respect_to_fit_matches_finite_differences(float64):
    factors, direction = draw_factors((6, 5, 4), 2, 0.5), draw_factors((6, 5, 4), 2, seed=1)
    fit = build_fit([40, 30], factors, dtype=np.float64)

    def compute_error(step):
        moved = [f + step * d for f, d in zip(factors, direction, strict=True)]
        model = jt.CP(fit.model.weights + step, [f / (f**2).sum(0) ** 0.5 for f in moved])
        inference = jt.infer_cp(
            dataclasses.replace(fit, model=model), noise="iid", check_residual=False
        )
        return inference.weights.standard_error[1] + inference.vector(0).expected_distance

    evaluate = jax.jit(jax.value_and_grad(compute_error))
    assert_allclose(evaluate(0.0)[1], (evaluate(1e-5)[0] - evaluate(-1e-5)[0]) / 2e-5, rtol=1e-5)


def build_large_fit(shape, rank, is_masked=False):
    mask = np.broadcast_to(True, shape) if is_masked else None
    return build_fit(np.ones(rank), [np.ones((size, rank)) for size in shape], mask)


@pytest.mark.parametrize(
    ("fit", "options", "message"),
    [
        (build_large_fit(SHAPE, 2), {"weights": [1, 2], "method": "asymptotic"}, "orthogonal"),
        (build_large_fit(SHAPE, 2), {"method": "bootstrap"}, "method"),
        (build_large_fit(SHAPE, 2), {"mask": np.ones(SHAPE)}, "pass both"),
        (build_large_fit(SHAPE, 2), {"tensor": np.ones((3, 3, 3))}, "tensor has shape"),
        (build_large_fit((50, 50, 50), 40), {}, "size 4800; the limit is 4096"),
        (build_large_fit((900, 900, 5), 5, True), {}, "9025 x 4525.*IndependentSlices"),
    ],
)
def test_invalid_arguments_raise(fit, options, message):
    with pytest.raises(ValueError, match=message):
        jt.infer_cp(fit, noise="iid", **options)
