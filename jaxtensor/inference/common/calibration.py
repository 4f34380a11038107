"""Finite-sample error of Tucker factors under iid noise, and the signal threshold for a claim.

A `core` is canonical and in units of the noise. The formulas are heuristic, and are in
docs/methods.md. Their constants were fitted to simulations, and checked on other seeds and shapes.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.formats import count_tucker_parameters
from jaxtensor.core.kernels import matmul, mode_product
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.orthogonal import eigh
from jaxtensor.core.linalg.scaling import compute_norm, compute_scale, get_diagonal

FIXED_POINT_STEPS = 10
# At most this share of a squared singular value is attributed to fitted noise.
MAX_NOISE_SHARE = 0.5
# Far too weak for a claim; it only keeps the arithmetic finite.
MIN_STRENGTH = 1e-3
MIN_MARGIN = 1.1
_FALSE_CLAIM_RATE = 1e-5
# Regions widen within this many standard errors of the threshold, at most by this many times the
# relative standard error.
_WIDENING_RANGE, _WIDENING_GAIN = 1.45, 7.0
_ENTRY_WIDENING_POWER = 1 / 8
# Student's 97.5% quantile is about the normal one times 1 + this / df.
_QUANTILE_SLOPE = 1.21
_ROUNDING_BOUND = 3  # The residual of exact data can exceed the typical rounding error.


def count_residual_df(shape: Sequence[int], rank: Sequence[int]) -> int:
    """Return the number of entries less the number of free parameters."""
    return math.prod(shape) - count_tucker_parameters(shape, rank)


def estimate_rounding_error(signal_norm: Array) -> Array:
    """Return the error that rounding gives one coordinate of a fit of this norm."""
    return 8 * jnp.finfo(signal_norm.dtype).eps * signal_norm


def is_exact(sigma: Array | float, signal_norm: Array, count: int) -> Array:
    """Whether `sigma` is only the rounding of `count` entries, as for noise-free data."""
    return sigma <= _ROUNDING_BOUND * estimate_rounding_error(signal_norm) / math.sqrt(count)


def floor_sigma(sigma: Array, signal_norm: Array, count: int) -> Array:
    """Return `sigma` or, for exact data, a level against which the fit's rounding is small."""
    bound = _ROUNDING_BOUND * estimate_rounding_error(signal_norm)
    floor = jnp.maximum(bound, jnp.finfo(sigma.dtype).tiny)
    return jnp.where(is_exact(sigma, signal_norm, count), floor, sigma)


def compute_noise_unit(core: Array, sigma: Array, shape: Sequence[int]) -> Array:
    """Return `floor_sigma` for a core, or for CP weights, in the data's units."""
    return floor_sigma(sigma, compute_norm(core, compute_scale(core)), math.prod(shape))


def compute_strengths(core: Array) -> list[Array]:
    """Return each unfolding's singular values, which in canonical form are its row norms."""
    norms = [jnp.linalg.norm(unfold(core, mode), axis=1) for mode in range(core.ndim)]
    return [jnp.maximum(values, MIN_STRENGTH) for values in norms]


def compute_error_roots(core: Array, shape: Sequence[int]) -> tuple[list[Array], list[Array]]:
    """Return each mode's root B, and its singular values less their bias.

    B'B is the covariance of a row of the factor's error outside its subspace.
    The large-sample B is diag(1 / strengths). It is too small, because the fitted strengths
    include noise that the other factors were fitted to.
    """
    rank, values = core.shape, compute_strengths(core)
    modes, size = list_estimated_modes(shape, rank), max(rank)

    def compute_noise_shares(inflations: Array) -> list[Array]:
        # Each mode's error enters the shares of all other modes through the same product.
        inflated = {}
        for k in modes:
            covariance = inflations[k, : rank[k], : rank[k]] / jnp.outer(values[k], values[k])
            inflated[k] = mode_product(core, (shape[k] - rank[k]) * covariance, k)
        shares = []
        for j, value in enumerate(values):
            noise_gram = _count_noise_columns(rank, j) * jnp.eye(rank[j], dtype=core.dtype)
            if j in modes and (others := [inflated[k] for k in modes if k != j]):
                noise_gram += matmul(unfold(sum(others[1:], others[0]), j), unfold(core, j).T)
            shares.append(noise_gram / jnp.outer(value, value))
        return shares

    def update_inflations(_: int, inflations: Array) -> Array:
        shares = [jnp.pad(s, (0, size - len(s))) for s in compute_noise_shares(inflations)]
        return jax.vmap(_compute_inflation)(jnp.stack(shares))

    identities = jnp.tile(jnp.eye(size, dtype=core.dtype), (core.ndim, 1, 1))
    inflations = lax.fori_loop(0, FIXED_POINT_STEPS, update_inflations, identities)
    roots = [inflations[j, : rank[j], : rank[j]] / values[j] for j in range(core.ndim)]
    corrected = []
    for j, (value, shares) in enumerate(zip(values, compute_noise_shares(inflations), strict=True)):
        share = get_diagonal(shares) + (shape[j] - rank[j]) / value**2
        corrected.append(value * jnp.sqrt(jnp.maximum(1 - share, 0)))
    return roots, corrected


def compute_signal_margins(core: Array, shape: Sequence[int]) -> Array:
    """Return each mode's smallest ratio of a singular value to what pure noise would give it."""
    rank, values = core.shape, compute_strengths(core)
    whitened = _whiten_mode_pairs(core, shape)
    margins = [jnp.full((), jnp.inf, core.dtype)] * core.ndim
    for mode in list_estimated_modes(shape, rank):
        edge = math.sqrt(shape[mode] - rank[mode] + 1) + math.sqrt(_count_noise_columns(rank, mode))
        relative_edge = edge / values[mode]
        for (target, other), pair in whitened.items():
            if target == mode:
                coupling = jnp.linalg.norm(unfold(pair, mode), axis=1)
                relative_edge += math.sqrt(shape[other] - rank[other]) * coupling
        margins[mode] = 1 / jnp.max(relative_edge)
    return jnp.stack(margins)


def list_estimated_modes(shape: Sequence[int], rank: Sequence[int]) -> list[int]:
    """Return the modes whose subspace is not the whole space."""
    return [mode for mode in range(len(shape)) if rank[mode] < shape[mode]]


def reshape_for_mode(vector: Array, mode: int, order: int) -> Array:
    """Shape a vector to broadcast along one mode."""
    return vector.reshape([-1 if axis == mode else 1 for axis in range(order)])


def _count_noise_columns(rank: Sequence[int], mode: int) -> int:
    return math.prod(rank) // rank[mode] - rank[mode]


def _whiten_mode_pairs(core: Array, shape: Sequence[int]) -> dict[tuple[int, int], Array]:
    """Return the core divided by the singular values of two modes, for each ordered pair."""
    scales = [
        reshape_for_mode(values, mode, core.ndim)
        for mode, values in enumerate(compute_strengths(core))
    ]
    pairs = itertools.permutations(list_estimated_modes(shape, core.shape), 2)
    return {(j, k): core / (scales[j] * scales[k]) for j, k in pairs}


def _compute_inflation(noise_share: Array) -> Array:
    """Return inverse(I - noise_share), with the share's eigenvalues capped."""
    values, vectors = eigh(noise_share)
    return matmul(vectors / (1 - jnp.minimum(values, MAX_NOISE_SHARE)), vectors.T)


def compute_required_margin(
    shape: Sequence[int], rank: Sequence[int], df: int | None = None
) -> float:
    """Return the margin that pure noise almost never reaches.

    In a small tensor the estimate of sigma can fall far below the truth, which inflates the margin.
    """
    from scipy.special import chdtri

    df = max(count_residual_df(shape, rank) if df is None else df, 1)
    margin = math.sqrt(df / chdtri(float(df), 1 - _FALSE_CLAIM_RATE))
    if len(list_estimated_modes(shape, rank)) <= 2:
        # Noise in a matrix reaches its edge on average; in higher orders it stays a tenth below.
        margin *= 1 + 1 / sum(map(math.sqrt, shape))
    return max(margin, MIN_MARGIN)


def interpolate_required_margin(
    shape: Sequence[int], rank: Sequence[int], df: Array | int, dtype: np.dtype
) -> Array:
    """Return `compute_required_margin`, interpolated where a mask makes `df` an array."""
    if isinstance(df, int):
        return jnp.asarray(compute_required_margin(shape, rank, df), dtype)
    grid = np.unique(np.geomspace(1, 4096, 64).round())
    margins = [compute_required_margin(shape, rank, int(count)) for count in grid]
    return jnp.interp(df, grid.astype(dtype), np.array(margins, dtype))


def compute_interval_inflation(df: Array, interval_df: float) -> Array:
    """Return the factor on a standard error that gives a t interval `df`, not `interval_df`."""
    return 1 + _QUANTILE_SLOPE * (1 / df - 1 / interval_df)


def compute_outlier_discount(factors: Sequence[Array], kurtosis: Array | float) -> Array:
    """Return the factor on the margin: under heavy tails, one outlier can mimic a component."""
    size = math.prod(map(len, factors))
    max_leverage = math.prod(compute_scale(jnp.sum(factor**2, axis=1)) for factor in factors)
    is_heavy_tailed = kurtosis > 3 + 5 * math.sqrt(24 / size)
    return jnp.sqrt(jnp.maximum(1 - is_heavy_tailed * max_leverage, 1e-6))


def compute_widening(
    weakest: Array, margin: Array, required_margin: Array | float, df: Array | float
) -> Array:
    """Return the factor that restores a mode's coverage just above the threshold.

    Fits that barely pass tend to be those whose weakest singular value was overestimated.
    `weakest` is that value in units of the noise.
    """
    relative_error = jnp.sqrt(1 / weakest**2 + 1 / (2.0 * jnp.maximum(1.0 * df, 1)))
    threshold_distance = (1 - required_margin / margin) / relative_error
    proximity = jnp.clip(1 - threshold_distance / _WIDENING_RANGE, 0, 1)
    return 1 + _WIDENING_GAIN * relative_error * proximity


def compute_entry_widening(widenings: Array) -> Array:
    """Return the factor on entries' standard errors. Selection harms them less than regions."""
    return compute_scale(widenings) ** _ENTRY_WIDENING_POWER
