"""Every kernel in plain `jax.numpy`: the default for both platforms, and the tests' oracle."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxtensor.core.kernels import threefry
from jaxtensor.core.kernels.thresholds import MAX_FUSED_RANK, MIN_STACKED_WIDTH

# The GPU default is TF32, and the TPU default is bfloat16.
FULL_PRECISION = lax.Precision.HIGHEST
# Normalising a small remainder amplifies its rounding error, which a second round removes.
SECOND_ROUND_THRESHOLD = 0.5


def matmul(left: Array, right: Array) -> Array:
    """Return `left @ right`."""
    return jnp.matmul(left, right, precision=FULL_PRECISION)


def transpose(matrix: Array) -> Array:
    """Return `matrix.T`, in the layout that suits the left operand of a product."""
    return matrix.T


def prevent_fusion(array: Array) -> Array:
    """Return `array`. On a CPU, XLA folds neither a transposition nor a constant across this."""
    return array


def combine_rows(weights: Array, rows: Array) -> Array:
    """Return `weights @ rows`, for a vector of weights."""
    return matmul(weights, rows)


def mode_product(tensor: Array, matrix: Array, mode: int) -> Array:
    """Multiply every fibre of `mode` by `matrix`, of shape (new dimension, old dimension)."""
    return jnp.moveaxis(jnp.tensordot(matrix, tensor, (1, mode), precision=FULL_PRECISION), 0, mode)


def expand_first_mode(
    columns: Array, tensor: Array, multiply: Callable[..., Array] = mode_product
) -> Array:
    if len(tensor) > MAX_FUSED_RANK:
        return multiply(tensor, columns, 0)
    rows = tensor.reshape(len(tensor), -1)
    terms = [columns[:, k, None] * rows[k, None] for k in range(len(rows))]
    return sum(terms[1:], start=terms[0]).reshape(len(columns), *tensor.shape[1:])


def contract_matrices(
    left: Array, right: Array, axis: int, precision: lax.Precision = FULL_PRECISION
) -> Array:
    """Return the product of two matrices over the same `axis` of each."""
    return lax.dot_general(left, right, (((axis,), (axis,)), ((), ())), precision=precision)


def compute_gram(matrix: Array, axis: int, approximate: bool) -> Array:
    return contract_matrices(matrix, matrix, axis)


def sum_entries(array: Array) -> Array:
    """Return the sum of all entries."""
    return jnp.sum(array)


def sum_squared_residuals(tensor: Array, columns: Array, slices: Array, scale: Array) -> Array:
    """Sum the squares of `(tensor - expand_first_mode(columns, slices)) / scale`, unstored."""
    return jnp.sum(jnp.square((tensor - expand_first_mode(columns, slices)) / scale))


def compute_qr_basis(columns: Array) -> Array:
    """Return the Q of a QR factorisation, orthonormal even when the columns are dependent."""
    return jnp.linalg.qr(columns)[0]


def extend_basis(basis: Array, rows: Array, threshold: float) -> Array:
    """Orthonormalise unit `rows` against `basis` and each other, in turn.

    `basis` has orthonormal or zero rows. A row whose remainder is below `threshold` becomes zero.
    """

    def run_round(rows: Array, threshold: Array) -> tuple[Array, None]:
        return _apply_gram_schmidt(rows - matmul(matmul(rows, basis.T), basis), threshold), None

    return lax.scan(run_round, rows, jnp.array([threshold, SECOND_ROUND_THRESHOLD], basis.dtype))[0]


def _apply_gram_schmidt(rows: Array, threshold: Array | float) -> Array:
    """Orthonormalise rows in turn, zeroing each one whose remainder is below `threshold`."""

    def eliminate_row(rows: Array, k: Array) -> tuple[Array, Array]:
        products = matmul(rows, rows[k])
        gain = jnp.where(products[k] > threshold**2, lax.rsqrt(products[k]), 0)
        return rows - jnp.outer(products * gain, rows[k] * gain), rows[k] * gain

    return lax.scan(eliminate_row, rows, jnp.arange(len(rows)))[1]


def compute_svd(matrix: Array) -> tuple[Array, ...]:
    """Return U, the decreasing singular values and V' of a square matrix."""
    return tuple(jnp.linalg.svd(matrix))


def compute_singular_values(matrix: Array) -> Array:
    """Return the decreasing singular values of a square matrix."""
    return jnp.linalg.svdvals(matrix)


def compute_eigh(matrix: Array) -> tuple[Array, ...]:
    """Return increasing eigenvalues and their vectors, from the lower triangle."""
    return tuple(jnp.linalg.eigh(matrix, symmetrize_input=False))


def sample_normal(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Draw standard normals under two uint32 key words."""
    first, second = threefry.sample_uniform_pairs(key, shape, dtype)
    return threefry.convert_to_normals(first, second, shape)


def order_contractions(shape: tuple[int, ...], ranks: Sequence[int]) -> list[int]:
    """Return the order in which to contract all modes but the first."""
    modes = list(range(1, len(shape)))
    return modes if math.prod(shape[2:]) >= MIN_STACKED_WIDTH else modes[::-1]


def count_power_steps(tensor_size: int, matrix_size: int) -> int:
    """Return how many power steps a factor takes in one sweep."""
    # Extra steps pay while they cost little beside a pass over the tensor.
    return min(1 + tensor_size // (200 * matrix_size), 8)


def run_short_loop(count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """Return `lax.fori_loop` of a few cheap steps."""
    return lax.fori_loop(0, count, body, state)


def should_continue(constants: list, state: Any, condition: Callable) -> Array:
    return condition(state)


def finish_loop(constants: list, state: Any, condition: Callable, body: Callable) -> Any:
    return state
