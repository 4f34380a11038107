"""CP fits with orthogonal components: least squares, and power iteration."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxtensor.core.autodiff import flag_ties, solve_with_derivative
from jaxtensor.core.canonical import canonicalize_cp
from jaxtensor.core.data.source import Source
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP
from jaxtensor.core.validation.options import as_integer, as_tolerance
from jaxtensor.estimators.cp.initialization import as_components, initialize_vectors
from jaxtensor.estimators.cp.solvers import AlsOptions, fit_from_vectors
from jaxtensor.estimators.driver import align_start, as_source, finalize_fit, is_sequential
from jaxtensor.estimators.tucker.fit import fit_hooi

_REFINEMENT_SWEEPS = 2


def orthogonal_cp(
    tensor: Any,
    rank: int,
    *,
    init: Any = "svd",
    n_iter_max: int = 200,
    tol: float | None = None,
    mask: Any = None,
    key: Array | None = None,
) -> Fit:
    """Fit a sum of `rank` outer products whose true vectors are orthogonal in each mode.

    Orthogonality gives the start. The sweeps are alternating least squares, and do not impose it,
    so the fitted vectors are orthogonal only up to their error. For a matrix, this is the SVD.

    Parameters
    ----------
    tensor
        A real array with two or more modes.
    rank
        The number of components, at most the smallest dimension.
    init
        "svd" (HOOI, and then a rotation that makes its core diagonal), "random" (needs `key`), a
        fit, a model, or a list of factors.
    n_iter_max
        The most sweeps to run, after the start.
    tol
        Stop once no mode's vectors move further than this in a sweep (root sum of squared sines),
        allowing for a slow contraction rate. The default is the square root of the float type's
        epsilon. 0 runs `n_iter_max` sweeps.
    mask
        True or 1 where an entry is observed, in any shape that broadcasts to the tensor's. The fit
        minimises the squares of those entries alone, as it does for a NumPy masked array. If a
        slice is poorly observed, it adds a ridge in proportion to the noise variance.
    key
        A JAX random key, for `init="random"`.

    Returns
    -------
    Fit
        A `CP` model in canonical form, with its residual and diagnostics.
    """
    source = as_source(tensor, mask)
    rank, start = as_components(source, rank, align_start(init, tensor), key)
    options = AlsOptions(as_integer(n_iter_max, "n_iter_max", 0), as_tolerance(tol), True, True)
    return finalize_fit(fit_orthogonal_cp(source, start, rank, options), source, tensor)


@jit(static_argnames=("rank", "options"))
def fit_orthogonal_cp(
    source: Source, start: list[Array] | None, rank: int, options: AlsOptions
) -> Fit:
    """Run `orthogonal_cp` on checked arguments. A start of None is the spectral one."""
    is_truncated = options.tol == 0 or options.n_iter_max == 0

    def solve(source: Source, start: list[Array] | None) -> Fit:
        vectors = initialize_vectors(source, start, rank, is_approximate=not is_truncated)
        return fit_from_vectors(source, vectors, options)

    if len(source.shape) > 2:
        fit = solve_with_derivative(solve, (source,), start, is_truncated)
        return flag_ties(fit, source, True, start is None, False) if is_truncated else fit
    # Least squares alone leaves the components of a matrix free to mix.
    fit = fit_hooi(source, start, (rank, rank), options.n_iter_max, options.tol, True)
    model = canonicalize_cp(CP(jnp.diagonal(fit.model.core), fit.model.factors))
    return dataclasses.replace(fit, model=model)


def power_iteration(
    tensor: Any,
    rank: int = 1,
    *,
    init: Any = "svd",
    n_iter_max: int | None = None,
    tol: float | None = None,
    update: str = "sequential",
    mask: Any = None,
    key: Array | None = None,
) -> Fit:
    """Replace each vector, in turn, by the tensor contracted with its component's other vectors.

    At rank one this is the least-squares fit, and with `tol=0, update="parallel"` Algorithm 4 of
    Xia, Zhang and Zhou. At a higher rank those options give their Algorithm 3: either refines the
    components separately, so a weak one converges to a strong one. The defaults subtract the other
    components first. With a mask this is `orthogonal_cp`.

    Parameters
    ----------
    tensor
        A real array with two or more modes.
    rank
        The number of components, at most the smallest dimension.
    init
        "svd", "random" (needs `key`), a fit, a model, or a list of factors. "svd" is the HOSVD at
        rank one, and otherwise the start of `orthogonal_cp`.
    n_iter_max
        The most sweeps to run. The default is 200 at rank one or with a mask, and otherwise 2.
    tol
        Stop once no mode's vectors move further than this in a sweep (root sum of squared sines),
        allowing for a slow contraction rate. The default is the square root of the float type's
        epsilon. 0 runs `n_iter_max` sweeps.
    update
        "sequential" uses each new vector at once; "parallel" those of the previous sweep.
    mask
        True or 1 where an entry is observed, in any shape that broadcasts to the tensor's. The fit
        minimises the squares of those entries alone, as it does for a NumPy masked array. If a
        slice is poorly observed, it adds a ridge in proportion to the noise variance.
    key
        A JAX random key, for `init="random"`.

    Returns
    -------
    Fit
        A `CP` model in canonical form.
    """
    source = as_source(tensor, mask)
    rank, start = as_components(source, rank, align_start(init, tensor), key)
    sequential, needs_als = is_sequential(update, source), not source.has_shared_gram
    if n_iter_max is None:
        n_iter_max = 200 if rank == 1 or needs_als else _REFINEMENT_SWEEPS
    tol = as_tolerance(tol)
    coupled = needs_als or (rank > 1 and sequential and tol != 0)
    options = AlsOptions(as_integer(n_iter_max, "n_iter_max", 0), tol, sequential, coupled)
    fit = (fit_orthogonal_cp if needs_als else _fit_power)(source, start, rank, options)
    return finalize_fit(fit, source, tensor)


@jit(static_argnames=("rank", "options"))
def _fit_power(source: Source, start: list[Array] | None, rank: int, options: AlsOptions) -> Fit:
    is_truncated = options.tol == 0 or options.n_iter_max <= (_REFINEMENT_SWEEPS if rank > 1 else 0)

    def solve(source: Source, start: list[Array] | None) -> Fit:
        if start is None and rank == 1 and not options.sequential:
            ranks = (1,) * len(source.shape)
            start = source.compute_spectral_factors(ranks, sequential=False, exact=True)
        vectors = initialize_vectors(source, start, rank, is_approximate=not is_truncated)
        return fit_from_vectors(source, vectors, options)

    fit = solve_with_derivative(solve, (source,), start, is_truncated)
    sequential = options.sequential or rank > 1
    return flag_ties(fit, source, sequential, start is None, False) if is_truncated else fit
