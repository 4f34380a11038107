"""The equations that tie the limit of a fit to the truth. The formulas are in docs/spiked.md.

In the matrix Dyson equation, inverse(P) = H - K * P, H holds the overlaps to the power order - 1,
and K is the coupling through the noise. The published theory omits the overlaps from K; that is the
only difference between the two methods.

In the alignment equations, `noise` scales the variance of the noise: 0 gives the noise-free fit
that continuation starts from, and 1 the model itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxtensor.core.kernels import matmul
from jaxtensor.core.linalg.solve import invert_matrix, solve
from jaxtensor.core.validation.options import require_choice

_TOLERANCE = 1e-12

# A function of the unknowns, and of the parameters in which they are differentiable.
Equations = Callable[[Array, Any], Array]


class Theory(NamedTuple):
    """The static choices: the tensor's order, and whether to use the published equations."""

    order: int
    published: bool = False


def as_theory(order: int, method: Any) -> Theory:
    """Return the `Theory` that `method` names."""
    require_choice(method, ("calibrated", "asymptotic"), "method")
    return Theory(order, method == "asymptotic")


def compute_coupling(weights: Array, overlaps: Array, theory: Theory) -> Array:
    """Return K."""
    order = theory.order
    shared = 1.0 if theory.published else overlaps ** (order - 2)
    return (order - 1) / order * shared / jnp.outer(weights, weights)


def compute_stability(resolvent: Array, coupling: Array) -> Array:
    """Return the rate of the Dyson iteration at P: below 1 on the valid solution, 1 at the edge.

    It is NaN unless P is positive definite.
    """
    root = jnp.linalg.cholesky(resolvent)
    pairs = jnp.kron(root, root)
    return jnp.max(jnp.abs(jnp.linalg.eigvalsh(matmul(pairs.T * coupling.ravel(), pairs))))


def solve_dyson(weights: Array, overlaps: Array, theory: Theory) -> tuple[Array, Array]:
    """Return P, and whether a valid one exists: whether the fit is informative."""
    gram, coupling = overlaps ** (theory.order - 1), compute_coupling(weights, overlaps, theory)
    start = invert_matrix(gram)
    resolvent, found = solve_newton(_compute_residual, start, (gram, coupling), n_steps=50)
    symmetric = jnp.max(jnp.abs(resolvent - resolvent.T)) < 1e-6 * jnp.max(resolvent)
    return resolvent, found & symmetric & (compute_stability(resolvent, coupling) < 1)


def _compute_residual(resolvent: Array, given: tuple[Array, Array]) -> Array:
    gram, coupling = given
    return matmul(gram - coupling * resolvent, resolvent) - jnp.eye(len(gram))


class Truth(NamedTuple):
    """The true weights, and the inner products of the true vectors."""

    weights: Array
    correlations: Array


class Limit(NamedTuple):
    """The limit of a fit: weights, overlaps, alignments (true by fitted), and Dyson's P."""

    weights: Array
    overlaps: Array
    alignments: Array
    resolvent: Array


def pack(limit: Limit) -> Array:
    """Return the free parameters of a limit: first the observable weights and overlaps."""
    rank = len(limit.weights)
    overlaps, resolvent = limit.overlaps[np.triu_indices(rank, 1)], limit.resolvent
    parts = limit.weights, overlaps, limit.alignments.ravel(), resolvent[np.triu_indices(rank)]
    return jnp.concatenate(parts)


def unpack(vector: Array, true_rank: int, rank: int) -> Limit:
    """Invert `pack`."""
    ends = np.cumsum([rank, rank * (rank - 1) // 2, true_rank * rank])
    weights, overlaps, alignments, resolvent = jnp.split(vector, ends)
    return Limit(
        weights,
        expand_triangle(overlaps, rank, 1) + jnp.eye(rank),
        alignments.reshape(true_rank, rank),
        expand_triangle(resolvent, rank, 0),
    )


def expand_triangle(values: Array, size: int, offset: int) -> Array:
    """Return the symmetric matrix with this upper triangle, from diagonal `offset` up."""
    indices = np.full((size, size), len(values))
    rows, columns = np.triu_indices(size, offset)
    indices[rows, columns] = indices[columns, rows] = np.arange(len(values))
    return jnp.append(values, 0.0)[indices]


def compute_responses(
    weights: Array, overlaps: Array, resolvent: Array, order: int, noise: ArrayLike = 1.0
) -> tuple[Array, Array]:
    """Return M and C: the signal contracted with the fit, on the true and the fitted vectors."""
    gram = overlaps ** (order - 1)
    coupled = noise * compute_coupling(weights, overlaps, Theory(order)) * resolvent
    gain = weights[:, None] * (gram - coupled)
    noise_term = noise * matmul(resolvent, gram) / (order * weights[:, None])
    return gain, matmul(overlaps, gain) - noise_term


def compute_residuals(limit: Limit, truth: Truth, theory: Theory, noise: ArrayLike) -> Array:
    """Return as many residuals as `pack` has unknowns, each of size about 1."""
    weights, overlaps, alignments, resolvent = limit
    order, upper = theory.order, np.triu_indices(len(weights))
    coupled = noise * compute_coupling(weights, overlaps, theory) * resolvent
    self_consistency = overlaps ** (order - 1) - coupled - invert_matrix(resolvent)

    gain, response = compute_responses(weights, overlaps, resolvent, order, noise)
    inverse_gain = invert_matrix(gain)
    coefficients = matmul(truth.weights[:, None] * alignments ** (order - 1), inverse_gain)
    on_truth = matmul(truth.correlations, coefficients) - alignments
    # Symmetric already, except under the published equations, which are over-determined.
    on_fit = matmul(alignments.T, coefficients) - matmul(response, inverse_gain)
    return jnp.concatenate([self_consistency[upper], on_truth.ravel(), (on_fit + on_fit.T)[upper]])


def compute_multipliers(limit: Limit) -> Array:
    """Return L = diag(weights) inverse(P) diag(weights)."""
    return invert_matrix(limit.resolvent) * jnp.outer(limit.weights, limit.weights)


def compute_shared_overlaps(first: Limit, second: Limit, truth: Truth) -> Array:
    """Return the part of two fits' inner products that lies in the span of the truth."""
    return matmul(first.alignments.T, solve(truth.correlations, second.alignments))


def compute_potential(limit: Limit, truth: Truth, order: int, noise: ArrayLike = 1.0) -> Array:
    """Return the function whose stationary points solve the calibrated equations."""
    weights, overlaps, alignments, resolvent = limit
    unexplained = overlaps - compute_shared_overlaps(limit, limit, truth)
    return (
        matmul(truth.weights, matmul(alignments**order, weights))
        + order / 2 * jnp.sum(compute_multipliers(limit) * unexplained)
        + noise / 2 * jnp.sum(resolvent * overlaps ** (order - 1))
        - matmul(weights, matmul(overlaps**order, weights)) / 2
    )


def is_optimum(limit: Limit, truth: Truth, order: int, noise: ArrayLike = 1.0) -> Array:
    """Whether a solution is a local optimum of the loss rather than a saddle.

    The empirical rule: the potential's Hessian has as many positive eigenvalues as P has unknowns.
    """
    true_rank, rank = limit.alignments.shape
    hessian = jax.jacfwd(
        jax.grad(lambda x: compute_potential(unpack(x, true_rank, rank), truth, order, noise))
    )(pack(limit))
    # Scaling keeps the signs of the eigenvalues, and keeps small ones above rounding.
    scales = jnp.max(jnp.abs(hessian), axis=0) ** -0.5
    curvatures = jnp.linalg.eigvalsh(hessian * jnp.outer(scales, scales))
    return jnp.sum(curvatures > 0) == rank * (rank + 1) // 2


def solve_newton(
    equations: Equations, start: Array, given: Any, n_steps: int
) -> tuple[Array, Array]:
    """Return a root of equations of size about 1, and whether one was found."""
    start, fixed = lax.stop_gradient((start, given))

    def evaluate(flat: Array) -> tuple[Array, Array]:
        residuals = equations(flat.reshape(start.shape), fixed).ravel()
        return residuals, residuals

    def run_step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, _, count = state
        jacobian, residuals = jax.jacfwd(evaluate, has_aux=True)(point.ravel())
        next_point = point - solve(jacobian, residuals).reshape(point.shape)
        residual = jnp.max(jnp.abs(residuals))
        return jnp.where(residual <= _TOLERANCE, point, next_point), residual, count + 1

    root, residual, _ = lax.while_loop(
        lambda state: (state[1] > _TOLERANCE) & (state[2] < n_steps),
        run_step,
        (start, jnp.float64(jnp.inf), jnp.int32(0)),
    )
    return attach_root_derivative(equations, root, given), residual <= _TOLERANCE


def attach_root_derivative(equations: Equations, root: Array, given: Any) -> Array:
    """Return `root`, with the derivatives in `given` that keep it a root."""

    def solve_tangent(linear: Callable[[Array], Array], right: Array) -> Array:
        jacobian = jax.jacfwd(linear)(root).reshape(root.size, root.size)
        return solve(jacobian, right.ravel()).reshape(root.shape)

    return lax.custom_root(lambda x: equations(x, given), root, lambda _, x: x, solve_tangent)
