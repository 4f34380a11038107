"""Bias correction and detection for the symmetric spiked model."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxtensor as jt
from jaxtensor.studies import spiked_weights
from jaxtensor.studies.sampling import draw_spikes
from tests.support import reference

TENSOR = 40 * reference.spiked(30, [10, 6], 0.5)[0].astype(np.float32)


@pytest.mark.integration
def test_corrected_weights_are_unbiased_with_nominal_coverage():
    setting = {"size": 100, "weights": (6, 3), "correlation": 0.7}
    result = jt.simulate(spiked_weights.replicate, setting, n_replicates=2000, seed=0)
    claim = result["claim"]
    assert claim.mean() > 0.95
    assert (np.abs(result["error"][claim].mean(axis=0)[:2]) < 0.06).all()
    assert (result["raw_error"][claim].mean(axis=0)[:2] > 0.06).all()
    for name in "weight_covers", "correlation_covers":
        assert (np.abs(result[name][claim].mean(axis=0) - 0.945) <= 0.025).all()


def test_estimates_match_theory_rescaled_to_data():
    fit = jt.symmetric_cp(TENSOR, 2)
    sigma = np.sqrt(fit.rss / (32 * 31 * 30 / 6 - 60))
    unit, vectors = sigma * np.sqrt(30), fit.model.factors[0]
    expected = jt.spiked.correct(fit.model.weights / unit, vectors.T @ vectors, 3)
    errors = np.sqrt(np.diag(expected.covariance) / 30)
    rescaled = jt.CP(fit.model.weights / 8, [2 * vectors] * 3)
    for arguments in (fit,), (fit, TENSOR), (rescaled, TENSOR):
        inference = jt.infer_spikes(*arguments, check_residual=len(arguments) > 1)
        np.testing.assert_allclose(inference.sigma, sigma, rtol=1e-5)
        np.testing.assert_allclose(
            jax.tree.leaves(inference.weights),
            unit * np.array([expected.weights, errors[:2]]),
            1e-5,
        )
        np.testing.assert_allclose(inference.correlations.standard_error[0], [0, errors[2]], 1e-5)
        np.testing.assert_allclose(inference.alignments, expected.alignments, rtol=1e-5)
    np.testing.assert_allclose(
        inference.rank_two_solutions()[0].weights, inference.weights.value, 1e-5
    )
    row = inference.summary(0.9).to_frame().set_index("parameter").loc["correlation[0, 1]"]
    interval = stats.norm.interval(0.9, expected.correlations[0, 1], errors[2])
    np.testing.assert_allclose([row["low"], row["high"]], interval, rtol=1e-5)


def test_unconverged_fit_fails_checks():
    other = TENSOR + 40 * reference.spiked(30, [0], seed=1)[0]
    for arguments in (
        (jt.symmetric_cp(TENSOR, 2, n_iter_max=1),),
        (jt.symmetric_cp(TENSOR, 2), other),
    ):
        inference = jt.infer_spikes(*arguments)
        assert "has not converged" in inference.checks.reasons()[-1]
        assert np.isinf(inference.weights.standard_error).all()


@pytest.mark.extended
def test_pure_noise_fails_checks_even_when_equations_are_solvable():
    def replicate(key):
        checks = jt.infer_spikes(
            jt.symmetric_cp(draw_spikes(key, 30, [0], 0)[1], 1), check_residual=False
        ).checks
        return {"claim": checks.passed, "solvable": checks.solvable}

    result = jt.simulate(replicate, n_replicates=1000, seed=0)
    assert not result["claim"].any()
    assert result["solvable"].mean() > 0.03


@pytest.mark.integration
@pytest.mark.parametrize(
    ("size", "order"), [(20, 3), pytest.param(8, 4, marks=pytest.mark.extended)]
)
def test_detection_has_nominal_size_and_high_power(size, order):
    count = 2000
    null = jt.spike_null(jax.random.key(1), size, order, n_simulations=count - 1)

    def replicate(key, weight):
        tensor = 7 * draw_spikes(key, size, [weight], 0, order)[1].to_tensor()
        return {"pvalue": jt.detect_spikes(tensor, null=null).pvalue}

    noise, signal = jt.simulate(
        replicate, [{"weight": 0.0}, {"weight": 4.0}], n_replicates=count, seed=0
    )["pvalue"]
    for level in 0.01, 0.05, 0.2:
        assert abs(np.mean(noise <= level) - level) < 4 * np.sqrt(2 * level * (1 - level) / count)
    assert np.mean(signal <= 0.05) > 0.98


@pytest.mark.integration
def test_detection_simulates_null_distribution_from_key():
    key = jax.random.key(0)
    np.testing.assert_allclose(jt.detect_spikes(TENSOR, key=key).pvalue, 1 / 200)
    assert jt.detect_spikes(0 * TENSOR, key=key).pvalue == 1
    with pytest.raises(ValueError, match="either key="):
        jt.detect_spikes(TENSOR)
    with pytest.raises(ValueError, match="simulated for shape"):
        jt.detect_spikes(TENSOR[:9, :9, :9], null=jt.spike_null(key, 30))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda fit: jt.infer_spikes(fit.model), TypeError, "needs its data"),
        (lambda fit: jt.infer_spikes(jt.hooi(TENSOR, 2)), TypeError, "symmetric fit or CP"),
        (lambda fit: jt.infer_tucker(fit, noise="iid"), TypeError, "Tucker model"),
        (lambda fit: jt.infer_spikes(fit, TENSOR[:9, :9, :9]), ValueError, "the model has"),
        (lambda fit: jt.infer_spikes(fit).weights.confidence_interval(95), ValueError, "0.95"),
        (
            lambda fit: jt.random.observe(jax.random.key(0), fit, packed=True),
            ValueError,
            "needs symm",
        ),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(jt.symmetric_cp(TENSOR, 2))
