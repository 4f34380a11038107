"""Gaussian draws, faster than JAX's on a CPU, and chi-square draws that are exact in float32."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxtensor.core.executables import jit
from jaxtensor.core.kernels import sample_normal
from jaxtensor.core.threefry import encrypt_counters

# Each attempt succeeds at least 95% of the time.
_N_ATTEMPTS = 8
NORMALS_PER_DRAW = 3 * _N_ATTEMPTS


@jit(static_argnames=("shape", "dtype"))
def draw_normal(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Draw standard normals. One key gives the same values, to rounding, in both float types.

    The tails reach 6.66 standard deviations in float32 and 9.4 in float64.
    """
    # JAX's key implementations have one, two or four words. Threefry takes two.
    data = jax.random.key_data(key).ravel()
    words, *extra_pairs = jnp.pad(data, (0, data.size % 2)).reshape(-1, 2)
    for left, right in extra_pairs:
        words = jnp.stack(encrypt_counters(words, left, right))
    return sample_normal(words, shape, np.dtype(dtype))


def draw_normal_arrays(
    key: Array, shapes: Sequence[tuple[int, ...]], dtype: DTypeLike
) -> list[Array]:
    """Draw several arrays at once, since each draw compiles its own kernel."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    draws = jnp.split(draw_normal(key, (int(ends[-1]),), dtype), ends[:-1])
    return [draw.reshape(shape) for draw, shape in zip(draws, shapes, strict=True)]


def draw_chi_square(df: Array, normals: Array) -> Array:
    """Turn standard normals, `NORMALS_PER_DRAW` along the first axis, into one draw for each df.

    This is the rejection method of Marsaglia and Tsang. Its usual acceptance test, which
    `jax.random.gamma` has, subtracts numbers of size df; here they are cancelled analytically.
    """
    proposal, first, second = normals.reshape(3, _N_ATTEMPTS, *normals.shape[1:])
    mode = jnp.maximum(df, 2) / 2 - 1 / 3
    step = jnp.maximum(proposal / (3 * jnp.sqrt(mode)), -1)
    series = -(step**4) * sum((-step) ** k / (k + 4) for k in range(12))
    direct = jnp.log1p(step) - step + step**2 / 2 - step**3 / 3
    log_ratio = 3 * mode * jnp.where(jnp.abs(step) < 0.1, series, direct)
    accepted = -(first**2 + second**2) / 2 < log_ratio
    draws, result = 2 * mode * (1 + step) ** 3, df
    for attempt in range(_N_ATTEMPTS):
        result = jnp.where(accepted[attempt], draws[attempt], result)
    return jnp.where(df < 0.5, 0, jnp.where(df < 1.5, proposal[0] ** 2, result))
