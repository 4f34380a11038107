"""The least-squares steps of Tucker regression, as plain functions of projected covariates.

Regressors are rows, with the samples along the last axis: the fast layout for every product.
"""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.source import Design
from jaxtensor.core.kernels import (
    combine_rows,
    compute_gram,
    compute_inner_products,
    contract_mode,
    matmul,
    transpose,
)
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import add_diagonal, compute_scale, get_diagonal
from jaxtensor.core.linalg.solve import factor_regularized, refine_solution, split_loadings


class Problem(NamedTuple):
    """Covariates with responses of size near 1. If `centred`, the responses have mean zero.

    `ridge` is in the squared units of the covariates. Only samples where `is_used` holds count.
    """

    design: Design
    y: Array
    centred: bool
    ridge: Array | None = None
    is_used: Array | None = None

    def center_values(self, values: Array) -> tuple[Array, Array]:
        """Return the values less their mean over samples, and that mean: 0 unless `centred`."""
        mean = jnp.zeros_like(values[..., 0])
        if self.centred:
            # The shift makes a constant exactly 0, and keeps a large offset out of the sum.
            shifted = values - values[..., :1]
            shifted_mean = jnp.mean(shifted, axis=-1, where=self.is_used)
            values, mean = shifted - shifted_mean[..., None], values[..., 0] + shifted_mean
        return values if self.is_used is None else jnp.where(self.is_used, values, 0), mean

    def scale_ridge(self, x_scale: Array) -> Array | None:
        """Return the ridge for covariates that are divided by `x_scale`."""
        return None if self.ridge is None else self.ridge / x_scale / x_scale


def standardize_responses(problem: Problem) -> tuple[Problem, Array, Array]:
    """Return the problem, and the mean and scale that were taken out of the responses."""
    y, mean = problem.center_values(problem.y)
    return problem._replace(y=y / compute_scale(y)), mean, compute_scale(y)


def build_core_regressors(projected: Array, factor: Array, mode: int) -> Array:
    """Return the regressors of the core's entries, from samples projected on all but `mode`."""
    return transpose(contract_mode(projected, factor, mode + 1).reshape(len(projected), -1))


def build_factor_regressors(projected: Array, core_basis: Array, mode: int) -> Array:
    """Return the regressors of B', where the projected coefficients unfold to B core_basis'."""
    rows = jnp.moveaxis(projected, (mode + 1, 0), (-2, -1)).reshape(len(core_basis), -1)
    return compute_inner_products(core_basis, rows).reshape(-1, len(projected))


def factor_normal_matrix(gram: Array) -> Array:
    """Return a Cholesky factor that exists even for dependent regressors."""
    rounding, squares = (len(gram) + 8) * jnp.finfo(gram.dtype).eps, get_diagonal(gram)
    return factor_regularized(gram, rounding * (squares + rounding * compute_scale(squares)))


def solve_least_squares(
    regressors: Array, y: Array, start: Array, ridge: Array | None, n_steps: int = 1
) -> tuple[Array, Array]:
    """Return the coefficients and residuals, by iterative refinement from `start`.

    Explicit residuals keep the squared condition number out of the fixed point.
    """

    def correlate_residuals(solution: Array) -> Array:
        gradient = matmul(regressors, y - combine_rows(solution, regressors))
        return gradient if ridge is None else gradient - ridge * solution

    def compute_dual_residuals(weights: Array) -> Array:
        fitted = combine_rows(matmul(regressors, weights), regressors)
        return y - fitted - cast(Array, ridge) * weights

    # With few samples, the solution is a combination of them, and their system is the smaller one.
    is_dual = ridge is not None and len(y) < len(regressors)
    gram = compute_gram(regressors, is_dual)
    cholesky = factor_normal_matrix(gram if ridge is None else add_diagonal(gram, ridge))
    if is_dual:
        weights = refine_solution(cholesky, compute_dual_residuals, jnp.zeros_like(y), n_steps + 1)
        solution = matmul(regressors, weights)
    else:
        solution = refine_solution(cholesky, correlate_residuals, start.reshape(-1), n_steps)
    return solution.reshape(start.shape), y - combine_rows(solution, regressors)


class CoreFit(NamedTuple):
    """The best core for some factors, when the covariates are divided by `x_scale`.

    `offset` is the mean prediction, which centring removed.
    """

    core: Array
    x_scale: Array
    residuals: Array
    offset: Array


def fit_core(problem: Problem, projected: Array, factors: list[Array], n_steps: int = 2) -> CoreFit:
    """Fit the core by least squares, from samples projected on all modes but the first."""
    regressors, mean = problem.center_values(build_core_regressors(projected, factors[0], 0))
    x_scale = compute_scale(regressors)
    start, ridge = jnp.zeros_like(mean), problem.scale_ridge(x_scale)
    core, residuals = solve_least_squares(regressors / x_scale, problem.y, start, ridge, n_steps)
    rank = tuple(factor.shape[1] for factor in factors)
    return CoreFit(core.reshape(rank), x_scale, residuals, matmul(mean / x_scale, core))


class FactorFit(NamedTuple):
    """An orthonormal factor with its matching core, its change, and the root of the loss."""

    factor: Array
    core: Array
    change: Array
    root_loss: Array


def fit_factor(
    problem: Problem, projected: Array, factor: Array, core: Array, x_scale: Array, mode: int
) -> FactorFit:
    """Fit one factor by least squares, from samples projected on all other modes.

    Regressing on an orthonormal basis of the core's rows keeps weak components accurate.
    """
    rows = unfold(core, mode)
    core_basis = orthonormalize(rows.T)
    regressors = problem.center_values(build_factor_regressors(projected, core_basis, mode))[0]
    start = matmul(factor, matmul(rows, core_basis))
    ridge = problem.scale_ridge(x_scale)
    loadings, residuals = solve_least_squares(regressors / x_scale, problem.y, start.T, ridge)
    new, core, change = split_loadings(loadings, core_basis, factor, mode, core.shape)
    return FactorFit(new, core, change, compute_root_loss(residuals, core, ridge))


def compute_root_loss(residuals: Array, core: Array, ridge: Array | None) -> Array:
    """Return the square root of the loss, at orthonormal factors."""
    penalty = 0 if ridge is None else ridge * jnp.sum(core**2)
    return jnp.sqrt(lax.stop_gradient(jnp.sum(residuals**2) + penalty))


def sweep_als(problem: Problem, carry: tuple, sequential: bool) -> tuple[tuple, Array]:
    """Fit the core and then each factor, reading the design at most once per mode.

    `carry` holds orthonormal factors, the root of their loss, and the design's state.
    Unless `sequential`, every factor is fitted with the old core and the old other factors. The
    change is the maximum of the subspace changes and the relative decrease of that root,
    which detects the small steps that still matter at low noise.
    """
    old, previous_root, state = carry
    new = list(old)
    projected, state = problem.design.project(state, old, 0)
    core, x_scale, residuals, _ = fit_core(problem, projected, old)
    root_loss = compute_root_loss(residuals, core, problem.scale_ridge(x_scale))
    change = jnp.zeros((), core.dtype)
    before = jnp.minimum(previous_root, root_loss)
    for mode, factor in enumerate(old):
        if factor.shape[0] == factor.shape[1]:
            continue
        if mode > 0:
            projected, state = problem.design.project(state, new if sequential else old, mode)
        update = fit_factor(problem, projected, factor, core, x_scale, mode)
        new[mode], root_loss = update.factor, update.root_loss
        core, change = update.core if sequential else core, jnp.maximum(change, update.change)
    decrease = (before - root_loss) / compute_scale(before)
    return (new, root_loss, state), jnp.maximum(change, decrease)
