"""Sweeps over the modes of a CP model, with or without the other components subtracted."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtensor.core.canonical import canonicalize_cp
from jaxtensor.core.data.source import NormalEquations, Reader, ReadLimits, Source
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit, Objective
from jaxtensor.core.formats import CP
from jaxtensor.core.iterate import flag_non_finite, iterate
from jaxtensor.core.kernels import compute_inner_products
from jaxtensor.core.linalg.scaling import normalize_with_fallback
from jaxtensor.core.linalg.solve import solve_gram
from jaxtensor.core.linalg.subspace import measure_column_change
from jaxtensor.core.ridge import Ridge
from jaxtensor.core.status import Info
from jaxtensor.estimators.masked.solvers import iterate_with_momentum, solve_core, solve_masked_rows

_MIN_WEIGHT_EPSILONS = 64
_MIN_COLLINEAR_COSINE = 0.6

# Maps the normal equations, the current model, the mode and a state of its own to that mode's unit
# vectors, the weights, the size of the change and its next state.
RowSolver = Callable[[NormalEquations, CP, int, Any], tuple[Array, Array, Array, Any]]


class AlsOptions(NamedTuple):
    """The static options of a CP iteration.

    Attributes
    ----------
    coupled
        Whether each update subtracts the other components, which makes it a least-squares step.
    """

    n_iter_max: int
    tol: float | None
    sequential: bool
    coupled: bool


@jit
def update_vectors(mttkrp: Array, old: Array, gram: Array | None) -> tuple[Array, Array, Array]:
    """Return one mode's next unit vectors, their weights, and the size of their change."""
    columns = mttkrp if gram is None or len(gram) == 1 else solve_gram(gram, mttkrp.T).T
    new, weights = normalize_with_fallback(columns, old)
    # Rounding error is parallel to the strongest component; normalising it would duplicate that.
    min_weight = _MIN_WEIGHT_EPSILONS * jnp.finfo(new.dtype).eps * jnp.max(weights)
    new = jnp.where(weights < min_weight, old, new)
    return new, weights, measure_column_change(old, new, weights)


def sweep_cp(
    reader: Reader, solve_rows: RowSolver, carry: tuple[CP, tuple], sequential: bool
) -> tuple[tuple[CP, tuple], Array]:
    """Update every factor once; return the next `carry` and the largest change of a factor.

    `carry` holds the model, and the states of `reader` and of `solve_rows`.
    """
    model, (state, solver_state) = carry
    weights, factors, changes = model.weights, list(model.factors), []
    for mode in range(len(factors)):
        current = CP(weights, factors if sequential else model.factors)
        equations, state = reader.compute_normal_equations(state, current.factors, mode)
        factors[mode], weights, change, solver_state = solve_rows(
            equations, current, mode, solver_state
        )
        state = reader.register_factor(state, mode, factors[mode])
        changes.append(change)
    return (CP(weights, factors), (state, solver_state)), jnp.max(jnp.stack(changes))


def fit_from_vectors(source: Source, start: list[Array], options: AlsOptions) -> Fit:
    """Iterate from unit vectors, and return the canonical fit."""
    if not source.has_shared_gram:
        return _fit_masked_cp(source, start, options.n_iter_max, options.tol)
    model, info, residual_norm = iterate_cp(source, start, options)
    objective = Objective(
        least_squares=model.rank == 1 or (options.coupled and options.n_iter_max > 0)
    )
    return Fit(canonicalize_cp(model), residual_norm, info, objective)


def _is_collinear(vectors: list[Array]) -> Array:
    """Whether two components overlap enough to slow alternating least squares."""
    cosines = jnp.stack([compute_inner_products(factor, factor) for factor in vectors])
    return jnp.any(jnp.triu(jnp.abs(cosines), 1) > _MIN_COLLINEAR_COSINE)


def iterate_cp(source: Source, start: list[Array], options: AlsOptions) -> tuple[CP, Info, Array]:
    """Return the model, with components in the order of the start, and its diagnostics."""
    last = len(start) - 1
    # A sequential sweep ends on the weights of the final vectors.
    needs_final_read = not options.sequential or options.n_iter_max == 0
    limits = ReadLimits(options.n_iter_max, options.n_iter_max + needs_final_read, columnwise=True)
    reader, start, state = source.open_reader(start, limits)

    def solve_rows(equations: NormalEquations, model: CP, mode: int, _: None) -> tuple:
        gram = equations.gram if options.coupled else None
        return *update_vectors(equations.mttkrp, model.factors[mode], gram), None

    first = CP(jnp.zeros(start[0].shape[1], source.dtype), start)
    ((weights, factors), (state, _)), info = iterate(
        lambda carry: sweep_cp(reader, solve_rows, carry, options.sequential),
        (first, (state, None)),
        n_iter_max=options.n_iter_max,
        tol=options.tol,
        dtype=source.dtype,
        may_be_slow=options.coupled and _is_collinear(start),
    )
    if needs_final_read:
        mttkrp, state = reader.compute_mttkrp(state, factors, last)
        weights = jnp.sum(mttkrp * factors[last], axis=0)
    residual_norm = reader.compute_residual_norm(state, CP(weights, factors))
    model = CP(weights, reader.map_to_data_coordinates(factors))
    return model, flag_non_finite(info, weights), residual_norm


def _fit_masked_cp(source: Any, start: list[Array], n_iter_max: int, tol: float | None) -> Fit:
    """Fit a CP model to the observed entries, from unit vectors."""

    def sweep(model: CP, ridge: Ridge, is_active: Array) -> tuple[CP, Array, Array]:
        solve_rows, carry = functools.partial(solve_masked_rows, ridge), (model, (None, is_active))
        (model, (_, is_active)), change = sweep_cp(source, solve_rows, carry, sequential=True)
        return model, change, is_active

    fit = iterate_with_momentum(source, sweep, fit_weights(source, start), n_iter_max, tol)
    return dataclasses.replace(fit, model=canonicalize_cp(fit.model))


def fit_weights(reader: Reader, vectors: list[Array]) -> CP:
    """Return the least-squares model with these unit vectors, from a reader without state."""
    grams, mttkrp = reader.compute_normal_equations(None, vectors, len(vectors) - 1)[0]
    gram = jnp.sum(jnp.atleast_3d(grams) * vectors[-1].T * vectors[-1].T[:, None], axis=-1)
    inner = jnp.sum(mttkrp * vectors[-1], axis=0)
    return CP(solve_core(inner, gram, jnp.zeros_like(inner)), vectors)
