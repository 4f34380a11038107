"""Power iterations, the orthogonal CP fit, matching of components and rank selection."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor.core.linalg.contract import compute_mttkrp
from tests.support import reference

SHAPE = (20, 18, 16)
TENSOR, TRUTH = reference.sample_orthogonal_cp(SHAPE, [60, 40, 25], sigma=1)


def assert_same_components(model, weights, factors, tolerance=1e-10):
    aligned = jt.align(model, factors)
    np.testing.assert_allclose(aligned.weights, weights, rtol=tolerance)
    for actual, expected in zip(aligned.factors, factors, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize(("shape", "count"), [((9, 7, 8), 1), ((5, 6, 4, 3), 3)])
def test_algorithm_4_iterates_match_reference(shape, count, float64):
    tensor = reference.sample_orthogonal_cp(shape, [9], sigma=1)[0]
    start = reference.fit_hosvd(tensor, [1] * len(shape))
    fit = jt.power_iteration(tensor, n_iter_max=count, tol=0, update="parallel")
    assert_same_components(fit.model, *reference.run_power_sweeps(tensor, start, count))
    np.testing.assert_allclose(fit.rss, np.sum((tensor - fit.model.to_tensor()) ** 2), rtol=1e-12)


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_algorithm_3_iterates_match_reference(update, float64):
    rng = np.random.default_rng(1)
    start = [factor + 0.05 * rng.normal(size=factor.shape) for factor in TRUTH]
    fit = jt.power_iteration(TENSOR, 3, init=start, tol=0, update=update)
    expected = reference.run_power_sweeps(TENSOR, start, 2, sequential=update == "sequential")
    assert_same_components(fit.model, *expected)
    assert not fit.least_squares


def test_orthogonal_fit_is_a_canonical_least_squares_optimum(float64):
    fit = jt.orthogonal_cp(TENSOR, 3, tol=1e-12)
    weights, factors = jax.tree.map(np.asarray, fit.model)
    residual = TENSOR - fit.model.to_tensor()
    for mode, k in np.ndindex(3, 3):
        gradient = reference.project(residual, [factor[:, [k]] for factor in factors], mode)
        assert np.abs(gradient).max() < 1e-9
    np.testing.assert_allclose(weights, [60, 40, 25], atol=4)
    np.testing.assert_allclose(np.linalg.norm(np.hstack([f[:16] for f in factors[2:]]), axis=0), 1)
    assert all((f.max(axis=0) >= 0.999 * -f.min(axis=0)).all() for f in factors[:-1])
    assert jt.orthogonal_cp(TENSOR, 3, tol=1e-12, init=fit).info.n_iter == 1


@given(
    weights=st.sampled_from([(1, 1, 1), (1.02, 1.01, 1), (50, 7, 1), (1e4, 2, 1)]),
    exponent=st.sampled_from([-20, 0, 20]),
    sigma=st.sampled_from([0, 1]),
    seed=st.integers(0, 2**32 - 1),
)
def test_tied_and_unequal_components_are_recovered_at_any_scale(weights, exponent, sigma, seed):
    weights = 30 * np.array(weights)
    tensor, truth = reference.sample_orthogonal_cp(SHAPE, weights, sigma, seed)
    fit = jt.orthogonal_cp(np.float32(tensor * 10.0**exponent), 3)
    model = jt.align(fit, truth)
    assert fit.info.converged
    np.testing.assert_allclose(model.weights / 10.0**exponent, weights, atol=0.2 + 6 * sigma)
    for factor, expected in zip(model.factors, truth, strict=True):
        assert np.sum(factor * expected, axis=0).min() > 0.9999 - 0.06 * sigma


@pytest.mark.integration
@pytest.mark.parametrize(
    "tensor",
    [np.zeros(SHAPE), np.ones(SHAPE), reference.sample_orthogonal_cp(SHAPE, [50], sigma=1)[0]],
)
def test_overestimated_rank_gives_unit_vectors_and_fails_checks(tensor):
    fit = jt.orthogonal_cp(tensor, 3)
    assert np.isfinite(fit.model.weights).all()
    np.testing.assert_allclose([np.linalg.norm(f, axis=0) for f in fit.model.factors], 1, 1e-5)
    inference = jt.infer_cp(fit, tensor, noise="iid")
    assert "too weak" in inference.checks.reasons()[0]
    assert np.isinf(inference.weights.confidence_interval()).all()


def test_matrix_fit_matches_svd_from_random_init():
    matrix = TENSOR[:, :, 0]
    fit = jt.orthogonal_cp(matrix, 2, init="random", key=jax.random.key(0))
    np.testing.assert_allclose(fit.model.weights, np.linalg.svdvals(matrix)[:2], rtol=1e-5)


@pytest.mark.integration
@pytest.mark.parametrize("shape", [(100_000, 4, 4), (4, 500, 500)])
def test_temporary_memory_is_bounded_for_unbalanced_shapes(shape):
    tensor = jax.ShapeDtypeStruct(shape, np.float32)
    compiled = jax.jit(lambda t: jt.orthogonal_cp(t, 2)).lower(tensor).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 4 * tensor.size


@pytest.mark.parametrize("estimator", [jt.power_iteration, jt.orthogonal_cp])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 17}, "rank 17 exceeds the dimension of mode 2, 16"),
        ({"rank": 0}, "integer of at least 1"),
        ({"rank": (2, 2, 2)}, "number of components"),
        ({"rank": 2, "init": TRUTH}, "factor 0 of init has shape"),
        ({"rank": 3, "init": [0 * factor for factor in TRUTH]}, "column of zeros"),
        ({"rank": 3, "init": "random"}, "needs a key"),
    ],
)
def test_invalid_options_raise(estimator, options, message):
    with pytest.raises(ValueError, match=message):
        estimator(TENSOR, **options)


@pytest.mark.parametrize("shape", [(5, 4), (3, 4, 20), (3, 2, 4, 2)])
def test_mttkrp_matches_reference(shape, float64):
    rng = np.random.default_rng(0)
    tensor, factors = rng.normal(size=shape), [rng.normal(size=(size, 2)) for size in shape]
    actual = jax.jit(lambda t: [compute_mttkrp(t, factors, j) for j in range(t.ndim)])(tensor)
    for mode, k in np.ndindex(len(shape), 2):
        expected = reference.project(tensor, [factor[:, [k]] for factor in factors], mode)
        np.testing.assert_allclose(actual[mode][:, k], expected.ravel(), atol=1e-12)


@given(order=st.permutations(range(3)), seed=st.integers(0, 2**32 - 1))
def test_align_inverts_permutation_sign_and_rotation(order, seed):
    rng, weights = np.random.default_rng(seed), np.array([3.0, 2.0, 1.0])
    signs = rng.choice([-1, 1], (3, 3))
    shuffled = [(factor * sign)[:, order] for factor, sign in zip(TRUTH, signs, strict=True)]
    assert_same_components(jt.CP((weights * signs.prod(0))[order], shuffled), weights, TRUTH, 1e-6)

    rotations, core = (
        reference.random_factors(rng, (3, 3, 3), (3, 3, 3)),
        rng.normal(size=(3, 3, 3)),
    )
    rotated = jt.Tucker(reference.project(core, rotations), list(map(np.matmul, TRUTH, rotations)))
    np.testing.assert_allclose(jt.align(rotated, TRUTH).core, core, atol=1e-5)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((20, 17, 14), (3, 2, 2)),
        pytest.param((8, 9, 10, 7), (1, 1, 1, 1), marks=pytest.mark.extended),
    ],
)
def test_select_rank_recovers_rank_above_threshold_and_zero_for_noise(shape, rank):
    def replicate(key, level):
        truth_key, noise_key = jax.random.split(key)
        truth = jt.random.tucker(truth_key, shape, rank, 7 * level * math.prod(shape) ** 0.25)
        return {"rank": jnp.array(jt.select_rank(jt.random.observe(noise_key, truth, 7.0)))}

    design = [{"level": level} for level in (0.0, 0.8, 1.5)]
    noise, weak, strong = jt.simulate(replicate, design, n_replicates=600, seed=0)["rank"]
    assert np.mean(noise == 0) >= 0.97
    # At 1.5 the spectra alone miss many components, which the fit to the residual finds.
    assert np.all(strong == rank, axis=1).mean() >= 0.95 > np.all(weak == rank, axis=1).mean()
    assert (weak.max(axis=1) ** 2 <= weak.prod(axis=1)).all()


def test_select_rank_is_not_inflated_by_a_long_mode():
    tensor = reference.sample_orthogonal_cp((5, 7, 400), [21] * 3)[0]
    noise = np.random.default_rng(0).normal(size=(100, *tensor.shape))
    assert np.mean([jt.select_rank(tensor + draw) == (3, 3, 3) for draw in noise]) >= 0.9


@pytest.mark.integration
@pytest.mark.parametrize(
    ("tensor", "rank"),
    [
        (TENSOR * 1e-20, (3, 3, 3)),
        (TENSOR + 3000, (4, 4, 4)),
        (reference.sample_orthogonal_cp(SHAPE, [1e4, 3, 1])[0], (3, 3, 3)),
        (np.ones(SHAPE, np.uint8), (1, 1, 1)),
        (np.zeros(SHAPE), (0, 0, 0)),
        (reference.sample_tucker((2, 18, 16), (2, 3, 3))[0], (2, 3, 3)),
        (reference.sample_tucker((2, 18, 16), (2, 14, 13), strength=300)[0], (2, 14, 13)),
        (reference.sample_tucker(SHAPE, (15, 12, 4), strength=100)[0], (15, 12, 4)),
        (reference.sample_tucker((1, 18, 16), (1, 2, 2))[0], (1, 2, 2)),
    ],
)
def test_select_rank_handles_edge_cases(tensor, rank):
    assert jt.select_rank(tensor) == rank


def test_select_rank_rejects_or_flags_non_finite_data():
    with_nan = np.where(TENSOR > 4, np.nan, TENSOR)
    with pytest.raises(ValueError, match="NaN or infinite"):
        jt.select_rank(with_nan)
    assert (
        np.array(jax.vmap(jt.select_rank)(np.stack([TENSOR, with_nan]))).tolist() == [[3, -1]] * 3
    )
