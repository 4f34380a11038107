"""Approximations that slice inference uses for large tensors, against the exact formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxtensor as jt
from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import release_executables
from jaxtensor.inference.slices import error_model
from jaxtensor.inference.slices.units import Units
from tests.support.model_cases import sample_model_and_data


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model_type", "shape"), [(jt.Tucker, (17, 16, 15, 18)), (jt.CP, (45, 40, 38))]
)
def test_quadratic_approximation_is_exact_only_to_second_order(model_type, shape, float64):
    model, tensor = sample_model_and_data(model_type, shape)
    point, unflatten = ravel_pytree(model)
    direction = np.random.default_rng(1).normal(size=point.shape)

    def compute_derivatives(inner):
        def compute_value_and_grad(flat):
            return jax.value_and_grad(lambda flat: inner(unflatten(flat)))(flat)

        local_derivatives = ravel_pytree(jax.jvp(compute_value_and_grad, (point,), (direction,)))[0]
        return local_derivatives, inner(unflatten(point + direction))

    approximate = jax.jit(
        lambda tensor: compute_derivatives(
            error_model.build_quadratic_approximation(Dense(tensor), model)
        )
    )(tensor)
    exact = jax.jit(lambda tensor: compute_derivatives(Dense(tensor).compute_inner_product))(tensor)
    np.testing.assert_allclose(approximate[0], exact[0], rtol=1e-9, atol=1e-8)
    assert not np.isclose(approximate[1], exact[1], rtol=1e-6)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("estimator", "axis"),
    [(jt.hooi, 2), pytest.param(jt.orthogonal_cp, 0, marks=pytest.mark.extended)],
)
def test_quadratic_approximation_preserves_covariance(estimator, axis, float64, monkeypatch):
    tensor = sample_model_and_data(jt.CP, (45, 40, 38))[1]
    source, fit, _ = error_model.refit_to_convergence(Dense(tensor), estimator(tensor, 2).model)
    units = Units(np.arange(tensor.shape[axis]), axis, tensor.shape[axis])
    approximate = error_model.compute_sandwich(source, fit, units)
    monkeypatch.setattr(error_model, "MIN_QUADRATIC_APPROXIMATION_SIZE", tensor.size + 1)
    release_executables()
    exact = error_model.compute_sandwich(source, fit, units)
    approximate, exact = ravel_pytree(approximate)[0], ravel_pytree(exact)[0]
    assert 0 < jnp.linalg.norm(approximate - exact) < 1e-7 * jnp.linalg.norm(exact)


@pytest.mark.integration
def test_refit_of_many_units_stops_at_rounding_level():
    rng = np.random.default_rng(6)
    factors = [np.linalg.qr(rng.normal(size=(size, 2)))[0] for size in (10, 8)]
    for _ in range(4):
        signal = np.einsum("ir,jr,kr->ijk", rng.normal(size=(30_000, 2)) * [800, 400], *factors)
        tensor = (signal + rng.normal(size=signal.shape)).astype(np.float32)
        info = error_model.refit_to_convergence(Dense(tensor), jt.hooi(tensor, 2).model)[1].info
        assert info.converged and info.n_iter < 10
