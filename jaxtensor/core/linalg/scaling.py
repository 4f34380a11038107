"""Norms, distances and normalisation that are safe at any scale and batch on every platform."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.executables import use_default_promotion
from jaxtensor.core.kernels import expand_first_mode, sum_entries, sum_squared_residuals
from jaxtensor.core.kernels.thresholds import MAX_SINGLE_REDUCTION_SIZE


def compute_scale(array: Array) -> Array:
    """Return the largest absolute entry, or 1 for zeros: a divisor that keeps squares in range.

    It does not detect NaN, which the maximum of a large array can skip on CPU.
    """
    largest = _compute_largest_magnitude(array) if jnp.ndim(array) else jnp.abs(array)
    return jnp.where(largest == 0, 1, largest)


@jax.custom_jvp
def _compute_largest_magnitude(array: Array) -> Array:
    # Two passes are faster than storing the absolute values.
    is_large = array.size > MAX_SINGLE_REDUCTION_SIZE
    return jnp.maximum(jnp.max(array), -jnp.min(array)) if is_large else jnp.max(jnp.abs(array))


@_compute_largest_magnitude.defjvp
def _largest_magnitude_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """JAX's rule gives NaN if XLA recomputes the entries, and none equals the maximum exactly."""
    (array,), largest = primals, _compute_largest_magnitude(*primals)
    is_largest = jnp.abs(array) >= (1 - 8 * jnp.finfo(array.dtype).eps) * largest
    count = jnp.maximum(jnp.sum(is_largest, dtype=array.dtype), 1)
    return largest, jnp.sum(is_largest * jnp.sign(array) * tangents[0]) / count


def invert_resolved(values: Array, power: int = 1) -> Array:
    """Invert magnitudes raised to `power`; those at the level of rounding error give 0."""
    relative_cutoff = (30 * jnp.finfo(values.dtype).eps) ** power
    is_resolved = jnp.abs(values) > relative_cutoff * compute_scale(values)
    return is_resolved / jnp.where(is_resolved, values, 1)


@jax.custom_jvp
def compute_norm(array: Array, scale: Array) -> Array:
    """Return the Frobenius norm of an array whose entries are not far above `scale`."""
    return scale * jnp.sqrt(sum_entries(jnp.square(array / scale)))


@compute_norm.defjvp
@use_default_promotion
def _norm_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    norm = compute_norm(*primals)
    return norm, jnp.sum(primals[0] / jnp.where(norm == 0, 1, norm) * tangents[0])


def get_diagonal(matrix: Array) -> Array:
    """Return a square matrix's diagonal. Unlike `jnp.diagonal`, it needs no kernel of its own."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def add_diagonal(matrix: Array, values: Array) -> Array:
    """Add a number or a vector to a square matrix's diagonal."""
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + values, matrix)


def estimate_sigma(residual_norm: Array, df: float) -> Array:
    """Return the standard deviation that a residual implies, or NaN without degrees of freedom."""
    return residual_norm / (math.sqrt(df) if df > 0 else math.nan)


def normalize_columns(columns: Array) -> tuple[Array, Array]:
    """Return the columns scaled to length 1, and their lengths. A zero column stays zero."""
    squares = jnp.sum(columns**2, axis=0)
    divisors = jnp.sqrt(jnp.where(squares == 0, 1, squares))
    return columns / divisors, jnp.where(squares == 0, 0, divisors)


def normalize_with_fallback(columns: Array, fallback: Array) -> tuple[Array, Array]:
    """Like `normalize_columns` at any scale, but a zero column becomes that of `fallback`."""
    scales = jax.vmap(compute_scale, 1)(lax.stop_gradient(columns))
    unit_columns, norms = normalize_columns(columns / scales)
    return jnp.where(norms == 0, fallback, unit_columns), norms * scales


@jax.custom_jvp
def compute_distance(tensor: Array, columns: Array, slices: Array, scale: Array) -> Array:
    """Return the Frobenius norm of `tensor - expand_first_mode(columns, slices)`.

    The residuals are explicit: a difference of squared norms cancels when the fit is good.
    """
    return scale * jnp.sqrt(sum_squared_residuals(tensor, columns, slices, scale))


def _compute_residual_norm(tensor: Array, columns: Array, slices: Array, scale: Array) -> Array:
    return compute_norm(tensor - expand_first_mode(columns, slices), scale)


compute_distance.defjvp(use_default_promotion(functools.partial(jax.jvp, _compute_residual_norm)))
