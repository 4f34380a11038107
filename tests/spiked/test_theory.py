"""The limiting equations of the spiked model, against tabulated values and simulation."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor import spiked
from jaxtensor.spiked.equations import Theory, solve_dyson
from jaxtensor.studies import spiked_spectrum
from tests.support import reference
from tests.support.spiked_cases import CASES, THRESHOLDS

assert_close = functools.partial(np.testing.assert_allclose, atol=1e-6, rtol=0)


def build_correlation_matrix(triangle, size):
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size, 1)] = triangle
    return matrix + matrix.T + np.eye(size)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, id=n, marks=[pytest.mark.extended] * (n not in "AD"))
        for n, c in CASES.items()
    ],
)
def test_predictions_match_reference_cases_without_x64(case):
    rank, order = len(case.weights), case.order
    correlations = build_correlation_matrix(case.correlations, len(case.true_weights))
    overlaps = build_correlation_matrix(case.overlaps, rank)
    limit = spiked.predict(case.true_weights, correlations, order, rank=rank)
    assert limit.is_optimum
    assert not jax.config.jax_enable_x64
    assert_close(limit.weights, case.weights)
    assert_close(limit.overlaps, overlaps)
    assert_close(limit.alignments, case.alignments)
    assert_close(limit.stability, case.stability)
    assert_close(spiked.edge(case.weights, overlaps, order), case.edge)
    assert_close(
        spiked.edge(case.weights, overlaps, order, method="asymptotic"), case.published_edge
    )
    with jax.enable_x64(True):
        solve = jax.jit(solve_dyson, static_argnums=2)
        resolvent = solve(np.array(case.weights), overlaps, Theory(order))[0]
        assert_close(resolvent[np.triu_indices(rank)], case.resolvent)
    if case.scaled_errors:
        truth = spiked.correct(case.weights, overlaps, order)
        assert_close(truth.weights, case.true_weights)
        assert_close(np.sqrt(np.diag(np.asarray(truth.covariance, float))), case.scaled_errors)


@pytest.mark.integration
@pytest.mark.parametrize(("order", "ratios", "correlation", "stable", "edge"), THRESHOLDS)
def test_thresholds_match_tabulated_values(order, ratios, correlation, stable, edge):
    assert_close(spiked.threshold(ratios, correlation, order), stable)
    assert_close(spiked.threshold(ratios, correlation, order, until="edge"), edge or stable)


def test_rank_one_threshold_matches_closed_form():
    assert_close(spiked.threshold([-7], 0, 5), np.sqrt(4**4 / (5 * 3**3)))


@pytest.mark.integration
def test_predict_supports_nested_vmap():
    weights, correlations = np.array([1.5, 1.6, 2.05, 2.07]), np.array([0.0, 0.7])

    @jax.jit
    def predict(weight, correlation):
        return spiked.predict([weight, weight], correlation, 3)

    diagram = jax.vmap(jax.vmap(predict, (0, None)), (None, 0))(weights, correlations)
    assert diagram.exists.tolist() == [[True] * 4, [False, True, True, True]]
    assert diagram.is_optimum.tolist() == [[True] * 4, [False, False, False, True]]
    np.testing.assert_array_equal(np.isnan(diagram.weights[..., 0]), ~diagram.exists)


@pytest.mark.integration
def test_derivatives_of_a_prediction_match_finite_differences():
    def compute_summary(parameters):
        limit = spiked.predict(parameters[:2], parameters[2], 3)
        return limit.weights[1] + limit.alignments[0, 1] + limit.loss

    point = np.array([6, -3, 0.625])
    with jax.enable_x64(True):
        expected = [
            float(compute_summary(point + h) - compute_summary(point - h)) / 2e-5
            for h in 1e-5 * np.eye(3)
        ]
    np.testing.assert_allclose(
        jax.jit(jax.vmap(jax.grad(compute_summary)))(point[None])[0], expected, 1e-6
    )


@pytest.mark.extended
def test_limiting_loss_matches_simulation():
    def replicate(key):
        truth_key, noise_key = jax.random.split(key)
        truth = jt.random.spikes(truth_key, 80, [8, 4], 0.7)
        tensor = jt.random.observe(noise_key, truth, 80**-0.5, symmetric=True)
        return {"loss": jt.symmetric_cp(tensor, 2).rss - ((tensor - truth.to_tensor()) ** 2).sum()}

    measured = jt.simulate(replicate, n_replicates=100, seed=0).summary().iloc[0]
    assert (
        abs(measured["mean"] - spiked.predict([8, 4], 0.7, 3).loss) < 4 * measured["mc_error"] < 0.2
    )


def test_every_one_signal_branch_is_listed_and_classified():
    branches = spiked.one_signal_branches([3, 2.5], 0.2, 3)
    assert_close(branches.weights[:, 0], [3.19396927, 2.74068019, 2.69706343])
    alignments = [[0.97968452, 0.24409170], [0.29436848, 0.96683787], [0.59427914, 0.87145029]]
    assert_close(branches.alignments[..., 0], alignments)
    assert branches.is_optimum.tolist() == [True, True, False]
    assert spiked.one_signal_branches([3, 3], 0.0, 3).is_optimum.tolist() == [True, True, False]
    assert spiked.one_signal_branches([2, 1], 0.7, 3).exists.tolist() == [True, False, False]


@pytest.mark.integration
@given(st.sampled_from([(3, 2), (4, 2), (5, 2), (3, 3)]), st.integers(0, 2**32 - 1))
def test_correction_inverts_the_prediction(setting, seed):
    (order, rank), rng = setting, np.random.default_rng(seed)
    weights = np.sort(rng.uniform(3, 12, rank))[::-1] * rng.choice([-1, 1], rank)
    correlations = build_correlation_matrix(rng.uniform(-0.3, 0.7, rank * (rank - 1) // 2), rank)
    assume(np.linalg.eigvalsh(correlations)[0] > 0.1)
    with jax.enable_x64(True):
        limit = spiked.predict(weights, correlations, order)
        assume(limit.is_optimum)
        truth = spiked.correct(limit.weights, limit.overlaps, order)
    assert_close(truth.weights, weights)
    assert_close(truth.correlations, correlations)
    assert_close(truth.alignments, limit.alignments)
    if rank == 2:
        first = spiked.rank_two_solutions(limit.weights, limit.overlaps, order)[0]
        assert_close(first.weights, weights)


def test_true_weights_are_first_rank_two_solution_not_last():
    limit = spiked.predict([5, 3], 0.7, 4)
    first, *_, last = spiked.rank_two_solutions(limit.weights, limit.overlaps, 4)
    np.testing.assert_allclose(first.weights, [5, 3], atol=1e-5)
    np.testing.assert_allclose(np.sort(np.abs(last.weights)), [6.4, 16.6], atol=0.05)


@pytest.mark.integration
def test_asymptotic_equations_are_biased_only_for_correlated_spikes():
    limit = spiked.predict([4, 2], 0.7, 3)
    published = spiked.correct(limit.weights, limit.overlaps, 3, method="asymptotic")
    np.testing.assert_allclose(published.weights, [3.906, 2.067], atol=1e-3)
    assert_close(spiked.predict([3, 2], 0, 3, method="asymptotic").weights, CASES["C"].weights)


def test_uninformative_fit_has_no_correction():
    assert spiked.correct([1.634], 0, 3).exists
    assert not spiked.correct([1.632], 0, 3).exists
    assert np.isnan(spiked.correct([5, 1.5], 0.2, 3).weights).all()
    assert spiked.rank_two_solutions([5, 1.5], 0.2, 3) == []


@pytest.mark.integration
@pytest.mark.parametrize(
    "method", ["calibrated", pytest.param("asymptotic", marks=pytest.mark.extended)]
)
def test_density_agrees_with_its_moment_edge_and_transform(method):
    parameters, grid = ([1, -0.6], 0.8, 3), np.linspace(-1.3, 1.3, 1301)
    density = np.asarray(spiked.limit_density(grid, *parameters, method=method))
    np.testing.assert_allclose(np.trapezoid(density, grid), 1, atol=1e-3)
    moment = spiked.second_moment(*parameters, method=method)
    np.testing.assert_allclose(np.trapezoid(density * grid**2, grid), moment, atol=1e-3)
    np.testing.assert_allclose(
        grid[density > 1e-6][-1], spiked.edge(*parameters, method=method), atol=2e-3
    )
    for z in 0.3 + 0.5j, 0.3 - 0.5j, -2.0:
        expected = np.trapezoid(density / (grid - z), grid)
        np.testing.assert_allclose(
            spiked.stieltjes(z, *parameters, method=method), expected, atol=1e-3
        )


def test_asymptotic_density_is_a_mixture_of_semicircles():
    mixing = np.linalg.inv([[1, 0.25], [0.25, 1]]) * [0.4, 1]
    radii, grid = np.abs(np.linalg.eigvals(2 * mixing / np.sqrt(6))), np.linspace(-1, 1, 41)
    semicircles = [2 / (np.pi * r**2) * np.sqrt(np.maximum(r**2 - grid**2, 0)) for r in radii]
    density = spiked.limit_density(grid, [1, 0.4], 0.5, 3, method="asymptotic")
    assert_close(density, np.mean(semicircles, axis=0))


@pytest.mark.integration
def test_simulated_spectra_match_calibrated_not_asymptotic_density():
    design = [{"size": 300, "order": 3, "ratio": ratio, "overlap": 0.7} for ratio in (1.0, -1.0)]
    result = jt.simulate(spiked_spectrum.replicate, design, n_replicates=8, seed=0)
    for index, condition in enumerate(design):
        for name in "second_moment", "edge":
            limit = functools.partial(getattr(spiked, name), [1, condition["ratio"]], 0.7, 3)
            measured = result[name][index].mean()
            # Finite N shifts both by about 1%.
            assert (
                abs(measured / limit() - 1) < 0.025 < abs(measured / limit(method="asymptotic") - 1)
            )


@pytest.mark.parametrize(
    ("size", "order"), [(20, 3), pytest.param(10, 4, marks=pytest.mark.extended)]
)
def test_flat_matches_its_definition(size, order, float64):
    tensor = reference.spiked(size, [9, -6, 5], 0.4, order)[0]
    fit = jt.symmetric_cp(tensor, 3)
    weights, vectors = np.asarray(fit.model.weights), np.asarray(fit.model.factors[0])
    for count in 3, 2:
        expected = reference.flat(tensor, weights[:count], vectors[:, :count])
        np.testing.assert_allclose(spiked.flat(tensor, fit, count), expected, atol=1e-11)
        eigenvalues = np.sort(np.linalg.eigvals(expected).real)
        np.testing.assert_allclose(
            spiked.flat_spectrum(tensor, fit, count), eigenvalues, atol=1e-10
        )
    stacked = (vectors * weights).T.ravel()
    np.testing.assert_allclose(spiked.flat(tensor, fit) @ stacked, weights[-1] * stacked, atol=1e-7)


@pytest.mark.integration
def test_outliers_identify_signal_at_any_scale():
    tensor = 1000 * reference.spiked(60, [5, 4])[0]
    fit = jt.symmetric_cp(tensor, 2)
    result = spiked.outliers(tensor, fit)
    np.testing.assert_allclose(result.edge, 1000 * np.sqrt(2 / 3), rtol=0.02)
    np.testing.assert_allclose(
        result.eigenvalues[result.is_outlier], [fit.model.weights[1]] * 2, 0.05
    )
    assert not spiked.outliers(
        1000 * reference.spiked(60, [0], seed=1)[0], fit, sigma=1000 / 60**0.5
    ).is_outlier.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spiked.predict([3, 0], 0, 3), "non-zero"),
        (lambda: spiked.predict([3, 2], 1.0, 3), "positive definite"),
        (lambda: spiked.predict([3, 2, 1], -0.6, 3), "positive definite"),
        (lambda: spiked.predict([3, 2], np.eye(3), 3), r"one number or \(2, 2\)"),
        (lambda: spiked.predict([3, 2], 0, 2), "order must be an integer of at least 3"),
        (lambda: spiked.predict([3, 2], 0, 3, rank=3), "exceeds the number of true spikes"),
        (lambda: spiked.predict([[3, 2]], 0, 3), "one weight per component"),
        (lambda: spiked.edge([3, 2], 0, 3, method="paper"), "method must"),
        (lambda: spiked.one_signal_branches([3], 0, 3), "two weights"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
