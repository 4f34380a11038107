"""The checks fail under misspecification and pass for correctly specified models."""

import jax
import numpy as np
import pytest

import jaxtensor as jt
from benchmarks import misspecification
from tests.support import reference, regression_reference

pytestmark = pytest.mark.usefixtures("strict_rank_promotion")

SHAPE = (20, 15, 12)
SPIKE_SIZE = 20


def run_inference(tensor, model, **options):
    if model == "cp":
        return jt.infer_cp(jt.orthogonal_cp(tensor, 2), tensor, noise="iid", **options)
    return jt.infer_tucker(jt.hooi(tensor, 2), tensor, noise="iid", **options)


def sample_tensor(weights=(150, 100), sigma=1.0, seed=0, **options):
    truth = jt.random.orthogonal_cp(jax.random.key(0), SHAPE, np.array(weights, float))
    return np.asarray(jt.random.observe(jax.random.key(seed + 1), truth, sigma, **options))


def infer_spikes(weights, rank, seed, scales=None):
    truth_key, noise_key = jax.random.split(jax.random.key(seed))
    truth = jt.random.spikes(truth_key, SPIKE_SIZE, weights, 0.5, 3)
    tensor = jt.random.observe(noise_key, truth, SPIKE_SIZE**-0.5, symmetric=True)
    tensor = tensor if scales is None else tensor * np.einsum("i,j,k", scales, scales, scales)
    return jt.infer_spikes(jt.symmetric_cp(tensor, rank), tensor)


def infer_regression(X, y, rank=1, **options):
    return jt.infer_regression(jt.tucker_regression(X, y, rank, **options), X, y, noise="iid")


def sample_regression(values, seed):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(size, len(values))))[0] for size in (5, 4))
    X, truth = rng.normal(size=(300, 5, 4)), left * values @ right.T
    return X, regression_reference.compute_inner_products(X, truth), rng.normal(size=300), truth


@pytest.mark.parametrize("model", ["tucker", "cp"])
def test_non_iid_noise_fails_checks_with_advice(model):
    slice_offsets = 0.2 * (-1) ** np.arange(SHAPE[1])[:, None]
    for tensor, test, remedy in [
        (sample_tensor() + 0.2, "mean", "Centre the tensor"),
        (sample_tensor() + 1.0, "mean", "Centre the tensor"),
        (sample_tensor() + slice_offsets, "slice_means", "slices in that mode"),
        (sample_tensor([150, 100, 50]), "omitted_component", "Raise the rank"),
        (sample_tensor([150, 100, 18]), "omitted_component", "Raise the rank"),
        (sample_tensor(autocorrelation=[0, 0.3, 0]), "correlation", "IndependentSlices"),
        (sample_tensor(sigma=np.linspace(1, 3, 12)[None, None]), "slice_variances", "heterosk"),
    ]:
        inference = run_inference(tensor, model)
        assert inference.checks.tests[test].rejected and not inference.checks.passed
        assert np.isinf(inference.loadings(0).standard_error).all()
        assert any(remedy in text and "limit" in text for text in inference.checks.reasons())


@pytest.mark.parametrize("model", ["tucker", "cp"])
@pytest.mark.integration
def test_correctly_specified_models_pass_checks(model):
    claims = [run_inference(sample_tensor(seed=seed), model).checks.passed for seed in range(300)]
    assert np.mean(claims) >= 0.98


def test_underestimated_sigma_fails_checks_but_asymptotic_radius_is_finite():
    fit = jt.hooi(sample_tensor(), 2)
    checks = [jt.infer_tucker(fit, noise="iid", sigma=sigma).checks for sigma in (1.0, 0.8)]
    assert checks[0].passed and "given sigma" in checks[1].reasons()[0]
    published = jt.infer_tucker(fit, noise="iid", sigma=0.8, method="asymptotic")
    assert np.isfinite(published.subspace(0).radius())


@pytest.mark.integration
def test_omitted_spike_and_unequal_variances_fail_checks():
    scales = np.where(np.arange(SPIKE_SIZE) < 3, 2.0, 1.0)
    for seed in range(10):
        assert "Raise the rank" in " ".join(infer_spikes([8, 8], 1, seed).checks.reasons())
        assert not infer_spikes([1e-3, 1e-3], 1, seed, scales).checks.passed
        assert infer_spikes([8], 1, seed).checks.passed


@pytest.mark.integration
def test_misspecified_regression_fails_checks():
    for seed in range(10):
        for values in [5, 1], [5, 3]:
            X, signal, noise, _ = sample_regression(values, seed)
            assert infer_regression(X, signal + noise).checks.tests["omitted_component"].rejected
        X, signal, noise, _ = sample_regression([5], seed)
        assert not infer_regression(X, signal + noise * np.abs(signal)).checks.passed
        assert not infer_regression(X, signal + np.repeat(noise[:100], 3)).checks.passed
        assert infer_regression(X, signal + noise).checks.passed
        order = np.argsort(signal + 5 * noise)
        assert infer_regression(X[order], (signal + 5 * noise)[order]).checks.passed


def test_float64_regression_data_is_centred_before_the_cast():
    X, signal, noise, truth = sample_regression([5], 0)
    expected = infer_regression(X, signal + noise)
    for x_offset, y_offset in (0, 1e7), (1e7, 0), (0, 1e12):
        shifted_X, y = X + x_offset, signal + noise + y_offset
        inference = infer_regression(shifted_X, y)
        assert inference.checks.passed
        np.testing.assert_allclose(inference.entries().value, expected.entries().value, atol=1e-4)
        predictions = inference.predict(shifted_X[:5])
        if y_offset:
            assert np.isinf(predictions.standard_error).all()
            assert np.isinf(inference.intercept.standard_error)
            assert "jax_enable_x64" in str(inference.summary())
        else:
            fitted = jt.tucker_regression(shifted_X, y, 1).predict(shifted_X[:5])
            np.testing.assert_allclose(fitted, expected.predict(X[:5]).value, atol=1e-3)
            np.testing.assert_allclose(predictions.value, fitted, atol=1e-3)
            assert inference.intercept.contains(-x_offset * truth.sum())


@pytest.mark.integration
def test_noise_in_residual_rarely_withholds_claims_on_weak_signal():
    def replicate(key):
        truth_key, noise_key = jax.random.split(key)
        truth = jt.random.tucker(truth_key, (30, 15, 9), (2, 3, 5), 12.35)
        tensor = jt.random.observe(noise_key, truth)
        inference = jt.infer_tucker(jt.hooi(tensor, truth.rank), tensor, noise="iid")
        return {"claim": inference.checks.passed}

    assert jt.simulate(replicate, n_replicates=500, seed=0)["claim"].mean() > 0.97


def test_rounding_errors_fail_checks():
    for model, weight in ("cp", 1e6), ("tucker", 1.2e6):
        inference = run_inference(reference.sample_orthogonal_cp(SHAPE, [weight, 100], 1)[0], model)
        assert not inference.checks.passed
        assert "jax_enable_x64" in " ".join(inference.checks.reasons())


@pytest.mark.parametrize("model", ["cp", "tucker"])
def test_residual_of_fifteen_rounding_errors_counts_as_noise_free(model):
    tensor = reference.sample_orthogonal_cp(SHAPE, [200, 100])[0]
    sigma = 15 * np.finfo(np.float32).eps * np.linalg.norm(tensor) / np.sqrt(tensor.size)
    noise = sigma * np.random.default_rng(0).normal(size=SHAPE)
    assert run_inference((tensor + noise).astype(np.float32), model).checks.passed


@pytest.mark.integration
def test_rounding_errors_fail_checks_for_independent_slices():
    rng = np.random.default_rng(0)
    scores = 1e7 + rng.normal(size=50)
    tensor = np.einsum("i,j,k", scores, *np.ones((2, 6)) / 6**0.5) + rng.normal(size=(50, 6, 6))
    checks = jt.infer_tucker(jt.hooi(tensor, 1), tensor, noise=jt.IndependentSlices(0)).checks
    assert not checks.passed and "jax_enable_x64" in " ".join(checks.reasons())


@pytest.mark.integration
def test_high_leverage_slice_fails_checks():
    tensor = reference.sample_orthogonal_cp((50, 6, 6), [100], 1)[0]
    for outlier in 0, 1000:
        tensor[3, 2, 1] += outlier
        checks = jt.infer_tucker(jt.hooi(tensor, 1), tensor, noise=jt.IndependentSlices(0)).checks
        assert checks.passed != checks.tests["unit_leverage"].rejected == bool(outlier)


@pytest.mark.integration
def test_advice_at_rank_one_does_not_lower_the_rank():
    noise = sample_tensor([1e-3, 1e-3])
    for rank in 1, 2:
        (reason, *_) = jt.infer_tucker(jt.hooi(noise, rank), noise="iid").checks.reasons()
        assert "too weak" in reason and ("Lower the rank" in reason) == (rank == 2)


@pytest.mark.integration
@pytest.mark.parametrize("model", ["tucker", "regression", "spikes"])
def test_miss_rate_is_bounded_under_misspecification(model):
    with jax.numpy_rank_promotion("allow"):
        cells = list(misspecification.run_model(model, 60, None))
    detectable = [c for c in cells if c["strength"] not in misspecification.NORMS[1:4]]
    # 10%, plus two standard errors.
    assert max(cell["misses"] for cell in detectable) < 18
    assert np.mean([cell["misses"] for cell in detectable]) < 5
