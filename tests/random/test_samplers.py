"""Random bits, normal draws, random models and noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

import jaxtensor as jt
from jaxtensor.core.normal import draw_normal
from jaxtensor.core.threefry import encrypt_counters
from tests.support import reference

KEY = jax.random.key(0)


def test_threefry_bits_match_jax():
    words, left, right = np.split(np.asarray(jax.random.bits(KEY, (202,))), [2, 102])
    actual = np.concatenate(encrypt_counters(*map(jnp.asarray, (words, left, right))))
    np.testing.assert_array_equal(
        actual, threefry_2x32(tuple(words), np.concatenate([left, right]))
    )


def test_normals_are_the_box_muller_transform_of_the_bits(float64):
    words, (row, column) = jax.random.key_data(KEY), np.indices((50, 40), np.uint32)
    coarse, fine = (np.asarray(encrypt_counters(words, r, column)) for r in (row, ~row))
    radial, angular = (coarse.view(np.int32) + (fine + 0.5) / 2**32) / 2**31
    radius, angle = np.sign(radial) * np.sqrt(-2 * np.log(abs(radial))), angular * np.pi / 2
    expected = np.concatenate([radius * np.sin(angle), radius * np.cos(angle)])[:99]
    np.testing.assert_allclose(draw_normal(KEY, (99, 40), np.float64), expected, atol=1e-13, rtol=0)
    np.testing.assert_allclose(draw_normal(KEY, (99, 40), np.float32), expected, atol=1e-5, rtol=0)


def test_normal_draws_pass_goodness_of_fit_including_tails():
    draws = np.asarray(draw_normal(KEY, (200, 200, 200), np.float32), float).ravel()
    edges = [-np.inf, -4.5, -4, -3.5, *np.linspace(-3, 3, 61), 3.5, 4, 4.5, np.inf]
    expected = draws.size * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(draws, edges)[0], expected).pvalue > 1e-3
    assert stats.chisquare(np.histogram(1.005 * draws, edges)[0], expected).pvalue < 1e-6


@pytest.mark.parametrize("power", [1, 2])
def test_paired_and_neighbouring_normals_are_independent(power):
    draws = np.asarray(draw_normal(KEY, (1000, 1000), np.float32), float) ** power
    other = np.asarray(draw_normal(jax.random.key(1), (1000, 1000), np.float32), float) ** power
    pairs = (
        np.split(draws, 2),
        (draws[1:], draws[:-1]),
        (draws[:, 1:], draws[:, :-1]),
        (draws, other),
    )
    for first, second in pairs:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / np.sqrt(first.size)


@pytest.mark.parametrize(
    "impl", [None, "rbg", "unsafe_rbg", "philox2x32", "philox4x32", "threefry4x32"]
)
def test_draws_are_vmap_invariant_for_every_key_type(impl):
    make_key = functools.partial(jax.random.key, impl=impl) if impl else jax.random.PRNGKey
    try:
        keys = jnp.stack([make_key(seed) for seed in range(3)])
    except ValueError:
        pytest.skip(f"this JAX has no {impl} keys")
    batch = jax.vmap(lambda key: jt.random.observe(key, np.zeros((5, 4))))(keys)
    np.testing.assert_allclose(batch[2], jt.random.observe(keys[2], np.zeros((5, 4))), atol=1e-6)
    assert len(np.unique(batch)) == batch.size


def test_random_tucker_has_requested_strength(float64):
    truth = jt.random.tucker(KEY, (8, 6, 7, 5), (3, 2, 2, 1), 12.5)
    tensor = reference.expand(*truth)
    weakest = [
        np.linalg.svdvals(reference.unfold(tensor, j))[r - 1] for j, r in enumerate(truth.rank)
    ]
    np.testing.assert_allclose(min(weakest), 12.5, rtol=1e-12)
    for factor in truth.factors:
        np.testing.assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-14)
    assert jt.random.tucker(KEY, (4, 4), 1, 1, dtype=np.float32).core.dtype == np.float32


def test_random_factors_are_haar_distributed():
    truths = jax.vmap(lambda k: jt.random.tucker(k, (3, 3, 3), 2, 1))(jax.random.split(KEY, 4000))
    # A coordinate of a uniform direction in three dimensions is uniform on [-1, 1].
    for coordinate in truths.factors[0][:, 0, 0], truths.factors[2][:, 1, 1]:
        assert stats.kstest(coordinate, stats.uniform(-1, 2).cdf).pvalue > 1e-3


def test_observation_is_the_truth_plus_scaled_noise():
    truth = jt.random.tucker(KEY, (7, 5, 6), 2, 10)
    cp = jt.CP(np.ones(2), truth.factors)
    noise = draw_normal(jax.random.key(1), truth.shape, np.float32)
    for model, signal in (truth, truth.to_tensor()), (cp, cp.to_tensor()), (noise, noise):
        observed = jt.random.observe(jax.random.key(1), model, sigma=0.5)
        np.testing.assert_allclose(observed, signal + 0.5 * noise, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jt.random.tucker(0, (4, 4), 1, 1), TypeError, "jax.random.key"),
        (lambda: jt.random.tucker(KEY[None], (4, 4), 1, 1), ValueError, "jax.vmap"),
        (lambda: jt.random.tucker(KEY, 4, 1, 1), ValueError, "two dimensions"),
        (lambda: jt.random.tucker(KEY, (4, 0), 1, 1), ValueError, "dimension 1"),
        (lambda: jt.random.tucker(KEY, (4, 4), 5, 1), ValueError, "exceeds its dimension"),
        (lambda: jt.random.tucker(KEY, (4, 4), 1, -1), ValueError, "strength must"),
        (lambda: jt.random.tucker(KEY, (4, 4), 1, 1, dtype=int), TypeError, "dtype must"),
        (lambda: jt.random.observe(KEY, np.eye(2), np.nan), ValueError, "sigma must"),
        (lambda: jt.random.observe(KEY, np.eye(2), np.ones(2)), ValueError, "single number"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_observed_noise_has_requested_distribution():
    zeros, key = np.zeros((40, 50, 60)), jax.random.key(0)
    heavy = np.ravel(jt.random.observe(key, zeros, df=5))
    assert stats.kstest(heavy, stats.t(5, scale=0.6**0.5).cdf).pvalue > 1e-3
    sigma = np.linspace(1, 3, 50)[None, :, None]
    noise = np.array(jt.random.observe(key, zeros, sigma, autocorrelation=(0.6, 0, -0.3))) / sigma
    products = [np.mean(noise * np.roll(noise, 1, mode)) for mode in range(3)]
    np.testing.assert_allclose([noise.var(), *products], [1, 0.6 * 39 / 40, 0, -0.3], atol=0.025)


@pytest.mark.parametrize("congruence", [0.0, (0.9, -0.3, 0.5)])
def test_cp_has_exact_congruence_in_each_mode(congruence):
    draw = functools.partial(jt.random.cp, shape=(7, 5, 2), rank=3, nonnegative=[0, 2])
    for seed in range(5):
        model = draw(jax.random.key(seed), strength=[3.0, 2.0, 1.0], congruence=congruence)
        factors = [np.asarray(factor) for factor in model.factors]
        for factor, value in zip(factors[:2], np.broadcast_to(congruence, 3), strict=False):
            np.testing.assert_allclose(
                factor.T @ factor, value + (1 - value) * np.eye(3), atol=1e-6
            )
        np.testing.assert_allclose(np.linalg.norm(factors[2], axis=0), 1, rtol=1e-6)
        assert factors[1].min() < 0 <= min(factors[0].min(), factors[2].min())
        assert model.weights.tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"congruence": 1.0}, "mode 0 must be above -0.5 and below 1"),
        ({"congruence": [0, -0.5, 0]}, "mode 1 must be above -0.5"),
        ({"congruence": -0.1, "nonnegative": True}, "at least 0"),
        ({"congruence": [0.1, 0.2]}, "one number or 3"),
        ({"strength": [1.0, 2.0]}, "one number or 3"),
        ({"strength": -1.0}, "at least 0"),
    ],
)
def test_cp_rejects_impossible_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jt.random.cp(KEY, (7, 5, 4), 3, **{"strength": 1.0} | options)
