"""Tail probabilities and quantiles of the F distribution, under jit and vmap.

JAX has no F quantile, and its incomplete beta function fails in float32 at the millions of degrees
of freedom that a tensor leaves. The density of log F is log-concave with its mode at 0, so a fixed
quadrature gives either tail, and the ratio of two such integrals needs no gamma function.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from jaxtensor.core.executables import jit
from jaxtensor.core.kernels import matmul

# With this many degrees of freedom the F distribution is its known-variance limit.
KNOWN_SIGMA_DF = 1e15
# exp overflows float32 soon after this.
_MAX_LOG_RATIO = 80.0
_NEWTON_STEPS = 6


@jit
def compute_f_survival(ratio: Array, numerator_df: Array, denominator_df: ArrayLike) -> Array:
    """Return P(F > ratio), for scalar arguments."""
    point = jnp.clip(jnp.log(ratio), -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    degrees = numerator_df, jnp.asarray(denominator_df, ratio.dtype)
    log_density, width = _integrate_tail(point, jnp.where(point < 0, -1, 1), degrees)
    tail = jnp.exp(log_density) * width / _integrate_density(degrees)
    return jnp.where(point < 0, 1 - tail, tail)


@jit
def compute_f_upper_quantile(alpha: Array, numerator_df: Array, denominator_df: ArrayLike) -> Array:
    """Return the ratio that F exceeds with probability `alpha`, for scalar arguments."""
    degrees = numerator_df, jnp.asarray(denominator_df, alpha.dtype)
    total = _integrate_density(degrees)

    def apply_newton_step(_: int, point: Array) -> Array:
        side = jnp.where(point < 0, -1, 1)
        log_density, width = _integrate_tail(point, side, degrees)
        log_target = jnp.where(point < 0, jnp.log1p(-alpha), jnp.log(alpha))
        return point + side * width * (log_density + jnp.log(width / total) - log_target)

    # The cube root of F is nearly normal in its upper tail, and that of 1/F in the lower.
    deviation = -ndtri(alpha) * jnp.sqrt(2 / degrees[0] + 2 / degrees[1])
    start = 3 * jnp.sign(deviation) * jnp.log1p(jnp.abs(deviation) / 3)
    return jnp.exp(lax.fori_loop(0, _NEWTON_STEPS, apply_newton_step, start))


def _integrate_density(degrees: tuple[Array, Array]) -> Array:
    mode = jnp.zeros((), degrees[0].dtype)
    sides = jnp.array([-1, 1])
    return jnp.sum(jax.vmap(lambda side: _integrate_tail(mode, side, degrees)[1])(sides))


def _integrate_tail(point: Array, side: Array, degrees: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return the log density of log F at `point`, and the mass beyond it over that density."""
    # 1/F swaps the degrees of freedom; the formulas are stable with the smaller one first.
    flip = jnp.where(degrees[0] > degrees[1], -1, 1)
    smaller, total = jnp.minimum(*degrees) / 2, (degrees[0] + degrees[1]) / 2
    share = smaller / total

    def compute_log_density(z: Array) -> Array:
        z = flip * z
        capped = jnp.minimum(z, _MAX_LOG_RATIO)
        excess = jnp.maximum(z - _MAX_LOG_RATIO, 0)
        return smaller * z - total * (jnp.log1p(share * jnp.expm1(capped)) + excess)

    height, slope = jax.jvp(compute_log_density, (point,), (jnp.ones_like(point),))
    length = 1 / (jnp.abs(slope) + jnp.sqrt(smaller * (1 - share)))
    nodes, weights = _build_quadrature_rule(point.dtype)
    relative_density = jnp.exp(compute_log_density(point + side * length * nodes) - height)
    return height, length * matmul(relative_density, weights)


def _build_quadrature_rule(dtype: np.dtype) -> tuple[Array, Array]:
    """Double-exponential nodes and weights for a function that decays over a length near 1."""
    grid, step = np.linspace(-3.3, 4.2, 128 if dtype == np.float64 else 48, retstep=True)
    nodes = np.exp(grid - np.exp(-grid))
    return jnp.asarray(nodes, dtype), jnp.asarray(step * nodes * (1 + np.exp(-grid)), dtype)
