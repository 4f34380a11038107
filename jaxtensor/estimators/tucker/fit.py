"""Tucker fits: the truncated higher-order SVD, and higher-order orthogonal iteration."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtensor.core.autodiff import flag_ties, solve_with_derivative
from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.data.source import Reader, ReadLimits, Source
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit, Objective
from jaxtensor.core.formats import Tucker
from jaxtensor.core.iterate import flag_non_finite, forbid_derivative, iterate
from jaxtensor.core.kernels import matmul, mode_product
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import normalize_with_fallback
from jaxtensor.core.linalg.subspace import (
    compute_leading_subspace,
    measure_subspace_change,
    refine_subspace,
)
from jaxtensor.core.status import Info, Status
from jaxtensor.core.validation.labels import get_mode_names
from jaxtensor.core.validation.options import (
    Rank,
    as_integer,
    as_tolerance,
    as_tucker_rank,
    require_choice,
)
from jaxtensor.estimators.driver import (
    UPDATES,
    align_start,
    as_source,
    finalize_fit,
    is_sequential,
    resolve_initial_factors,
)
from jaxtensor.estimators.masked.initialization import initialize_masked
from jaxtensor.estimators.masked.solvers import fit_masked_tucker


def hosvd(tensor: Any, rank: Rank, *, update: str = "parallel") -> Fit:
    """Fit a Tucker model from the leading singular vectors of each unfolding.

    Parameters
    ----------
    tensor
        A real array with two or more modes.
    rank
        One rank for all modes, or one per mode.
    update
        "parallel" unfolds the original tensor for every mode: the classical HOSVD. "sequential"
        compresses each mode before unfolding the next, which is faster.

    Returns
    -------
    Fit
        A `Tucker` model in canonical form. It is not a least-squares fit; `hooi` gives one.
    """
    source = as_source(tensor)
    if source.observed is not None:
        raise ValueError(
            "tensor has masked entries, and the HOSVD needs complete data. jt.hooi fits the same "
            "model to the observed entries."
        )
    ranks = as_tucker_rank(rank, source.shape, get_mode_names(tensor))
    require_choice(update, UPDATES, "update")
    fit = _fit_hosvd(source, ranks, update == "sequential")
    return finalize_fit(fit, source, tensor)


@jit(static_argnames=("rank", "sequential"))
def _fit_hosvd(source: Source, rank: tuple[int, ...], sequential: bool) -> Fit:
    source = source if source.is_differentiable else forbid_derivative(source)
    factors = source.compute_spectral_factors(rank, sequential, exact=True)
    reader, factors, state = source.open_reader(factors, ReadLimits(n_updates=0, n_reads=1))
    projected, state = reader.project(state, factors, len(rank) - 1)
    info = Info(jnp.int32(Status.CONVERGED), jnp.int32(0), jnp.zeros((), source.dtype))
    fit = _build_fit(reader, state, projected, factors, info)
    fit = flag_ties(fit, source, sequential, has_spectral_start=True, has_sweeps=False)
    return dataclasses.replace(fit, objective=Objective(least_squares=False))


def hooi(
    tensor: Any,
    rank: Rank,
    *,
    init: Any = "svd",
    n_iter_max: int = 200,
    tol: float | None = None,
    update: str = "sequential",
    mask: Any = None,
    key: Array | None = None,
) -> Fit:
    """Fit a Tucker model by least squares.

    A sweep replaces each factor by the leading left singular vectors of the tensor projected on
    the other factors. With `tol=0` or parallel updates the start and every sweep are exact.
    Otherwise only the limit matters, and cheaper block power steps reach the same fixed points.

    Parameters
    ----------
    tensor
        A real array with two or more modes.
    rank
        One rank for all modes, or one per mode.
    init
        "svd" (the HOSVD with the same `update`), "random" (needs `key`), a fit, a model, or a list
        of factors.
    n_iter_max
        The most sweeps to run.
    tol
        Stop once no subspace moves further than this in a sweep (Frobenius sin-theta), allowing
        for a slow contraction rate. The default is the square root of the float type's epsilon.
        0 runs exactly `n_iter_max` sweeps.
    update
        "sequential" uses each new factor at once. "parallel" updates all modes from the previous
        sweep, as in Algorithms 1 and 5 of Xia, Zhang and Zhou.
    mask
        True or 1 where an entry is observed, in any shape that broadcasts to the tensor's. The fit
        minimises the squares of those entries alone, as it does for a NumPy masked array. If a
        slice is poorly observed, it adds a ridge in proportion to the noise variance.
    key
        A JAX random key, for `init="random"`.

    Returns
    -------
    Fit
        A `Tucker` model in canonical form, with its residual and diagnostics.
    """
    source = as_source(tensor, mask)
    ranks = as_tucker_rank(rank, source.shape, get_mode_names(tensor))
    sequential = is_sequential(update, source)
    n_iter_max, tol = as_integer(n_iter_max, "n_iter_max", 0), as_tolerance(tol)
    init = align_start(init, tensor)
    start = resolve_initial_factors(init, key, source.shape, ranks, source.dtype)
    fit = fit_hooi(source, start, ranks, n_iter_max, tol, sequential)
    return finalize_fit(fit, source, tensor)


class HooiState(NamedTuple):
    """The factors, the data projected on all but the last, and the reader's state."""

    factors: list[Array]
    last_projection: Array
    state: Any


@jit(static_argnames=("rank", "n_iter_max", "tol", "sequential"))
def fit_hooi(
    source: Source,
    start: list[Array] | None,
    rank: tuple[int, ...],
    n_iter_max: int,
    tol: float | None,
    sequential: bool,
) -> Fit:
    """Run `hooi` on checked arguments. A start of None is the spectral one."""

    def solve(source: Any, start: list[Array] | None) -> Fit:
        factors = [orthonormalize(factor) for factor in start or ()]
        if not source.has_shared_gram:
            factors = factors or initialize_masked(source, rank)
            return fit_masked_tucker(source, factors, n_iter_max, tol)
        # For a matrix the exact start is already the solution.
        exact = _is_exact(n_iter_max, tol, sequential) or len(rank) == 2
        factors = factors or source.compute_spectral_factors(rank, sequential, exact)
        reader, final, info = iterate_tucker(
            source, factors, n_iter_max, tol, sequential, not start
        )
        return _build_fit(reader, final.state, final.last_projection, final.factors, info)

    is_truncated = tol == 0 or n_iter_max == 0
    fit = solve_with_derivative(solve, (source,), start, is_truncated)
    return flag_ties(fit, source, sequential, not start, n_iter_max > 0) if is_truncated else fit


def iterate_tucker(
    source: Source,
    start: list[Array],
    n_iter_max: int,
    tol: float | None,
    sequential: bool,
    is_spectral: bool = False,
) -> tuple[Reader, HooiState, Info]:
    """Sweep from orthonormal factors. The derivative is that of the executed sweeps."""
    exact, last = _is_exact(n_iter_max, tol, sequential), len(start) - 1
    # A sequential sweep ends on a projection with the final factors, which gives the core.
    needs_final_read = not sequential or n_iter_max == 0
    reader, start, state = source.open_reader(
        start, ReadLimits(n_iter_max, n_iter_max + needs_final_read)
    )

    def sweep(previous: HooiState) -> tuple[HooiState, Array]:
        factors, state, changes = list(previous.factors), previous.state, []
        for mode, old in enumerate(previous.factors):
            others = factors if sequential else previous.factors
            projected, state = reader.project(state, others, mode)
            matrix = unfold(projected, mode)
            factors[mode], change = _update_factor(matrix, old, exact, source.shape, is_spectral)
            state = reader.register_factor(state, mode, factors[mode])
            changes.append(change)
        return HooiState(factors, projected, state), jnp.max(jnp.stack(changes))

    placeholder = jnp.zeros((*(f.shape[1] for f in start[:last]), len(start[last])), source.dtype)
    (factors, projected, state), info = iterate(
        sweep,
        HooiState(start, placeholder, state),
        n_iter_max=n_iter_max,
        tol=tol,
        dtype=source.dtype,
    )
    if needs_final_read:
        projected, state = reader.project(state, factors, last)
    return reader, HooiState(factors, projected, state), info


def _is_exact(n_iter_max: int, tol: float | None, sequential: bool) -> bool:
    return tol == 0 or not sequential or n_iter_max == 0


def _update_factor(
    matrix: Array, old: Array, exact: bool, shape: tuple[int, ...], is_spectral: bool
) -> tuple[Array, Array]:
    """Return the next factor for a projected unfolding, and its distance from the old one."""
    size, rank = old.shape
    if rank == size:
        return old, jnp.zeros((), old.dtype)
    if exact:
        new = compute_leading_subspace(matrix, rank, exact=True)
        product = matmul(matrix.T, new)
        return new, measure_subspace_change(old, new, normalize_with_fallback(product, product)[1])
    # With no column to discard, a spectral start is a QR factor, whose columns have no order.
    is_ordered = is_spectral and matrix.shape[1] > rank
    new, singular_values = refine_subspace(matrix, old, math.prod(shape), is_ordered)
    return new, measure_subspace_change(old, new, singular_values)


def _build_fit(
    reader: Reader, state: Any, projected: Array, factors: Sequence[Array], info: Info
) -> Fit:
    """Assemble a fit from orthonormal factors and the data projected on all but the last."""
    core = mode_product(projected, factors[-1].T, len(factors) - 1)
    residual_norm = reader.compute_residual_norm(state, Tucker(core, list(factors)))
    model = canonicalize_tucker(Tucker(core, reader.map_to_data_coordinates(factors)))
    return Fit(model, residual_norm, flag_non_finite(info, core))
