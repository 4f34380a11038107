"""The least-squares fit of a symmetric CP model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.autodiff import attach_implicit_derivative, solve_with_derivative
from jaxtensor.core.canonical import canonicalize_symmetric
from jaxtensor.core.data.packed_symmetric import PackedSymmetric, as_symmetric, pack
from jaxtensor.core.data.source import Reader, ReadLimits, Source
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.iterate import flag_non_finite, iterate
from jaxtensor.core.kernels.thresholds import MIN_DIMENSION_PER_SLICE, MIN_SLICED_SIZE
from jaxtensor.core.linalg.scaling import compute_norm, compute_scale, normalize_columns
from jaxtensor.core.normal import draw_normal
from jaxtensor.core.pytree import pytree_dataclass
from jaxtensor.core.status import Info, Status
from jaxtensor.core.validation.arrays import as_factor, get_factors, is_traced, require_directions
from jaxtensor.core.validation.labels import align_vector
from jaxtensor.core.validation.options import as_integer, as_key, as_tolerance, require_choice
from jaxtensor.estimators.driver import align_start, finalize_fit
from jaxtensor.estimators.symmetric import solvers as steps
from jaxtensor.estimators.symmetric.derivative import compute_symmetric_tangents, symmetrize_tangent
from jaxtensor.estimators.symmetric.initialization import (
    compute_sliced_start,
    compute_spectral_start,
)
from jaxtensor.estimators.symmetric.solvers import (
    History,
    accelerate_step,
    apply_slices,
    create_history,
    run_surrogate_steps,
)

_MAX_HALVINGS = 12
# Gauss-Newton solves a dense system of rank^2 equations.
_MAX_GAUSS_NEWTON_RANK = 64


@pytree_dataclass
class PackedSource(Source, Reader):
    """A symmetric tensor held in memory."""

    packed: PackedSymmetric

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packed.shape

    @property
    def dtype(self) -> np.dtype:
        return self.packed.dtype

    def compute_symmetric_start(self, rank: int) -> tuple[Array, Array | None]:
        return compute_spectral_start(self.packed, rank)

    def compute_mttkrp(self, state: Any, factors: Sequence[Array], skip: int) -> tuple[Array, Any]:
        return self.packed.compute_mttkrp(factors[0]), state

    def compute_residual_norm(self, state: Any, model: Tucker | CP) -> Array:
        return self.packed.compute_residual_norm(model[0], model.factors[0])


@pytree_dataclass
class SlicedSource(PackedSource):
    """A tensor of order 3 whose state holds its slices along the vectors of the last read.

    A slice is the matrix T(v, ., .). It costs the same pass as the MTTKRP T(v, v, .), and also
    gives its derivative. The start returns slices instead of an MTTKRP.
    """

    def compute_symmetric_start(self, rank: int) -> tuple[Array, Array | None]:
        return compute_sliced_start(self.packed, rank)

    def compute_mttkrp(self, state: Any, factors: Sequence[Array], skip: int) -> tuple[Array, Any]:
        slices = self.packed.compute_slices(factors[0])
        return apply_slices(slices, factors[0]), slices


class Settings(NamedTuple):
    """The static options of a fit."""

    solver: str = "gauss-newton"
    damping: float = 1.0
    n_iter_max: int = 400
    tol: float | None = None

    @property
    def is_accelerated(self) -> bool:
        """Whether steps are extrapolated. A fixed or damped iteration keeps the plain steps."""
        return self.solver == "gauss-newton" and self.tol != 0 and self.damping == 1


def symmetric_cp(
    tensor: Any,
    rank: int,
    *,
    solver: str = "gauss-newton",
    init: Any = "svd",
    n_iter_max: int = 400,
    tol: float | None = None,
    damping: float = 1.0,
    n_restarts: int = 0,
    key: Array | None = None,
) -> Fit:
    """Fit a weighted sum of `rank` symmetric outer powers by least squares.

    Parameters
    ----------
    tensor : array_like of shape (dimension,) * order, or PackedSymmetric
        A symmetric tensor of order 3 or more.
    rank : int
        The number of spikes, at most the dimension.
    solver : {"gauss-newton", "fixed-point"}
        "fixed-point" is the flat(T) iteration (5.9) of Qi and Decurninge. "gauss-newton" has the
        same fixed points and the same cost a step, but also converges fast for correlated spikes.
    init : str, Fit, CP or array_like of shape (dimension, rank)
        "svd", "random" (needs `key`), or the initial vectors.
    n_iter_max : int
        The maximum number of passes over the tensor, after the start.
    tol : float, optional
        Stop once the KKT residual, relative to the weights, is this small. The default is
        eps^(2/3). 0 runs exactly `n_iter_max` steps, of one pass each.
    damping : float
        The fraction of each step to take, in (0, 1]. About 1.6 / order stops the fixed-point
        iteration from oscillating.
    n_restarts : int
        Further fits from random starts (needs `key`), run as one batch. The fit with the lowest
        loss is returned.
    key : Array, optional
        A JAX random key.

    Returns
    -------
    Fit
        A `CP` model in canonical form: weights of shape (rank,), and one factor of shape
        (dimension, rank) repeated `order` times. `info.residual` is the KKT residual.
    """
    if isinstance(tensor, Source):
        tensor.register_fit(symmetric=True)
    array = tensor if isinstance(tensor, Source) else as_symmetric(tensor)
    rank, dimension = as_integer(rank, "rank", 1), array.shape[0]
    if rank > dimension:
        raise ValueError(f"rank {rank} exceeds the dimension of each mode, {dimension}.")
    require_choice(solver, ("gauss-newton", "fixed-point"), "solver")
    if solver == "gauss-newton" and rank > _MAX_GAUSS_NEWTON_RANK:
        raise ValueError(f"above rank {_MAX_GAUSS_NEWTON_RANK}, use solver='fixed-point'.")
    if is_traced(damping) or not 0 < damping <= 1:
        raise ValueError(f"damping must be a fixed number in (0, 1], not {damping!r}.")
    n_iter_max = as_integer(n_iter_max, "n_iter_max", 0)
    n_random = as_integer(n_restarts, "n_restarts", 0)
    settings = Settings(solver, float(damping), n_iter_max, as_tolerance(tol))

    starts: list[Array] = []
    if isinstance(init, str):
        require_choice(init, ("svd", "random"), "init")
        n_random += init == "random"
    else:
        init = align_vector(align_start(init, tensor), tensor, 0, "init")
        starts.append(_as_initial_vectors(init, (dimension, rank)).astype(array.dtype)[None])
    if n_random:
        if key is None:
            raise ValueError("random starts need a key, such as key=jax.random.key(0).")
        starts.append(draw_normal(as_key(key), (n_random, dimension, rank), array.dtype))

    spectral = isinstance(init, str) and init == "svd"
    fit = _fit_symmetric(array, starts, rank, spectral, settings)
    return finalize_fit(fit, array, tensor)


def _as_initial_vectors(init: Any, shape: tuple[int, int]) -> Array:
    vectors = get_factors(init)
    if isinstance(vectors, Sequence) and getattr(vectors[0], "ndim", 0) == 2:
        vectors = vectors[0]
    vectors = as_factor(vectors, shape, "init")
    require_directions(vectors, "init")
    return vectors


@jit(static_argnames=("rank", "spectral", "settings"))
def _fit_symmetric(
    tensor: Any, starts: list[Array], rank: int, spectral: bool, settings: Settings
) -> Fit:
    def solve(tensor: Any, starts: list[Array]) -> Fit:
        if isinstance(tensor, Source):
            source, asymmetry = tensor, jnp.zeros((), tensor.dtype)
            if spectral + sum(map(len, starts)) > 1:
                raise ValueError("restarts would each draw other lazy noise; use n_restarts=0.")
        else:
            packed, asymmetry = pack(tensor)
            source = _create_source(packed, rank, settings)
        mttkrp = None
        if spectral:
            vectors, mttkrp = source.compute_symmetric_start(rank)
            starts = [vectors[None], *starts]
        best = fit_best_start(source, jnp.concatenate(starts), settings, mttkrp)
        weights, vectors, info, residual_norm = best
        status = jnp.where(asymmetry > 1, Status.NOT_SYMMETRIC.value, info.status)
        info = dataclasses.replace(info, status=status)
        model = canonicalize_symmetric(weights, vectors, len(source.shape))
        return Fit(model, residual_norm, flag_non_finite(info, jnp.append(weights, asymmetry)))

    is_truncated = settings.tol == 0 or settings.n_iter_max == 0
    data = (symmetrize_tangent(tensor) if is_truncated else tensor,)
    attach = functools.partial(attach_implicit_derivative, rule=compute_symmetric_tangents)
    fit = solve_with_derivative(solve, data, starts, is_truncated, attach)
    if isinstance(tensor, Source):
        return fit
    # Before convergence, the residual is not orthogonal to the model.
    entries = tensor.rows if isinstance(tensor, PackedSymmetric) else tensor
    scale = jax.lax.stop_gradient(compute_scale(fit.residual_norm + jnp.abs(fit.model.weights)))
    return dataclasses.replace(fit, data_norm=compute_norm(entries, scale))


def _create_source(packed: PackedSymmetric, rank: int, settings: Settings) -> PackedSource:
    """Return a source that reads slices if surrogate steps can replace passes."""
    is_large = packed.rows.size >= MIN_SLICED_SIZE
    is_thin = packed.shape[0] >= MIN_DIMENSION_PER_SLICE * rank
    has_surrogate = packed.order == 3 and settings.is_accelerated and settings.n_iter_max > 0
    return (SlicedSource if is_large and is_thin and has_surrogate else PackedSource)(packed)


def fit_best_start(
    source: Source, starts: Array, settings: Settings, first_mttkrp: Array | None = None
) -> tuple[Array, Array, Info, Array]:
    """Iterate from each start; return the best weights, vectors, diagnostics and residual norm.

    For a single start of unit vectors, `first_mttkrp` saves a pass over the tensor. For a
    `SlicedSource` it holds the vectors' slices.
    """
    if len(starts) == 1:
        return _fit_from_start(source, starts[0], settings, first_mttkrp)
    fits = jax.vmap(lambda start: _fit_from_start(source, start, settings, None))(starts)
    best = jnp.argsort(fits[-1])[0]
    return jax.tree.map(lambda leaf: leaf[best], fits)


def _fit_from_start(
    source: Source, start: Array, settings: Settings, mttkrp: Array | None
) -> tuple[Array, Array, Info, Array]:
    order, eps = len(source.shape), float(jnp.finfo(start.dtype).eps)
    limits = ReadLimits(settings.n_iter_max, settings.n_iter_max + 1, columnwise=True)
    vectors = normalize_columns(start / compute_scale(start))[0] if mttkrp is None else start
    reader, factors, state = source.open_reader([vectors] * order, limits)
    if mttkrp is None:
        mttkrp, state = reader.compute_mttkrp(state, factors, 0)
    elif isinstance(reader, SlicedSource):
        mttkrp, state = apply_slices(mttkrp, factors[0]), mttkrp
    scale, is_newton = compute_scale(mttkrp), settings.solver == "gauss-newton"
    compute_step = steps.compute_gauss_newton_step if is_newton else steps.compute_fixed_point_step
    default_tol = eps ** (2 / 3)

    def try_step(carry: tuple[steps.Point, Array, History | None, Any]) -> tuple[tuple, Array]:
        """Try one step. If the loss increases, Gauss-Newton rejects it and halves the next."""
        point, n_halvings, history, state = carry
        fraction = settings.damping * 0.5**n_halvings
        if isinstance(reader, SlicedSource) and history is not None:
            weights, vectors, history = run_surrogate_steps(
                point, history, state, scale, fraction, settings.tol or default_tol
            )
        else:
            step = compute_step(point, order)
            if history is not None:
                step, history = accelerate_step(history, point, step, order)
            weights, vectors = steps.apply_step(point, fraction * step)
        state = reader.register_factor(state, 0, vectors)
        mttkrp, state = reader.compute_mttkrp(state, [vectors] * order, 0)
        trial = steps.Point(weights, vectors, mttkrp / scale)
        if is_newton:
            before, after = steps.compute_loss(point, order), steps.compute_loss(trial, order)
            tolerance = max(1e-6, 100 * eps) * jnp.abs(before)
            is_worse = (after > before + tolerance) & (n_halvings < _MAX_HALVINGS)
            trial = jax.tree.map(functools.partial(jnp.where, is_worse), point, trial)
            n_halvings = jnp.where(is_worse, n_halvings + 1, 0)
        return (trial, n_halvings, history, state), steps.compute_kkt_residual(trial, order)

    first = steps.fit_weights(factors[0], mttkrp / scale, order)
    history = create_history(first) if settings.is_accelerated else None
    (point, _, _, state), info = iterate(
        try_step,
        (first, jnp.zeros((), start.dtype), history, state),
        n_iter_max=settings.n_iter_max,
        tol=settings.tol,
        dtype=start.dtype,
        default_tol=default_tol,
    )
    if settings.n_iter_max == 0:
        info = dataclasses.replace(info, residual=steps.compute_kkt_residual(point, order))
    model = CP(point.weights * scale, [point.vectors] * order)
    vectors = reader.map_to_data_coordinates(model.factors)[0]
    return model.weights, vectors, info, reader.compute_residual_norm(state, model)
