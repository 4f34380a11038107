"""The least-squares CP fit with arbitrary, optionally non-negative, components."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.autodiff import solve_with_derivative
from jaxtensor.core.canonical import canonicalize_cp, normalize_cp
from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit, Objective
from jaxtensor.core.formats import CP, count_cp_parameters, count_parameters
from jaxtensor.core.iterate import flag_non_finite
from jaxtensor.core.linalg.scaling import compute_scale, normalize_with_fallback
from jaxtensor.core.validation.arrays import is_traced
from jaxtensor.core.validation.labels import get_labels
from jaxtensor.core.validation.options import as_integer, as_key, as_modes, as_tolerance
from jaxtensor.estimators.cp.degeneracy import flag_degenerate
from jaxtensor.estimators.cp.derivative import attach_general_derivative
from jaxtensor.estimators.cp.initialization import as_initial_vectors
from jaxtensor.estimators.cp.marquardt import run_marquardt
from jaxtensor.estimators.cp.multistart import find_best_start, move_inside_bounds
from jaxtensor.estimators.cp.solvers import fit_weights
from jaxtensor.estimators.cp.systems import stack_factors, unstack_factors
from jaxtensor.estimators.driver import (
    align_start,
    as_dense_source,
    finalize_fit,
    require_named_start,
)
from jaxtensor.estimators.masked.solvers import flag_too_few_entries

_INITIAL_DAMPING = 1e-4
_MAX_SEARCH_RANK, _MAX_START_COUNT = 100, 10_000


def fit_cp(
    tensor: Any,
    rank: int,
    *,
    nonnegative: bool | str | Sequence[int | str] = False,
    mask: Any = None,
    init: Any = "svd",
    n_starts: int | None = None,
    n_iter_max: int = 200,
    tol: float | None = None,
    key: Array | None = None,
) -> Fit:
    """Fit a sum of `rank` outer products by least squares: the CP, or PARAFAC, model.

    The components need not be orthogonal. Several starts each get a short run, and
    Levenberg-Marquardt iteration continues the best one to a local minimum.

    Parameters
    ----------
    tensor
        A real array with three or more modes.
    rank
        The number of components. It may exceed the dimensions. With missing entries, the model
        must have fewer parameters than there are observed ones. A rank above 100 needs `n_starts`.
    nonnegative
        True to constrain every factor to be non-negative, or a list of the modes to constrain, by
        index or by name.
    mask
        True or 1 where an entry is observed, in any shape that broadcasts to the tensor's. The fit
        minimises the squares of those entries alone, as it does for a NumPy masked array. If a
        slice is poorly observed, it adds a ridge in proportion to the noise variance.
    init
        "svd" (the leading singular vectors, and then random starts), "random" (random starts alone;
        needs `key`), or the only start: a fit, a model, or a list of factors.
    n_starts
        The number of starts, at most 10,000. By default the search ends once three or more agree on
        the lowest loss, or else after 24 starts; with a mask or non-negativity, after 32.
    n_iter_max
        The most iterations to run, after the starts.
    tol
        Stop once a step predicts a relative decrease of the residual sum of squares below this,
        allowing for a slow contraction rate. The default is 1e-7 in float32 and 1e-10 in float64.
        0 runs `n_iter_max` iterations.
    key
        A JAX random key for the random starts. The default is a fixed one.

    Returns
    -------
    Fit
        A `CP` model in canonical form, with its residual and diagnostics. Its status is
        `DEGENERATE` if the data do not determine it.
    """
    source, labels = as_dense_source(tensor, mask, "fit_cp"), get_labels(tensor)
    rank = as_integer(rank, "rank, the number of components,", 1)
    _require_determined(source, rank)
    modes = as_modes(nonnegative, len(source.shape), labels["mode_names"], "nonnegative")
    objective = Objective(orthogonal_start=False, nonnegative=modes)
    limits = as_integer(n_iter_max, "n_iter_max", 0), as_tolerance(tol)
    n_starts = None if n_starts is None else as_integer(n_starts, "n_starts", 1)
    key = None if key is None else as_key(key)
    if isinstance(init, str):
        require_named_start(init, key)
        _require_tractable_search(rank, n_starts)
        fit = _fit_from_starts(source, key, rank, objective, n_starts, init == "svd", *limits)
        return finalize_fit(fit, source, tensor)
    if n_starts not in (None, 1):
        raise ValueError(f"n_starts is {n_starts}, but init gives the only start. Leave one out.")
    start = as_initial_vectors(align_start(init, tensor), key, source, rank)
    return finalize_fit(_fit_from_factors(source, start, objective, *limits), source, tensor)


def _require_determined(source: Dense, rank: int) -> None:
    """Refuse a matrix, a rank that no tensor needs, and too few entries to predict missing ones."""
    if len(source.shape) < 3:
        raise ValueError(
            f"tensor has shape {source.shape}; fit_cp needs three or more modes, because the "
            "components of a matrix are not unique. orthogonal_cp gives its SVD."
        )
    count = size = math.prod(source.shape)
    if rank > size // max(source.shape):
        raise ValueError(
            f"rank {rank} exceeds {size // max(source.shape)}, which suffices for an exact fit of "
            f"any tensor of shape {source.shape}."
        )
    if source.observed is not None and not is_traced(source.observed):
        count = int(np.count_nonzero(np.asarray(source.observed)))
    per_component = count_cp_parameters(source.shape, 1)
    if count < size and rank * per_component >= count:
        raise ValueError(
            f"rank {rank} has {rank * per_component} parameters, but only {count} entries are "
            f"observed. The rank can be at most {max(count - 1, 0) // per_component}."
        )


def _require_tractable_search(rank: int, n_starts: int | None) -> None:
    if n_starts is None and rank > _MAX_SEARCH_RANK:
        raise ValueError(
            f"rank {rank} exceeds {_MAX_SEARCH_RANK}, the limit of the default search over starts, "
            "whose time grows with the cube of the rank. Lower the rank, or pass n_starts=1."
        )
    if n_starts is not None and n_starts > _MAX_START_COUNT:
        raise ValueError(f"n_starts is {n_starts}; the limit is {_MAX_START_COUNT}.")


@jit(static_argnames=("rank", "objective", "n_starts", "is_spectral", "n_iter_max", "tol"))
def _fit_from_starts(
    source: Dense,
    key: Array | None,
    rank: int,
    objective: Objective,
    n_starts: int | None,
    is_spectral: bool,
    n_iter_max: int,
    tol: float | None,
) -> Fit:
    def initialize(source: Dense, _: None) -> tuple[CP, Array]:
        start_key = jax.random.key(0, impl="threefry2x32") if key is None else key
        return find_best_start(
            source, rank, objective.nonnegative, n_starts, is_spectral, start_key
        )

    return _solve(source, None, initialize, objective, n_iter_max, tol)


@jit(static_argnames=("objective", "n_iter_max", "tol"))
def _fit_from_factors(
    source: Dense, factors: list[Array], objective: Objective, n_iter_max: int, tol: float | None
) -> Fit:
    def initialize(source: Dense, factors: list[Array]) -> tuple[CP, Array]:
        vectors = stack_factors([normalize_with_fallback(f, f)[0] for f in factors])
        vectors = move_inside_bounds(vectors, objective.nonnegative, 0.0)
        model = fit_weights(source, unstack_factors(vectors, source.shape))
        return _prepare_start(objective.nonnegative, source, model)

    return _solve(source, factors, initialize, objective, n_iter_max, tol)


@jit(static_argnames=("objective", "n_iter_max", "tol"))
def refit_cp(
    source: Dense, model: CP, objective: Objective, n_iter_max: int, tol: float | None
) -> Fit:
    """Continue a model that meets the bounds of `objective` to the optimum for `source`."""
    initialize = functools.partial(_prepare_start, objective.nonnegative)
    model = jax.tree.map(lambda leaf: leaf.astype(source.dtype), model)
    return _solve(source, model, initialize, objective, n_iter_max, tol)


def _prepare_start(nonnegative: tuple[int, ...], source: Dense, model: CP) -> tuple[CP, Array]:
    """Return the model with positive weights near 1, and their divisor.

    The signs of negative weights move to an unconstrained mode or, without one, are dropped.
    """
    (weights, vectors), scale = normalize_cp(model), compute_scale(source.tensor)
    weights = jnp.abs(weights) if len(nonnegative) == len(vectors) else weights
    return canonicalize_cp(CP(weights / scale, vectors), nonnegative), scale


def _solve(
    source: Dense,
    start: Any,
    initialize: Callable[[Dense, Any], tuple[CP, Array]],
    objective: Objective,
    n_iter_max: int,
    tol: float | None,
) -> Fit:
    """Iterate from `initialize(source, start)`, a model and the divisor of its weights."""

    def solve(source: Dense, start: Any) -> Fit:
        (first, scale), modes = initialize(source, start), objective.nonnegative
        limits = n_iter_max, tol, _INITIAL_DAMPING
        scaled = run_marquardt(source, scale, first, modes, *limits)
        (weights, factors), info = scaled.model, flag_degenerate(source, scaled, modes)
        model = canonicalize_cp(CP(weights * scale, factors), modes)
        fit = Fit(model, scale * scaled.residual_norm, info, objective)
        if source.observed is not None:
            min_count = min(count_parameters(model) + 1, source.tensor.size)
            info = flag_too_few_entries(info, source, model, min_count)
            fit = dataclasses.replace(fit, mask=source.observed > 0, regularized=scaled.regularized)
        info = flag_non_finite(info, jnp.append(model.weights, fit.residual_norm))
        return dataclasses.replace(fit, info=info)

    return solve_with_derivative(solve, (source,), start, False, attach_general_derivative)
