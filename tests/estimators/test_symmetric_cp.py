import itertools

import jax
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import jaxtensor as jt
from jaxtensor.core.data import symmetry
from jaxtensor.studies.sampling import draw_spikes
from tests.support import reference

KEY = jax.random.key(0)
TENSOR, VECTORS = reference.spiked(20, [12, 6], 0.5)
TENSOR = TENSOR.astype(np.float32)


@pytest.mark.parametrize("order", [2, 3, 4, 5])
def test_symmetrize_averages_over_all_permutations(order, float64):
    tensor = np.random.default_rng(0).normal(size=[3] * order)
    np.testing.assert_allclose(jt.symmetrize(tensor), reference.symmetrize(tensor), atol=1e-14)


@pytest.mark.integration
@pytest.mark.parametrize(("size", "order"), [(5, 2), (4, 3), (3, 4), (3, 5)])
def test_symmetric_noise_has_the_covariance_of_averaged_noise(size, order):
    zeros, count = np.zeros([size] * order), 20_000
    draws = jax.vmap(lambda key: jt.random.observe(key, zeros, 2.0, symmetric=True))(
        jax.random.split(KEY, count)
    )
    np.testing.assert_allclose(draws[0], reference.symmetrize(np.asarray(draws[0])), atol=1e-5)
    distinct = list(itertools.combinations_with_replacement(range(size), order))
    orderings = [len(set(itertools.permutations(index))) for index in distinct]
    standardised = np.asarray(draws)[:, *np.transpose(distinct)] * np.sqrt(orderings) / 2
    assert np.abs(np.cov(standardised.T) - np.eye(len(distinct))).max() < 5 * np.sqrt(2 / count)
    assert stats.kstest(standardised.ravel(), "norm").pvalue > 1e-3


@pytest.mark.integration
def test_spikes_have_the_requested_correlations_and_pack_to_the_same_draw():
    correlations = [[1, 0.7, -0.2], [0.7, 1, 0.1], [-0.2, 0.1, 1]]
    truth = jt.random.spikes(KEY, 7, [9, -8, 7], correlations, order=4)
    np.testing.assert_allclose(truth.factors[3].T @ truth.factors[0], correlations, atol=1e-6)
    full = jt.random.observe(KEY, truth, 0.1, symmetric=True)
    packed = jt.random.observe(KEY, truth, 0.1, symmetric=True, packed=True)
    np.testing.assert_allclose(packed, full, atol=1e-5)
    assert packed.rows.size == full.size * 84 / 343
    np.testing.assert_allclose(jt.symmetric_cp(packed, 3).rss, jt.symmetric_cp(full, 3).rss, 1e-4)


@pytest.mark.parametrize(("order", "damping"), [(3, 1.0), (4, 1.0), (3, 0.4)])
def test_the_fixed_point_solver_applies_flat_step_for_step(order, damping, float64):
    tensor, vectors = reference.spiked(8, [9, -5], 0.5, order)
    options = {"solver": "fixed-point", "damping": damping, "n_iter_max": 3, "tol": 0}
    fit = jt.symmetric_cp(tensor, 2, init=vectors, **options)
    values = [reference.contract(tensor, vector, order) for vector in vectors.T]
    weights = np.linalg.solve((vectors.T @ vectors) ** order, values)
    for _ in range(3):
        stacked = (vectors * weights).T.ravel()
        image = reference.flat(tensor, weights, vectors) @ stacked / weights[-1]
        moved = (stacked + damping * (image - stacked)).reshape(2, -1).T
        weights = np.linalg.norm(moved, axis=0) * np.sign(np.sum(moved * vectors, axis=0))
        vectors = moved / weights
    np.testing.assert_allclose(
        fit.model.to_tensor(), reference.powers(weights, vectors, order), atol=1e-11
    )


@pytest.mark.parametrize(
    ("size", "order"), [(12, 3), (8, 4), pytest.param(6, 5, marks=pytest.mark.extended)]
)
def test_the_fit_is_a_canonical_critical_point(size, order, float64):
    tensor = reference.spiked(size, [-15, 8], 0.4, order)[0]
    fit, early = jt.symmetric_cp(tensor, 2), jt.symmetric_cp(tensor, 2, n_iter_max=1)
    for candidate in early, fit:
        weights, vectors = (
            np.asarray(candidate.model.weights),
            np.asarray(candidate.model.factors[0]),
        )
        residual = tensor - reference.powers(weights, vectors, order)
        error = [reference.contract(residual, vector, order - 1) for vector in vectors.T]
        kkt = np.linalg.norm(error) / np.linalg.norm(weights)
        np.testing.assert_allclose(candidate.info.residual, kkt, atol=1e-13)
        np.testing.assert_allclose(candidate.rss, np.sum(residual**2), rtol=1e-12)
    assert fit.info.residual < 1e-10 < early.info.residual
    np.testing.assert_allclose(weights, [15 if order % 2 else -15, 8], atol=1.5)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=0), 1)
    assert order % 2 or (vectors.max(axis=0) > -vectors.min(axis=0)).all()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("order", "size"), [(3, 60), pytest.param(4, 24, marks=pytest.mark.extended)]
)
@pytest.mark.parametrize(
    "settings",
    [
        [([4], 0.0)],
        [([5, 4], 0.0), ([8, 4], 0.7), ([6, -4], 0.7)],
        [([6, 5, 4], 0.0), ([8, 6, 5], 0.7)],
    ],
    ids=["rank 1", "rank 2", "rank 3"],
)
def test_the_default_fit_reaches_the_optimum(order, size, settings):
    def replicate(key, weights, correlation):
        truth, tensor = draw_spikes(key, size, weights, correlation, order)
        fit, best = (jt.symmetric_cp(tensor, truth.rank, init=start) for start in ("svd", truth))
        gap = jax.numpy.abs(fit.model.weights - best.model.weights).max()
        return {"success": fit.info.converged & (gap < 0.02)}

    design = [{"weights": np.array(w, float), "correlation": c} for w, c in settings]
    assert (
        jt.simulate(replicate, design, n_replicates=20, seed=0)["success"].sum(axis=1) >= 19
    ).all()


def test_damping_rescues_the_oscillating_fixed_point():
    tensor, vectors = reference.spiked(10, [8, 8, 8], 0.8, noise=0.2)
    options = {"solver": "fixed-point", "init": vectors, "n_iter_max": 2000}
    assert not jt.symmetric_cp(tensor, 3, **options).info.converged
    assert jt.symmetric_cp(tensor, 3, damping=1.6 / 3, **options).info.converged


@pytest.mark.integration
def test_restarts_keep_the_lowest_loss():
    tensor, vectors = reference.spiked(10, [9, 6])
    trapped = jt.symmetric_cp(tensor, 1, init=vectors[:, 1])
    rescued = jt.symmetric_cp(tensor, 1, init=vectors[:, 1], n_restarts=8, key=KEY)
    assert trapped.rss > rescued.rss + 30
    np.testing.assert_allclose(rescued.rss, jt.symmetric_cp(tensor, 1).rss, rtol=1e-5)


def test_a_converged_start_stops_at_once_and_a_key_fixes_a_random_one():
    fit = jt.symmetric_cp(TENSOR, 2)
    for start in fit, fit.model.factors, 5 * fit.model.factors[0]:
        assert jt.symmetric_cp(TENSOR, 2, init=start).info.n_iter == 1
    first, second = (jt.symmetric_cp(TENSOR, 2, init="random", key=KEY) for _ in range(2))
    np.testing.assert_array_equal(first.model.factors[0], second.model.factors[0])


def test_a_negative_weight_leads_with_its_sign_at_even_order():
    fit = jt.symmetric_cp(reference.spiked(6, [2, -5], 0.3, 4, noise=0)[0], 2)
    np.testing.assert_allclose(fit.model.weights, [-5, 2], rtol=1e-4)


@pytest.mark.parametrize("form", [np.ndarray.tolist, np.asfortranarray, xr.DataArray, np.array])
def test_integers_and_containers_give_the_float_fit(form):
    counts = np.round(20 * TENSOR + 128).astype(np.uint8)
    expected = jt.symmetric_cp(counts.astype(np.float32), 2)
    assert jt.symmetric_cp(form(counts), 2).rss == expected.rss


@pytest.mark.integration
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_extreme_scales_change_only_the_units(scale):
    scaled = TENSOR * np.float32(scale)
    actual, plain = (jt.infer_spikes(jt.symmetric_cp(t, 2), t) for t in (scaled, TENSOR))
    assert actual.checks.passed
    parts = jax.tree.leaves
    np.testing.assert_allclose(np.divide(parts(actual.weights), scale), parts(plain.weights), 1e-3)
    np.testing.assert_allclose(parts(actual.correlations), parts(plain.correlations), rtol=1e-3)
    np.testing.assert_allclose(actual.sigma / scale, plain.sigma, rtol=1e-5)


@pytest.mark.integration
@pytest.mark.parametrize("kind", [pytest.param("offset", marks=pytest.mark.extended), "condition"])
def test_a_weak_spike_survives_a_dominant_one_in_float32(kind):
    tensor = reference.spiked(30, [5])[0] + 300
    if kind == "condition":
        tensor = reference.spiked(30, [5e4, 5], 0.3)[0]
    with jax.enable_x64(True):
        expected = jax.device_get(jt.infer_spikes(jt.symmetric_cp(tensor, 2), check_residual=False))
    inference = jt.infer_spikes(jt.symmetric_cp(tensor, 2), tensor)
    assert abs(expected.weights.value[1] - 5) < 4 * expected.weights.standard_error[1] < 1
    np.testing.assert_allclose(inference.weights.value, expected.weights.value, rtol=3e-3)
    np.testing.assert_allclose(inference.sigma, expected.sigma, rtol=1e-3)


@pytest.mark.integration
@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.extended)])
@pytest.mark.parametrize(("size", "weights"), [(20, [3, 2]), (20, [2, 2]), (2, [3, 2])])
def test_exact_data_leaves_only_rounding(size, weights, x64):
    tensor = reference.spiked(size, weights, 0.5, noise=0)[0]
    with jax.enable_x64(x64):
        fit = jt.symmetric_cp(tensor, 2)
        inference = jt.infer_spikes(fit, tensor)
        low, high = np.asarray(inference.weights.confidence_interval())
        assert fit.residual_norm < 200 * np.finfo(fit.rss.dtype).eps
    assert ((low <= weights) & (weights <= high)).all()
    assert (high - low < 1e-2).all() == (size > 2)


@pytest.mark.parametrize(
    "tensor",
    [
        np.zeros((20, 20, 20)),
        np.ones((20, 20, 20)),
        reference.spiked(20, [5], noise=0)[0],
        reference.spiked(20, [5])[0],
    ],
    ids=["zeros", "ones", "exact", "noisy"],
)
def test_too_high_a_rank_stays_finite_and_gets_no_claim(tensor):
    fit = jt.symmetric_cp(tensor, 2)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit))
    np.testing.assert_allclose(np.linalg.norm(fit.model.factors[0], axis=0), 1, rtol=1e-5)
    inference = jt.infer_spikes(fit, tensor)
    assert "uninformative" in str(inference.summary()).splitlines()[0]
    np.testing.assert_array_equal(
        inference.weights.confidence_interval(), [[-np.inf] * 2, [np.inf] * 2]
    )


def test_a_dimension_of_one_works():
    np.testing.assert_allclose(
        jt.symmetric_cp(np.full((1, 1, 1), -2), 1).model.to_tensor(), -2, 1e-6
    )


@pytest.mark.integration
@pytest.mark.parametrize("entries", [[(3, 2, 1)], [(1, 2, 3)], [(1, 2, 3), (2, 3, 1), (3, 1, 2)]])
def test_an_asymmetric_tensor_is_refused_or_flagged(entries):
    tensor = TENSOR.copy()
    tensor[*np.transpose(entries)] += 0.05
    fit = jt.symmetric_cp(TENSOR, 2)
    calls = (
        jt.symmetric_cp,
        lambda t, _: jt.infer_spikes(fit, t),
        lambda t, _: jt.spiked.flat(t, fit),
    )
    for call in calls:
        with pytest.raises(ValueError, match=r"jt\.symmetrize"):
            call(tensor, 2)
    assert jax.jit(lambda t: jt.symmetric_cp(t, 2))(tensor).info.status == jt.Status.NOT_SYMMETRIC


@pytest.mark.parametrize(
    ("tensor", "options", "error", "message"),
    [
        (TENSOR[:5], {}, ValueError, "equal dimensions"),
        (TENSOR[0], {}, ValueError, "order 3 or more"),
        (TENSOR + 0j, {}, TypeError, "complex"),
        (
            np.where(TENSOR[4, 4, 4] == TENSOR, np.nan, TENSOR),
            {},
            ValueError,
            r"1 NaN.*\(4, 4, 4\)",
        ),
        (TENSOR, {"rank": 0}, ValueError, "at least 1"),
        (TENSOR, {"rank": 2.5}, ValueError, "must be an integer"),
        (TENSOR, {"rank": 21}, ValueError, "exceeds the dimension of each mode, 20"),
        (TENSOR, {"solver": "als"}, ValueError, "solver must"),
        (TENSOR, {"damping": 0}, ValueError, "damping must"),
        (TENSOR, {"n_restarts": 2}, ValueError, "need a key"),
        (TENSOR, {"init": VECTORS.T}, ValueError, r"expected \(dimension, rank\) = \(20, 2\)"),
        (TENSOR, {"init": 0 * VECTORS}, ValueError, "column of zeros"),
    ],
)
def test_bad_arguments_are_named(tensor, options, error, message):
    with pytest.raises(error, match=message):
        jt.symmetric_cp(tensor, **{"rank": 2} | options)


def test_nan_is_found_in_a_large_tensor_outside_the_fibres_that_are_fitted():
    """The maximum of an array this large skips NaN in some releases of JAX."""
    tensor = np.ones((200,) * 3, np.float32)
    tensor[5, 1, 0] = np.nan
    assert np.isnan(jax.jit(symmetry.measure_asymmetry)(tensor))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("weights", "scale", "init"),
    [([8, 4], 1, "svd"), ([8, 4], 1e-20, "svd"), ([8, 4], 1e20, "svd"), ([9], 1, "random")],
)
def test_surrogate_steps_reach_the_same_critical_point_in_fewer_passes(weights, scale, init):
    tensor = reference.spiked(52, weights, 0.7)[0]
    scaled, options = (scale * tensor).astype(np.float32), {"init": init, "key": KEY}
    fit = jt.symmetric_cp(scaled, len(weights), **options)
    # Damping selects one step for each pass.
    expected = jt.symmetric_cp(scaled, len(weights), damping=0.999, **options)
    assert fit.info.converged
    assert fit.info.n_iter < expected.info.n_iter
    np.testing.assert_allclose(fit.model.weights, expected.model.weights, rtol=1e-3)

    fitted = np.asarray(fit.model.weights, float) / scale
    vectors = np.asarray(fit.model.factors[0], float)
    residual = tensor - reference.powers(fitted, vectors, 3)
    error = [reference.contract(residual, vector, 2) for vector in vectors.T]
    kkt = np.linalg.norm(error) / np.linalg.norm(fitted)
    np.testing.assert_allclose(fit.info.residual, kkt, atol=1e-6)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("weight", "noise"), [(0, 0), (5, 0), (5, 1)], ids=["zeros", "exact", "noisy"]
)
def test_surrogate_steps_stay_finite_when_the_rank_is_too_high(weight, noise):
    tensor = reference.spiked(52, [weight], noise=noise)[0].astype(np.float32)
    fit = jt.symmetric_cp(tensor, 2, init="svd", key=KEY)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit))
    signal = reference.spiked(52, [weight], noise=0)[0]
    assert fit.residual_norm <= np.linalg.norm(tensor - signal) + 1e-4
