"""Estimating the truth from a fit: the alignment equations, inverted."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.executables import jit
from jaxtensor.core.kernels import matmul
from jaxtensor.core.kernels.dispatch import require_float64
from jaxtensor.core.linalg.solve import solve
from jaxtensor.core.precision import call_in_float64
from jaxtensor.core.validation.arrays import is_traced
from jaxtensor.core.validation.options import as_spikes
from jaxtensor.spiked import equations
from jaxtensor.spiked.equations import Limit, Theory, Truth, as_theory, solve_dyson, solve_newton

_solve_dyson = jit(solve_dyson, static_argnums=2)
_compute_responses = jit(equations.compute_responses, static_argnums=3)


class Correction(NamedTuple):
    """Estimates of the truth, spike by spike in the order of the fit. NaN where none exists.

    Attributes
    ----------
    weights, correlations
        The true weights, and the inner products of the true vectors.
    alignments
        The inner products of true vectors, by row, with fitted ones, by column.
    covariance
        N times the covariance of the weights followed by the correlations above the diagonal.
    exists
        Whether the fit is informative and the equations have a valid solution.
    """

    weights: Array
    correlations: Array
    alignments: Array
    covariance: Array
    exists: Array


def correct(weights: Any, overlaps: Any, order: int, *, method: str = "calibrated") -> Correction:
    """Invert `predict`: return the truth whose fit has these weights and overlaps.

    Parameters
    ----------
    weights : array_like, shape (rank,)
        The fitted weights, in units where the noise is X / sqrt(N).
    overlaps : float or array_like, shape (rank, rank)
        The inner products of the fitted vectors, or one number for every pair.
    order : int
        The number of modes, at least 3.
    method : {"calibrated", "asymptotic"}
        "asymptotic" uses the published equations.

    Returns
    -------
    Correction
        `weights` of shape (rank,), `correlations` and `alignments` of shape (rank, rank), their
        `covariance`, and whether a solution `exists`.
    """
    weights, overlaps, order = as_spikes(weights, overlaps, order)
    bound = functools.partial(invert, theory=as_theory(order, method))
    return call_in_float64(bound, weights, overlaps)


@jit(static_argnames="theory")
def invert(weights: Array, overlaps: Array, theory: Theory) -> Correction:
    """Run `correct` on checked float64 arguments."""
    order, signs, roots = theory.order, jnp.sign(weights), jnp.abs(weights) ** (1 / theory.order)
    resolvent, informative = solve_dyson(weights, overlaps, theory)
    gain, response = equations.compute_responses(weights, overlaps, resolvent, order)

    # The unknown rows are the alignments times |true weight|^(1/order).
    def compute_residual(rows: Array, given: tuple[Array, Array, Array]) -> Array:
        signs, response, size = given
        return (matmul(rows.T * signs, rows ** (order - 1)) - response) / size

    given = signs, response, lax.stop_gradient(jnp.max(jnp.abs(weights)))
    rows, found = solve_newton(compute_residual, roots[:, None] * overlaps, given, n_steps=40)
    truth, alignments = _recover_truth(rows, signs, gain, response, order)
    valid = jnp.all(jnp.isfinite(jnp.linalg.cholesky(truth.correlations)))
    covariance = _compute_covariance(Limit(weights, overlaps, alignments, resolvent), truth, order)
    exists = informative & found & valid
    correction = Correction(truth.weights, truth.correlations, alignments, covariance, exists)
    masked = jax.tree.map(lambda value: jnp.where(exists, value, jnp.nan), correction)
    return masked._replace(exists=exists)


@jit(static_argnames="order")
def _recover_truth(
    rows: Array, multiples: Array, gain: Array, response: Array, order: int
) -> tuple[Truth, Array]:
    """Return the truth and the alignments, given that rows' diag(multiples) rows^(d-1) = C."""
    products = matmul(matmul(rows, gain), solve(response, rows.T))
    lengths = jnp.sqrt(jnp.diag(products))
    correlations = (products + products.T) / (2 * jnp.outer(lengths, lengths))
    return Truth(multiples * lengths**order, correlations), rows / lengths[:, None]


def _compute_covariance(limit: Limit, truth: Truth, order: int) -> Array:
    """Propagate the noise's effect on the potential to the estimates, by the delta method."""
    rank, point = len(limit.weights), equations.pack(limit)
    n_known, size = rank * (rank + 1) // 2, len(point)

    def evaluate_potential(joint: Array) -> Array:
        weights, correlations = joint[size : size + rank], joint[size + rank :]
        perturbed = Truth(weights, equations.expand_triangle(correlations, rank, 1) + jnp.eye(rank))
        return equations.compute_potential(
            equations.unpack(joint[:size], rank, rank), perturbed, order
        )

    joint = jnp.concatenate([point, truth.weights, truth.correlations[np.triu_indices(rank, 1)]])
    hessian = jax.hessian(evaluate_potential)(joint)
    latent = hessian[n_known:size]
    # The Jacobian of all unknowns in the weights and overlaps.
    jacobian = jnp.vstack([jnp.eye(n_known), -solve(latent[:, n_known:size], latent[:, :n_known])])
    sensitivity = matmul(jacobian.T, hessian[:size, size:])

    def evaluate_kernel(shifts: Array) -> Array:
        """Return N times the covariance of the noise's potential at two nearby fits."""
        first, second = (
            equations.unpack(point + matmul(jacobian, shift), rank, rank)
            for shift in shifts[: 2 * n_known].reshape(2, n_known)
        )
        between = limit.overlaps + shifts[2 * n_known :].reshape(rank, rank)
        free = between - equations.compute_shared_overlaps(first, second, truth)
        left, right = equations.compute_multipliers(first), equations.compute_multipliers(second)
        direct = matmul(first.weights, matmul(between**order, second.weights))
        return direct - order**2 / 2 * jnp.sum(matmul(left, free) * matmul(free, right))

    second_derivatives = jax.hessian(evaluate_kernel)(jnp.zeros(2 * n_known + rank * rank))
    one, two, both = slice(n_known), slice(n_known, 2 * n_known), slice(2 * n_known, None)
    relaxed = solve(second_derivatives[both, both], second_derivatives[both, two])
    score = second_derivatives[one, two] - matmul(second_derivatives[one, both], relaxed)
    return solve(sensitivity, solve(sensitivity, score).T)


def rank_two_solutions(
    weights: Any, overlaps: Any, order: int, *, method: str = "calibrated"
) -> list[Truth]:
    """Return every truth that could give a rank-two fit, from the roots of a polynomial.

    This cross-checks `correct`, and cannot be traced.

    Parameters
    ----------
    weights : array_like, shape (2,)
        The fitted weights, in units where the noise is X / sqrt(N).
    overlaps : float or array_like, shape (2, 2)
        The inner products of the fitted vectors.
    order : int
        The number of modes, at least 3.
    method : {"calibrated", "asymptotic"}
        "asymptotic" uses the published equations.

    Returns
    -------
    list of Truth
        Each has `weights`, of shape (2,), and `correlations`. They are sorted by the signal's
        squared norm. The first is the consistent estimate; the paper selects the last.
    """
    weights, overlaps, order = as_spikes(weights, overlaps, order)
    if is_traced(weights) or is_traced(overlaps) or len(weights) != 2:
        raise ValueError("rank_two_solutions needs two known weights, outside jit and vmap.")
    theory, power = as_theory(order, method), order - 1
    with jax.enable_x64(True):
        fit = require_float64(weights), require_float64(overlaps)
        resolvent, informative = _solve_dyson(*fit, theory)
        if not informative:
            return []
        gain, response = _compute_responses(*fit, resolvent, order)
        response = np.asarray(response)
        (a, b), (c, d) = response / np.max(np.abs(np.asarray(weights)))

        x = np.polynomial.Polynomial([0, 1])
        top, bottom = a * x**power - b, c * x**power - d
        roots = ((a * x - c) * bottom**power + (d - b * x) * top**power).trim(1e-14).roots()
        solutions: dict[float, Truth] = {}
        for eta in roots[np.abs(roots.imag) < 1e-9].real:
            theta = top(eta) / bottom(eta)
            # Each solution also appears with its spikes swapped, where |eta theta| is above 1.
            if abs(eta * theta) < 1 - 1e-6:
                rows = np.array([[1, eta], [theta, 1]])
                multiples = 1 / np.diag(rows**power @ np.linalg.solve(response, rows.T))
                found = _recover_truth(rows, multiples, gain, response, order)[0]
                truth = jax.tree.map(np.asarray, found)
                if abs(truth.correlations[0, 1]) < 1:
                    solutions[truth.weights @ truth.correlations**order @ truth.weights] = truth
    return [solutions[squared_norm] for squared_norm in sorted(solutions)]
