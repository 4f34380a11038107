"""Alternating least squares on the observed entries alone.

Each slice is regressed on its own entries, so the convergence rate hardly depends on the missing
fraction. Imputing from the current fit would take smaller steps as that fraction grows.
From the first sweep that finds a slice poorly observed, the fit has the penalty of `core.ridge`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.data.masked import Masked, multiply_column_pairs, unpack_pairs
from jaxtensor.core.data.source import NormalEquations
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP, Tucker, count_parameters
from jaxtensor.core.iterate import flag_non_finite, iterate
from jaxtensor.core.kernels import compute_inner_products, matmul, mode_product
from jaxtensor.core.linalg.contract import multiply_grams, project, unfold
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import compute_scale, get_diagonal, normalize_with_fallback
from jaxtensor.core.linalg.solve import factor_regularized, refine_solution, split_loadings
from jaxtensor.core.linalg.subspace import measure_column_change
from jaxtensor.core.ridge import Ridge, compute_ridge, create_prior
from jaxtensor.core.status import Info, Status

Model = TypeVar("Model", Tucker, CP)

# The core is fitted by a dense system with one equation per entry.
_MAX_CORE_SIZE = 4096
# A slice is poorly observed below this fraction of the mean information, in any direction.
_MIN_INFORMATION = 0.25
# A direction with less information than this many machine epsilons is unobserved. The fitted tensor
# may have this fraction of its norm in such directions.
_NULL_SPACE_EPSILONS, _MAX_UNOBSERVED_FRACTION = 16, 1e-3
# Momentum would only slow a fit that converges within this many sweeps.
_MOMENTUM_WARMUP, _MAX_MOMENTUM_STEP = 4, 0.2


def fit_masked_tucker(
    source: Masked, start: list[Array], n_iter_max: int, tol: float | None
) -> Fit:
    """Fit a Tucker model from orthonormal factors."""
    sweep = functools.partial(sweep_tucker, source)
    fit = iterate_with_momentum(source, sweep, fit_masked_core(source, start), n_iter_max, tol)
    return dataclasses.replace(fit, model=canonicalize_tucker(fit.model))


def fit_masked_core(source: Masked, factors: list[Array]) -> Tucker:
    """Return the least-squares model with these orthonormal factors."""
    projected = project(source.tensor, factors)
    if projected.size > _MAX_CORE_SIZE:
        raise ValueError(
            f"rank {projected.shape} has a core of {projected.size} entries; with a mask, the most "
            f"is {_MAX_CORE_SIZE}. Lower the rank."
        )
    gram = unpack_pairs(source.project_pairs(factors), projected.shape)
    return Tucker(solve_core(projected, gram, jnp.zeros_like(projected)), factors)


def sweep_tucker(
    source: Masked, model: Tucker, ridge: Ridge, is_active: Array
) -> tuple[Tucker, Array, Array]:
    """Fit each factor and then the core, with `ridge` once it is active.

    Returns the model, its largest change, and whether the ridge is active.
    """
    core, factors, changes, last = model.core, list(model.factors), [], model.core.ndim - 1
    penalty_gradient = matmul(ridge.compute_core_matrix(core), core.ravel()).reshape(core.shape)
    for mode, old in enumerate(model.factors):
        projected = source.project(None, factors, mode)[0]
        pairs = source.project_pairs(factors, mode)
        # Regressing on an orthonormal basis of the core's rows keeps weak components accurate.
        rows = unfold(core, mode)
        basis = orthonormalize(rows.T)
        other_ranks = core.shape[:mode] + core.shape[mode + 1 :]
        grams = unpack_pairs(jnp.moveaxis(pairs, mode, -1), other_ranks)
        grams = project(grams, [basis, basis, old], skip=2)
        is_active |= is_poorly_observed(grams, jnp.eye(len(rows), dtype=rows.dtype))
        triangle = matmul(rows, basis)
        current = matmul(old, triangle).T
        right_sides = matmul(unfold(projected, mode), basis).T
        right_sides -= jnp.sum(grams * current[None], axis=1)
        right_sides -= is_active * matmul(old, matmul(unfold(penalty_gradient, mode), basis)).T
        diagonal_ridge = is_active * ridge.compute_diagonal(get_diagonal(triangle))
        loadings = current + solve_slices(grams, right_sides, diagonal_ridge)
        factors[mode], core, change = split_loadings(loadings, basis, old, mode, core.shape)
        rotation = compute_inner_products(factors[mode], old)
        penalty_gradient = mode_product(penalty_gradient, rotation, mode)
        changes.append(change)
    projected = mode_product(projected, factors[last].T, last)
    pairs = mode_product(pairs, multiply_column_pairs(factors[last]).T, last)
    gram = unpack_pairs(pairs, core.shape) + is_active * ridge.compute_core_matrix(core)
    new = solve_core(projected, gram, core)
    changes.append(jnp.max(jnp.abs(new - core)) / compute_scale(new))
    return Tucker(new, factors), jnp.max(jnp.stack(changes)), is_active


def solve_core(projected: Array, gram: Array, core: Array) -> Array:
    """Solve the normal equations of a core, or of CP weights, starting from `core`."""

    def compute_residual(solution: Array) -> Array:
        return projected.ravel() - jnp.sum(gram * solution, axis=1)

    damping = _get_damping(gram.dtype) * compute_scale(get_diagonal(gram))
    cholesky = factor_regularized(gram, damping)
    # The second step removes the bias that the damping leaves in the first.
    return refine_solution(cholesky, compute_residual, core.ravel(), 2).reshape(core.shape)


def solve_masked_rows(
    ridge: Ridge, equations: NormalEquations, model: CP, mode: int, is_active: Array
) -> tuple[Array, Array, Array, Array]:
    """The `RowSolver` for one Gram matrix per row. Its state is whether `ridge` is active."""
    (grams, mttkrp), old = equations, model.factors[mode]
    current = (old * model.weights[None]).T
    is_active |= is_poorly_observed(grams, multiply_grams(model.factors, mode))
    diagonal_ridge = is_active * ridge.compute_diagonal(model.weights)
    right_sides = mttkrp.T - jnp.sum(grams * current[None], axis=1)
    right_sides -= diagonal_ridge[:, None] * current
    loadings = current + solve_slices(grams, right_sides, diagonal_ridge)
    new, weights = normalize_with_fallback(loadings.T, old)
    return new, weights, measure_column_change(old, new, weights), is_active


def iterate_with_momentum(
    source: Masked,
    sweep: Callable[[Model, Ridge, Array], tuple[Model, Array, Array]],
    first: Model,
    n_iter_max: int,
    tol: float | None,
) -> Fit:
    """Sweep with Nesterov's momentum, which builds up while small steps keep one direction."""
    prior = create_prior(first, source)

    def advance(state: tuple[Model, Model, Array, Array]) -> tuple[tuple, Array]:
        model, previous, aligned_step_count, is_active = state
        momentum = jnp.maximum(aligned_step_count - _MOMENTUM_WARMUP, 0) / (aligned_step_count + 1)
        lookahead = jax.tree.map(lambda new, old: new + momentum * (new - old), model, previous)
        ridge = compute_ridge(lookahead, source.compute_residual_norm(None, lookahead), prior)
        new, change, is_active = sweep(lookahead, ridge, is_active)
        factors = model.factors, lookahead.factors, new.factors
        start, middle, end = (jnp.hstack([f.ravel() for f in part]) for part in factors)
        is_aligned = jnp.sum((end - middle) * (end - start)) > 0
        is_steady = is_aligned & (jnp.sum((end - start) ** 2) < _MAX_MOMENTUM_STEP**2)
        # The driver extrapolates the whole step, most of which is momentum.
        state = new, model, jnp.where(is_steady, aligned_step_count + 1, 0), is_active
        return state, change / (1 - momentum)

    state = first, first, jnp.zeros((), source.dtype), jnp.zeros((), bool)
    (model, _, _, is_active), info = iterate(
        advance, state, n_iter_max=n_iter_max, tol=tol, dtype=source.dtype, may_be_slow=True
    )
    min_count = min(count_parameters(model), source.observed.size)
    info = flag_non_finite(flag_too_few_entries(info, source, model, min_count), model[0])
    residual_norm = source.compute_residual_norm(None, model)
    return Fit(model, residual_norm, info, mask=source.observed > 0, regularized=is_active)


def flag_too_few_entries(info: Info, source: Any, model: Tucker | CP, min_count: int) -> Info:
    """Set TOO_FEW_ENTRIES if under `min_count` entries are observed, or under a slice's rank."""
    slices = zip(source.count_observed(), model.factors, strict=True)
    is_sparse = jnp.stack([jnp.min(counts) < factor.shape[1] for counts, factor in slices]).any()
    is_sparse |= jnp.sum(source.observed) < min_count
    status = jnp.where(is_sparse, Status.TOO_FEW_ENTRIES.value, info.status)
    return dataclasses.replace(info, status=status)


def is_poorly_observed(grams: Array, complete: Array) -> Array:
    """Compare the slices' Gram matrices with `complete`, those of fully observed slices.

    The slices lie along the last axis, which `complete` may lack. Its diagonal is 1.
    """
    grams, complete = lax.stop_gradient((grams, jnp.atleast_3d(complete)))
    fraction = jnp.mean(jnp.trace(grams)) / len(grams)
    margins = grams - _MIN_INFORMATION * fraction * complete
    # The damping keeps dependent CP components from counting as unobserved.
    damping = _get_damping(grams.dtype) * fraction
    margins += damping * jnp.eye(len(grams), dtype=grams.dtype)[:, :, None]
    return ~_eliminate_slices(margins)[1]


def has_unobserved_part(grams: Array, complete: Array, loadings: Array) -> Array:
    """Return whether a part of the fitted tensor could be removed without changing the residual.

    That part has the `loadings` in the null spaces of the slices' `grams`. The other arguments are
    those of `is_poorly_observed`.
    """
    identity = jnp.eye(len(grams), dtype=grams.dtype)[:, :, None]
    cutoff = _NULL_SPACE_EPSILONS * jnp.finfo(grams.dtype).eps
    system = jnp.concatenate([grams + cutoff * identity, cutoff * loadings[:, None]], axis=1)
    part, total = (
        jnp.sum(jnp.atleast_3d(complete) * rows * rows[:, None])
        for rows in (_eliminate_slices(system)[0][:, -1], loadings)
    )
    return part > _MAX_UNOBSERVED_FRACTION**2 * total


def solve_slices(grams: Array, right_sides: Array, diagonal_ridge: Array) -> Array:
    """Return each slice's Newton step, with the slices along the last axis.

    Solving for the change keeps the damping, which singular systems need, out of the fixed point.
    """
    identity = jnp.eye(len(grams), dtype=grams.dtype)[:, :, None]
    sizes = jnp.sum(grams * identity, axis=(0, 1)) / len(grams)
    floor = jnp.finfo(grams.dtype).eps * compute_scale(sizes)
    damping = _get_damping(grams.dtype) * (sizes + floor)
    damped = grams + (damping[None, None] + diagonal_ridge[:, None, None]) * identity
    return _eliminate_slices(jnp.concatenate([damped, right_sides[:, None]], axis=1))[0][:, -1]


def _eliminate_slices(system: Array) -> tuple[Array, Array]:
    """Return the Gauss-Jordan reduction of each slice, and whether all are positive definite."""
    rows = lax.broadcasted_iota(jnp.int32, (len(system), 1, 1), 0)

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        system, is_definite = state
        row, column = select_index(system, k, 0), select_index(system, k, 1)
        pivot = select_index(row, k, 1)
        row /= pivot
        return jnp.where(rows == k, row, system - column * row), is_definite & jnp.all(pivot > 0)

    return lax.fori_loop(0, len(system), eliminate, (system, jnp.ones((), bool)))


def select_index(array: Array, index: Array, axis: int) -> Array:
    """Return a slice of length 1, in one operation: `array[index]` also wraps negative indices."""
    return lax.dynamic_index_in_dim(array, index, axis, allow_negative_indices=False)


def _get_damping(dtype: Any) -> float:
    """Return a relative size at which rounding moves an undetermined direction by under `tol`."""
    return float(jnp.finfo(dtype).eps) ** 0.4
