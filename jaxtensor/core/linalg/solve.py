"""Small linear systems, and the least-squares steps of masked fits and regression."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxtensor.core.executables import jit, use_default_promotion
from jaxtensor.core.kernels import matmul
from jaxtensor.core.kernels.dispatch import Backend, specialize
from jaxtensor.core.kernels.thresholds import MAX_ELIMINATION_SIZE
from jaxtensor.core.linalg.contract import fold
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import add_diagonal, get_diagonal
from jaxtensor.core.linalg.subspace import measure_subspace_change

_MAX_PIVOTS_PER_ENTRY = 100


def solve(matrix: Array, right: Array) -> Array:
    """Return `inverse(matrix) @ right`."""
    if len(matrix) > MAX_ELIMINATION_SIZE:
        return jnp.linalg.solve(matrix, right)
    return matmul(invert_matrix(matrix), right)


def solve_gram(gram: Array, right: Array) -> Array:
    """Solve with a Gram matrix of unit vectors, staying finite when they are dependent."""
    # Shrinking towards the identity, unlike a ridge, does not bias the solution.
    shrinkage = 4 * jnp.finfo(gram.dtype).eps
    return solve((1 - shrinkage) * gram + shrinkage * jnp.eye(len(gram), dtype=gram.dtype), right)


@jit
def invert_matrix(matrix: Array) -> Array:
    """Return the inverse, which is not finite if a pivot is zero."""
    return jnp.linalg.inv(matrix) if len(matrix) > MAX_ELIMINATION_SIZE else _invert_small(matrix)


@jax.custom_jvp
def _invert_small(matrix: Array) -> Array:
    """Invert by Gauss-Jordan elimination with partial pivoting, or by Cramer's rule."""
    size = len(matrix)
    if size == 1:
        return 1 / matrix
    if size == 2:
        adjugate = matrix[::-1, ::-1].T * np.array([[1, -1], [-1, 1]], matrix.dtype)
        return adjugate / (matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0])
    return _run_elimination(matrix)


@specialize(array_count=1)
def _run_elimination(backend: Backend, matrix: Array) -> Array:
    size = len(matrix)
    rows = lax.broadcasted_iota(jnp.int32, (size, 1), 0)

    def eliminate_column(k: Array, system: Array) -> Array:
        magnitudes = jnp.where(rows >= k, jnp.abs(system[:, k, None]), -1)
        # Unlike argmax, this works in float64 while JAX's setting is off.
        pivot = jnp.max(jnp.where(magnitudes == jnp.max(magnitudes), rows, k))
        unit_row = system[pivot] / system[pivot, k]
        swapped = jnp.where(rows == pivot, system[k], system)
        return jnp.where(rows == k, unit_row, swapped - swapped[:, k, None] * unit_row)

    augmented = jnp.hstack([matrix, jnp.eye(size, dtype=matrix.dtype)])
    return backend.run_short_loop(size, eliminate_column, augmented)[:, size:]


@_invert_small.defjvp
@use_default_promotion
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverted = invert_matrix(*primals)
    return inverted, -matmul(matmul(inverted, *tangents), inverted)


def factor_regularized(gram: Array, ridge: Array) -> Array:
    """Return the lower Cholesky factor of `gram + diag(ridge)`."""
    return jnp.linalg.cholesky(add_diagonal(gram, ridge), symmetrize_input=False)


def refine_solution(
    cholesky: Array, compute_residual: Callable[[Array], Array], solution: Array, step_count: int
) -> Array:
    """Solve normal equations by iterative refinement with a regularised Cholesky factor.

    `compute_residual` gives the residual of the unregularised equations, which keeps the ridge out
    of the fixed point.
    """
    for _ in range(step_count):
        solution += cho_solve((cholesky, True), compute_residual(solution))
    return solution


def solve_nonnegative(gram: Array, right: Array) -> Array:
    """Minimise `x @ gram @ x / 2 - right @ x` over x >= 0, for a positive definite `gram`.

    This is Murty's principal pivoting: each step frees or fixes the first entry that violates the
    optimality conditions. The result is NaN if rounding keeps the steps from ending.
    """
    size, identity = len(gram), jnp.eye(len(gram), dtype=gram.dtype)

    def solve_free(gram: Array, right: Array, is_free: Array) -> Array:
        reduced = jnp.where(is_free & is_free[:, None], gram, identity)
        return jnp.where(is_free, solve(reduced, jnp.where(is_free, right, 0)), 0)

    def pivot(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        solution = solve_free(fixed_gram, fixed_right, state[0])
        rounding = 8 * size * jnp.finfo(gram.dtype).eps * jnp.max(jnp.abs(fixed_right))
        descent = fixed_right - matmul(fixed_gram, solution)
        is_violated = jnp.where(state[0], solution < 0, descent > rounding)
        is_first = is_violated & (jnp.cumsum(is_violated) == 1)
        return state[0] ^ is_first, jnp.any(is_violated), state[2] + 1

    fixed_gram, fixed_right = lax.stop_gradient((gram, right))
    state = jnp.ones(size, bool), jnp.ones((), bool), jnp.zeros((), jnp.int32)
    is_free, is_unfinished, _ = lax.while_loop(
        lambda state: state[1] & (state[2] < _MAX_PIVOTS_PER_ENTRY * size), pivot, state
    )
    return jnp.where(is_unfinished, jnp.nan, jnp.maximum(solve_free(gram, right, is_free), 0))


def split_loadings(
    loadings: Array, core_basis: Array, old: Array, mode: int, rank: tuple[int, ...]
) -> tuple[Array, Array, Array]:
    """Split the unfolding `loadings.T @ core_basis.T` into an orthonormal factor and a core.

    The third result is the distance of that factor's subspace from the span of `old`.
    """
    factor = orthonormalize(loadings.T)
    triangle = matmul(loadings, factor).T
    core = fold(matmul(triangle, core_basis.T), mode, rank)
    return factor, core, measure_subspace_change(old, factor, jnp.abs(get_diagonal(triangle)))
