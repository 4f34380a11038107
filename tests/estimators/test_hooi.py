"""HOSVD and HOOI, against the NumPy reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtensor as jt
from jaxtensor.core.data.source import Dense
from tests.support import reference

SHAPE, RANK = (12, 9, 10), (3, 2, 4)
TENSOR, TRUTH = reference.sample_tucker(SHAPE, RANK, strength=9)


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_hosvd_matches_reference(update, float64):
    expected = reference.fit_hosvd(TENSOR, RANK, update == "sequential")
    fit = jt.hosvd(TENSOR, RANK, update=update)
    assert reference.worst_distance(fit.model.factors, expected) < 1e-24


@pytest.mark.parametrize("update", ["parallel", "sequential"])
@pytest.mark.parametrize("n_sweeps", [0, pytest.param(1, marks=pytest.mark.extended), 3])
def test_hooi_iterates_match_reference(update, n_sweeps, float64):
    """With parallel updates this is Algorithm 5."""
    sequential = update == "sequential"
    start = reference.fit_hosvd(TENSOR, RANK, sequential)
    expected = reference.run_hooi_sweeps(TENSOR, start, n_sweeps, sequential)
    fit = jt.hooi(TENSOR, RANK, n_iter_max=n_sweeps, tol=0, update=update)
    assert fit.info.n_iter == n_sweeps
    assert fit.info.status == jt.Status.MAX_ITERATIONS
    assert reference.worst_distance(fit.model.factors, expected) < 1e-24
    np.testing.assert_allclose(
        fit.residual_norm, reference.compute_residual_norm(TENSOR, expected), 1e-12
    )


def test_algorithm_1_matches_two_parallel_sweeps(float64):
    fit = jt.hooi(TENSOR, RANK, init=TRUTH, n_iter_max=2, tol=0, update="parallel")
    parallel, sequential = (
        reference.run_hooi_sweeps(TENSOR, TRUTH, 2, flag) for flag in (False, True)
    )
    assert reference.worst_distance(fit.model.factors, parallel) < 1e-24
    assert reference.worst_distance(fit.model.factors, sequential) > 1e-5


def test_default_hooi_converges_to_reference_solution(float64):
    expected = reference.run_hooi_sweeps(
        TENSOR, reference.fit_hosvd(TENSOR, RANK), 200, sequential=True
    )
    fit = jt.hooi(TENSOR, RANK)
    assert fit.info.converged
    assert reference.worst_distance(fit.model.factors, expected) < 1e-14


@pytest.mark.extended
def test_default_init_recovers_weak_signal_as_often_as_hosvd():
    def replicate(key):
        truth_key, noise_key = jax.random.split(key)
        truth = jt.random.tucker(truth_key, (40, 40, 40), 1, 40**0.75)
        tensor = jt.random.observe(noise_key, truth)
        starts = {"default": "svd", "classical": jt.hosvd(tensor, 1), "random": "random"}
        fits = {n: jt.hooi(tensor, 1, init=i, key=key, n_iter_max=20) for n, i in starts.items()}
        return {
            name: jt.subspace_distance(fit.model.factors[0], truth.factors[0]) < 0.75
            for name, fit in fits.items()
        }

    result = jt.simulate(replicate, n_replicates=1500, seed=0)
    for name, is_comparable in ("default", True), ("random", False):
        gain = result[name].astype(float) - result["classical"]
        assert (gain.mean() > -3 * gain.std() / gain.size**0.5) == is_comparable


def test_default_init_is_robust_to_zero_slices_and_centring():
    tensor, truth = reference.sample_tucker((40, 30, 30), (1, 1, 1), strength=35)
    tensor[:6] = 0
    tensor -= tensor.mean(axis=1, keepdims=True)
    assert reference.compute_distance(jt.hooi(tensor, 1).model.factors[2], truth[2]) < 0.1


def test_random_init_is_deterministic_given_key():
    def compute_rss(seed):
        return jt.hooi(TENSOR, RANK, init="random", key=jax.random.key(seed), n_iter_max=1).rss

    assert compute_rss(0) == compute_rss(0) != compute_rss(1)


@pytest.mark.parametrize(
    "get_init", [lambda fit: fit, lambda fit: fit.model, lambda fit: fit.model[1]]
)
def test_converged_init_stops_after_one_iteration(get_init):
    fit = jt.hooi(TENSOR, RANK)
    refit = jt.hooi(TENSOR, RANK, init=get_init(fit))
    assert fit.info.n_iter > 3
    assert refit.info.n_iter == 1
    np.testing.assert_allclose(refit.model.factors[0], fit.model.factors[0], atol=1e-3)


def test_init_with_wrong_shape_raises_without_mutation():
    start = [TRUTH[0].copy(), TRUTH[1].T.copy(), TRUTH[2].copy()]
    with pytest.raises(ValueError, match=r"factor 1 of init has shape \(2, 9\).*\(9, 2\)"):
        jt.hooi(TENSOR, RANK, init=start)
    np.testing.assert_array_equal(start[1], TRUTH[1].T)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": "random"}, "needs a key"),
        ({"init": "hosvd"}, "'svd' or 'random'"),
        ({"init": TRUTH[:2]}, "list of 3 factors"),
        ({"init": [TRUTH[0] * np.nan, *TRUTH[1:]]}, "factor 0 of init has 36 NaN"),
        ({"update": "jacobi"}, "'sequential' or 'parallel'"),
        ({"tol": -1}, "tol must"),
        ({"n_iter_max": 2.5}, "n_iter_max must"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jt.hooi(TENSOR, RANK, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CountingSource(Dense):
    def open_reader(self, start, limits):
        return self, start, jnp.zeros(())

    def project(self, state, factors, skip):
        return super().project(None, factors, skip)[0], state + 1

    def compute_residual_norm(self, state, model):
        return state


def test_iteration_propagates_source_state():
    fit = jt.hooi(CountingSource(jnp.asarray(TENSOR)), RANK, init=TRUTH)
    assert fit.residual_norm == 3 * fit.info.n_iter


@pytest.mark.integration
@pytest.mark.parametrize(
    ("load", "raw_dtype", "rank", "error"),
    [
        ("load_covid19_serology", float, (2, 2, 2), 0.505898256963),
        ("load_indian_pines", float, (5, 5, 2), 0.093704802267),
        ("load_indian_pines", np.uint16, (5, 5, 2), 0.093704802267),
    ],
)
def test_real_datasets_match_reference_errors(load, raw_dtype, rank, error, float64):
    tensor = np.asarray(getattr(pytest.importorskip("tensorly.datasets"), load)().tensor, float)
    fit = jt.hooi(tensor.astype(raw_dtype), rank)
    assert fit.info.converged
    assert abs(fit.residual_norm / np.linalg.norm(tensor) - error) < 1e-9


@pytest.mark.integration
@pytest.mark.parametrize("rank", [(3, 3, 3), (2, 2, 4)])
@pytest.mark.parametrize("is_spectral", [True, False])
def test_first_sweep_keeps_weak_components_for_any_column_order(rank, is_spectral):
    rng = np.random.default_rng(0)
    factors, core = reference.random_factors(rng, SHAPE, rank), 100 * rng.normal(size=rank)
    core[0, 0, 0] = 1e6
    tensor = np.einsum("abc,ia,jb,kc->ijk", core, *factors) + rng.normal(size=SHAPE)
    mixed = [
        factor @ np.linalg.qr(rng.normal(size=(factor.shape[1],) * 2))[0] for factor in factors
    ]
    fit = jt.hooi(tensor, rank, n_iter_max=1, init="svd" if is_spectral else mixed)
    expected = reference.run_hooi_sweeps(tensor, factors, 20, sequential=True)
    assert reference.worst_distance(fit.model.factors, expected) < 1e-4
