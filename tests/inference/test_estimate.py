"""Indexing, intervals and tests of `Estimate`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxtensor.inference.common.estimate import Estimate


@pytest.mark.parametrize("index", [3, -4, (0, 2), np.array([0, 3]), jnp.array([3])])
def test_estimate_index_out_of_range_raises(index):
    with pytest.raises(IndexError):
        Estimate(jnp.zeros((3, 2)), jnp.ones((3, 2)))[index]


def test_traced_estimate_index_out_of_range_gives_nan():
    estimate = Estimate(jnp.arange(3.0), jnp.ones(()))
    values = jax.vmap(lambda index: estimate[index].value)(jnp.array([-1, 1, 3]))
    np.testing.assert_array_equal(values, [2, 1, np.nan])


@given(seed=st.integers(0, 2**32 - 1), df=st.sampled_from([None, 12.0]))
def test_intervals_tests_and_discoveries_match_scipy(seed, df):
    rng, distribution = np.random.default_rng(seed), stats.t(df) if df else stats.norm()
    errors = rng.uniform(0.5, 2, (8, 5)).astype("f4")
    values = (errors * (rng.normal(size=(8, 5)) + 4 * (rng.random((8, 5)) < 0.3))).astype("f4")
    estimate = jax.device_put(Estimate(values, errors, df))
    pvalues = 2 * distribution.sf(np.abs(values / errors))
    np.testing.assert_allclose(estimate.test().pvalue, pvalues, rtol=2e-3)
    expected = stats.false_discovery_control(pvalues, axis=None).reshape(8, 5) <= 0.1
    np.testing.assert_array_equal(estimate.discoveries(0.1), expected)
    high = estimate.confidence_interval(0.9, simultaneous=True).high
    np.testing.assert_allclose(
        high - values, errors * distribution.isf((1 - 0.9 ** (1 / 40)) / 2), 1e-3
    )

    skewed = dataclasses.replace(estimate, skew=np.float32(0.3))
    for end in skewed.confidence_interval(0.9):
        np.testing.assert_allclose(skewed.test(end).pvalue, 0.1, rtol=2e-3)
