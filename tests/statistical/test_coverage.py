"""Confidence regions have nominal coverage, within Monte Carlo error, when the checks pass."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtensor as jt

N_REPLICATES = 3000


def replicate(key, shape, rank, level):
    truth_key, noise_key = jax.random.split(key)
    truth = jt.random.tucker(truth_key, shape, rank, 2.5 * level * sum(map(math.sqrt, shape)))
    fit = jt.hooi(jt.random.observe(noise_key, truth, sigma=2.5), rank, n_iter_max=60)
    inference = jt.infer_tucker(fit, noise="iid", check_residual=False)
    published = jt.infer_tucker(fit, noise="iid", check_residual=False, method="asymptotic")
    mean = (shape[0] - rank[0]) * jnp.sum(inference.errors.roots[0] ** 2)
    unwidened = dataclasses.replace(inference.subspace(0), expected_distance=mean)

    def check_coverage(regions, level=0.95):
        return jnp.array(
            [r.contains(u, level) for r, u in zip(regions, truth.factors, strict=False)]
        )

    return {
        "claim": inference.checks.passed,
        "margin": inference.checks.margin,
        "95": check_coverage(inference.regions),
        "80": check_coverage(inference.regions, 0.8),
        "joint": inference.subspaces().contains(truth),
        "published": check_coverage(published.regions),
        "unwidened": check_coverage([unwidened]),
    }


def simulate_coverage(shape, rank, levels, n_replicates=N_REPLICATES):
    design = [{"shape": shape, "rank": rank, "level": level} for level in levels]
    return jt.simulate(replicate, design, n_replicates=n_replicates, seed=0)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((20, 20, 20), (1, 1, 1)),
        pytest.param((6, 6, 6), (4, 4, 4), marks=pytest.mark.extended),
        pytest.param((100, 8, 12), (4, 2, 3), marks=pytest.mark.extended),
        pytest.param((9, 7, 10, 6), (2, 1, 2, 3), marks=pytest.mark.extended),
    ],
)
def test_calibrated_regions_reach_nominal_coverage_unlike_asymptotic(shape, rank):
    result = simulate_coverage(shape, rank, [1.5, 3.0])
    assert result["claim"].mean() > 0.95
    for condition, claim in enumerate(result["claim"]):
        for name, nominal in ("95", 0.95), ("joint", 0.95), ("80", 0.8):
            tolerance = 5 * math.sqrt(nominal * (1 - nominal) / N_REPLICATES)
            assert np.abs(result[name][condition, claim].mean(axis=0) - nominal).max() < tolerance
    assert np.abs(result["published"].mean(axis=1) - 0.95).max() > 0.02


@pytest.mark.extended
def test_coverage_at_signal_threshold_requires_widening():
    result = simulate_coverage((16, 20, 18), (1, 1, 1), [0.85], n_replicates=10_000)
    claim = result["claim"]
    assert 0.1 < claim.mean() < 0.6
    assert np.abs(result["95"][claim].mean(axis=0) - 0.95).max() < 0.02
    assert result["unwidened"][claim].mean() < 0.92


@pytest.mark.integration
@pytest.mark.parametrize(
    ("shape", "rank", "small"),
    [
        ((3, 3, 3), (1, 1, 1), True),
        ((10, 10), (1, 1), True),
        pytest.param((20, 15, 10), (2, 2, 2), False, marks=pytest.mark.extended),
    ],
)
def test_pure_noise_fails_checks(shape, rank, small):
    result = simulate_coverage(shape, rank, [0.0])
    assert not result["claim"].any()
    assert result["95"].all()
    # A fixed margin threshold of 1.1 would be too low for small tensors.
    assert (np.mean(result["margin"] > 1.1) > 0.05) == small
