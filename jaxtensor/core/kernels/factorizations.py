"""Householder QR and Jacobi decompositions in array operations, for accelerators.

QR takes one round of reductions per column. Reflectors I - gain v v' multiply to I - V T V', where
the inverse of T is diag(1 / gain) plus the strict upper triangle of V'V, so they also give Q.

A tiny matrix takes a fixed number of Jacobi sweeps, with each entry an array of its own. Under vmap
a sweep is then elementwise over the batch, and fuses into a few kernels with one thread per matrix.
"""

import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.kernels import reference

Entries = list[list[Array]]

# By size: enough to reach rounding error on 200,000 graded, tied and singular spectra.
_FLOAT32_SWEEP_COUNTS = {1: 0, 2: 2, 3: 4, 4: 6, 5: 9}
MAX_JACOBI_SIZE = max(_FLOAT32_SWEEP_COUNTS)
# Two larger sweeps in one kernel take seconds to compile.
_MAX_UNROLLED_SIZE = 3


def prevent_contraction(value: Array) -> Array:
    """Return a finite or NaN `value` unchanged, rounded before any sum uses it.

    XLA may recompute a value in several kernels, and only some of them may contract a product and a
    sum into a fused multiply-add. After a cancellation the copies then differ in their leading
    digits, so that a vector is divided by the norm of another copy.
    """
    return jnp.minimum(value, jnp.finfo(value.dtype).max)


def multiply(left: Array, right: Array) -> Array:
    """Return `left * right`, rounded before any sum uses it."""
    return prevent_contraction(left * right)


def compute_basis_unrolled(columns: Array) -> Array:
    """Return Q. Each column is an array of its own, which XLA fuses best."""
    size, rank = columns.shape
    row, vectors = jnp.arange(size), list(_scale_columns(columns).T)
    gains, overlaps = [], {}
    for k in range(rank):
        tail = jnp.where(row >= k, vectors[k], 0)
        products = [jnp.sum(multiply(tail, vector)) for vector in vectors]
        shift, gain = _compute_reflection(products[k], vectors[k][k])
        for j in range(rank):
            overlaps[j, k] = products[j] + multiply(shift, vectors[j][k])
        vectors[k] = tail + jnp.where(row == k, shift, 0)
        for j in range(k + 1, rank):
            vectors[j] -= multiply(vectors[k], gain * overlaps[j, k])
        gains.append(gain)

    def compute_column(k: int) -> Array:
        weights: dict[int, Array] = {}
        for j in range(k, -1, -1):
            correction = sum(overlaps[j, m] * weights[m] for m in weights)
            weights[j] = gains[j] * (vectors[j][k] - correction)
        return (row == k) - sum(vectors[j] * weights[j] for j in weights)

    return jnp.stack([compute_column(k) for k in range(rank)], axis=1)


def compute_basis_in_loop(columns: Array) -> Array:
    """Return Q, from a program whose size does not depend on the rank."""
    size, rank = columns.shape
    row, column = jnp.arange(size)[:, None], jnp.arange(rank)[None]

    def eliminate_column(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, triangle = state
        tail = jnp.where(row >= k, matrix[:, k, None], 0)
        products = jnp.sum(tail * matrix, axis=0, keepdims=True)
        shift, gain = _compute_reflection(products[0, k], matrix[k, k])
        reflector = tail + jnp.where(row == k, shift, 0)
        overlaps = gain * (products + shift * matrix[k, None])
        reflected = jnp.where(column > k, matrix - reflector * overlaps, matrix)
        new_column = gain * (k == column.T) - jnp.sum(triangle * overlaps, axis=1, keepdims=True)
        matrix = jnp.where(column == k, reflector, reflected)
        return matrix, jnp.where(column == k, new_column, triangle)

    state = _scale_columns(columns), jnp.zeros_like(columns[:rank])
    reflectors, triangle = lax.fori_loop(0, rank, eliminate_column, state)
    weights = reference.matmul(triangle, reflectors[:rank].T)
    return (row == column) - reference.matmul(reflectors, weights)


def _scale_columns(columns: Array) -> Array:
    scales = jnp.max(jnp.abs(columns), axis=0, keepdims=True)
    return prevent_contraction(columns / jnp.where(scales == 0, 1, scales))


def _compute_reflection(squared_norm: Array, pivot: Array) -> tuple[Array, Array]:
    """Return the shift of the pivot that turns a column's tail into its reflector, and the gain."""
    # A dependent column gets a coordinate vector as its reflector.
    is_zero = squared_norm < jnp.finfo(pivot.dtype).tiny ** 0.75
    shift = jnp.where(is_zero, 1, jnp.copysign(jnp.sqrt(squared_norm), pivot))
    return shift, 1 / jnp.where(is_zero, 0.5, squared_norm + multiply(shift, pivot))


def compute_eigh(matrix: Array) -> tuple[Array, Array]:
    """Return increasing eigenvalues and their vectors, from the lower triangle."""
    scale = _compute_scale(matrix)
    lower = [row[: i + 1] for i, row in enumerate(_split_entries(matrix / scale))]

    def rotate(lower: Entries, i: int, j: int) -> tuple[Array, Array]:
        cosine, tangent = _compute_rotation(lower[i][i], lower[j][j], lower[j][i])
        shift = multiply(tangent, lower[j][i])
        lower[i][i], lower[j][j] = lower[i][i] - shift, lower[j][j] + shift
        lower[j][i] = jnp.zeros_like(shift)
        for k in set(range(len(lower))) - {i, j}:
            (a, b), (c, d) = (max(k, i), min(k, i)), (max(k, j), min(k, j))
            lower[a][b], lower[c][d] = _rotate_pair(lower[a][b], lower[c][d], cosine, tangent)
        return cosine, tangent

    lower, vectors = _run_sweeps(rotate, lower, matrix)
    values = jnp.stack([row[-1] for row in lower])
    values, vectors = _sort_rows(values, values[:, None], vectors)
    return scale * values[:, 0], vectors.T


def orthogonalize_rows(matrix: Array) -> tuple[Array, Array, Array]:
    """Return U, decreasing singular values, and orthogonal rows proportional to `U.T @ matrix`."""
    scale = _compute_scale(matrix)

    def rotate(rows: Entries, i: int, j: int) -> tuple[Array, Array]:
        products = (_sum_products(rows[a], rows[b]) for a, b in ((i, i), (j, j), (i, j)))
        rotation = _compute_rotation(*products)
        _rotate_rows(rows, i, j, *rotation)
        return rotation

    rows, vectors = _run_sweeps(rotate, _split_entries(matrix / scale), matrix)
    norms = jnp.sqrt(jnp.stack([_sum_products(row, row) for row in rows]))
    norms, vectors, sorted_rows = _sort_rows(-norms, norms[:, None], vectors, _join_entries(rows))
    return vectors.T, scale * norms[:, 0], sorted_rows


def _run_sweeps(
    rotate: Callable[[Entries, int, int], tuple[Array, Array]], entries: Entries, matrix: Array
) -> tuple[Entries, Array]:
    """Apply the in-place `rotate` to each index pair; also return the product of the rotations."""
    size, dtype = len(matrix), matrix.dtype

    def run_sweep(_: int, state: tuple[Entries, Entries]) -> tuple[Entries, Entries]:
        entries, vectors = ([list(row) for row in part] for part in state)
        for i, j in itertools.combinations(range(size), 2):
            _rotate_rows(vectors, i, j, *rotate(entries, i, j))
        return entries, vectors

    sweep_count = _FLOAT32_SWEEP_COUNTS[size] + (dtype == jnp.float64)
    unroll = 2 if size <= _MAX_UNROLLED_SIZE else 1
    # Each constant entry would take a kernel of its own.
    state = entries, _split_entries(0 * matrix + jnp.eye(size, dtype=dtype))
    entries, vectors = lax.fori_loop(0, sweep_count, run_sweep, state, unroll=unroll)
    return entries, _join_entries(vectors)


def _compute_rotation(first: Array, second: Array, cross: Array) -> tuple[Array, Array]:
    """Return the cosine and tangent of the angle that diagonalises a symmetric 2 x 2 matrix."""
    half_gap = (second - first) / 2
    divisor = jnp.abs(half_gap) + jnp.sqrt(_sum_products([half_gap, cross], [half_gap, cross]))
    # The bound acts only when the squares underflow.
    divisor = jnp.maximum(divisor, jnp.abs(cross) + jnp.finfo(cross.dtype).tiny)
    tangent = jnp.where(half_gap < 0, -cross, cross) / divisor
    return lax.rsqrt(1 + multiply(tangent, tangent)), tangent


def _rotate_pair(x: Array, y: Array, cosine: Array, tangent: Array) -> tuple[Array, Array]:
    return multiply(cosine, x - multiply(tangent, y)), multiply(cosine, y + multiply(tangent, x))


def _rotate_rows(rows: Entries, i: int, j: int, cosine: Array, tangent: Array) -> None:
    for k in range(len(rows[i])):
        rows[i][k], rows[j][k] = _rotate_pair(rows[i][k], rows[j][k], cosine, tangent)


def _sort_rows(keys: Array, *matrices: Array) -> list[Array]:
    """Sort stably by `keys`, as a product with a permutation matrix, which fuses and keeps NaN."""
    index = jnp.arange(len(keys))
    row_keys, column_keys = keys[:, None], keys[None]
    precedes = (column_keys < row_keys) | (column_keys == row_keys) & (index[None] < index[:, None])
    permutation = (jnp.sum(precedes, axis=1)[None] == index[:, None]).astype(keys.dtype)
    return [jnp.sum(permutation[:, :, None] * matrix[None], axis=1) for matrix in matrices]


def _compute_scale(matrix: Array) -> Array:
    largest = jnp.max(jnp.abs(matrix))
    return jnp.where(largest == 0, 1, largest)


def _sum_products(left: list[Array], right: list[Array]) -> Array:
    products = [multiply(x, y) for x, y in zip(left, right, strict=True)]
    return sum(products[1:], products[0])


def _split_entries(matrix: Array) -> Entries:
    return [list(row) for row in matrix]


def _join_entries(entries: Entries) -> Array:
    return jnp.stack([entry for row in entries for entry in row]).reshape(len(entries), -1)
