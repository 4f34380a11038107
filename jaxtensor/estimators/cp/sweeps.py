"""Extrapolated alternating least squares, with a mask and with non-negative modes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.masked import Masked
from jaxtensor.core.data.source import NormalEquations, Reader
from jaxtensor.core.formats import CP
from jaxtensor.core.linalg.scaling import normalize_with_fallback
from jaxtensor.core.ridge import compute_penalized_norm, compute_ridge, create_prior
from jaxtensor.estimators.cp.solvers import sweep_cp, update_vectors
from jaxtensor.estimators.masked.solvers import select_index, solve_slices

_COORDINATE_CYCLES = 3
# A further component joins once a sweep lowers the loss by less than this fraction.
_STAGE_TOLERANCE = 0.1
# The ridge is proportional to the noise variance. This floor makes it remove the unobserved parts
# of surplus components from a fit to noise-free data too.
_MIN_RELATIVE_NOISE = 1e-3
# After this many accepted steps in a row, later ones are assumed to be at most this much larger.
_MIN_STEPS_FOR_RATE, _MAX_SPEEDUP = 5, 2


class _State(NamedTuple):
    """The last two models, the residual norm and the loss of the last, and three counters.

    `sweep_count` counts the sweeps in which all components were active.
    """

    model: CP
    previous: CP
    norm: Array
    loss: Array
    accepted_step_count: Array
    active_count: Array
    sweep_count: Array


def run_sweeps(
    reader: Reader,
    start: CP,
    nonnegative: tuple[int, ...],
    n_sweeps_max: int,
    tol: float,
    target_loss: Array | None = None,
) -> tuple[CP, Array]:
    """Return the model and its loss, once a sweep lowers that by under `tol` of it.

    The loss is the residual norm. With a mask it includes the penalty of `core.ridge`, which keeps
    components from settling in the missing entries. The run also ends once it is too slow to reach
    `target_loss` in the remaining sweeps.

    Each sweep starts from an extrapolation of the last two. One that raises the loss is discarded,
    and restarts the momentum. Trailing components of weight 0 join one at a time, so that they fit
    the residual instead of splitting a dominant component.
    """
    rank, zero = start.rank, jnp.zeros((), start.weights.dtype)
    prior, data_norm = None, zero
    if isinstance(reader, Masked):
        prior, data_norm = create_prior(start, reader), jnp.sqrt(jnp.sum(reader.tensor**2))

    def advance(state: _State) -> _State:
        model, previous, norm, loss, step_count, active_count, sweep_count = state
        momentum = jnp.maximum(step_count - 1, 0) / (step_count + 2)
        weights, factors = jax.tree.map(lambda a, b: a + momentum * (a - b), model, previous)
        factors = [jnp.maximum(f, 0) if k in nonnegative else f for k, f in enumerate(factors)]
        carry = CP(jnp.maximum(weights, 0), factors), (None, jnp.arange(rank) < active_count)
        ridge = None
        if prior is not None:
            ridge = compute_ridge(model, norm, prior).compute_diagonal(model.weights)
        solve_rows = functools.partial(_solve_rows, nonnegative, ridge)
        new = sweep_cp(reader, solve_rows, carry, sequential=True)[0][0]
        new_norm = new_loss = reader.compute_residual_norm(None, new)
        if prior is not None:
            new_norm = jnp.sqrt(new_norm**2 + (_MIN_RELATIVE_NOISE * data_norm) ** 2)
            new_loss = compute_penalized_norm(new.weights, new_norm, prior)
        is_accepted, is_complete = new_loss < loss, active_count == rank
        is_done = jnp.where(is_accepted, new_loss > (1 - tol) * loss, step_count <= 1)
        if target_loss is not None:
            reachable = new_loss - _MAX_SPEEDUP * (n_sweeps_max - sweep_count) * (loss - new_loss)
            is_done |= is_accepted & (step_count >= _MIN_STEPS_FOR_RATE) & (reachable > target_loss)
        is_stage_done = ~is_complete & ~(new_loss < (1 - _STAGE_TOLERANCE) * loss)
        return _State(
            jax.tree.map(functools.partial(jnp.where, is_accepted), new, model),
            model,
            jnp.where(is_accepted, new_norm, norm),
            jnp.fmin(new_loss, loss),
            jnp.where(is_accepted & is_complete, step_count + 1, 0),
            active_count + is_stage_done,
            jnp.where(is_complete & is_done, n_sweeps_max, sweep_count + is_complete),
        )

    counts = zero, jnp.sum(start.weights > 0), jnp.zeros((), jnp.int32)
    state = _State(start, start, data_norm, zero + jnp.inf, *counts)
    state = lax.while_loop(lambda state: state.sweep_count < n_sweeps_max, advance, state)
    return state.model, state.loss


def _solve_rows(
    nonnegative: tuple[int, ...],
    ridge: Array | None,
    equations: NormalEquations,
    model: CP,
    mode: int,
    is_active: Array,
) -> tuple[Array, Array, Array, Array]:
    """The `RowSolver` for any mask and bounds. Its state flags the components that it updates.

    It leaves the size of the change at 0.
    """
    old, mttkrp = model.factors[mode], jnp.where(is_active, equations.mttkrp, 0)
    is_kept = (is_active & is_active[:, None]) | jnp.eye(model.rank, dtype=bool)
    grams = jnp.where(is_kept[:, :, None], jnp.atleast_3d(equations.gram), 0)
    if ridge is not None:
        grams += jnp.diag(ridge)[:, :, None]
    loadings, change = (old * model.weights).T, jnp.zeros((), old.dtype)
    if mode in nonnegative:
        loadings = _descend_coordinates(grams, mttkrp.T, loadings)
    elif equations.gram.ndim == 2:
        vectors, weights, _ = update_vectors(mttkrp, old, grams[:, :, 0])
        return vectors, weights, change, is_active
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
        gram_row = select_index(grams, k, 0)[0]
        curvature = select_index(gram_row, k, 0)
        descent = select_index(right_sides, k, 0) - jnp.sum(gram_row * loadings, 0, keepdims=True)
        row = select_index(loadings, k, 0) + descent / jnp.where(curvature > 0, curvature, jnp.inf)
        return lax.dynamic_update_slice_in_dim(
            loadings, jnp.maximum(row, 0), k, 0, allow_negative_indices=False
        )

    return lax.fori_loop(0, _COORDINATE_CYCLES * len(loadings), update_component, loadings)
