"""Tucker inference under iid noise, with missing entries."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import jaxtensor as jt
from jaxtensor.core.status import Info
from tests.support import reference

SHAPE, RANK = (9, 12, 8), (2, 2, 1)
CONVERGED = Info(np.int32(0), np.int32(1), np.float32(0))


def truncate_tensor(tensor, rank):
    factors = reference.fit_hosvd(tensor, rank)
    return jt.Tucker(reference.project(tensor, factors), factors)


def compute_basis(model):
    return reference.compute_tangent_basis(model.core / np.abs(model.core).max(), model.factors)


def fit_least_squares(tensor, mask, start, rank):
    """Run Gauss-Newton steps in float64 on the observed entries."""
    model = truncate_tensor(start, rank)
    for _ in range(8):
        basis, fitted = compute_basis(model), reference.expand(*model)
        step = np.linalg.lstsq(basis[mask.ravel()], (tensor - fitted)[mask], rcond=1e-8)[0]
        model = truncate_tensor(fitted + (basis @ step).reshape(mask.shape), rank)
    return model


def sample_problem(mask, rank=RANK, strength=2000.0, seed=0):
    """Return a least-squares model, and a tensor with unit noise and NaN where it is missing."""
    signal = reference.sample_tucker(mask.shape, rank, strength, sigma=0, seed=seed)[0]
    tensor = np.where(
        mask, signal + np.random.default_rng(seed + 1).normal(size=mask.shape), np.nan
    )
    return fit_least_squares(tensor, mask, signal, rank), tensor


def sample_uneven_mask(shape, missing=0.3, seed=0):
    rates = np.linspace(0.4, 1.6, shape[0]).reshape(-1, *[1] * (len(shape) - 1)) * missing
    return np.random.default_rng([seed, 1]).random(shape) > rates


def compute_error_root(model, tensor, mask):
    """Return sigma, and R such that R R' is the first-order covariance of the fitted tensor."""
    basis = compute_basis(model)
    residual = (tensor - reference.expand(*model))[mask]
    sigma = np.linalg.norm(residual) / math.sqrt(mask.sum() - basis.shape[1])
    observed = basis[mask.ravel()]
    return sigma, sigma * basis @ np.linalg.cholesky(np.linalg.inv(observed.T @ observed))


def infer_with_data(model, tensor, mask):
    return jt.infer_tucker(model, tensor, noise="iid", mask=mask)


def infer_from_fit(model, tensor, mask):
    """Without the tensor, the tests of the residual are not compiled."""
    residual_norm = np.linalg.norm((tensor - reference.expand(*model))[mask])
    fit = jt.Fit(model, residual_norm, CONVERGED, mask=mask)
    return jt.infer_tucker(fit, noise="iid", check_residual=False)


def assert_matches_delta_method(model, tensor, mask, infer=infer_from_fit):
    """At a strong signal, every standard error is that of the dense first-order covariance."""
    inference = infer(model, tensor, mask)
    assert inference.checks.passed, inference.checks
    sigma, root = compute_error_root(model, tensor, mask)
    np.testing.assert_allclose(inference.sigma, sigma, rtol=1e-3)
    expected = np.linalg.norm(root, axis=1).reshape(mask.shape)
    np.testing.assert_allclose(inference.entries().standard_error, expected, rtol=0.01)
    return inference, root


def differentiate_svd(model, root, mode):
    """Return the changes of a mode's singular vectors and values along each column of `root`."""
    fitted, factor = reference.expand(*model), model.factors[mode]
    vectors, values = [], []
    for column in root.T:
        moved = reference.unfold(fitted + 1e-3 * column.reshape(fitted.shape), mode)
        left, singular, _ = np.linalg.svd(moved, full_matrices=False)
        left = left[:, : factor.shape[1]]
        vectors.append(left * np.sign(np.sum(left * factor, axis=0)) - factor)
        values.append(singular[: factor.shape[1]])
    strengths = np.linalg.norm(reference.unfold(model.core, mode), axis=1)
    return 1e3 * np.array(vectors), 1e3 * (np.array(values) - strengths)


def assert_regions_match(inference, model, root):
    for mode, factor in enumerate(model.factors):
        if len(factor) > factor.shape[1]:
            vectors = differentiate_svd(model, root, mode)[0]
            errors = (vectors - factor @ (factor.T @ vectors)).reshape(len(vectors), -1)
            covariance, region = errors.T @ errors, inference.subspace(mode)
            degrees = np.trace(covariance) ** 2 / np.sum(covariance**2)
            np.testing.assert_allclose(region.expected_distance, np.trace(covariance), rtol=2e-3)
            np.testing.assert_allclose(region.degrees, degrees, rtol=2e-3)


MASK = sample_uneven_mask(SHAPE)
MODEL, TENSOR = sample_problem(MASK)


def get_reasons(inference):
    assert not inference.checks.passed
    assert np.isinf(inference.entries().standard_error).all()
    assert not inference.subspaces().makes_claim
    return " ".join(inference.checks.reasons())


@settings(max_examples=5)
@given(st.integers(0, 1000), st.floats(0.1, 0.4), st.sampled_from([1e-25, 1.0, 1e25]))
def test_entries_and_regions_match_dense_covariance(seed, missing, scale):
    mask = sample_uneven_mask(SHAPE, missing, seed)
    model, tensor = sample_problem(mask, seed=seed)
    scaled = jt.Tucker(model.core * scale, model.factors)
    inference, root = assert_matches_delta_method(scaled, tensor * scale, mask)
    assert_regions_match(inference, model, root / scale)


def test_entry_errors_differ_from_rescaled_complete_data_errors():
    inference, _ = assert_matches_delta_method(MODEL, TENSOR, MASK)
    control = inference.sigma * np.linalg.norm(compute_basis(MODEL), axis=1) / MASK.mean() ** 0.5
    assert np.max(inference.entries().standard_error.ravel() / control) > 1.2
    assert f"({100 * (1 - MASK.mean()):.3g}% missing)" in inference._format_description()[0]


def test_disconnected_blocks_give_no_claim():
    mask = np.zeros(SHAPE, bool)
    mask[:4, :6, :4] = mask[4:, 6:, 4:] = True
    assert "disconnected" in get_reasons(infer_from_fit(*sample_problem(mask), mask))


def test_nearly_unobserved_slice_is_named():
    # Both entries lie in one fibre of the rank-one mode, so they determine only one loading.
    mask = MASK.copy()
    mask[:, 3] = False
    mask[2, 3, :2] = True
    reasons = get_reasons(infer_from_fit(*sample_problem(mask), mask))
    assert "nearly unobserved: slice 3 of mode 1" in reasons
    assert "disconnected" not in reasons


@pytest.mark.integration
@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_bare_model_gives_claim_only_at_optimum(scale):
    core, tensor = MODEL.core * scale, TENSOR * scale
    assert_matches_delta_method(jt.Tucker(core, MODEL.factors), tensor, MASK, infer_with_data)
    inference = infer_with_data(jt.Tucker(core * 1.005, MODEL.factors), tensor, MASK)
    assert "not converged" in get_reasons(inference)


@pytest.mark.integration
def test_exact_and_zero_data():
    inference = infer_with_data(MODEL, reference.expand(*MODEL), MASK)
    assert inference.checks.passed, inference.checks
    rounding_floor = 24 * np.finfo(np.float32).eps * np.linalg.norm(MODEL.core)
    assert np.max(inference.entries().standard_error) < rounding_floor
    zero = infer_with_data(jt.Tucker(0 * MODEL.core, MODEL.factors), np.zeros(SHAPE), MASK)
    assert "too weak" in get_reasons(zero)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["mean", "slice_variances", "omitted_component"])
def test_residual_tests_withhold_claims(name):
    signal = reference.expand(*MODEL)
    noisy_slice = np.where(np.arange(SHAPE[2]) == 2, 3.0, 1.0)
    tensor = {
        "mean": TENSOR + 1,
        "slice_variances": signal + (TENSOR - signal) * noisy_slice,
        "omitted_component": TENSOR + reference.sample_tucker(SHAPE, (1, 1, 1), 40, 0, seed=7)[0],
    }[name]
    model = fit_least_squares(tensor, MASK, signal, RANK)
    checks = jt.infer_tucker(model, tensor, noise="iid", mask=MASK).checks
    assert checks.tests[name].rejected
    assert checks.converged
    assert not checks.passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "asymptotic"}, "method='asymptotic' needs complete data"),
        ({"method": "bootstrap", "key": 0}, "method='bootstrap' needs complete data"),
        ({"noise": "heteroskedastic"}, "noise='heteroskedastic' needs complete data"),
        ({"mask": MASK & (np.arange(8) != 5)}, "slice 5 of mode 2 is fully masked"),
    ],
)
def test_invalid_arguments_raise(options, message):
    if "key" in options:
        options = options | {"key": jax.random.key(0)}
    with pytest.raises(ValueError, match=message):
        jt.infer_tucker(MODEL, TENSOR, **({"noise": "iid", "mask": MASK} | options))


@pytest.mark.integration
def test_nan_at_observed_entry_raises():
    with pytest.raises(ValueError, match="NaN"):
        infer_with_data(MODEL, TENSOR, MASK | (np.arange(8) == 5))


def test_size_limit_raises():
    model = jt.Tucker(np.ones((5, 5)), [np.eye(1000, 5), np.eye(900, 5)])
    fit = jt.Fit(model, np.float32(1), CONVERGED, mask=np.eye(1000, 900, dtype=bool))
    with pytest.raises(ValueError, match=r"9525 x 4525.*4096 columns"):
        jt.infer_tucker(fit, noise="iid")


def test_masked_orthogonal_cp_fit_raises():
    model = jt.CP(np.ones(1), [factor[:, :1] for factor in MODEL.factors])
    with pytest.raises(ValueError, match=r"missing entries.*fit_cp"):
        jt.infer_cp(jt.Fit(model, np.float32(1), CONVERGED, mask=MASK), TENSOR, noise="iid")


@pytest.mark.integration
def test_intervals_match_dense_covariance():
    inference, root = assert_matches_delta_method(MODEL, TENSOR, MASK, infer_with_data)
    weights = np.random.default_rng(2).normal(size=SHAPE) * ~MASK
    expected = np.linalg.norm(weights.ravel() @ root)
    np.testing.assert_allclose(inference.functional(weights).standard_error, expected, rtol=0.01)
    indices = np.argwhere(~MASK)
    np.testing.assert_allclose(
        inference.entries(indices).standard_error,
        np.asarray(inference.entries().standard_error)[~MASK],
        rtol=1e-3,
    )
    for mode in 0, 1:
        (vectors, values), factor = differentiate_svd(MODEL, root, mode), MODEL.factors[mode]
        pairs = [
            (inference.loadings(mode), vectors - factor @ (factor.T @ vectors)),
            (inference.loadings(mode, target="singular"), vectors),
            (inference.singular_values(mode), values),
        ]
        for estimate, changes in pairs:
            expected = np.linalg.norm(changes, axis=0)
            np.testing.assert_allclose(estimate.standard_error, expected, rtol=0.005)


@pytest.mark.integration
def test_labels_reach_summary_and_plots():
    labelled = xr.DataArray(TENSOR, dims=("subject", "time", "gene"))
    inference = jt.infer_tucker(MODEL, labelled, noise="iid", mask=labelled.notnull())
    assert inference.summary().to_frame()["mode"].tolist() == ["subject", "time", "gene"]
    axes = Figure().subplots(3)
    assert jt.plot.loadings(inference, "time", ax=axes[0]).has_data()
    assert jt.plot.slice_variances(inference, "time", ax=axes[1]).has_data()
    assert jt.plot.residual_checks(inference, ax=axes[2]).has_data()


@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        pytest.param((24, 30), (2, 2), marks=pytest.mark.integration),
        pytest.param((5, 3, 7, 6), (2, 3, 2, 1), marks=pytest.mark.extended),
    ],
)
def test_other_orders_in_float64(float64, shape, rank):
    mask = sample_uneven_mask(shape, 0.2)
    model, tensor = sample_problem(mask, rank)
    inference, root = assert_matches_delta_method(model, tensor, mask)
    assert inference.sigma.dtype == np.float64
    assert_regions_match(inference, model, root)


@pytest.mark.extended
def test_ridge_bias_gives_no_claim():
    signal = reference.sample_tucker((14, 12, 10), (1, 1, 1), 1.0, sigma=0)[0]
    index = int(np.argmax(np.abs(signal).sum(axis=(1, 2))))
    rng = np.random.default_rng(1)
    mask = rng.random(signal.shape) > 0.5
    # This slice keeps 8% of its information, which is under a quarter of the average.
    information = signal[index].ravel() ** 2 / np.sum(signal[index] ** 2)
    order = np.argsort(information)
    mask[index].flat[order] = np.cumsum(information[order]) < 0.08
    noise = rng.normal(size=signal.shape)
    for strength in 30, 3000:
        tensor = strength * signal + noise
        fit = jt.hooi(tensor, 1, mask=mask)
        assert fit.regularized
        checks = jt.infer_tucker(fit, tensor, noise="iid").checks
        bare = jt.infer_tucker(fit.model, tensor, noise="iid", mask=mask).checks
        without_data = jt.infer_tucker(fit, noise="iid", check_residual=False).checks
        for other in bare, without_data:
            np.testing.assert_allclose(other.ridge_bias, checks.ridge_bias, rtol=0.01)
        assert checks.converged
        assert checks.passed == (strength == 3000)
        if not checks.passed:
            assert "ridge biases" in checks.reasons()[0]
            assert f"slice {index} of mode 0" in checks.reasons()[0]


@pytest.mark.integration
def test_coverage_with_missing_block():
    """The control is the complete-data variance over the observed fraction."""
    shape, replicate_count = (14, 12, 10), 400
    mask = np.ones(shape, bool)
    mask[:9, :8] = False
    vectors = [np.resize([1.0, -1.0], (size, 1)) / math.sqrt(size) for size in shape]
    truth = jt.Tucker(np.full((1, 1, 1), 40.0), vectors)
    signal = reference.expand(*truth)
    noise = np.random.default_rng(0).normal(size=(replicate_count, *shape))

    def run_replicate(tensor):
        fit = jt.hooi(tensor, 1, mask=mask, init=truth)
        inference = jt.infer_tucker(fit, noise="iid", check_residual=False)
        entries, region = inference.entries(), inference.subspace(1)
        error = inference.sigma * math.sqrt((sum(shape) - 2) / mask.sum())
        control = dataclasses.replace(entries, standard_error=jnp.full(shape, error), skew=None)
        covers = [estimate.contains(signal).mean(where=~mask) for estimate in (entries, control)]
        return inference.checks.passed, region.contains(vectors[1]), *covers

    passed, regions, entries, control = jax.jit(jax.vmap(run_replicate))(signal + noise)
    assert passed.mean() > 0.95
    # Three Monte Carlo standard errors.
    assert abs(regions[passed].mean() - 0.95) < 3 * math.sqrt(0.95 * 0.05 / replicate_count)
    tolerance = 3 * entries[passed].std() / math.sqrt(replicate_count)
    # The doubled second-order variance makes the entries of a rank-one model conservative.
    assert 0.95 - tolerance < entries[passed].mean() < 0.97
    assert control[passed].mean() < 0.95 - 3 * tolerance
