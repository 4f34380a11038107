"""Fits to tensors with missing entries."""

import dataclasses

import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor.estimators.rank.cross_validation import cross_validate_rank
from tests.support import reference
from tests.support.assertions import assert_identical

SHAPE, RANK = (26, 25, 24), 3
SIGNAL = reference.sample_orthogonal_cp(SHAPE, [400, 300, 200])[0]
TENSOR = (SIGNAL + np.random.default_rng(1).normal(size=SHAPE)).astype(np.float32)
MASK = np.random.default_rng(2).random(SHAPE) > 0.2


@pytest.fixture(params=[jt.hooi, jt.orthogonal_cp], ids=["hooi", "orthogonal_cp"])
def estimator(request):
    return request.param


def compute_rms(array):
    return np.sqrt(np.mean(np.square(array, dtype=float)))


@pytest.mark.parametrize("fill_value", [0, -9999, np.nan, np.inf, 1e300])
def test_masked_values_are_ignored(estimator, fill_value):
    filled, expected = (
        np.where(MASK, TENSOR.astype(float), fill_value),
        estimator(TENSOR, RANK, mask=MASK),
    )
    masked_array = np.ma.masked_array(filled, ~MASK)
    assert_identical(estimator(filled, RANK, mask=MASK), expected)
    assert_identical(estimator(filled.tolist(), RANK, mask=MASK.astype(float).tolist()), expected)
    assert_identical(estimator(masked_array, RANK), expected)
    assert_identical(estimator(list(masked_array), RANK), expected)


def test_fit_is_least_squares_on_the_observed_entries(estimator):
    fit = estimator(TENSOR, RANK, mask=MASK)
    residual = MASK * (TENSOR - np.asarray(fit.model.to_tensor(), float))
    assert fit.info.converged and fit.mask.dtype == bool
    np.testing.assert_array_equal(fit.mask, MASK)
    np.testing.assert_allclose(fit.rss, np.sum(residual**2), rtol=1e-5)
    # The factor gradients vanish. At the true model they are several hundred.
    factors = [np.asarray(factor, float) for factor in fit.model.factors]
    core = (
        fit.model[0]
        if estimator is jt.hooi
        else np.einsum("a,ab,ac->abc", fit.model[0], *[np.eye(3)] * 2)
    )
    for mode in range(3):
        projected = reference.unfold(reference.project(residual, factors, mode), mode)
        assert np.abs(projected @ reference.unfold(core, mode).T).max() < 0.03 * 200


@given(seed=st.integers(0, 10**6), condition=st.sampled_from([2, 30, 300]))
@pytest.mark.integration
def test_fit_recovers_signal_with_90_percent_missing(seed, condition):
    rng = np.random.default_rng(seed)
    signal = reference.sample_orthogonal_cp(
        SHAPE, np.geomspace(1000 * condition, 1000, RANK), seed=seed
    )[0]
    tensor, mask = signal + rng.normal(size=SHAPE), rng.random(SHAPE) < 0.1
    for estimator in jt.hooi, jt.orthogonal_cp:
        fit = estimator(tensor, RANK, mask=mask)
        # With sigma = 1 the optimal RMS error is sqrt(234 / 1560) = 0.4, or 8 without a component.
        assert fit.info.converged and compute_rms(fit.model.to_tensor() - signal) < 1


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_masked_fit_is_scale_equivariant(estimator, scale):
    fit, expected = (estimator(TENSOR * np.float32(s), RANK, mask=MASK) for s in (scale, 1))
    assert (
        compute_rms(np.asarray(fit.model.to_tensor(), float) / scale - expected.model.to_tensor())
        < 1e-3
    )


@pytest.mark.parametrize("weights", [[400, 300, 200], [400, 0, 0], [0, 0, 0]])
def test_noiseless_data_is_completed_even_above_its_rank(estimator, weights):
    signal = reference.sample_orthogonal_cp(SHAPE, weights)[0]
    assert compute_rms(estimator(signal, RANK, mask=MASK).model.to_tensor() - signal) < 1e-3


def test_masks_are_broadcast_intersected_and_aligned_by_name():
    fibres = MASK[:, :, :1]
    expected = jt.hooi(TENSOR, RANK, mask=np.broadcast_to(fibres, SHAPE))
    assert_identical(jt.hooi(TENSOR, RANK, mask=fibres), expected)
    named = xr.DataArray(fibres[:, :, 0].T, dims=["b", "a"])
    assert_identical(jt.hooi(xr.DataArray(TENSOR, dims=list("abc")), RANK, mask=named), expected)
    combined = jt.hooi(np.ma.masked_array(TENSOR, ~MASK), RANK, mask=fibres)
    np.testing.assert_array_equal(combined.mask, MASK & fibres)
    assert jt.hooi(TENSOR, RANK, mask=np.ones(SHAPE)).mask is None


def test_masked_power_iteration_matches_orthogonal_cp():
    fits = (fit(TENSOR, RANK, mask=MASK) for fit in (jt.power_iteration, jt.orthogonal_cp))
    assert_identical(*fits)


def mask_entries(*index):
    mask = MASK.copy()
    mask[index] = False
    return mask


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": mask_entries(slice(None), 7)}, "slice 7 of mode 1 is fully masked"),
        ({"mask": mask_entries(slice(None), slice(None), slice(2, 4))}, r"2 such slices.*\[2, 3\]"),
        (
            {"mask": mask_entries(4) | (np.indices(SHAPE).sum(axis=0) == 4)},
            "slice 4 .* only 1 observed",
        ),
        ({"mask": np.zeros(SHAPE)}, "slice 0 of mode 0 is fully masked"),
        ({"mask": MASK[:, :, 0]}, r"shape \(26, 25\), which does not broadcast"),
        ({"mask": MASK * 0.5}, "true or 1 where observed"),
    ],
)
def test_invalid_masks_raise(estimator, options, message):
    with pytest.raises(ValueError, match=message):
        estimator(TENSOR, RANK, **options)


def test_unsupported_masked_input_raises():
    masked_array = np.ma.masked_array(TENSOR, ~MASK)
    with pytest.raises(ValueError, match=r"jt\.hooi fits"):
        jt.hosvd(masked_array, RANK)
    with pytest.raises(ValueError, match="needs complete data"):
        jt.hooi(masked_array, RANK, update="parallel")
    with pytest.raises(ValueError, match="core of 15000 entries"):
        jt.hooi(masked_array, (25, 25, 24))
    for function in jt.symmetric_cp, lambda X, rank: jt.tucker_regression(X, np.ones(24), rank):
        with pytest.raises(ValueError, match=r"masked entries.*Only hooi"):
            function(masked_array[:24, :24], 1)
    with pytest.raises(ValueError, match=r"1 NaN .* at \(0, 0, 0\).*mask=np.isfinite"):
        jt.hooi(
            np.where(np.indices(SHAPE).any(axis=0), TENSOR, np.nan),
            RANK,
            mask=MASK | ~mask_entries(0),
        )


@pytest.mark.integration
def test_batch_of_masks_flags_only_the_member_with_an_empty_slice():
    fits = jax.vmap(lambda mask: jt.hooi(TENSOR, RANK, mask=mask))(
        np.stack([MASK, mask_entries(3)])
    )
    assert fits.info.status.tolist() == [jt.Status.CONVERGED, jt.Status.TOO_FEW_ENTRIES]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fits))
    np.testing.assert_allclose(fits.rss[0], jt.hooi(TENSOR, RANK, mask=MASK).rss, rtol=1e-5)


@pytest.mark.extended
def test_incomplete_real_datasets_match_reference_errors():
    """The relative errors are those of TensorLy's masked `tucker`, run to convergence."""
    tensorly = pytest.importorskip("tensorly")
    il2, kinetic = tensorly.datasets.load_IL2data().tensor, tensorly.datasets.load_kinetic()
    for tensor, expected in (
        (np.ma.masked_invalid(il2), 0.3088043),
        (np.ma.masked_array(kinetic.tensor, kinetic.missing_values_position), 0.0434742),
    ):
        fit = jt.hooi(tensor, 2)
        assert fit.info.converged
        relative = fit.residual_norm / np.linalg.norm(tensor.compressed())
        np.testing.assert_allclose(relative, expected, rtol=1e-5)


@pytest.mark.integration
def test_cross_validation_recovers_rank_with_calibrated_standard_error():
    signal, mask = (
        reference.sample_orthogonal_cp((130, 120), [400, 300, 200])[0],
        MASK.reshape(130, 120),
    )

    def run_cross_validation(seed):
        tensor = np.where(
            mask, signal + np.random.default_rng(seed).normal(size=mask.shape), np.nan
        )
        return cross_validate_rank(tensor, [4, 2, 3], mask=mask, key=jax.random.key(seed))

    scores = [run_cross_validation(seed) for seed in range(16)]
    assert [s.rank for s in scores] == [3] * 16
    assert scores[0].to_frame().index.tolist() == [2, 3, 4] and "rank=3" in repr(scores[0])
    assert "larger" not in repr(scores[0])
    assert "try larger" in repr(dataclasses.replace(scores[0], chosen=np.array(2)))
    # Noise with sigma = 1, and the error of 741 parameters fitted to 10,000 entries.
    errors = np.array([s.error[1] for s in scores])
    np.testing.assert_allclose(errors.mean(), np.sqrt(1 + 741 / (10_000 - 741)), atol=0.01)
    # Three Monte Carlo errors; the standard error of the mean square, twice as large, fails.
    assert 0.55 < errors.std(ddof=1) / np.mean([s.standard_error[1] for s in scores]) < 1.55


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 3}, "list the candidates"),
        ({"ranks": [2, 30]}, "exceeds"),
        ({"ranks": [2], "n_folds": 1}, "n_folds"),
    ],
)
def test_cross_validation_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        cross_validate_rank(TENSOR, key=jax.random.key(0), **options)
