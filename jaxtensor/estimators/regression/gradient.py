"""Tucker regression by gradient descent: Algorithm 6 of Xia, Zhang and Zhou."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor.core.formats import Tucker, compute_core_singular_values, orthonormalize_factors
from jaxtensor.core.iterate import iterate
from jaxtensor.core.kernels import compute_gram, matmul, mode_product
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.status import Info
from jaxtensor.estimators.regression.solvers import (
    CoreFit,
    Problem,
    build_core_regressors,
    build_factor_regressors,
    fit_core,
    fit_factor,
)

_LEARNING_RATE = 0.1
# Small steps are lost in rounding once the fit is within about this many epsilons of the optimum.
_STALL_EPSILONS = 100


def as_optimizer(optimizer: Any) -> Any:
    """Return an optax optimiser: by default, plain gradient descent."""
    if optimizer is None:
        return _get_default_optimizer()
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax optimiser, such as optax.adam(0.01), not {optimizer!r}."
        )
    return optimizer


@functools.cache
def _get_default_optimizer() -> Any:
    # One object for all calls, since it is part of the key of the compiled function.
    import optax

    return optax.sgd(_LEARNING_RATE)


def compute_loss(problem: Problem, model: Tucker, projected: Array, mode: int) -> Array:
    """Return the mean squared residual plus the penalty that keeps factors near orthonormal.

    `projected` holds the samples contracted with the model's factors on all modes but `mode`.
    """
    residuals = _compute_residuals(problem, model, projected, mode)[0]
    deviations = [matmul(u.T, u) - jnp.eye(u.shape[1], dtype=u.dtype) for u in model.factors]
    return jnp.mean(residuals**2) + sum(jnp.sum(deviation**2) for deviation in deviations) / 4


def _compute_residuals(
    problem: Problem, model: Tucker, projected: Array, mode: int
) -> tuple[Array, Array]:
    """Return the residuals, and the mean prediction that centring removed."""
    regressors = build_core_regressors(projected, model.factors[mode], mode)
    regressors, mean = problem.center_values(regressors)
    core = model.core.reshape(-1)
    return problem.y - matmul(core, regressors), matmul(core, mean)


def run_gradient_descent(
    problem: Problem, factors: list[Array], optimizer: Any, n_iter_max: int, tol: float | None
) -> tuple[list[Array], CoreFit, Info]:
    """Descend from orthonormal factors and their best core.

    The optimiser sees X and y rescaled so that the largest curvature and singular value are 1.
    """
    import optax

    optimizer, design = optax.with_extra_args_support(optimizer), problem.design

    def project_all_modes(state: Any, factors: list[Array]) -> tuple[list[Array], Any]:
        projections = []
        for mode in range(len(factors)):
            projected, state = design.project(state, factors, mode)
            projections.append(projected)
        return projections, state

    rank = tuple(factor.shape[1] for factor in factors)
    projections, state = project_all_modes(design.create_state(rank, n_iter_max + 2), factors)
    core, x_scale, _, _ = fit_core(problem, projections[0], factors)
    rms = _compute_max_rms(problem, [projected / x_scale for projected in projections], core)
    core, x_scale = core * rms, x_scale * rms
    y_scale = compute_scale(jnp.concatenate(compute_core_singular_values(core)))
    problem = problem._replace(y=problem.y / y_scale)

    def value_fn(model: Tucker) -> Array:
        return compute_loss(problem, model, design.project(state, model.factors, 0)[0] / x_scale, 0)

    # A line search makes an unbounded number of reads, which a stateful design cannot serve.
    line_search = {} if jax.tree.leaves(state) else {"value_fn": value_fn}

    def step(carry: tuple[Tucker, Any, Any]) -> tuple[tuple[Tucker, Any, Any], Array]:
        model, optimizer_state, state = carry
        projections, state = project_all_modes(state, model.factors)
        projections = [projected / x_scale for projected in projections]
        gradients = []
        for mode, projected in enumerate(projections):
            value, partial = jax.value_and_grad(compute_loss, 1)(problem, model, projected, mode)
            gradients.append(partial.factors[mode])
        gradient = Tucker(partial.core, gradients)
        updates, optimizer_state = optimizer.update(
            gradient, optimizer_state, model, value=value, grad=gradient, **line_search
        )
        distance = _measure_distance(problem, model, projections)
        return (optax.apply_updates(model, updates), optimizer_state, state), distance

    model = Tucker(core / y_scale, factors)
    (model, _, state), info = iterate(
        step,
        (model, optimizer.init(model), state),
        n_iter_max=n_iter_max,
        tol=tol,
        dtype=x_scale.dtype,
        may_be_slow=True,
        rounding_epsilons=5 * _STALL_EPSILONS,
    )
    model = orthonormalize_factors(model)
    projected = design.project(state, model.factors, 0)[0] / x_scale
    residuals, offset = _compute_residuals(problem, model, projected, 0)
    core_fit = CoreFit(model.core * y_scale, x_scale, residuals * y_scale, offset * y_scale)
    return model.factors, core_fit, info


def _compute_max_rms(problem: Problem, projections: list[Array], core: Array) -> Array:
    """Return the largest root mean square of the covariates along a unit change of one factor."""
    variances = []
    for mode, projected in enumerate(projections):
        regressors = build_factor_regressors(projected, orthonormalize(unfold(core, mode).T), mode)
        gram = compute_gram(problem.center_values(regressors)[0])
        variances.append(jnp.linalg.eigvalsh(gram)[-1] / len(projected))
    return jnp.sqrt(compute_scale(jnp.stack(variances)))


def _measure_distance(problem: Problem, model: Tucker, projections: list[Array]) -> Array:
    """Return how much least squares would change a subspace, the core or the residual's norm.

    The optimiser's step does not measure convergence: it scales with the learning rate.
    """
    core, x_scale, residuals, _ = fit_core(problem, projections[0], model.factors)
    changes = [jnp.max(jnp.abs(core / x_scale - model.core)) / compute_scale(model.core)]
    best = jnp.linalg.norm(residuals)
    for mode, (projected, factor) in enumerate(zip(projections, model.factors, strict=True)):
        basis = orthonormalize(factor)
        rotated = mode_product(core, matmul(basis.T, factor), mode)
        refit = fit_factor(problem, projected, basis, rotated, x_scale, mode)
        changes.append(refit.change)
        best = jnp.minimum(best, refit.root_loss)
    residual_norm = jnp.linalg.norm(_compute_residuals(problem, model, projections[0], 0)[0])
    rounding = _STALL_EPSILONS * jnp.finfo(core.dtype).eps * jnp.linalg.norm(problem.y)
    decrease = (residual_norm - best - rounding) / compute_scale(residual_norm)
    return jnp.max(jnp.stack([*changes, decrease]))
