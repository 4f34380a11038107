"""Results of the two papers that no other module tests. docs/papers.md lists all results."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import jaxtensor as jt
from jaxtensor import studies
from jaxtensor.studies import normal_limit, sampling, spiked_alignments
from tests.support import reference


def simulate_figure(name, size, exponents, n_replicates):
    study = studies.STUDIES[name]
    design = [{"size": size, "exponent": exponent, "lazy": True} for exponent in exponents]
    return jt.simulate(study.replicate, design, n_replicates=n_replicates, seed=0)


@pytest.mark.integration
def test_theorem_6_holds_for_each_component_and_mode():
    shape, weights = (9, 7, 8), np.array([30.0, 18.0])
    tensor, truth = reference.sample_orthogonal_cp(shape, weights, sigma=1)
    fitted_weights, factors = reference.run_power_sweeps(tensor, truth, 2)
    model = jt.CP(fitted_weights, factors)
    sigma = np.sqrt(np.mean((tensor - np.einsum("k,ak,bk,ck->abc", fitted_weights, *factors)) ** 2))
    published = {"noise": "iid", "method": "asymptotic"}
    true = jt.infer_cp(model, tensor, sigma=1.0, weights=weights, **published)
    plug_in = jt.infer_cp(model, tensor, **published)
    for mode, k in (0, 0), (0, 1), (1, 1):
        image = reference.project(tensor, [factor[:, [k]] for factor in factors], mode)
        for inference, ratio in (true, 1 / weights[k]), (plug_in, sigma / np.linalg.norm(image)):
            distribution = stats.norm(shape[mode] * ratio**2, np.sqrt(2 * shape[mode]) * ratio**2)
            np.testing.assert_allclose(
                inference.vector(mode, k).radius(), distribution.ppf(0.95), 1e-5
            )


def test_asymptotic_stieltjes_transform_matches_theorem_4_2():
    z = np.array([0.3 + 0.2j, 1.5 + 0.01j])

    def zeta(kappa):
        return 2 / kappa**2 * (np.sqrt(z**2 - kappa**2) - z)

    ratio, square = 0.4, 0.5**2
    root = np.sqrt((ratio + 1) ** 2 - 4 * ratio * (1 - square**2))
    kappas = (ratio + 1 + np.array([root, -root])) / (np.sqrt(6) * (1 - square**2))
    two = jt.spiked.stieltjes(z, [1, ratio], 0.5, 3, method="asymptotic")
    np.testing.assert_allclose(two, (zeta(kappas[0]) + zeta(kappas[1])) / 2, rtol=1e-5)
    # Corollary 4.8
    one = jt.spiked.stieltjes(z, [1], 0, 3, method="asymptotic")
    np.testing.assert_allclose(one, 3 * (np.sqrt(z**2 - 4 / 6) - z), rtol=1e-5)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "method", "n_replicates"),
    [
        ("tucker-pca", "plug_in", 500),
        ("orthogonal-cp", "true", 500),
        ("fourth-order", "true", 500),
        ("entry-normality", "true", 4000),
    ],
)
def test_scores_are_standard_normal_at_a_strong_signal(name, method, n_replicates):
    """The control is the signal p^(3/4), at which the theorems do not yet hold."""
    result = simulate_figure(name, 4000, (0.75, 1.2), n_replicates)
    critical = stats.kstwo.isf(1e-3, n_replicates)

    def compute_ks_distance(method, condition):
        return stats.kstest(
            normal_limit.compute_normal_scores(result, method, condition), "norm"
        ).statistic

    for method_name in studies.STUDIES[name].DISPLAY.methods:
        assert compute_ks_distance(method_name, 1) < critical
    assert compute_ks_distance(method, 0) > critical


@pytest.mark.extended
def test_thresholding_restores_entry_coverage():
    result = simulate_figure("entry-coverage", 100, (0.8, 0.95), 200)
    thresholded, plain = (result[name].mean(axis=1) for name in ("thresholded", "plain"))
    assert (plain < 0.95).all()
    assert 0.95 < thresholded[1] < thresholded[0] < 0.975


@pytest.mark.extended
def test_leading_spike_spectrum_matches_limit_density():
    tensor = sampling.draw_spikes(jax.random.key(0), 200, [9.0, 6.0, 3.0], 0.4)[1]
    fit, grid = jt.symmetric_cp(tensor, 3), np.linspace(-1.5, 1.5, 601)
    weights, vectors = np.asarray(fit.model.weights), np.asarray(fit.model.factors[0])

    def compute_limit_cdf(count):
        overlaps = vectors[:, :count].T @ vectors[:, :count]
        density = jt.spiked.limit_density(grid, weights[:count], overlaps, 3)
        return integrate.cumulative_trapezoid(density, grid, initial=0)

    limit_cdfs = {count: compute_limit_cdf(count) for count in (1, 2, 3)}
    for count in limit_cdfs:
        observed = stats.ecdf(jt.spiked.flat_spectrum(tensor, fit, count)).cdf.evaluate(grid)
        # The outliers, at most 1.5% of the eigenvalues, lie outside the limiting support.
        for other, expected in limit_cdfs.items():
            assert (np.abs(observed - expected).max() < 0.025) == (other == count)


@pytest.mark.extended
def test_fitted_weights_and_alignments_match_predicted_limits():
    design = [{"size": 100, "correlation": c, "weight": w} for c, w in [(0.0, 2.0), (0.7, 4.0)]]
    result = jt.simulate(spiked_alignments.replicate, design, n_replicates=100, seed=0)
    for index, condition in enumerate(design):
        weight = condition["weight"]
        limit = jt.spiked.predict([weight] * 2, condition["correlation"], 3)
        for name, expected, noiseless in (
            ("weights", limit.weights[0], weight),
            ("alignments", limit.alignments[0, 0], 1),
        ):
            measured = np.median(result[f"truth_{name}"][index].mean(axis=1))
            assert abs(measured - expected) < abs(measured - noiseless) / 4
