"""Extrapolated alternating least squares, with a mask and with non-negative modes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.source import NormalEquations, Reader
from jaxtensor.core.formats import CP
from jaxtensor.core.linalg.scaling import normalize_with_fallback
from jaxtensor.estimators.cp.solvers import sweep_cp, update_vectors
from jaxtensor.estimators.masked.solvers import solve_slices

_COORDINATE_CYCLES = 3
# A further component joins once a sweep lowers the residual norm by less than this fraction.
_STAGE_TOLERANCE = 0.1


class _State(NamedTuple):
    """The last two models, and the counts of active components and of sweeps with all of them."""

    model: CP
    previous: CP
    norm: Array
    streak: Array
    active_count: Array
    sweep_count: Array


def run_sweeps(
    reader: Reader, start: CP, nonnegative: tuple[int, ...], n_sweeps_max: int, tol: float
) -> tuple[CP, Array]:
    """Return the model and its residual norm, once a sweep lowers that by under `tol` of it.

    Each sweep starts from an extrapolation of the last two. One that raises the residual is
    discarded, and restarts the momentum. Trailing components of weight 0 join one at a time, so
    that they fit the residual instead of splitting a dominant component.
    """
    solve_rows, rank = functools.partial(_solve_rows, nonnegative), start.rank

    def advance(state: _State) -> _State:
        model, previous, norm, streak, active_count, sweep_count = state
        momentum = jnp.maximum(streak - 1, 0) / (streak + 2)
        weights, factors = jax.tree.map(lambda a, b: a + momentum * (a - b), model, previous)
        factors = [jnp.maximum(f, 0) if k in nonnegative else f for k, f in enumerate(factors)]
        carry = CP(jnp.maximum(weights, 0), factors), (None, jnp.arange(rank) < active_count)
        new = sweep_cp(reader, solve_rows, carry, sequential=True)[0][0]
        new_norm = reader.compute_residual_norm(None, new)
        is_accepted, is_complete = new_norm < norm, active_count == rank
        is_done = jnp.where(is_accepted, new_norm > (1 - tol) * norm, streak <= 1)
        is_stage_done = ~is_complete & ~(new_norm < (1 - _STAGE_TOLERANCE) * norm)
        return _State(
            jax.tree.map(functools.partial(jnp.where, is_accepted), new, model),
            model,
            jnp.fmin(new_norm, norm),
            jnp.where(is_accepted & is_complete, streak + 1, 0),
            active_count + is_stage_done,
            jnp.where(is_complete & is_done, n_sweeps_max, sweep_count + is_complete),
        )

    zero, active_count = jnp.zeros((), start.weights.dtype), jnp.sum(start.weights > 0)
    state = _State(start, start, zero + jnp.inf, zero, active_count, jnp.zeros((), jnp.int32))
    state = lax.while_loop(lambda state: state.sweep_count < n_sweeps_max, advance, state)
    return state.model, state.norm


def _solve_rows(
    nonnegative: tuple[int, ...], equations: NormalEquations, model: CP, mode: int, is_active: Array
) -> tuple[Array, Array, Array, Array]:
    """The `RowSolver` for any mask and bounds. Its state flags the components that it updates.

    It leaves the size of the change at 0.
    """
    old, mttkrp = model.factors[mode], jnp.where(is_active, equations.mttkrp, 0)
    is_kept = (is_active & is_active[:, None]) | jnp.eye(model.rank, dtype=bool)
    grams = jnp.where(is_kept[:, :, None], jnp.atleast_3d(equations.gram), 0)
    loadings, change = (old * model.weights).T, jnp.zeros((), old.dtype)
    if mode in nonnegative:
        loadings = _descend_coordinates(grams, mttkrp.T, loadings)
    elif equations.gram.ndim == 2:
        return *update_vectors(mttkrp, old, grams[:, :, 0])[:2], change, is_active
    else:
        right_sides = mttkrp.T - jnp.sum(grams * loadings, axis=1)
        loadings += solve_slices(grams, right_sides, jnp.zeros_like(model.weights))
    return *normalize_with_fallback(loadings.T, old), change, is_active


def _descend_coordinates(grams: Array, right_sides: Array, loadings: Array) -> Array:
    """Minimise over each component's non-negative loadings in turn (HALS).

    The slices lie along the last axis, where `grams` may have length 1.
    """

    def update_component(step: Array, loadings: Array) -> Array:
        k = lax.rem(step, jnp.asarray(len(loadings), step.dtype))
        curvature, descent = grams[k, k], right_sides[k] - jnp.sum(grams[k] * loadings, axis=0)
        row = loadings[k] + descent / jnp.where(curvature > 0, curvature, jnp.inf)
        return lax.dynamic_update_index_in_dim(loadings, jnp.maximum(row, 0), k, 0)

    return lax.fori_loop(0, _COORDINATE_CYCLES * len(loadings), update_component, loadings)
