"""Intervals for entries, functionals, loadings and weights, and regions under unequal noise."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from scipy import stats

import jaxtensor as jt
from jaxtensor.inference.common import variances
from jaxtensor.inference.tucker import intervals
from tests.support import reference

SHAPE, RANK = (7, 5, 6), (3, 2, 2)
TENSOR = reference.sample_tucker(SHAPE, RANK, strength=1e4)[0]
INDICES = np.array([[[0, 0, 0], [6, 4, 5]], [[-1, 2, 3], [3, -5, 1]]])
RANK_ONE = reference.sample_orthogonal_cp((12, 10, 11), [25], sigma=1)[0]


def test_high_signal_variances_match_tangent_space_projection(float64):
    fit = jt.hooi(TENSOR, RANK)
    inference = jt.infer_tucker(fit, noise="iid", check_residual=False, sigma=2.0)
    basis = reference.compute_tangent_basis(*jax.tree.map(np.asarray, fit.model))
    leverages = np.sum(basis**2, axis=1).reshape(SHAPE)
    for mode, sums in enumerate(jax.jit(variances.sum_leverages)(fit.model)):
        np.testing.assert_allclose(sums, leverages.sum(mode, keepdims=True), rtol=1e-9)

    entries = inference.entries()
    np.testing.assert_allclose(entries.value, fit.model.to_tensor(), atol=1e-9)
    np.testing.assert_allclose(entries.standard_error, 2 * np.sqrt(leverages), rtol=1e-4)
    chosen = inference.entries(INDICES)
    expected = entries[tuple(np.moveaxis(INDICES, -1, 0))]
    np.testing.assert_allclose(chosen.confidence_interval(), expected.confidence_interval(), 1e-10)

    weights = np.random.default_rng(0).normal(size=SHAPE)
    functional = inference.functional(1e30 * weights)
    np.testing.assert_allclose(functional.value / 1e30, np.sum(weights * entries.value))
    error = 2 * np.linalg.norm(weights.ravel() @ basis)
    np.testing.assert_allclose(functional.standard_error / 1e30, error, rtol=1e-4)


def test_corrected_singular_value_matches_tabulated_value():
    unit = np.eye(20, 1)
    tensor = reference.expand([[[16]]], [unit] * 3)
    inference = jt.infer_tucker(jt.Tucker([[[16]]], [unit] * 3), tensor, noise="iid", sigma=1.0)
    value = inference.singular_values(0)
    np.testing.assert_allclose(value.value, 13.8052, rtol=1e-5)
    np.testing.assert_allclose(value.standard_error, 16 / 13.8052, rtol=1e-5)

    # The standard error of entry (0, 0, 0) is sigma, except near the signal threshold.
    near_threshold = jt.infer_tucker(inference.model, tensor * 14.6 / 16, noise="iid", sigma=1.0)
    errors = [each.entries([0, 0, 0]).standard_error for each in (inference, near_threshold)]
    assert errors[0] == pytest.approx(1, abs=0.002) and 1.03 < errors[1] < 1.1


def test_functional_curvature_matches_second_difference_along_gradient(float64):
    rng = np.random.default_rng(0)
    core, factors = rng.normal(size=(1, 2, 2)), reference.random_factors(rng, SHAPE, (1, 2, 2))
    roots, weights = [rng.normal(size=(r, r)) for r in core.shape], rng.normal(size=SHAPE)

    def evaluate_functional(errors):
        pairs = zip(factors, errors, roots, strict=True)
        perturbed = [u + (error - u @ u.T @ error) @ root for u, error, root in pairs]
        return np.sum(weights * reference.expand(core, perturbed))

    zeros, gradient = [0 * u for u in factors], [0 * u for u in factors]
    for mode, factor in enumerate(factors):
        for index in np.ndindex(factor.shape):
            unit = [np.copy(zero) for zero in zeros]
            unit[mode][index] = 1
            gradient[mode][index] = evaluate_functional(unit) - evaluate_functional(zeros)
    expected = (
        evaluate_functional(gradient) + evaluate_functional([-g for g in gradient])
    ) / 2 - evaluate_functional(zeros)
    actual = jax.jit(variances.compute_functional_moments)(
        jt.Tucker(core, factors), roots, weights
    )[2]
    np.testing.assert_allclose(actual, expected, rtol=1e-9)

    # With rank one in the first mode alone, the entry curvature omits the term of modes 1 and 2.
    roots[2], weights = 0 * roots[2], np.eye(1, weights.size).reshape(SHAPE)
    model = jt.Tucker(core, factors)
    curvature = jax.jit(variances.compute_entry_variances)(model, roots)[2] * reference.expand(
        core, factors
    )
    expected = jax.jit(variances.compute_functional_moments)(model, roots, weights)[2]
    np.testing.assert_allclose(curvature[0, 0, 0], expected, rtol=1e-9)


def test_close_singular_values_have_near_nominal_coverage():
    # At a strong signal they are the eigenvalues of a diagonal matrix plus symmetric noise.
    truths = 100 + np.array([[0, 0, 0, 0], [3, 0, 0, 0], [20, 0, 0, 0], [6, 3, 3, 0], [3, 2, 1, 0]])
    noise = np.random.default_rng(1).normal(size=(4000, 5, 4, 4))
    matrices = truths[..., None] * np.eye(4) + (noise + noise.swapaxes(2, 3)) / 2
    fitted = np.linalg.eigvalsh(matrices)[..., ::-1]

    def compute_interval(values):
        model = jt.Tucker(values * np.eye(4), [np.eye(4)] * 2)
        errors = intervals.TuckerErrors(model, 1.0, [], [values], 1.0)
        return intervals.estimate_singular_values(errors, 0, True, None).confidence_interval()

    low, high = jax.jit(jax.vmap(jax.vmap(compute_interval)))(fitted)
    rates = np.mean((low <= truths) & (truths <= high), axis=0)
    assert 0.92 <= rates.min() <= rates.max() <= 0.98 + 2 * math.sqrt(0.98 * 0.02 / len(noise))
    plain = np.mean(np.abs(fitted - truths) < 1.96, axis=0)
    assert plain.min() < 0.8 < 0.99 < plain.max()


def test_asymptotic_intervals_match_published_formulas(float64):
    fit = jt.power_iteration(RANK_ONE, tol=1e-12)
    weight, (u, v, w) = float(fit.model.weights[0]), (np.array(f[:, 0]) for f in fit.model.factors)
    options = {"noise": "iid", "method": "asymptotic", "sigma": 1.0, "kurtosis": 9.0}
    inference, variance = jt.infer_cp(fit, RANK_ONE, **options), weight**-2

    spread = variance * math.sqrt(12 * (2 + 6 * np.sum(v**4) * np.sum(w**4)))
    radius = 12 * variance + stats.norm.ppf(0.95) * spread
    np.testing.assert_allclose(inference.vector(0).radius(), radius)

    product, form = u[:4].sum() / 2, inference.linear_form(0, 3 * (np.arange(12) < 4))
    error = math.sqrt(6 * (product * variance) ** 2 + (1 - product**2) * variance)
    np.testing.assert_allclose(form.value, 6 * product * (1 + 6 * variance))
    np.testing.assert_allclose(form.standard_error, 6 * error)

    for floor in 0, math.log(12) * variance:
        a, b, c = np.ix_(*(np.maximum(vector**2, floor) for vector in (u, v, w)))
        entries = inference.entries(thresholded=floor > 0)
        np.testing.assert_allclose(entries.standard_error, np.sqrt(a * b + b * c + c * a))
        np.testing.assert_allclose(entries.value, fit.model.to_tensor())


def simulate_coverage(replicate, n_replicates):
    result = jt.simulate(replicate, n_replicates=n_replicates, seed=0)
    claim = result["claim"][0]
    assert claim.mean() > 0.9
    return {name: result[name][0, claim].mean(axis=0) for name in result}


@pytest.mark.integration
def test_rank_one_entry_intervals_reach_nominal_coverage_unlike_asymptotic():
    truth = jt.random.orthogonal_cp(jax.random.key(0), (14, 12, 10), 15.0)

    def replicate(key):
        fit = jt.power_iteration(jt.random.observe(key, truth))
        inference = jt.infer_cp(fit, noise="iid", check_residual=False)
        published = jt.infer_cp(fit, noise="iid", check_residual=False, method="asymptotic")
        return {
            "claim": inference.checks.passed,
            "entries": inference.entries().contains(truth.to_tensor()),
            "published": published.entries().contains(truth.to_tensor()),
        }

    rates = simulate_coverage(replicate, 5000)
    assert rates["entries"].min() >= 0.92 > rates["published"].min()
    assert rates["entries"].mean() <= 0.98


@pytest.mark.integration
def test_orthogonal_cp_intervals_have_nominal_coverage():
    truth = jt.random.orthogonal_cp(jax.random.key(0), (15, 9, 12), [60.0, 36.0])

    def replicate(key):
        fit = jt.orthogonal_cp(jt.random.observe(key, truth, 2.0), 2)
        inference, aligned = (
            jt.infer_cp(fit, noise="iid", check_residual=False),
            jt.align(truth, fit),
        )
        factor, tensor = aligned.factors[0], truth.to_tensor()
        return {
            "claim": inference.checks.passed,
            "vector": inference.vector(0, 1).contains(factor[:, 1]),
            "weights": inference.weights.contains(aligned.weights),
            "loadings": inference.loadings(0).contains(factor),
            "form": inference.linear_form(0, np.ones(15)).contains(factor.sum(axis=0)),
            "functional": inference.functional(tensor).contains((tensor**2).sum()),
            "raw weight": abs(fit.model.weights[1] - 36) < 1.96 * 2,
        }

    rates = simulate_coverage(replicate, 3000)
    assert rates.pop("raw weight") < 0.9 < rates.pop("claim")
    assert all(rate.min() >= 0.92 and rate.max() <= 0.98 for rate in rates.values()), rates


@pytest.mark.integration
def test_whitening_restores_coverage_under_unequal_variances():
    truth = jt.random.tucker(jax.random.key(0), (14, 12, 13), 2, 45.0)
    sigma = np.where(np.arange(14) < 2, 3.0, 1.0)[:, None, None]

    def replicate(key):
        tensor = jt.random.observe(key, truth, sigma)
        inference = jt.infer_tucker(truth, tensor, noise="heteroskedastic")
        plain = jt.infer_tucker(jt.hooi(tensor, 2), tensor, noise="iid")
        return {
            "claim": inference.checks.passed,
            "region": inference.subspaces().contains(truth),
            "entries": inference.entries().contains(truth.to_tensor()).mean(axis=(1, 2)),
            "loadings": inference.loadings(0).contains(jt.align(truth, inference.model).factors[0]),
            "distance": sum(
                region.distance(factor) / region.expected_distance / 3
                for region, factor in zip(inference.regions, truth.factors, strict=True)
            ),
            "plain": plain.checks.passed,
            "rejected": plain.checks.unequal_variances,
        }

    rates = simulate_coverage(replicate, 1500)
    assert rates.pop("plain") == 0
    # Including each mode's own scale error in its region would make this 2.4% smaller.
    assert abs(rates.pop("distance") - 1) < 0.015
    assert rates.pop("rejected") == rates.pop("claim") == 1
    assert all(rate.min() >= 0.92 and rate.max() <= 0.98 for rate in rates.values()), rates


@pytest.mark.integration
def test_outlier_and_non_orthogonal_components_fail_checks():
    noise = np.array(jt.random.observe(jax.random.key(0), np.zeros(RANK_ONE.shape), df=4))
    noise[3, 4, 5] = 16
    assert jt.infer_cp(jt.power_iteration(noise), noise="iid", check_residual=False).checks.passed
    assert jt.infer_cp(jt.power_iteration(noise), noise, noise="iid").checks.weak_signal

    oblique = jt.random.spikes(jax.random.key(0), 12, [300, 200], 0.5)
    tensor = jt.random.observe(jax.random.key(1), oblique)
    inference = jt.infer_cp(jt.orthogonal_cp(tensor, 2), tensor, noise="iid")
    assert str(inference.summary()).startswith("No claim: The components are not orthogonal")


@pytest.mark.extended
def test_bootstrap_radius_matches_formula_and_is_infinite_beyond_resolution():
    fit = jt.hooi(4 * RANK_ONE + 3 * np.asarray(jt.hooi(RANK_ONE, 1).model.to_tensor()), 1)
    formula = jt.infer_tucker(fit, noise="iid", check_residual=False).subspace(0)
    options = {"method": "bootstrap", "key": jax.random.key(0), "n_draws": 999}
    region = jt.infer_tucker(fit, noise="iid", check_residual=False, **options).subspace(0)
    levels = np.array([0.5, 0.8, 0.95])
    np.testing.assert_allclose(region.radius(levels), formula.radius(levels), rtol=0.08)
    assert region.radius(0.9999) == np.inf

    # The region and the test agree on both sides of the boundary.
    complement = np.linalg.qr(np.hstack([region.center, np.ones((12, 1))]))[0][:, 1:]
    for factor, inside in (0.999, True), (1.001, False):
        squared = factor * region.radius()
        assert (
            region.contains(region.center * (1 - squared) ** 0.5 + complement * squared**0.5)
            == inside
        )


def run_tucker_inference(**options):
    return jt.infer_tucker(jt.hooi(RANK_ONE, 1), **{"noise": "iid"} | options)


def run_cp_inference(**options):
    return jt.infer_cp(jt.power_iteration(RANK_ONE), **{"noise": "iid"} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run_tucker_inference().entries([[0, 10, 0]]), r"index \[0, 10, 0\] is outside"),
        (lambda: run_tucker_inference().entries(RANK_ONE > 0), "np.argwhere"),
        (lambda: run_tucker_inference().functional(RANK_ONE[0]), "Q has shape"),
        (lambda: run_tucker_inference().functional(RANK_ONE * np.nan), "NaN"),
        (lambda: run_tucker_inference().loadings(0).discoveries(5), "false_discovery_rate"),
        (
            lambda: run_tucker_inference().loadings(0).contains(np.ones(12)),
            r"expected one number or \(12, 1\)",
        ),
        (lambda: run_tucker_inference(noise="heteroskedastic", sigma=1), "leave out sigma"),
        (lambda: run_tucker_inference(method="bootstrap"), "needs a key"),
        (
            lambda: jt.infer_tucker(
                jt.tucker_regression(RANK_ONE[:, :2, :2], np.arange(12), 1), noise="iid"
            ),
            "infer_regression",
        ),
        (lambda: run_cp_inference(noise=None), "needs a noise model"),
        (lambda: run_cp_inference(noise="heteroskedastic"), "use infer_tucker"),
        (lambda: run_cp_inference(weights=[25.0]), "method='asymptotic'"),
        (lambda: run_cp_inference(kurtosis=0.0), "at least 1"),
        (
            lambda: jt.infer_cp(
                dataclasses.replace(jt.power_iteration(RANK_ONE)), noise="iid", kurtosis="estimate"
            ),
            "needs the tensor",
        ),
        (lambda: run_cp_inference().vector(0, 1), "component 1 does not exist"),
        (lambda: jt.infer_cp(jt.hooi(RANK_ONE, 1), noise="iid"), "not a Tucker model"),
        (lambda: jt.random.observe(jax.random.key(0), RANK_ONE, np.ones(11)), "such as"),
        (lambda: jt.random.observe(jax.random.key(0), RANK_ONE, df=2), "above 2"),
        (
            lambda: jt.random.observe(jax.random.key(0), RANK_ONE, autocorrelation=[1, 0, 0]),
            "-1, 1",
        ),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_explained_fraction_accounts_for_correlated_components():
    rng, shape = np.random.default_rng(0), (9, 7, 8)
    factors = [rng.normal(size=(size, 2)) + 1 for size in shape]
    tensor = np.float32(np.einsum("ir,jr,kr->ijk", *factors) + rng.normal(size=shape))
    fit = jt.orthogonal_cp(tensor, 2)
    expected = 1 - fit.rss / np.sum(tensor**2)
    np.testing.assert_allclose(
        jt.infer_cp(fit, noise="iid", check_residual=False).explained, expected, atol=1e-4
    )
