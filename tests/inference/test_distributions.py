"""Null distributions of the test statistics, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from jaxtensor.inference.common.f_distribution import compute_f_survival, compute_f_upper_quantile
from jaxtensor.inference.residuals.moments import NoiseProfile

seeds = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (np.float64, 1e-9)])
@given(
    st.floats(0, 6),
    st.floats(0, 7) | st.just(15),
    st.sampled_from([1e-6, 1e-3, 0.05, 0.2, 0.5, 0.9, 0.999]),
)
@settings(max_examples=150)
def test_f_distribution_matches_scipy(
    dtype, tolerance, log_numerator_df, log_denominator_df, alpha
):
    numerator_df, denominator_df = (
        float(np.float32(10**log_numerator_df)),
        float(np.float32(10**log_denominator_df)),
    )
    # SciPy's F loses digits from about 1e8 degrees of freedom; by 1e15 the limit is exact.
    distribution = (
        stats.chi2(numerator_df, scale=1 / numerator_df)
        if denominator_df > 1e14
        else stats.f(numerator_df, denominator_df)
    )
    with jax.enable_x64(True):
        quantile = compute_f_upper_quantile(dtype(alpha), dtype(numerator_df), denominator_df)
        tail = compute_f_survival(quantile, dtype(numerator_df), denominator_df)
    np.testing.assert_allclose(quantile, distribution.isf(float(dtype(alpha))), rtol=tolerance)
    np.testing.assert_allclose(tail, distribution.sf(float(quantile)), rtol=10 * tolerance)


@given(st.floats(0.01, 0.9), seeds)
def test_equal_variance_pvalue_matches_chi_square(spread, seed):
    ratios = 1 + spread * np.random.default_rng(seed).uniform(-1, 1, 30)
    profile = NoiseProfile([jnp.asarray(ratios)], [jnp.full(30, 50.0)], jnp.asarray(3.0))
    variance = 2 / (9 * 50)
    expected = stats.chi2(29).sf(np.sum((np.cbrt(ratios) - 1 + variance) ** 2) / variance)
    np.testing.assert_allclose(profile.equal_variance_pvalue, expected, rtol=1e-3, atol=1e-35)
