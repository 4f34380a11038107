"""What a fit converges to, given the truth."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.packed_symmetric import pack_model
from jaxtensor.core.executables import jit
from jaxtensor.core.iterate import forbid_derivative
from jaxtensor.core.kernels import matmul
from jaxtensor.core.linalg.solve import invert_matrix
from jaxtensor.core.precision import call_in_float64
from jaxtensor.core.validation.options import as_integer, as_spikes, require_choice
from jaxtensor.estimators.symmetric.fit import PackedSource, Settings, fit_best_start
from jaxtensor.estimators.symmetric.initialization import compute_spectral_start
from jaxtensor.spiked.equations import (
    Equations,
    Limit,
    Theory,
    Truth,
    as_theory,
    attach_root_derivative,
    compute_coupling,
    compute_residuals,
    compute_stability,
    is_optimum,
    pack,
    solve_newton,
    unpack,
)

_N_ANGLES = 4096
# A larger move of an overlap or an alignment may have jumped to another branch.
_MAX_MOVE = 0.05
_MIN_RELATIVE_STEP = 1e-10
_MAX_ATTEMPTS = 1000


class Prediction(NamedTuple):
    """The limit of a fit as the dimension grows. Where none exists, the numbers are NaN.

    Attributes
    ----------
    weights
        The fitted weights (gamma), by decreasing magnitude.
    overlaps
        The inner products of the fitted vectors (Rvv).
    alignments
        The inner products of true vectors, by row, with fitted ones, by column (Ruv).
    loss
        The residual sum of squares less the squared norm of the noise. Lower is a better fit.
    stability
        Below 1 while the fit is informative, and 1 at the spectral edge.
    exists
        Whether the branch exists at this signal strength.
    is_optimum
        Whether it is a local optimum of the loss, rather than a saddle.
    """

    weights: Array
    overlaps: Array
    alignments: Array
    loss: Array
    stability: Array
    exists: Array
    is_optimum: Array


def predict(
    weights: Any,
    correlations: Any,
    order: int,
    *,
    rank: int | None = None,
    method: str = "calibrated",
) -> Prediction:
    """Solve the alignment equations. Works under jit, vmap and grad.

    Parameters
    ----------
    weights : array_like, shape (n_spikes,)
        The true weights, of either sign, in units where the noise is X / sqrt(N).
    correlations : float or array_like, shape (n_spikes, n_spikes)
        The inner products of the true vectors, or one number for every pair.
    order : int
        The number of modes, at least 3.
    rank : int, optional
        The number of spikes fitted, by default all. With fewer, this follows the branch that starts
        at the best noise-free fit of that rank.
    method : {"calibrated", "asymptotic"}
        "asymptotic" uses the published equations.

    Returns
    -------
    Prediction
        `weights` of shape (rank,), `overlaps` of shape (rank, rank), `alignments` of shape
        (n_spikes, rank), and scalar diagnostics.
    """
    weights, correlations, order = as_spikes(weights, correlations, order)
    rank = len(weights) if rank is None else as_integer(rank, "rank", 1)
    if rank > len(weights):
        raise ValueError(f"rank {rank} exceeds the number of true spikes, {len(weights)}.")
    bound = functools.partial(_predict, rank=rank, theory=as_theory(order, method))
    return call_in_float64(bound, Truth(weights, correlations))


def one_signal_branches(weights: Any, correlation: Any, order: int) -> Prediction:
    """Return every limit of a rank-one fit to two spikes, optima and saddles, best fit first.

    The two methods agree at rank one.

    Parameters
    ----------
    weights : array_like, shape (2,)
        The true weights, in units where the noise is X / sqrt(N).
    correlation : float
        The inner product of the two true vectors.
    order : int
        The number of modes, at least 3.

    Returns
    -------
    Prediction
        Each field has a leading axis of length `order`, the maximum number of branches; `exists`
        marks the valid ones.
    """
    weights, correlations, order = as_spikes(weights, correlation, order)
    if len(weights) != 2:
        raise ValueError(f"one_signal_branches needs two weights, not {len(weights)}.")
    bound = functools.partial(_find_branches, theory=Theory(order))
    return call_in_float64(bound, Truth(weights, correlations))


def threshold(
    ratios: Any, correlations: Any, order: int, *, until: str = "stable", method: str = "calibrated"
) -> Array:
    """Return the smallest weight, in magnitude, at which a fit can recover all the spikes.

    This is where a good critical point exists, not where an algorithm can find it.

    Parameters
    ----------
    ratios : array_like, shape (n_spikes,)
        The weights, up to a common factor.
    correlations : float or array_like, shape (n_spikes, n_spikes)
        The inner products of the true vectors, or one number for every pair.
    order : int
        The number of modes, at least 3.
    until : {"stable", "edge"}
        "stable" ends where the solution stops being a local optimum. "edge" continues it as a
        saddle, until it reaches the spectral edge or a fold.
    method : {"calibrated", "asymptotic"}
        "asymptotic" uses the published equations.

    Returns
    -------
    Array, shape ()
        The threshold of the weakest weight, in units where the noise is X / sqrt(N).
    """
    ratios, correlations, order = as_spikes(ratios, correlations, order)
    require_choice(until, ("stable", "edge"), "until")
    theory = as_theory(order, method)
    bound = functools.partial(_compute_threshold, theory=theory, optimum_only=until == "stable")
    return call_in_float64(bound, Truth(ratios, correlations))


@jit(static_argnames=("rank", "theory"))
def _predict(truth: Truth, rank: int, theory: Theory) -> Prediction:
    return _continue_to_full_noise(
        _fit_noise_free(lax.stop_gradient(truth), rank, theory.order), truth, theory
    )


@jit(static_argnames=("theory", "optimum_only"))
def _compute_threshold(truth: Truth, theory: Theory, optimum_only: bool) -> Array:
    truth = forbid_derivative(truth)
    truth = truth._replace(weights=truth.weights / jnp.min(jnp.abs(truth.weights)))
    start = _fit_noise_free(truth, len(truth.weights), theory.order)
    return 1 / _continue_solution(start, truth, theory, math.inf, optimum_only)[1]


def _fit_noise_free(truth: Truth, rank: int, order: int) -> Limit:
    """Return the best noise-free fit of this rank."""
    strongest = jnp.argsort(-jnp.abs(truth.weights))[:rank]
    if rank == len(truth.weights):
        alignments = truth.correlations[:, strongest]
        weights, overlaps = truth.weights[strongest], alignments[strongest]
        return _build_limit(weights, overlaps, alignments, order)
    spikes = jnp.linalg.cholesky(truth.correlations).T
    packed = pack_model(truth.weights, spikes, order)
    starts = jnp.stack([spikes[:, strongest], compute_spectral_start(packed, rank)[0]])
    weights, vectors, _, _ = fit_best_start(PackedSource(packed), starts, Settings())
    ranking = jnp.argsort(-jnp.abs(weights))
    return _align_signs(weights[ranking], vectors[:, ranking], spikes, order)


def _align_signs(weights: Array, vectors: Array, spikes: Array, order: int) -> Limit:
    """Sign each vector so that its largest alignment is positive, as it is at full rank."""
    alignments = matmul(spikes.T, vectors)
    signs = jnp.where(jnp.max(alignments, axis=0) + jnp.min(alignments, axis=0) < 0, -1.0, 1.0)
    overlaps = matmul(vectors.T, vectors) * jnp.outer(signs, signs)
    return _build_limit(weights * signs**order, overlaps, alignments * signs, order)


def _continue_to_full_noise(start: Limit, truth: Truth, theory: Theory) -> Prediction:
    fixed, (true_rank, rank), order = lax.stop_gradient(truth), start.alignments.shape, theory.order
    limit, level = _continue_solution(start, fixed, theory, 1.0, optimum_only=False)
    exists = level == 1
    optimum = exists & is_optimum(limit, fixed, order)
    point = attach_root_derivative(_build_equations(theory, rank), pack(limit), (truth, level))
    weights, overlaps, alignments, resolvent = unpack(point, true_rank, rank)

    def compute_squared_norm(weights: Array, overlaps: Array) -> Array:
        return matmul(weights, matmul(overlaps**order, weights))

    loss = compute_squared_norm(*truth) - compute_squared_norm(weights, overlaps)
    stability = compute_stability(resolvent, compute_coupling(weights, overlaps, theory))
    values, mask = (weights, overlaps, alignments, loss, stability), jnp.where(exists, 1, jnp.nan)
    return Prediction._make([*(value * mask for value in values), exists, optimum])


@jit(static_argnames="theory")
def _find_branches(truth: Truth, theory: Theory) -> Prediction:
    """Find the signal's eigenvectors on the circle spanned by the spikes, and follow each."""
    (weights, correlations), order = lax.stop_gradient(truth), theory.order
    spikes = jnp.linalg.cholesky(correlations).T

    def to_vector(angle: Array) -> Array:
        return jnp.stack([jnp.cos(angle), jnp.sin(angle)])

    def evaluate_signal(angle: Array) -> Array:
        return matmul(weights, matmul(to_vector(angle), spikes) ** order)

    is_increasing = jax.vmap(lambda angle: jax.grad(evaluate_signal)(angle) > 0)
    # The offset keeps the grid off the roots that symmetry puts at round angles.
    grid = jnp.linspace(0, math.pi, _N_ANGLES + 1) - 1e-4
    signs = is_increasing(grid)
    crossings = signs[:-1] != signs[1:]
    cells = jnp.argsort(~crossings)[:order]

    def bisect(k: Array, left: Array) -> Array:
        middle = left + math.pi / _N_ANGLES * 0.5 ** (k + 1)
        return jnp.where(is_increasing(middle) == signs[cells], middle, left)

    angles = jnp.where(crossings[cells], lax.fori_loop(0, 45, bisect, grid[cells]), jnp.nan)

    def follow_branch(angle: Array) -> Prediction:
        start = _align_signs(evaluate_signal(angle)[None], to_vector(angle)[:, None], spikes, order)
        return _continue_to_full_noise(start, truth, theory)

    branches = jax.vmap(follow_branch)(angles)
    ranking = jnp.argsort(branches.loss)
    return jax.tree.map(lambda field: field[ranking], branches)


class _Path(NamedTuple):
    point: Array
    level: Array
    step: Array
    n_attempts: Array


def _build_limit(weights: Array, overlaps: Array, alignments: Array, order: int) -> Limit:
    """Complete a critical point of the noise-free loss."""
    return Limit(weights, overlaps, alignments, invert_matrix(overlaps ** (order - 1)))


def _build_equations(theory: Theory, rank: int) -> Equations:
    """Return the equations in the packed unknowns, given the truth and the noise level."""

    def equations(point: Array, given: tuple[Truth, Array]) -> Array:
        truth, level = given
        return compute_residuals(unpack(point, len(truth.weights), rank), truth, theory, level**2)

    return equations


def _continue_solution(
    start: Limit, truth: Truth, theory: Theory, target: float, optimum_only: bool
) -> tuple[Limit, Array]:
    """Raise the noise's standard deviation towards `target` while the branch exists.

    Returns the last solution and its noise level.
    """
    true_rank, rank = start.alignments.shape
    scale, equations = jnp.min(jnp.abs(start.weights)), _build_equations(theory, rank)

    def try_step(path: _Path) -> _Path:
        level = jnp.minimum(path.level + path.step, target)
        point, found = solve_newton(equations, path.point, (truth, level), n_steps=12)
        limit = unpack(point, true_rank, rank)
        coupling = level**2 * compute_coupling(limit.weights, limit.overlaps, theory)
        move = jnp.abs(point - path.point)[rank : rank * (rank + 1) // 2 + true_rank * rank]
        valid = found & (jnp.max(move) <= _MAX_MOVE)
        valid &= compute_stability(limit.resolvent, coupling) < 1
        if optimum_only:
            valid &= is_optimum(limit, truth, theory.order, level**2)
        return _Path(
            jnp.where(valid, point, path.point),
            jnp.where(valid, level, path.level),
            jnp.where(valid, path.step, path.step / 2),
            path.n_attempts + 1,
        )

    def should_continue(path: _Path) -> Array:
        is_active = (path.step > _MIN_RELATIVE_STEP * scale) & (path.n_attempts < _MAX_ATTEMPTS)
        return is_active & (path.level < target)

    first = _Path(pack(start), 0 * scale, scale / 8, jnp.int32(0))
    end = lax.while_loop(should_continue, try_step, first)
    return unpack(end.point, true_rank, rank), end.level
