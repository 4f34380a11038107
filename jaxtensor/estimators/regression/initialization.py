"""The spectral start of Tucker regression."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxtensor.core.data.source import Dense
from jaxtensor.core.kernels import compute_gram, compute_inner_products, matmul
from jaxtensor.core.linalg.contract import project
from jaxtensor.core.linalg.scaling import compute_scale, get_diagonal
from jaxtensor.estimators.regression.solvers import Problem
from jaxtensor.estimators.tucker.fit import iterate_tucker

_HOOI_SWEEPS, _HOOI_TOLERANCE = 10, 0.05
_WHITENING_ROUNDS, _MIN_SHRINKAGE = 2, 1e-3


def compute_spectral_start(problem: Problem, rank: tuple[int, ...]) -> list[Array]:
    """Return factors from HOOI of sum y_i X_i, as if every mode of X had been whitened.

    They are not orthonormal. Only that one tensor is transformed, never X.
    """
    cross, subsample = problem.design.compute_moments(problem.y, problem.centred)
    whiteners = _compute_whiteners(subsample)
    whitened = project(cross / compute_scale(cross), whiteners)
    source = Dense(whitened)
    start = source.compute_spectral_factors(rank, sequential=True, exact=len(rank) == 2)
    swept = iterate_tucker(source, start, _HOOI_SWEEPS, _HOOI_TOLERANCE, sequential=True)[1]
    return list(map(matmul, whiteners, swept.factors))


def _compute_whiteners(subsample: Array) -> list[Array]:
    """Whiten each mode in turn, twice: its covariance depends on the other modes' whitening."""

    def whiten(_: int, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        # Each step moves its mode to the back, which brings the next one to the front.
        entries, whiteners = carry[0], []
        for whitener in carry[1]:
            fibres = entries.reshape(len(whitener), -1)
            step = _compute_whitener(compute_gram(fibres), fibres.shape[1])
            entries = compute_inner_products(step, fibres).T
            whiteners.append(matmul(whitener, step))
        return entries.reshape(len(subsample), -1).T.reshape(-1), whiteners

    entries = jnp.moveaxis(subsample / compute_scale(subsample), 0, -1).reshape(-1)
    identities = [jnp.eye(size, dtype=entries.dtype) for size in subsample.shape[1:]]
    return lax.fori_loop(0, _WHITENING_ROUNDS, whiten, (entries, identities))[1]


def _compute_whitener(covariance: Array, n_fibres: float) -> Array:
    """Return W with W' covariance W near I. Correlations shrink by their noise fraction."""
    size = len(covariance)
    identity = jnp.eye(size, dtype=covariance.dtype)
    variances = get_diagonal(covariance) / compute_scale(covariance)
    # A slice that varies only by rounding gets no weight.
    is_varying = variances > (100 * jnp.finfo(covariance.dtype).eps) ** 2
    scales = is_varying * jnp.where(is_varying, variances, 1) ** -0.5
    correlation = covariance / compute_scale(covariance) * scales * scales[:, None]
    off_diagonal = correlation * (1 - identity)
    shrinkage = jnp.clip(size**2 / n_fibres / jnp.sum(off_diagonal**2), _MIN_SHRINKAGE, 1)
    root = jnp.linalg.cholesky(identity + (1 - shrinkage) * off_diagonal)
    whitener = scales[:, None] * solve_triangular(root, identity, lower=True).T
    return whitener / compute_scale(whitener)
