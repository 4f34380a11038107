"""Inference for general CP fits that reads the data: the checks, and independent slices."""

import jax
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from tensorly import datasets
from tensorly.decomposition import parafac

import jaxtensor as jt
from tests.inference.test_general_cp import draw_factors
from tests.support import cp_inference_reference as reference

pytestmark = pytest.mark.integration

SHAPE, WEIGHTS = (30, 9, 8), np.array([120.0, 90.0, 60.0])
FACTORS = draw_factors(SHAPE, 3, 0.5)
NOISE = np.random.default_rng(1).normal(size=SHAPE)
UNITS = jt.IndependentSlices(0)


def build_tensor(weights=WEIGHTS, factors=FACTORS, noise=NOISE):
    return np.float32(np.einsum("r,ar,br,cr->abc", weights, *factors) + noise)


def fit_and_infer(tensor, noise="iid"):
    return jt.infer_cp(jt.fit_cp(tensor, 3), tensor, noise=noise)


def build_border_rank_tensor():
    columns = [0, 0, 1, 2], [0, 1, 0, 2], [1, 0, 0, 2]
    return build_tensor(np.full(4, 100), [f[:, c] for f, c in zip(FACTORS, columns, strict=True)])


def build_non_unique_tensor(noise=NOISE):
    return build_tensor(factors=[FACTORS[0], FACTORS[1][:, [0, 0, 2]], FACTORS[2]], noise=noise)


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (build_tensor(WEIGHTS * [1, 1, 0]), "too weak"),
        (build_tensor(WEIGHTS * [30, 30, 0]), "too weak"),
        (np.zeros(SHAPE, np.float32), "too weak"),
        (build_tensor([120, 90, 60, 40], draw_factors(SHAPE, 4, 0.5)), "Raise the rank"),
        (build_border_rank_tensor(), "degenerate"),
        (build_non_unique_tensor(noise=0), "not unique"),
        (build_tensor() + 0.5, "Centre the tensor"),
        (build_tensor(noise=NOISE * np.linspace(0.5, 2, 8)), "noise variance of one slice"),
    ],
)
def test_wrong_model_makes_no_claim(tensor, reason):
    inference = fit_and_infer(tensor)
    assert reason in " ".join(inference.checks.reasons())
    assert np.isinf(inference.loadings(1).standard_error).all()


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_extreme_scale_changes_no_region(scale):
    expected, actual = fit_and_infer(build_tensor()), fit_and_infer(build_tensor() * scale)
    assert expected.checks.passed
    assert_allclose(actual.vector(1, 2).radius(), expected.vector(1, 2).radius(), rtol=1e-2)
    assert_allclose(
        actual.entries().standard_error / scale, expected.entries().standard_error, 1e-2
    )


def test_exact_data_gets_intervals_at_rounding_level():
    inference = fit_and_infer(build_tensor(noise=0))
    assert inference.checks.passed
    assert inference.weights.contains(WEIGHTS).all()
    assert np.max(inference.weights.standard_error) < 0.01


def test_bare_oblique_model_gets_general_inference_only_at_an_optimum():
    tensor = build_tensor()
    expected = fit_and_infer(tensor)
    converged = parafac(np.float64(tensor), 3, n_iter_max=2000, tol=1e-13)
    actual = jt.infer_cp(converged, tensor, noise="iid")
    assert actual.checks.passed
    assert_allclose(
        np.sort(actual.weights.standard_error), np.sort(expected.weights.standard_error), rtol=1e-2
    )
    stopped = jt.infer_cp(parafac(np.float64(tensor), 3, n_iter_max=5), tensor, noise="iid")
    assert not stopped.checks.converged


def test_non_finite_data_raises():
    fit, tensor = jt.fit_cp(build_tensor(), 3), build_tensor()
    tensor[1, 2, 3] = np.nan
    with pytest.raises(ValueError, match="mask"):
        jt.infer_cp(fit, tensor, noise="iid")


def test_masked_nonnegative_fit_keeps_labels_and_tests_its_bounds():
    factors = [np.maximum(factor, 0) for factor in draw_factors(SHAPE, 3)]
    mask = np.random.default_rng(2).random(SHAPE) > 0.2
    names = ["sample", "emission", "time"]

    def infer_masked(factors, fill_value=np.nan):
        values = np.where(mask, build_tensor(3 * WEIGHTS, factors), fill_value)
        tensor = xr.DataArray(values, dims=names)
        fit = jt.fit_cp(tensor, 3, nonnegative=["emission"], mask=mask, init=factors)
        return jt.infer_cp(fit, tensor, noise="iid")

    inference = infer_masked(factors)
    assert inference.checks.passed
    summary = str(inference.summary())
    assert "non-negative in emission" in summary and "% missing" in summary
    assert summary == str(infer_masked(factors, -9999).summary())
    is_active = np.asarray(inference.model.factors[1]) == 0
    low, high = inference.loadings("emission").confidence_interval()
    assert is_active.any() and (low[is_active] == 0).all() and (high[is_active] > 1e-3).all()
    assert inference.loadings("time").confidence_interval().low.min() < 0

    factors[1] = np.where(factors[1] == 0, -0.03, factors[1])
    assert "negative entries" in infer_masked(factors).checks.reasons()[0]


@pytest.mark.parametrize(
    "nonnegative", [False, pytest.param(True, marks=pytest.mark.extended)], ids=["free", "bounded"]
)
def test_slice_influences_match_dense_reference(nonnegative):
    factors = [np.maximum(factor, 0) for factor in FACTORS] if nonnegative else FACTORS
    tensor = build_tensor(2 * WEIGHTS, factors, NOISE * np.linspace(0.5, 2, 8))
    options = {"nonnegative": True, "init": factors} if nonnegative else {}
    inference = jt.infer_cp(jt.fit_cp(tensor, 3, **options), tensor, noise=UNITS)
    assert inference.checks.passed
    model = jax.tree.map(np.float64, inference.model)
    expected = reference.compute_slice_influences(np.float64(tensor), *model, nonnegative)
    actual = np.concatenate(inference.deviations.across[1:], axis=1)
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    if nonnegative:
        assert all(factor.min() == 0 for factor in model.factors)
        low, high = inference.loadings(1).confidence_interval()
        assert low.min() == 0 and high.min() > 1e-3


def test_slices_withhold_weights_if_a_unit_nearly_misses_a_component():
    mask = np.random.default_rng(0).random(SHAPE) > 0.1
    sparse_mask = mask.copy()
    sparse_mask[0, np.argsort(abs(FACTORS[1][:, 0]))[3:]] = False
    for observed, has_claim in (mask, True), (sparse_mask, False):
        fit = jt.fit_cp(build_tensor(2 * WEIGHTS), 3, mask=observed, init=FACTORS)
        inference = jt.infer_cp(fit, build_tensor(2 * WEIGHTS), noise=UNITS)
        assert inference.checks.passed
        assert np.isfinite(inference.weights.standard_error).tolist() == [has_claim] * 3


def test_slices_withhold_claims_on_degenerate_and_non_unique_models():
    assert "degenerate" in fit_and_infer(build_border_rank_tensor(), UNITS).checks.reasons()[0]
    assert fit_and_infer(build_non_unique_tensor(noise=0), UNITS).checks.singular
    assert not fit_and_infer(build_non_unique_tensor(), UNITS).checks.passed


@pytest.mark.extended
def test_bootstrap_refits_with_bounds_and_claims_no_exact_zero():
    factors = [np.maximum(factor, 0) for factor in FACTORS]
    tensor = build_tensor(2 * WEIGHTS, factors)
    fit = jt.fit_cp(tensor, 3, nonnegative=True, init=factors)
    sandwich = jt.infer_cp(fit, tensor, noise=UNITS)
    options = {"method": "bootstrap", "key": jax.random.key(0), "n_draws": 29}
    bootstrap = jt.infer_cp(fit, tensor, noise=UNITS, **options)
    assert bootstrap.checks.passed
    assert np.all(bootstrap.weights.standard_error >= 0.999 * sandwich.weights.standard_error)
    assert_allclose(bootstrap.loadings(1).standard_error, sandwich.loadings(1).standard_error, 1e-2)
    draws = bootstrap.deviations.vectors[1] * np.sqrt(29) + bootstrap.model.factors[1]
    assert -1e-6 < draws.min() < 1e-6


@pytest.mark.extended
@pytest.mark.parametrize(
    ("load", "noise"), [(datasets.load_covid19_serology, UNITS), (datasets.load_IL2data, "iid")]
)
def test_degenerate_real_data_makes_no_claim(load, noise):
    checks = fit_and_infer(np.ma.masked_invalid(load().tensor), noise).checks
    assert not checks.passed
    assert checks.reasons()[0].startswith("The fit is degenerate")
