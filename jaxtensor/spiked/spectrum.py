"""The limiting spectrum of flat(T), from the fitted weights and overlaps."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.executables import jit
from jaxtensor.core.iterate import forbid_derivative
from jaxtensor.core.precision import call_in_float64
from jaxtensor.core.validation.arrays import is_traced
from jaxtensor.core.validation.options import as_numbers, as_spikes
from jaxtensor.spiked.equations import Theory, as_theory, compute_coupling, solve_dyson

_MAX_STEPS = 20_000


def stieltjes(
    z: Any, weights: Any, overlaps: Any, order: int, *, method: str = "calibrated"
) -> Array:
    """Return the integral of density(x) / (x - z). A real `z` is approached from above.

    Parameters
    ----------
    z : array_like, real or complex
        Points, in units where the noise is X / sqrt(N).
    weights : array_like, shape (rank,)
        The fitted weights, of which only the ratios matter.
    overlaps : float or array_like, shape (rank, rank)
        The inner products of the fitted vectors, or one number for every pair.
    order : int
        The number of modes, at least 3.
    method : {"calibrated", "asymptotic"}
        "asymptotic" uses the published equations.

    Returns
    -------
    complex Array, of the shape of `z`
        The Stieltjes transform of `limit_density`.
    """
    z = jnp.asarray(z) if any(map(is_traced, jax.tree.leaves(z))) else np.asarray(z)
    return _evaluate(_compute_stieltjes, weights, overlaps, order, method, z)


def limit_density(
    x: Any, weights: Any, overlaps: Any, order: int, *, method: str = "calibrated"
) -> Array:
    """Return the limiting density of the eigenvalues of flat(T) at `x`.

    Parameters
    ----------
    x : array_like
        Points, in units where the noise is X / sqrt(N).
    weights : array_like, shape (rank,)
        The fitted weights, of which only the ratios matter.
    overlaps : float or array_like, shape (rank, rank)
        The inner products of the fitted vectors, or one number for every pair.
    order : int
        The number of modes, at least 3.
    method : {"calibrated", "asymptotic"}
        "asymptotic" is the published mixture of semicircles, which is exact only for orthogonal
        vectors. "calibrated" solves the full Dyson equation.

    Returns
    -------
    Array, of the shape of `x`
        The density, which integrates to 1.
    """
    transform = stieltjes(as_numbers(x, "x"), weights, overlaps, order, method=method)
    return jnp.maximum(transform.imag / math.pi, 0)


def edge(weights: Any, overlaps: Any, order: int, *, method: str = "calibrated") -> Array:
    """Return the end of the limiting density's support, which is symmetric about 0.

    Parameters
    ----------
    weights : array_like, shape (rank,)
        The fitted weights, of which only the ratios matter.
    overlaps : float or array_like, shape (rank, rank)
        The inner products of the fitted vectors, or one number for every pair.
    order : int
        The number of modes, at least 3.
    method : {"calibrated", "asymptotic"}
        "asymptotic" uses the published equations.

    Returns
    -------
    Array, shape ()
        The upper end, in units where the noise is X / sqrt(N).
    """
    return _evaluate(_compute_edge, weights, overlaps, order, method)


def second_moment(weights: Any, overlaps: Any, order: int, *, method: str = "calibrated") -> Array:
    """Return the limiting mean square of the eigenvalues of flat(T).

    Parameters
    ----------
    weights : array_like, shape (rank,)
        The fitted weights, of which only the ratios matter.
    overlaps : float or array_like, shape (rank, rank)
        The inner products of the fitted vectors, or one number for every pair.
    order : int
        The number of modes, at least 3.
    method : {"calibrated", "asymptotic"}
        "asymptotic" uses the published equations.

    Returns
    -------
    Array, shape ()
        The second moment of `limit_density`.
    """
    return _evaluate(_compute_second_moment, weights, overlaps, order, method)


def compute_relative_weights(weights: Array) -> Array:
    """Return the weights over the one of least magnitude; of equals, the last."""
    return weights / weights[jnp.argsort(-jnp.abs(weights))[-1]]


def _evaluate(
    function: Callable[..., Array],
    weights: Any,
    overlaps: Any,
    order: int,
    method: str,
    *extra: Any,
) -> Array:
    weights, overlaps, order = as_spikes(weights, overlaps, order)
    bound = functools.partial(function, theory=as_theory(order, method))
    return call_in_float64(bound, weights, overlaps, *extra)


def _compute_unit_coupling(weights: Array, overlaps: Array, theory: Theory) -> Array:
    coupling = compute_coupling(compute_relative_weights(weights), overlaps, theory)
    return coupling / (theory.order - 1) ** 2


@jit(static_argnames="theory")
def _compute_stieltjes(weights: Array, overlaps: Array, z: Any, theory: Theory) -> Array:
    gram, coupling = (
        overlaps ** (theory.order - 1),
        _compute_unit_coupling(weights, overlaps, theory),
    )

    def evaluate_point(z: Array) -> Array:
        def run_step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            resolvent, _, count = state
            step = -(resolvent + jnp.linalg.inv(z * gram + coupling * resolvent)) / 2
            return resolvent + step, jnp.max(jnp.abs(step)) / jnp.max(jnp.abs(resolvent)), count + 1

        start = -jnp.linalg.inv(gram) / (z + 1j * jnp.sign(z.imag))
        resolvent = lax.while_loop(
            lambda state: (state[1] > 1e-13) & (state[2] < _MAX_STEPS),
            run_step,
            (start, jnp.float64(1), jnp.int32(0)),
        )[0]
        return jnp.sum(resolvent * gram) / len(gram)

    points = jnp.asarray(z) + 0j
    return jnp.vectorize(evaluate_point)(jnp.where(points.imag == 0, points + 1e-14j, points))


@jit(static_argnames="theory")
def _compute_edge(weights: Array, overlaps: Array, theory: Theory) -> Array:
    """Bisect for the smallest multiple of the weights at which the Dyson equation is solvable."""
    weights, overlaps = forbid_derivative((weights, overlaps))
    ratios, order = compute_relative_weights(weights), theory.order

    def bisect(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        exists = solve_dyson(middle * ratios, overlaps, theory)[1]
        return jnp.where(exists, bounds[0], middle), jnp.where(exists, middle, bounds[1])

    upper_bound = 4 / jnp.linalg.eigvalsh(overlaps ** (order - 1))[0]
    return lax.fori_loop(0, 45, bisect, (0 * upper_bound, upper_bound))[1] / (order - 1)


@jit(static_argnames="theory")
def _compute_second_moment(weights: Array, overlaps: Array, theory: Theory) -> Array:
    inverse = jnp.linalg.inv(overlaps ** (theory.order - 1))
    return jnp.sum(inverse**2 * _compute_unit_coupling(weights, overlaps, theory)) / len(weights)
