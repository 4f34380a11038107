"""The leading eigenpairs of a Gram matrix, by block iteration where `eigh` is slower."""

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.kernels import compute_inner_products, matmul, transpose
from jaxtensor.core.kernels.thresholds import MIN_DIMENSION_PER_EIGENVECTOR
from jaxtensor.core.linalg.orthogonal import build_generic_basis, eigh, orthonormalize
from jaxtensor.core.linalg.scaling import get_diagonal

# More products between orthonormalisations would lose eigenvalues above sqrt(eps) of the largest.
PRODUCTS_PER_STEP = 3
_GUARD_VECTOR_COUNT = 2
# In epsilons of the largest eigenvalue: about the residual that `eigh` leaves.
_TOLERANCE = 8


def approximate_eigenpairs(
    gram: Array, count: int, n_steps: int, rayleigh_ritz: bool
) -> tuple[Array, Array]:
    """Return decreasing values and their vectors, after `n_steps` filter steps.

    With `rayleigh_ritz`, a final rotation within their span separates close eigenvalues.
    """
    size = len(gram)
    if count == size or n_steps * count > 3 * size:
        return _truncate_eigh(gram, count)
    relative, trace = _divide_by_trace(gram)

    def run_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows = transpose(state[1])
        product = matmul(rows, relative)
        values = jnp.sum(rows * product, axis=1)
        # Without guard vectors, only eigenvalues below the others' mean may be damped.
        bound = jnp.min(values) if rayleigh_ritz else (1 - jnp.sum(values)) / (size - count)
        rows = _apply_filter(relative, rows, product, bound)
        return values, orthonormalize(rows.T)

    start = jnp.zeros(count, gram.dtype), build_generic_basis(size, count, gram.dtype)
    values, vectors = lax.fori_loop(0, n_steps, run_step, start)
    if rayleigh_ritz:
        projected = matmul(compute_inner_products(vectors, relative), vectors)
        values, rotation = _truncate_eigh(projected, count)
        vectors = matmul(vectors, rotation)
    return values * trace, vectors


def compute_eigenpairs(gram: Array, count: int) -> tuple[Array, Array]:
    """Return decreasing values and their vectors, to rounding. The matrix must be a constant.

    A Chebyshev filter damps all eigenvalues below the block's own. Without a gap it is slow, and
    falls back on `eigh` after about as long as that takes.
    """
    size, width = len(gram), count + _GUARD_VECTOR_COUNT
    if size < MIN_DIMENSION_PER_EIGENVECTOR * width:
        return _truncate_eigh(gram, count)
    relative, trace = _divide_by_trace(gram)

    def run_step(state: tuple) -> tuple:
        basis, n_steps = state[0], state[-1]
        rows = transpose(basis)
        product = matmul(rows, relative)
        values, rotation = _truncate_eigh(matmul(product, basis), width)
        rows, product = matmul(rotation.T, rows), matmul(rotation.T, product)
        errors = jnp.linalg.norm((product - values[:, None] * rows)[:count], axis=1)
        is_done = jnp.max(errors) <= _TOLERANCE * jnp.finfo(gram.dtype).eps * values[0]
        filtered = _apply_filter(relative, rows, product, values[-1])
        return orthonormalize(filtered.T), (values[:count], rows[:count].T), is_done, n_steps + 1

    def should_continue(state: tuple) -> Array:
        return ~state[2] & (state[3] < size // width + 8)

    basis = build_generic_basis(size, width, gram.dtype)
    pairs = jnp.zeros(count, gram.dtype), basis[:, :count]
    state = lax.while_loop(
        should_continue, run_step, (basis, pairs, jnp.asarray(False), jnp.int32(0))
    )
    # Unlike a branch, a loop is skipped by a batch in which no member needs it.
    (values, vectors), _ = lax.while_loop(
        lambda state: ~state[1],
        lambda state: (_truncate_eigh(jnp.where(state[1], 0, relative), count), jnp.asarray(True)),
        state[1:3],
    )
    return values * trace, vectors


def _apply_filter(gram: Array, rows: Array, product: Array, bound: Array) -> Array:
    """Damp eigenvalues in [0, bound] by a Chebyshev cubic. `product` is `rows @ gram`."""
    center = bound / 2
    once = product - center * rows
    twice = matmul(once, gram) - center * once
    return matmul(twice, gram) - center * twice - 0.75 * center**2 * once


def _truncate_eigh(gram: Array, count: int) -> tuple[Array, Array]:
    values, vectors = eigh(gram)
    return values[: -count - 1 : -1], vectors[:, : -count - 1 : -1]


def _divide_by_trace(gram: Array) -> tuple[Array, Array]:
    trace = jnp.sum(get_diagonal(gram))
    return gram / jnp.where(trace == 0, 1, trace), trace
