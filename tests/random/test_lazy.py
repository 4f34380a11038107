"""Lazy fits have the distribution of dense fits, and unsupported operations raise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxtensor as jt
from jaxtensor.core.normal import NORMALS_PER_DRAW, draw_chi_square
from jaxtensor.random.lazy import conditioning
from jaxtensor.random.lazy.tensor import Layout, draw_coordinate_map
from tests.support import reference

N_REPLICATES, SIGMA = 3000, 2.0
# About 150 comparisons are made, so a correct sampler passes them all 98% of the time.
SIGNIFICANCE_LEVEL = 1e-4


def build_tucker_sampler(shape, rank, strength):
    return lambda dtype: jt.random.tucker(jax.random.key(0), shape, rank, strength, dtype=dtype)


def build_cp_sampler(shape, weights):
    return lambda dtype: jt.random.orthogonal_cp(jax.random.key(0), shape, weights, dtype=dtype)


def build_spike_sampler(size, weights, order):
    return lambda dtype: jt.random.spikes(jax.random.key(0), size, weights, 0.4, order, dtype=dtype)


# name: (truth sampler, estimator, estimator options, data options). Most fits converge in
# under half of their sweeps; "weak" and the regression stop before convergence.
CASES = {
    "hooi": (
        build_tucker_sampler((9, 45, 5), (2, 1, 2), 40),
        jt.hooi,
        {"n_iter_max": 10, "tol": 0},
        {},
    ),
    "weak": (build_tucker_sampler((30, 9, 5), (2, 2, 3), 22), jt.hooi, {"n_iter_max": 2}, {}),
    "power": (
        build_cp_sampler((30, 4, 5, 3), [40]),
        jt.power_iteration,
        {"n_iter_max": 12, "tol": 0, "update": "parallel"},
        {},
    ),
    "orthogonal": (
        build_cp_sampler((8, 30, 6), [70, 40]),
        jt.orthogonal_cp,
        {"n_iter_max": 10, "tol": 0},
        {},
    ),
    "symmetric": (
        build_spike_sampler(16, [70, -50], 3),
        jt.symmetric_cp,
        {"n_iter_max": 14, "tol": 0},
        {"symmetric": True},
    ),
    "regression": (
        build_tucker_sampler((7, 3, 5), (2, 1, 2), 2),
        jt.tucker_regression,
        {"n_iter_max": 2},
        {"n_samples": 60},
    ),
    "regression-long": (
        build_tucker_sampler((9, 3, 4), 1, 8),
        jt.tucker_regression,
        {"n_iter_max": 16, "tol": 0},
        {"n_samples": 70},
    ),
}
DEFAULT_TIER_DTYPES = {"hooi": "f4"}


def compute_statistics(fit, truth):
    """Subspace errors, weights, the residual, and one coordinate of the error's direction."""
    pairs = list(zip(fit.model.factors, truth.factors, strict=True))
    weights = fit.model[0] if isinstance(fit.model, jt.CP) else fit.model.singular_values()[0]
    return jnp.hstack(
        [
            *(jt.subspace_distance(*pair) for pair in pairs),
            *(jnp.sum(fitted[-1] ** 2) for fitted, _ in pairs),
            jnp.abs(weights),
            fit.residual_norm,
        ]
    )


def sample_statistics(draw_truth, estimator, options, data, dtype, lazy, n_replicates=N_REPLICATES):
    with jax.enable_x64(dtype == "f8"):
        truth = draw_truth(dtype)
        fit = functools.partial(estimator, rank=truth.rank, init=truth, **options)

        def replicate(key):
            if lazy:
                result = jt.random.lazy_fit(key, truth, fit, SIGMA, **data)
            elif "n_samples" in data:
                result = fit(*jt.random.regression(key, truth, data["n_samples"], SIGMA))
            else:
                result = fit(jt.random.observe(key, truth, SIGMA, **data))
            return compute_statistics(result, truth)

        keys = jax.random.split(jax.random.key(lazy + 1), n_replicates)
        return np.asarray(jax.lax.map(replicate, keys, batch_size=100))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(
            name,
            dtype,
            marks=() if DEFAULT_TIER_DTYPES.get(name) == dtype else pytest.mark.extended,
        )
        for name in CASES
        for dtype in ("f4", "f8")
    ],
)
@pytest.mark.optimized
def test_lazy_and_dense_fits_agree_in_distribution(name, dtype):
    lazy, dense = (sample_statistics(*CASES[name], dtype, lazy) for lazy in (True, False))
    assert lazy.dtype == dtype
    assert stats.ks_2samp(lazy, dense).pvalue.min() > SIGNIFICANCE_LEVEL
    # The comparison detects 10% more noise variance, in the errors and in the residual.
    assert stats.ks_2samp(1.1 * lazy, dense).pvalue[[0, -1]].max() < SIGNIFICANCE_LEVEL


@pytest.mark.optimized
@pytest.mark.extended
def test_discarding_conditioning_state_changes_distribution(monkeypatch):
    def register_without_core_update(state, pool, mode, factor):
        return register_factor(state, pool, mode, factor)._replace(core=state.core)

    register_factor, case = (
        conditioning.register_factor,
        (build_cp_sampler((12, 13, 14), [16]), jt.power_iteration, {"n_iter_max": 6}),
    )
    monkeypatch.setattr(conditioning, "register_factor", register_without_core_update)
    wrong, dense = (sample_statistics(*case, {}, "f4", lazy) for lazy in (True, False))
    assert stats.ks_2samp(wrong, dense).pvalue.min() < SIGNIFICANCE_LEVEL**2


@pytest.mark.parametrize("df", [0, 1, 2, 3, 50, 1e6, 1e10])
def test_float32_chi_square_draws_match_scipy_at_any_df(df):
    normals = np.random.default_rng(0).standard_normal((NORMALS_PER_DRAW, 50_000), "f4")
    draws = np.asarray(jax.jit(draw_chi_square)(np.float32(df), normals), float)
    assert (
        stats.kstest(draws, stats.chi2(df).cdf).pvalue > SIGNIFICANCE_LEVEL
        if df
        else not draws.any()
    )


@given(seed=st.integers(0, 2**32 - 1), exponent=st.floats(-9, 0), n_known=st.integers(0, 8))
def test_new_directions_are_orthonormal_for_nearly_dependent_candidates(seed, exponent, n_known):
    rng = np.random.default_rng(seed)
    known = np.zeros((8, 8), "f4")
    known[:n_known] = np.linalg.qr(rng.normal(size=(8, 8)))[0][:n_known]
    candidates = rng.normal(size=(3, 8)) @ known + 10**exponent * rng.normal(size=(3, 8))
    candidates[2] = candidates[0] - candidates[1]
    new_directions, placement = jax.jit(conditioning._orthonormalize_against)(
        known, candidates.astype("f4")
    )
    basis = np.asarray(known + placement @ new_directions, float)
    np.testing.assert_allclose(
        basis @ basis.T, np.diag(conditioning.get_used_flags(basis)), atol=2e-6
    )
    residual = candidates - candidates @ basis.T @ basis
    assert np.linalg.norm(residual) < 2e-5 * np.linalg.norm(candidates)


@pytest.mark.optimized
@pytest.mark.extended
def test_million_dimension_fit_has_bounded_memory_and_calibrated_regions():
    size = 10**6
    truth = jt.random.tucker(jax.random.key(0), (size, size, 40), 2, size**0.9)

    def replicate(key, truth):
        fit = jt.random.lazy_fit(key, truth, lambda t: jt.hooi(t, 2, init=truth, n_iter_max=4), 3.0)
        inference = jt.infer_tucker(fit, noise="iid")
        region = inference.subspace(0)
        return inference.sigma, region.makes_claim, region.test(truth.factors[0]).statistic

    compiled = jax.jit(replicate).lower(jax.random.key(1), truth).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 60 * truth.factors[0].nbytes
    sigma, claim, ratio = compiled(jax.random.key(1), truth)
    assert claim
    assert abs(sigma - 3) < 1e-5
    assert abs(ratio - 1) < 4 * np.sqrt(2 / size)

    np.testing.assert_allclose(min(v[-1] for v in truth.singular_values()), size**0.9, rtol=1e-5)
    perturbed = truth.factors[0] + 4e-6 * np.random.default_rng(0).standard_normal((size, 2), "f4")
    exact = reference.compute_distance(truth.factors[0], perturbed)
    assert abs(jt.subspace_distance(truth.factors[0], perturbed) / exact - 1) < 0.1 / np.sqrt(size)


@pytest.mark.integration
@pytest.mark.optimized
def test_long_constant_vectors_are_recovered_in_float32():
    size = 300_000
    truth = jt.CP(jnp.array([1e4]), [jnp.full((n, 1), n**-0.5) for n in (size, 3, 3)])
    estimator = functools.partial(jt.power_iteration, init=truth, n_iter_max=1)
    weights, factors = jt.random.lazy_fit(jax.random.key(0), truth, estimator, 0.0).model
    np.testing.assert_allclose(factors[0], truth.factors[0], rtol=1e-5)
    np.testing.assert_allclose(weights, 1e4, rtol=1e-6)


TRUTH = jt.random.orthogonal_cp(jax.random.key(0), (9, 9, 9), [30, 20])
FROM_TRUTH = functools.partial(jt.orthogonal_cp, rank=2, init=TRUTH, n_iter_max=3)


@pytest.mark.parametrize("dimension", [500, 4000])
def test_constant_vector_coordinate_round_trip(dimension):
    flat = np.full((dimension, 1), dimension**-0.5, np.float32)
    layout = Layout(dimension, n_given=2, n_rows=2, rank=1)
    rng = np.random.default_rng(0)
    normals = [rng.standard_normal(shape, np.float32) for shape in layout.get_normal_shapes()]
    drawn = jax.jit(draw_coordinate_map, static_argnums=0)(layout, np.hstack([flat] * 2), normals)
    np.testing.assert_allclose(drawn.map_to_data_coordinates(drawn.given[:, :1]), flat, atol=1e-6)


@pytest.mark.integration
def test_random_init_recovers_noiseless_truth_at_higher_rank():
    def estimator(tensor):
        return jt.hooi(tensor, 3, init="random", key=jax.random.key(1), n_iter_max=3)

    fit = jt.random.lazy_fit(jax.random.key(2), TRUTH, estimator, 0.0)
    assert fit.residual_norm < 1e-4
    assert reference.worst_distance([f[:, :2] for f in fit.model.factors], TRUTH.factors) < 1e-9


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (lambda t: jt.hooi(t, 2), {}, "spectral start"),
        (lambda t: jt.hosvd(t, 2), {}, "spectral start"),
        (lambda t: jt.power_iteration(t), {}, "spectral start"),
        (lambda x, y: jt.tucker_regression(x, y, 2), {"n_samples": 99}, "spectral start"),
        (lambda t: (FROM_TRUTH(t), FROM_TRUTH(t)), {}, "only once"),
        (lambda t: jt.infer_cp(FROM_TRUTH(t), t, noise="iid"), {}, "no entries to read"),
        (jt.select_rank, {}, "no entries to read"),
        (lambda t: jt.symmetric_cp(t, 2, init=TRUTH), {}, "symmetric=True"),
        (FROM_TRUTH, {"symmetric": True}, "not symmetric"),
        (FROM_TRUTH, {"df": 5}, "iid Gaussian"),
        (FROM_TRUTH, {"sigma": np.ones((9, 1, 1))}, "iid Gaussian"),
    ],
)
def test_unsupported_lazy_operations_raise(estimator, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jt.random.lazy_fit(jax.random.key(0), TRUTH, estimator, **options)


def test_excessive_sweep_count_raises_before_computation():
    truth = jt.random.tucker(jax.random.key(0), (5000,) * 3, 3, 1e3)
    with pytest.raises(ValueError, match=r"200 sweeps .* Lower n_iter_max"):
        jt.random.lazy_fit(jax.random.key(1), truth, lambda t: jt.hooi(t, 3, init=truth))
