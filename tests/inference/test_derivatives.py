"""Derivatives of standard errors, radii and corrected estimates, against finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtensor as jt
from jaxtensor.core.regression_fit import RegressionFit
from jaxtensor.core.status import Info
from jaxtensor.inference.tucker import whitening
from tests.support import reference
from tests.support.derivative_cases import (
    SHAPE,
    TIGHT_TOLERANCE,
    reduce_to_scalar,
    sample_general,
    sample_regression,
    sample_symmetric,
)
from tests.support.slice_cases import sample_slices

extended = pytest.mark.extended
UNITS, STEP = jt.IndependentSlices(1), 1e-4
FACTORS = reference.random_factors(np.random.default_rng(0), SHAPE, (2, 2, 2))
CONVERGED = Info(np.int32(0), np.int32(1), np.float32(0))


def get_tucker_errors(inference):
    return inference.sigma, inference.subspace(0).radius(), inference.loadings(0).standard_error


def get_cp_errors(inference):
    return inference.sigma, inference.vector(0, 1).radius(), inference.weights.standard_error


def get_regression_errors(inference):
    return inference.sigma, inference.subspace(0).radius(), inference.entries().standard_error


def get_spike_estimates(inference):
    estimates = inference.weights, inference.correlations
    return inference.sigma, inference.alignments, *jax.tree.leaves(estimates)


def compute_tucker_errors(tensor, rank=2, noise="iid"):
    return get_tucker_errors(
        jt.infer_tucker(jt.hooi(tensor, rank, **TIGHT_TOLERANCE), tensor, noise=noise)
    )


def compute_cp_errors(tensor, noise="iid"):
    return get_cp_errors(
        jt.infer_cp(jt.orthogonal_cp(tensor, 2, **TIGHT_TOLERANCE), tensor, noise=noise)
    )


def compute_regression_errors(X, y, noise="iid"):
    fit = jt.tucker_regression(X, y, 2, **TIGHT_TOLERANCE)
    return get_regression_errors(jt.infer_regression(fit, X, y, noise=noise))


def compute_spike_estimates(tensor, method="calibrated"):
    fit = jt.symmetric_cp(tensor, 2, **TIGHT_TOLERANCE)
    return get_spike_estimates(jt.infer_spikes(fit, tensor, method=method))


def add_direction(tensor):
    return (tensor,), (np.random.default_rng(1).normal(size=tensor.shape),)


def build_jacobian(function):
    """Return a function that gives the gradients and values of one scalar per output."""
    return jax.jit(
        jax.jacrev(
            lambda data: (jnp.stack(list(map(reduce_to_scalar, function(*data)))),) * 2,
            has_aux=True,
        )
    )


def compute_finite_difference(function):
    """Return the derivative at 0, to fourth order in the step."""
    near, far = ((function(step) - function(-step)) / (2 * step) for step in (STEP, 2 * STEP))
    return (4 * near - far) / 3


def assert_matches_differences(function, data, direction):
    def evaluate_at(step):
        return function(tuple(x + step * d for x, d in zip(data, direction, strict=True)))

    gradients, values = evaluate_at(0)
    assert np.isfinite(values).all()
    derivatives = sum(
        np.tensordot(g, d, np.ndim(d)) for g, d in zip(gradients, direction, strict=True)
    )
    np.testing.assert_allclose(
        derivatives, compute_finite_difference(lambda step: evaluate_at(step)[1]), rtol=1e-6
    )


def infer_tucker_from_fit(weights, residual_norm):
    fit = jt.Fit(jt.Tucker(jnp.diag(weights), FACTORS[:2]), residual_norm, CONVERGED)
    return get_tucker_errors(jt.infer_tucker(fit, noise="iid", check_residual=False))


def infer_cp_from_fit(weights, residual_norm):
    fit = jt.Fit(jt.CP(weights, FACTORS), residual_norm, CONVERGED)
    return get_cp_errors(jt.infer_cp(fit, noise="iid", check_residual=False))


def infer_regression_from_fit(weights, residual_norm):
    known = {"intercept": 0.0, "has_intercept": False, "n_samples": 99, "standard_gaussian": True}
    model = jt.Tucker(jnp.diag(weights), FACTORS[:2])
    fit = RegressionFit(model, residual_norm, CONVERGED, **known)
    return get_regression_errors(jt.infer_regression(fit, noise="iid", check_residual=False))


def infer_spike_from_fit(weights, residual_norm):
    model = jt.CP(weights[:1], [FACTORS[0][:, :1]] * 3)
    return get_spike_estimates(
        jt.infer_spikes(jt.Fit(model, residual_norm, CONVERGED), check_residual=False)
    )[:4]


@pytest.mark.integration
@pytest.mark.parametrize(
    "function",
    [
        infer_tucker_from_fit,
        infer_cp_from_fit,
        infer_spike_from_fit,
        pytest.param(infer_regression_from_fit, marks=extended),
    ],
)
def test_gradients_with_respect_to_fit_match_finite_differences(function, float64):
    """Gradients with respect to the data compile slowly and are tested separately."""
    parts, direction = (np.array([60.0, 35.0]), 3.0), (np.array([1.0, -2.0]), 1.0)
    gradients = build_jacobian(function)
    assert_matches_differences(gradients, parts, direction)
    assert np.isfinite(gradients((np.array([60.0, 60.0]), 3.0))[0][0]).all()


@extended
@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (compute_tucker_errors, sample_general([60, 35], 1)),
        (
            functools.partial(compute_tucker_errors, rank=(4, 2, 2)),
            add_direction(reference.sample_tucker((9, 8, 7), (4, 2, 2), 60)[0]),
        ),
        (
            functools.partial(compute_tucker_errors, noise="heteroskedastic"),
            add_direction(reference.sample_orthogonal_cp((9, 8, 7), [90, 60], 1)[0]),
        ),
        (functools.partial(compute_tucker_errors, noise=UNITS), add_direction(sample_slices(0))),
        (compute_cp_errors, sample_general([60, 35], 1)),
        (functools.partial(compute_cp_errors, noise=UNITS), add_direction(sample_slices(0))),
        (compute_regression_errors, sample_regression([60, 35], 1)),
        (
            functools.partial(compute_regression_errors, noise="heteroskedastic"),
            sample_regression([60, 35], 1),
        ),
        (compute_spike_estimates, sample_symmetric([20, 12], 1)),
        (
            functools.partial(compute_spike_estimates, method="asymptotic"),
            sample_symmetric([20, 12], 1),
        ),
    ],
)
def test_gradients_with_respect_to_data_match_finite_differences(
    function, problem, float64, monkeypatch
):
    # Finite differences amplify the truncation error of a fit, also of one inside the inference.
    monkeypatch.setattr(whitening, "_TOLERANCE", TIGHT_TOLERANCE["tol"])
    assert_matches_differences(build_jacobian(function), *problem)


@extended
def test_spike_inference_supports_jvp_and_batched_vjp_in_float32():
    (tensor,), (direction,) = sample_symmetric([20, 12], 1)

    def compute_outputs(tensor):
        fit = jt.symmetric_cp(tensor, 2, **TIGHT_TOLERANCE if tensor.dtype == np.float64 else {})
        return jnp.stack(
            list(map(reduce_to_scalar, get_spike_estimates(jt.infer_spikes(fit, tensor))))
        )

    with jax.enable_x64(True):
        expected = compute_finite_difference(
            lambda step: compute_outputs(tensor + step * direction)
        )
    tensor, direction = tensor.astype(np.float32), direction.astype(np.float32)
    forward = jax.jit(lambda tensor: jax.jvp(compute_outputs, (tensor,), (direction,))[1])
    np.testing.assert_allclose(forward(tensor), expected, rtol=2e-3)
    scales = np.float32([1, 1e-20, 1e20, 0])
    gradients = jax.jit(jax.vmap(jax.jacrev(compute_outputs)))(scales[:, None, None, None] * tensor)
    has_units = np.array([1, 0, 1, 1, 0, 0])
    for gradient, scale in zip(gradients, scales[:3], strict=False):
        derivatives = np.tensordot(gradient, direction, 3) * scale ** (1 - has_units)
        np.testing.assert_allclose(derivatives, expected, rtol=2e-3)


@extended
@pytest.mark.parametrize("solve", [jt.spiked.correct, jt.spiked.predict])
def test_spiked_theory_has_second_derivatives_without_x64(solve):
    def compute_weight(first):
        return solve(jnp.stack([first, 4.0]), 0.5, 3).weights[1]

    with jax.enable_x64(True):
        expected = (compute_weight(6.01) - 2 * compute_weight(6.0) + compute_weight(5.99)) / 0.01**2
    np.testing.assert_allclose(jax.grad(jax.grad(compute_weight))(6.0), expected, rtol=1e-4)
