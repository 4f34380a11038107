"""The counter-based generator behind the normal sampler. Every platform draws the same values.

Row and column are the counter of Threefry-2x32, and the Box-Muller transform turns each counter
into two normals: one for the upper half of the rows, and one for the lower half.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxtensor.core.threefry import encrypt_counters


def _compute_matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the row and column counts of a draw. Each must fit in a 32-bit counter word."""
    split = next(k for k in range(1, len(shape) + 2) if math.prod(shape[k:]) < 2**31)
    return math.prod(shape[:split]), math.prod(shape[split:])


def sample_uniform_pairs(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> list[Array]:
    """Return two matrices of non-zero uniforms on [-1, 1], with half the rows of a draw."""
    row_count, column_count = _compute_matrix_shape(shape)
    grid = (row_count + 1) // 2, column_count
    row, column = (lax.broadcasted_iota(np.uint32, grid, axis) for axis in (0, 1))
    integers = [bits.astype(np.int32).astype(dtype) for bits in encrypt_counters(key, row, column)]
    fractions: list[ArrayLike] = [0.5, 0.5]
    if jnp.finfo(dtype).bits == 64:
        low_bits = encrypt_counters(key, ~row, column)
        fractions = [(bits.astype(dtype) + 0.5) * 2.0**-32 for bits in low_bits]
    return [(integers[k] + fractions[k]) * 2.0**-31 for k in range(2)]


def convert_to_normals(first: Array, second: Array, shape: tuple[int, ...]) -> Array:
    """Apply the Box-Muller transform to the result of `sample_uniform_pairs`."""
    # The radius's sign selects a half circle, on which short Taylor polynomials are exact.
    radius = jnp.copysign(jnp.sqrt(-2 * jnp.log(jnp.abs(first))), first)[None]
    angle = second[None] * (math.pi / 2)
    term_count = 11 if jnp.finfo(angle.dtype).bits == 64 else 7
    # The upper half takes the sine's coefficients, and the lower half the cosine's.
    is_upper, series = jnp.arange(2)[:, None, None] == 0, jnp.zeros((), angle.dtype)
    for k in reversed(range(term_count)):
        sine, cosine = ((-1) ** k / math.factorial(2 * k + odd) for odd in (1, 0))
        series = series * (angle * angle) + jnp.where(is_upper, sine, cosine)
    halves = radius * (jnp.where(is_upper, angle, 1) * series)
    row_count, column_count = _compute_matrix_shape(shape)
    return halves.reshape(-1, column_count)[:row_count].reshape(shape)
