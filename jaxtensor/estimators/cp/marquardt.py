"""Levenberg-Marquardt iteration for a CP model, with optional bounds at zero.

Once an iteration finds a slice poorly observed, the fit has the penalty of `core.ridge`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxtensor.core.data.masked import Masked
from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP
from jaxtensor.core.iterate import iterate
from jaxtensor.core.linalg.scaling import normalize_columns
from jaxtensor.core.ridge import compute_penalty_change, compute_ridge, create_prior
from jaxtensor.estimators.cp.systems import (
    System,
    build_system,
    contract_all_modes,
    flag_modes,
    solve_system,
    stack_complete_grams,
    stack_factors,
    unstack_factors,
)
from jaxtensor.estimators.masked.solvers import is_poorly_observed

_DEFAULT_TOLERANCES = {"float32": 1e-7, "float64": 1e-10}
# The matrix has a unit diagonal and is singular, so less damping would not survive rounding.
_MIN_DAMPING_EPSILONS, _MAX_DAMPING = 4, 1e10
# The relative rounding error of a fitted entry, and of the rss.
_ROUNDING_EPSILONS = 4
_MAX_BOUNDED_SOLVES = 3


class _Point(NamedTuple):
    """Weights and stacked unit vectors, with their residual sum of squares."""

    weights: Array
    vectors: Array
    rss: Array


class _State(NamedTuple):
    """`growth` multiplies `damping` after a rejected step. `regularized` is None without a mask."""

    point: _Point
    damping: Array
    growth: Array
    regularized: Array | None


def run_marquardt(
    source: Dense,
    scale: Array,
    start: CP,
    nonnegative: tuple[int, ...],
    n_iter_max: int,
    tol: float | None,
    initial_damping: float,
) -> Fit:
    """Return the fit at a minimum, to the tensor divided by `scale`, which keeps squares in range.

    `start` is feasible, with weights of at least 0. The loop stops once a step predicts a relative
    decrease of the loss within `tol`.
    """
    limits, order = jnp.finfo(source.dtype), len(source.shape)
    fraction = 1.0 if source.observed is None else jnp.mean(source.observed)
    entry_count = fraction * float(source.tensor.size)
    prior = None if source.observed is None else create_prior(start, cast(Masked, source))

    def run_step(state: _State) -> tuple[_State, Array]:
        point, damping, growth, regularized = state
        # The linear model fails first for components that are weak beside the residual.
        reference = jnp.minimum(jnp.max(point.weights), jnp.sqrt(point.rss)) + limits.eps**2
        weights = jnp.maximum(point.weights, limits.eps * reference)
        dampings = fraction * damping * jnp.maximum(reference / weights, 1) ** (2 - 2 / order)
        model = CP(point.weights * scale, unstack_factors(point.vectors, source.shape))
        descent = contract_all_modes(source, source.compute_residual(model), model.factors) / scale
        solve: Callable = functools.partial(solve_system, source, point.vectors)
        if prior is not None or nonnegative:
            system = build_system(source, point.vectors, bool(nonnegative))
            solve = system.solve
        if prior is not None and regularized is not None:
            grams = cast(Array, system.slice_grams)
            regularized |= is_poorly_observed(grams, stack_complete_grams(model))
            unscaled = model._replace(weights=point.weights)
            penalty = compute_ridge(unscaled, jnp.sqrt(point.rss), prior)
            ridge = regularized * penalty.compute_diagonal(point.weights)
            descent, dampings = descent - ridge * point.weights * point.vectors, dampings + ridge
        if nonnegative:
            columns, predicted = _take_bounded_step(
                system, point.vectors, weights, descent, dampings, nonnegative
            )
        else:
            step = solve(descent, dampings)
            columns = point.vectors + step / weights
            predicted = jnp.sum(step * (descent + dampings * step))
        trial = _evaluate_point(source, scale, point.weights, columns, point.vectors)
        loss = trial.rss
        if prior is not None and regularized is not None:
            predicted -= jnp.sum(ridge * jnp.square((columns - point.vectors) * weights))
            exponent = compute_penalty_change(point.weights, point.rss, trial.weights, loss, prior)
            loss *= jnp.exp(regularized * exponent)
        gain, change = _assess_step(
            point.weights, point.rss, loss, jnp.abs(predicted), fraction, entry_count
        )
        point = jax.tree.map(functools.partial(jnp.where, gain > 0), trial, point)
        damping, growth = _update_damping(damping, growth, gain)
        return _State(point, damping, growth, regularized), change

    columns = stack_factors(start.factors)
    first = _evaluate_point(source, scale, start.weights, columns, columns)
    damping, growth = jnp.asarray(initial_damping, source.dtype), jnp.asarray(2, source.dtype)
    (point, _, _, regularized), info = iterate(
        run_step,
        _State(first, damping, growth, None if prior is None else jnp.zeros((), bool)),
        n_iter_max=n_iter_max,
        tol=tol,
        dtype=source.dtype,
        default_tol=_DEFAULT_TOLERANCES[source.dtype.name],
    )
    model = CP(point.weights, unstack_factors(point.vectors, source.shape))
    return Fit(model, jnp.sqrt(point.rss), info, regularized=regularized)


@jit
def _evaluate_point(
    source: Dense, scale: Array, weights: Array, columns: Array, fallback: Array
) -> _Point:
    """Normalise the stacked `columns`. A column of zeros becomes that of `fallback`."""
    vectors, norms = jax.vmap(normalize_columns)(columns)
    weights = weights * jnp.prod(norms, axis=0)
    vectors = jnp.where(norms[:, None] == 0, fallback, vectors)
    model = CP(weights * scale, unstack_factors(vectors, source.shape))
    return _Point(weights, vectors, jnp.square(source.compute_residual_norm(None, model) / scale))


@jit
def _assess_step(
    weights: Array,
    rss: Array,
    new_rss: Array,
    predicted: Array,
    fraction: ArrayLike,
    entry_count: ArrayLike,
) -> tuple[Array, Array]:
    """Return the actual over the predicted decrease of the rss, and the latter's relative size."""
    limits = jnp.finfo(new_rss.dtype)
    precision = _ROUNDING_EPSILONS * limits.eps
    model_rounding = fraction * jnp.sum(jnp.square(precision * weights))
    rss_rounding = precision * rss + jnp.sqrt(model_rounding * rss / entry_count)
    # The gradient still resolves steps that the rss cannot. Those get a neutral gain.
    is_unresolved = jnp.maximum(predicted, new_rss - rss) < rss_rounding
    gain = jnp.where(is_unresolved, 0.5, (rss - new_rss) / predicted)
    change = jnp.maximum(predicted - model_rounding, 0) / (rss + limits.tiny)
    # A failed solve is retried with more damping. Only invalid data ends the loop with NaN.
    return gain, jnp.where(jnp.isfinite(change), change, 1 + 0 * rss)


@jit
def _update_damping(damping: Array, growth: Array, gain: Array) -> tuple[Array, Array]:
    """Apply Nielsen's rule."""
    damping *= jnp.where(gain > 0, jnp.maximum(1 / 3, 1 - (2 * gain - 1) ** 3), growth)
    minimum = _MIN_DAMPING_EPSILONS * jnp.finfo(damping.dtype).eps
    growth = jnp.where(gain > 0, 2, jnp.minimum(2 * growth, _MAX_DAMPING))
    return jnp.clip(damping, minimum, _MAX_DAMPING), growth


def _take_bounded_step(
    system: System,
    vectors: Array,
    weights: Array,
    descent: Array,
    damping: Array,
    nonnegative: tuple[int, ...],
) -> tuple[Array, Array]:
    """Return the next columns, which are feasible, and the predicted decrease of the rss.

    Entries at zero stay there if the gradient points outwards. Entries that would turn negative are
    moved to zero, and the others are solved for again.
    """
    is_bounded = flag_modes(nonnegative, len(vectors))

    def solve_free_entries(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        columns, is_fixed, count = state
        is_fixed |= is_bounded & (columns < 0)
        right = descent + system.multiply(jnp.where(is_fixed, vectors * weights, 0))
        step = system.solve(right, damping, ~is_fixed)
        return jnp.where(is_fixed, 0, vectors + step / weights), is_fixed, count + 1

    def should_continue(state: tuple[Array, Array, Array]) -> Array:
        columns, _, count = state
        return (count == 0) | ((count < _MAX_BOUNDED_SOLVES) & jnp.any(is_bounded & (columns < 0)))

    state = vectors, is_bounded & (vectors == 0) & (descent <= 0), jnp.zeros((), jnp.int32)
    columns = lax.while_loop(should_continue, solve_free_entries, state)[0]
    columns = jnp.where(is_bounded & (columns < 0), 0, columns)
    step = (columns - vectors) * weights
    return columns, jnp.sum(step * (2 * descent - system.multiply(step)))
