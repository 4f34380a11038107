"""Derivatives of fits, against finite differences and closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor.core.linalg.subspace import compute_leading_subspace
from tests.support import reference
from tests.support.derivative_cases import (
    MASK,
    SHAPE,
    SPARSE_MASK,
    STEP,
    TIGHT_TOLERANCE,
    reduce_to_scalar,
    sample_general,
    sample_regression,
    sample_symmetric,
)

CASES = {
    "hosvd": (jt.hosvd, sample_general),
    "hooi": (functools.partial(jt.hooi, **TIGHT_TOLERANCE), sample_general),
    "hooi-masked": (functools.partial(jt.hooi, mask=MASK, **TIGHT_TOLERANCE), sample_general),
    "power_iteration": (jt.power_iteration, sample_general),
    "orthogonal_cp": (functools.partial(jt.orthogonal_cp, **TIGHT_TOLERANCE), sample_general),
    "orthogonal_cp-two-sweeps": (
        functools.partial(jt.orthogonal_cp, n_iter_max=2, tol=0),
        sample_general,
    ),
    "symmetric_cp": (functools.partial(jt.symmetric_cp, **TIGHT_TOLERANCE), sample_symmetric),
    "tucker_regression": (
        functools.partial(jt.tucker_regression, **TIGHT_TOLERANCE),
        sample_regression,
    ),
}


@functools.cache
def build_value_and_grad(estimator):
    """Differentiate a loss of all fit outputs. With `distinct=0` it omits single columns."""

    def compute_loss(data, distinct):
        fit = estimator(*data, 2)
        parts = sum(map(reduce_to_scalar, jax.tree.leaves(fit.model)))
        return (
            reduce_to_scalar(fit.model.to_tensor())
            + fit.rss
            + getattr(fit, "intercept", 0)
            + distinct * parts
        )

    return jax.jit(jax.value_and_grad(compute_loss))


def assert_matches_differences(function, data, direction, *rest):
    def evaluate_at(step):
        return function(tuple(x + step * d for x, d in zip(data, direction, strict=True)), *rest)

    derivative = sum(map(np.vdot, evaluate_at(0)[1], direction))
    np.testing.assert_allclose(
        derivative, (evaluate_at(STEP)[0] - evaluate_at(-STEP)[0]) / (2 * STEP), rtol=1e-6
    )


@pytest.mark.integration
@pytest.mark.parametrize(
    ("weights", "sigma"),
    [([20, 12], 1), ([20, 12], 0), ([15, 15], 0)],
    ids=["noisy", "exact", "tied"],
)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.extended] * n.endswith("sweeps")) for n in CASES]
)
def test_gradients_match_finite_differences(name, weights, sigma, float64):
    estimator, sample_data = CASES[name]
    distinct = float(weights[0] != weights[1])
    assert_matches_differences(
        build_value_and_grad(estimator), *sample_data(weights, sigma), distinct
    )


@pytest.mark.integration
@pytest.mark.parametrize("estimator", [jt.hooi, jt.orthogonal_cp])
def test_regularized_gradients_match_finite_differences(estimator, float64):
    estimator = functools.partial(estimator, mask=SPARSE_MASK, n_iter_max=2000, **TIGHT_TOLERANCE)
    data, direction = sample_general([20, 12], 1)
    assert estimator(*data, 2).regularized
    assert_matches_differences(build_value_and_grad(estimator), data, direction, 1.0)


@given(seed=st.integers(0, 10**6), ratio=st.floats(1, 100))
def test_hooi_gradients_match_on_random_problems(seed, ratio):
    rng = np.random.default_rng(seed)
    tensor = reference.sample_orthogonal_cp(SHAPE, [15 * ratio, 15], 1, seed)[0]
    with jax.enable_x64(True):
        function = build_value_and_grad(CASES["hooi"][0])
        assert_matches_differences(function, (tensor,), (rng.normal(size=SHAPE),), 0.0)


@pytest.mark.parametrize("weights", [[20, 0], [0, 0]], ids=["rank too high", "zeros"])
@pytest.mark.parametrize("name", ["hosvd", "hooi"])
@pytest.mark.integration
def test_gradients_stay_finite_above_the_true_rank(name, weights, float64):
    assert np.isfinite(
        build_value_and_grad(CASES[name][0])(sample_general(weights, 0)[0], 1.0)[1]
    ).all()


@pytest.mark.integration
def test_symmetric_tensor_has_a_symmetric_gradient(float64):
    (gradient,) = build_value_and_grad(CASES["symmetric_cp"][0])(
        sample_symmetric([20, 12], 1)[0], 1.0
    )[1]
    np.testing.assert_allclose(gradient, reference.symmetrize(gradient), atol=1e-12)


@pytest.mark.integration
def test_fixed_sweep_count_uses_unrolled_derivative(float64):
    (tensor,), (direction,) = sample_general([8, 6], 1)
    start = reference.random_factors(np.random.default_rng(2), SHAPE, (2, 2, 2))

    def compute_projector(tensor):
        factor = jt.hooi(tensor, 2, init=start, n_iter_max=2, tol=0).model.factors[0]
        return factor @ factor.T

    def compute_expected(step):
        factor = reference.run_hooi_sweeps(tensor + step * direction, start, 2, True)[0]
        return factor @ factor.T

    change = jax.jvp(compute_projector, (tensor,), (direction,))[1]
    np.testing.assert_allclose(
        change, (compute_expected(STEP) - compute_expected(-STEP)) / (2 * STEP), atol=1e-8
    )


@pytest.mark.integration
def test_batched_float32_gradients_handle_extreme_scales_and_non_convergence():
    (tensor,), _ = sample_general([20, 12], 0.3)
    target = np.random.default_rng(5).normal(size=(6, 6))

    def compute_loss(tensor):
        fit = jt.hooi(tensor, 2, n_iter_max=4)
        factor = fit.model.factors[0]
        return jnp.sum(factor @ factor.T * target), fit.info.converged

    batch = np.stack([tensor, tensor * 1e-20, tensor * 1e20, sample_general([0, 0], 1)[0][0]])
    gradients, converged = jax.jit(jax.vmap(jax.grad(compute_loss, has_aux=True)))(
        batch.astype("f4")
    )
    assert converged.tolist() == [True, True, True, False]
    assert np.isfinite(gradients[3]).all() and gradients[3].any()

    def compute_reference_loss(tensor):
        factor = reference.run_hooi_sweeps(
            tensor, reference.fit_hosvd(tensor, (2, 2, 2)), 50, True
        )[0]
        return np.sum(factor @ factor.T * target)

    expected = (
        compute_reference_loss(tensor + STEP * MASK) - compute_reference_loss(tensor - STEP * MASK)
    ) / (2 * STEP)
    for gradient, scale in zip(gradients, [1, 1e-20, 1e20], strict=False):
        np.testing.assert_allclose(np.sum(gradient * MASK) * scale, expected, rtol=2e-3)


@pytest.mark.integration
def test_second_derivatives_match_differences_of_gradients(float64):
    matrix, direction = np.random.default_rng(3).normal(size=(2, 6, 5))
    gradient = jax.grad(
        lambda matrix: reduce_to_scalar(jt.hooi(matrix, 2, **TIGHT_TOLERANCE).model.factors[0])
    )
    compute_jvp = jax.jit(lambda matrix: jax.jvp(gradient, (matrix,), (direction,)))
    expected = (
        compute_jvp(matrix + STEP * direction)[0] - compute_jvp(matrix - STEP * direction)[0]
    ) / (2 * STEP)
    np.testing.assert_allclose(compute_jvp(matrix)[1], expected, atol=1e-6)


def test_subspace_gradient_matches_closed_form_with_tied_discarded_values(float64):
    """This size selects the matrix products with fused gradients."""
    rng = np.random.default_rng(4)
    left, right = reference.random_factors(rng, (20, 30_000), (20, 20))
    matrix, target = left * np.r_[3, 3, np.ones(18)] @ right.T, rng.normal(size=(20, 20))

    def compute_loss(matrix):
        basis = compute_leading_subspace(matrix, 2, exact=True)
        return jnp.sum(basis @ basis.T * target)

    kept = left[:, :2] @ left[:, :2].T
    cross = kept @ (target + target.T) @ (np.eye(20) - kept) / (3**2 - 1)
    expected = (cross + cross.T) @ matrix
    np.testing.assert_allclose(jax.jit(jax.grad(compute_loss))(matrix), expected, atol=1e-10)


def test_vjp_residual_size_is_independent_of_sweep_count():
    def count_residual_entries(n_iter_max):
        def build_vjp(tensor):
            return jax.vjp(lambda t: jt.hooi(t, 2, n_iter_max=n_iter_max).model, tensor)[1]

        leaves = jax.tree.leaves(jax.eval_shape(build_vjp, jnp.ones(SHAPE)))
        return sum(leaf.size for leaf in leaves)

    assert count_residual_entries(10_000) == count_residual_entries(4)


@pytest.mark.integration
def test_optax_learns_a_calibration_through_hooi():
    """Unknown gains distort the slices; the loss is the distance to the true subspace."""
    tensor, factors = reference.sample_orthogonal_cp(SHAPE, [20, 12], 0.1)
    distorted = jnp.asarray(tensor * np.linspace(0.5, 2, SHAPE[0])[:, None, None])

    def compute_loss(log_gains):
        fit = jt.hooi(distorted * jnp.exp(log_gains)[:, None, None], 2)
        return jt.subspace_distance(fit.model.factors[0], factors[0])

    optimizer, parameters = optax.adam(0.05), jnp.zeros(SHAPE[0])
    state, step, losses = optimizer.init(parameters), jax.jit(jax.value_and_grad(compute_loss)), []
    for _ in range(60):
        value, gradient = step(parameters)
        updates, state = optimizer.update(gradient, state)
        parameters = optax.apply_updates(parameters, updates)
        losses.append(value)
    assert losses[-1] < losses[0] / 50


def test_differentiating_lazy_fit_raises():
    truth = jt.random.tucker(jax.random.key(0), (30, 30, 30), 2, 50.0)

    def compute_rss(sigma):
        estimator = functools.partial(jt.hooi, rank=2, init=truth, n_iter_max=2, tol=0)
        return jt.random.lazy_fit(jax.random.key(1), truth, estimator, sigma=sigma).rss

    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.eval_shape(jax.grad(compute_rss), 1.0)
