"""Random low-rank models."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, Tucker, compute_core_singular_values
from jaxtensor.core.kernels import matmul
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import normalize_columns
from jaxtensor.core.normal import draw_normal, draw_normal_arrays
from jaxtensor.core.validation.arrays import as_jax_array, is_traced, require_float32_range
from jaxtensor.core.validation.options import (
    Rank,
    as_integer,
    as_key,
    as_modes,
    as_numbers,
    as_shape,
    as_spikes,
    as_tucker_rank,
    as_weights,
    require_scale,
)


def tucker(
    key: Array, shape: Sequence[int], rank: Rank, strength: ArrayLike, *, dtype: DTypeLike = float
) -> Tucker:
    """Draw a Tucker model with uniformly distributed orthonormal factors and a Gaussian core.

    Parameters
    ----------
    key
        A JAX random key.
    shape
        The dimension of each mode.
    rank
        One rank for all modes, or one per mode.
    strength
        The smallest singular value over all unfoldings. The core is scaled to give it.
    dtype
        float32 or float64. The default follows JAX's `jax_enable_x64` setting.

    Returns
    -------
    Tucker
        A core of shape `rank`, and one factor of shape (dimension, rank) per mode.
    """
    shape = as_shape(shape)
    require_scale(strength, "strength", allow_zero=True)
    strength = _as_type(strength, dtype, "strength")
    return _draw_tucker(as_key(key), shape, as_tucker_rank(rank, shape), strength)


@jit(static_argnames=("shape", "rank"))
def _draw_tucker(
    key: Array, shape: tuple[int, ...], rank: tuple[int, ...], strength: Array
) -> Tucker:
    core, *columns = draw_normal_arrays(key, [rank, *zip(shape, rank, strict=True)], strength.dtype)
    weakest = jnp.min(jnp.concatenate(compute_core_singular_values(core)))
    return Tucker(core * (strength / weakest), [build_haar_basis(matrix) for matrix in columns])


def orthogonal_cp(
    key: Array,
    shape: Sequence[int],
    weights: ArrayLike | Sequence[float],
    *,
    dtype: DTypeLike = float,
) -> CP:
    """Draw a CP model whose vectors are uniformly distributed and orthonormal in each mode.

    Parameters
    ----------
    key
        A JAX random key.
    shape
        The dimension of each mode.
    weights
        One weight per component. A single number gives rank one.
    dtype
        float32 or float64. The default follows JAX's `jax_enable_x64` setting.

    Returns
    -------
    CP
        The given weights, and one factor of shape (dimension, len(weights)) per mode.
    """
    shape, weights = as_shape(shape), as_weights(weights, allow_zero=True)
    if len(weights) > min(shape):
        raise ValueError(f"shape {shape} has room for {min(shape)} weights, not {len(weights)}.")
    return _draw_orthogonal_cp(as_key(key), shape, _as_type(weights, dtype, "weights"))


@jit(static_argnames="shape")
def _draw_orthogonal_cp(key: Array, shape: tuple[int, ...], weights: Array) -> CP:
    columns = draw_normal_arrays(key, [(size, len(weights)) for size in shape], weights.dtype)
    return CP(weights, [build_haar_basis(matrix) for matrix in columns])


def cp(
    key: Array,
    shape: Sequence[int],
    rank: int,
    strength: ArrayLike | Sequence[float],
    *,
    congruence: ArrayLike | Sequence[float] = 0.0,
    nonnegative: bool | Sequence[int] = False,
    dtype: DTypeLike = float,
) -> CP:
    """Draw a CP model in which every pair of a mode's unit vectors has the same inner product.

    Parameters
    ----------
    key
        A JAX random key.
    shape
        The dimension of each mode.
    rank
        The number of components. In a mode of lower dimension no exact congruence exists: its
        vectors are independent, around a common direction that `congruence` weights.
    strength
        One weight for all components, or one for each.
    congruence
        The inner product, below 1 and above -1 / (rank - 1): one number, or one for each mode.
    nonnegative
        True, or the modes whose vectors are non-negative. Their congruence must be at least 0. At 0
        the vectors have disjoint supports, and above it they share a common baseline.
    dtype
        float32 or float64. The default follows JAX's `jax_enable_x64` setting.

    Returns
    -------
    CP
        Weights of shape (rank,), and one factor of shape (dimension, rank) per mode.
    """
    shape, rank = as_shape(shape), as_integer(rank, "rank", 1)
    modes = as_modes(nonnegative, len(shape), None, "nonnegative")
    weights, congruence = as_numbers(strength, "strength"), as_numbers(congruence, "congruence")
    for name, values, count in ("strength", weights, rank), ("congruence", congruence, len(shape)):
        if values.shape not in ((), (count,)):
            raise ValueError(f"{name} has shape {values.shape}; expected one number or {count}.")
    if not is_traced(weights) and not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError(f"strength must be finite and at least 0, not {weights}.")
    if not is_traced(congruence):
        _require_congruence(np.broadcast_to(congruence, len(shape)), shape, rank, modes)
    weights = _as_type(weights, dtype, "strength")
    return _draw_cp(as_key(key), shape, rank, modes, weights, jnp.asarray(congruence, dtype))


def _require_congruence(
    values: np.ndarray, shape: tuple[int, ...], rank: int, nonnegative: tuple[int, ...]
) -> None:
    for mode, value in enumerate(values):
        allows_negative = mode not in nonnegative and rank <= shape[mode]
        minimum = -1 / max(rank - 1, 1) if allows_negative else 0
        if not (minimum < value < 1 or value == 0):
            bound = f"above {minimum:.3g}" if allows_negative else "at least 0"
            raise ValueError(f"congruence of mode {mode} must be {bound} and below 1, not {value}.")


@jit(static_argnames=("shape", "rank", "nonnegative"))
def _draw_cp(
    key: Array,
    shape: tuple[int, ...],
    rank: int,
    nonnegative: tuple[int, ...],
    weights: Array,
    congruence: Array,
) -> CP:
    draws = draw_normal_arrays(key, [(size, rank + 1) for size in shape], weights.dtype)
    values = jnp.broadcast_to(congruence, len(shape))
    factors = [
        _build_congruent_vectors(draw[:, 1:], draw[:, :1], values[mode], mode in nonnegative)
        for mode, draw in enumerate(draws)
    ]
    return CP(jnp.broadcast_to(weights, rank), factors)


def _build_congruent_vectors(
    gaussian: Array, extra: Array, congruence: Array, is_nonnegative: bool
) -> Array:
    """Turn Gaussian columns, and one `extra` column, into unit vectors of this congruence."""
    size, rank = gaussian.shape
    if rank > size:
        common = normalize_columns(extra)[0] * jnp.sqrt(congruence)
        own = normalize_columns(gaussian)[0] * jnp.sqrt(1 - congruence)
        vectors = jnp.abs(common) + jnp.abs(own) if is_nonnegative else common + own
        return normalize_columns(vectors)[0]
    if is_nonnegative:
        # Disjoint supports make non-negative vectors orthogonal.
        is_in_support = jnp.argsort(extra, axis=0) % rank == jnp.arange(rank, dtype=jnp.int32)
        basis = normalize_columns(jnp.abs(gaussian) * is_in_support)[0]
    else:
        basis = build_haar_basis(gaussian)
    # The symmetric square root of the Gram matrix has no negative entry if congruence >= 0.
    own, total = jnp.sqrt(1 - congruence), jnp.sqrt(1 + (rank - 1) * congruence)
    return own * basis + (total - own) * jnp.mean(basis, axis=1, keepdims=True)


def spikes(
    key: Array,
    dimension: int,
    weights: ArrayLike | Sequence[float],
    correlations: ArrayLike = 0.0,
    order: int = 3,
    *,
    dtype: DTypeLike = float,
) -> CP:
    """Draw a symmetric CP model whose unit vectors have exactly the given inner products.

    Parameters
    ----------
    key
        A JAX random key.
    dimension
        The length of each vector.
    weights
        One weight per spike, of either sign.
    correlations
        The matrix of inner products, or one number for every pair.
    order
        The number of modes, at least 3.
    dtype
        float32 or float64. The default follows JAX's `jax_enable_x64` setting.

    Returns
    -------
    CP
        The given weights, and one factor of shape (dimension, len(weights)) repeated `order` times.
    """
    weights, correlations, order = as_spikes(weights, correlations, order, allow_zero=True)
    dimension = as_integer(dimension, "dimension", len(weights))
    weights = _as_type(weights, dtype, "weights")
    vectors = _draw_correlated_vectors(as_key(key), dimension, as_jax_array(correlations, dtype))
    return CP(weights, [vectors] * order)


@jit(static_argnames="dimension")
def _draw_correlated_vectors(key: Array, dimension: int, correlations: Array) -> Array:
    basis = build_haar_basis(draw_normal(key, (dimension, len(correlations)), correlations.dtype))
    return matmul(basis, jnp.linalg.cholesky(correlations).T)


def _as_type(values: Any, dtype: DTypeLike, name: str) -> Array:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, not {np.dtype(dtype)}.")
    if jax.dtypes.canonicalize_dtype(np.dtype(dtype)) == np.float32 and not is_traced(values):
        require_float32_range(np.asarray(values, float), name)
    return as_jax_array(values, dtype)


def build_haar_basis(gaussian: Array) -> Array:
    """Orthonormalise Gaussian columns in turn."""
    basis = orthonormalize(gaussian)
    # QR has its own sign convention; only a positive diagonal of R gives the Haar measure.
    return basis * jnp.where(jnp.sum(basis * gaussian, axis=0) < 0, -1, 1)
