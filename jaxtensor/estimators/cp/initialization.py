"""The start of a fit with orthogonal components."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.autodiff import solve_with_derivative
from jaxtensor.core.data.source import Dense, Source
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP
from jaxtensor.core.kernels import matmul
from jaxtensor.core.linalg.contract import project
from jaxtensor.core.linalg.orthogonal import build_generic_basis, orthonormalize
from jaxtensor.core.linalg.scaling import compute_scale, normalize_with_fallback
from jaxtensor.core.validation.arrays import require_directions
from jaxtensor.core.validation.options import as_integer
from jaxtensor.estimators.cp.solvers import AlsOptions, iterate_cp
from jaxtensor.estimators.driver import resolve_initial_factors
from jaxtensor.estimators.tucker.fit import fit_hooi

# Pairs of n_iter_max and tol. A weak component that the unfoldings miss takes many sweeps.
_APPROXIMATE_HOOI, _APPROXIMATE_CORE, _CONVERGED = (25, 0.1), (20, 0.01), (500, None)


def as_components(source: Source, rank: Any, init: Any, key: Any) -> tuple[int, list[Array] | None]:
    """Return the number of components, and their given vectors or None for the spectral start."""
    count = as_integer(rank, "rank, the number of components,", 1)
    for mode, size in enumerate(source.shape):
        if count > size:
            raise ValueError(f"rank {count} exceeds the dimension of mode {mode}, {size}.")
    return count, as_initial_vectors(init, key, source, count)


def as_initial_vectors(init: Any, key: Any, source: Source, rank: int) -> list[Array] | None:
    """Return the non-zero vectors that `init` specifies, or None for the spectral start."""
    ranks = (rank,) * len(source.shape)
    start = resolve_initial_factors(init, key, source.shape, ranks, source.dtype)
    for factor in start or ():
        require_directions(factor, "init")
    return start


def initialize_vectors(
    source: Source, start: list[Array] | None, rank: int, is_approximate: bool
) -> list[Array]:
    """Return the given vectors at unit length, or else the spectral start.

    That finds the span of the components by HOOI, and then separates them within it. Unless
    `is_approximate`, both steps converge, so the start has the cheap derivative of their limits.
    """
    if start is not None:
        return [normalize_with_fallback(factor, factor)[0] for factor in start]
    ranks = (rank,) * len(source.shape)
    if rank == 1 and source.observed is None:
        exact = not is_approximate or len(ranks) == 2
        return source.compute_spectral_factors(ranks, sequential=True, exact=exact)
    hooi_limits, (n_iter_max, tol) = (
        (_APPROXIMATE_HOOI, _APPROXIMATE_CORE) if is_approximate else (_CONVERGED,) * 2
    )
    core, bases = fit_hooi(source, None, ranks, *hooi_limits, True).model
    if core.ndim == 2 or rank == 1:
        # The canonical core of a matrix is diagonal already.
        return bases
    options = AlsOptions(n_iter_max, tol, sequential=True, coupled=False)
    return list(map(matmul, bases, _diagonalize_core(core / compute_scale(core), options)))


def _diagonalize_core(core: Array, options: AlsOptions) -> list[Array]:
    """Return bases in which the core is nearly diagonal, taking the strongest component first."""
    rank = len(core)
    identity = jnp.eye(rank, dtype=core.dtype)
    # One candidate near each diagonal entry; the offset avoids saddle points of exact data.
    candidates = [identity + 0.1 * build_generic_basis(rank, rank, core.dtype)] * core.ndim

    def fit_strongest(source: Source, start: list[Array]) -> Fit:
        (weights, factors), info, residual_norm = iterate_cp(source, start, options)
        best = jnp.argmax(weights, keepdims=True)
        return Fit(CP(weights[best], [factor[:, best] for factor in factors]), residual_norm, info)

    def deflate(core: Array, _: None) -> tuple[Array, list[Array]]:
        fit = solve_with_derivative(fit_strongest, (Dense(core),), candidates, False)
        vectors = fit.model.factors
        deflated = project(core, [identity - vector * vector.T for vector in vectors])
        return deflated, [vector[:, 0] for vector in vectors]

    return [orthonormalize(rows.T) for rows in lax.scan(deflate, core, length=rank)[1]]
