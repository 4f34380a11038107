"""Ridge regression with so few samples that the model nearly interpolates them.

Under a small ridge, no single factor can then move without raising the residual, so alternating
least squares stalls. Here a Newton step in all parameters precedes each sweep, and the ridge
decreases in stages from a large one, whose loss has fewer local minima.
"""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxtensor.core.data.samples import Samples
from jaxtensor.core.data.source import Dense
from jaxtensor.core.formats import Tucker, count_tucker_parameters
from jaxtensor.core.implicit import LinearMap, run_conjugate_gradients
from jaxtensor.core.iterate import iterate
from jaxtensor.core.kernels import combine_rows, compute_gram, matmul
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.orthogonal import orthonormalize, project_onto_complement
from jaxtensor.core.linalg.solve import factor_regularized, invert_matrix
from jaxtensor.core.status import Info
from jaxtensor.estimators.regression.solvers import (
    Problem,
    build_core_regressors,
    build_factor_regressors,
    compute_root_loss,
    fit_core,
    sweep_als,
)

# From this many samples per parameter, alternating least squares converges at any ridge.
_MAX_SAMPLES_PER_PARAMETER = 2
# A stage's ridge is `level` times a regressor's sum of squares. The requested ridge follows the
# first level below the minimum.
_LEVEL_RATIO, _MIN_LEVEL = 0.25, 1e-6
_STAGE_TOLERANCE, _MAX_STAGE_SWEEPS = 0.02, 10
_DAMPING_DECREASE, _DAMPING_INCREASE, _MIN_INCREASED_DAMPING, _MAX_DAMPING = 0.25, 4, 0.1, 1e6
_MAX_CHANGE_MULTIPLIER, _ROUNDING_EPSILONS, _MIN_RIDGE_EPSILONS = 100, 32, 64
_CG_TOLERANCE, _MAX_CG_STEPS = 0.03, 30


class _State(NamedTuple):
    """Orthonormal factors, their stage, and the damping as a multiple of the stage's ridge."""

    factors: list[Array]
    level: Array
    stage_sweep_count: Array
    damping: Array


def needs_continuation(problem: Problem, rank: tuple[int, ...]) -> bool:
    """Return whether there is a ridge, with few samples that can be read any number of times."""
    design = problem.design
    limit = _MAX_SAMPLES_PER_PARAMETER * count_tucker_parameters(design.shape, rank)
    return problem.ridge is not None and isinstance(design, Samples) and design.n_samples < limit


def run_continuation(
    problem: Problem, factors: list[Array], is_warm_start: bool, n_iter_max: int, tol: float | None
) -> tuple[list[Array], Info]:
    """Return the factors at a minimum of the loss. A warm start has only the last stage."""
    ridge, limits = cast(Array, problem.ridge), jnp.finfo(problem.y.dtype)
    projected = problem.design.project(None, factors, 0)[0]
    regressors = problem.center_values(build_core_regressors(projected, factors[0], 0))[0]
    sum_of_squares = jnp.minimum(jnp.sum(regressors**2) / len(regressors), limits.max)
    # Rounding hides a smaller ridge from the normal equations. Only the final core depends on it.
    ridge = jnp.maximum(ridge, _MIN_RIDGE_EPSILONS * limits.eps * sum_of_squares)

    def advance(state: _State) -> tuple[_State, Array]:
        old, level, sweep_count, damping = state
        stage = problem._replace(ridge=jnp.maximum(ridge, level * sum_of_squares))
        trial, is_newton, old_loss = _take_newton_step(stage, old, damping)
        (new, loss, _), change = sweep_als(stage, (trial, old_loss, None), sequential=True)
        is_accepted = loss <= (1 + _ROUNDING_EPSILONS * limits.eps) * old_loss
        distances = [
            jnp.linalg.norm(project_onto_complement(*p)) for p in zip(old, new, strict=True)
        ]
        # Damping shortens a step without bringing the minimum closer.
        multiplier = jnp.minimum(1 + damping, _MAX_CHANGE_MULTIPLIER)
        change = jnp.maximum(change, multiplier * jnp.max(jnp.stack(distances)))
        is_stage_done = (change < _STAGE_TOLERANCE) | (sweep_count + 1 >= _MAX_STAGE_SWEEPS)
        lower_level = jnp.where(level < _MIN_LEVEL, 0, _LEVEL_RATIO * level)
        increased = jnp.clip(_DAMPING_INCREASE * damping, _MIN_INCREASED_DAMPING, _MAX_DAMPING)
        state = _State(
            jax.tree.map(functools.partial(jnp.where, is_accepted), new, old),
            jnp.where(is_stage_done, lower_level, level),
            jnp.where(is_stage_done, 0, sweep_count + 1),
            jnp.where(is_accepted & is_newton, _DAMPING_DECREASE * damping, increased),
        )
        return state, jnp.where(level * sum_of_squares > ridge, jnp.maximum(change, 1), change)

    zero = jnp.zeros((), ridge.dtype)
    first = _State(factors, zero if is_warm_start else zero + 1, jnp.zeros((), jnp.int32), zero)
    last, info = iterate(advance, first, n_iter_max=n_iter_max, tol=tol, dtype=ridge.dtype)
    return last.factors, info


def _take_newton_step(
    problem: Problem, factors: list[Array], damping: Array
) -> tuple[list[Array], Array, Array]:
    """Return the factors after a damped step, whether it is Newton's, and the previous root loss.

    The coordinates are those of an orthonormal basis of the model's tangent space. Where the damped
    Hessian is not positive definite, the step is that of Gauss-Newton.
    """
    projections = [problem.design.project(None, factors, k)[0] for k in range(len(factors))]
    core, x_scale, residuals, _ = fit_core(problem, projections[0], factors)
    bases = [orthonormalize(unfold(core, mode).T) for mode in range(core.ndim)]
    inverses = [invert_matrix(matmul(unfold(core, k), basis)) for k, basis in enumerate(bases)]
    blocks = [build_core_regressors(projections[0], factors[0], 0)]
    for mode, (factor, basis) in enumerate(zip(factors, bases, strict=True)):
        rows = build_factor_regressors(projections[mode], basis, mode)
        rows = rows.reshape(-1, len(factor), len(residuals))
        rows = jax.vmap(project_onto_complement, (None, 0))(factor, rows)
        blocks.append(rows.reshape(-1, len(residuals)))
    regressors = problem.center_values(jnp.concatenate(blocks))[0] / x_scale
    ridge = cast(Array, problem.scale_ridge(x_scale))
    shift = (1 + damping) * ridge

    def split_step(step: Array) -> tuple[Array, list[Array]]:
        """Return the new core, and the changes of the factors' loadings outside their spans."""
        first, *parts = jnp.split(step, np.cumsum([len(block) for block in blocks[:-1]]))
        changes = [part.reshape(f.T.shape).T for f, part in zip(factors, parts, strict=True)]
        return core + first.reshape(core.shape), list(
            map(project_onto_complement, factors, changes)
        )

    descent = matmul(regressors, residuals)
    descent -= ridge * jnp.pad(core.ravel(), (0, len(regressors) - core.size))
    precondition = _invert_normal_matrix(regressors, shift)
    gauss_newton = precondition(descent)
    # The current residuals have an error from the last step, which a small ridge would magnify.
    cross = cast(Samples, problem.design).compute_weighted_sum(
        residuals - combine_rows(gauss_newton, regressors)
    )
    gradient = Dense(cross / x_scale - ridge * Tucker(core, factors).to_tensor())

    def correlate_model(step: Array) -> Array:
        new_core, changes = split_step(step)
        moved = list(map(jnp.add, factors, map(matmul, changes, inverses)))
        return gradient.compute_inner_product(Tucker(new_core, moved))

    apply_curvature = jax.linearize(jax.grad(correlate_model), jnp.zeros_like(descent))[1]

    def apply_hessian(step: Array) -> Array:
        linear_term = matmul(regressors, combine_rows(step, regressors))
        return linear_term + shift * step - apply_curvature(step)

    newton = run_conjugate_gradients(
        apply_hessian, descent, precondition, gauss_newton, _CG_TOLERANCE, _MAX_CG_STEPS
    )[0]
    is_newton = jnp.all(jnp.isfinite(newton))
    new_core, changes = split_step(jnp.where(is_newton, newton, gauss_newton))
    new = [
        orthonormalize(matmul(factors[k], matmul(unfold(new_core, k), bases[k])) + changes[k])
        for k in range(core.ndim)
    ]
    return new, is_newton, compute_root_loss(residuals, core, ridge)


def _invert_normal_matrix(regressors: Array, ridge: Array) -> LinearMap:
    """Invert the regressors' Gram matrix plus `ridge`, through that of the samples if smaller."""
    is_dual = regressors.shape[1] < len(regressors)
    cholesky = factor_regularized(compute_gram(regressors, is_dual), ridge), True
    if not is_dual:
        return functools.partial(cho_solve, cholesky)
    return lambda x: (
        (x - matmul(regressors, cho_solve(cholesky, combine_rows(x, regressors)))) / ridge
    )
