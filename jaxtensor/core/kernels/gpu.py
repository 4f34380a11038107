"""Overrides for accelerators: few kernel launches, few passes over memory, no loops on the host.

They are ordinary `jax.numpy`, so they also run on a CPU. Unrolling is limited to small ranks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.kernels import factorizations, reference
from jaxtensor.core.kernels.compaction import finish_loop, should_continue
from jaxtensor.core.kernels.factorizations import multiply
from jaxtensor.core.kernels.thresholds import MAX_FUSED_RANK, MIN_STACKED_WIDTH

__all__ = ["finish_loop", "should_continue"]

# A matrix library pads each side to a tile of 16 or more, and cannot fuse with its neighbours.
_MAX_REDUCED_WIDTH, _MAX_THIN_WIDTH = 8, 12
_MAX_SMALL_OPERAND_SIZE, _MAX_CACHED_OPERAND_SIZE = 2**12, 2**18
_WARP_SIZE = 32
_MAX_UNROLLED_RANK, _MAX_UNROLLED_ROW_COUNT = 10, 16
_MIN_SECOND_STEP_RATIO = 1000


def matmul(left: Array, right: Array) -> Array:
    if left.ndim == 1:
        return jnp.squeeze(matmul(left[None], right), -min(right.ndim, 2))
    if right.ndim == 1:
        return matmul(left, right[:, None])[..., 0]
    if not _should_reduce(left.shape, right.shape):
        return reference.matmul(left, right)
    order = max(left.ndim, right.ndim)
    left, right = (lax.broadcast_to_rank(operand, order) for operand in (left, right))
    length = left.shape[-1]
    if length <= MAX_FUSED_RANK and max(left.size, right.size) > _MAX_SMALL_OPERAND_SIZE:
        terms = [left[..., k, None] * right[..., k, None, :] for k in range(length)]
        return sum(terms[1:], terms[0])
    return jnp.sum(left[..., None] * right[..., None, :, :], axis=-2)


def _should_reduce(left_shape: tuple[int, ...], right_shape: tuple[int, ...]) -> bool:
    """Whether a product is faster as a fused multiplication and sum than in the library."""
    (row_count, length), column_count = left_shape[-2:], right_shape[-1]
    narrow, wide = sorted((row_count, column_count))
    size = max(math.prod(left_shape), math.prod(right_shape))
    if length <= MAX_FUSED_RANK or wide <= _MAX_THIN_WIDTH:
        return True
    is_thin = narrow <= _MAX_REDUCED_WIDTH or length <= _MAX_THIN_WIDTH
    if size > _MAX_CACHED_OPERAND_SIZE or not is_thin:
        return False
    # XLA may transpose an operand, in every sweep, to reduce along rows that suit a warp.
    suits_warp = length >= _WARP_SIZE or _WARP_SIZE % length == 0
    return size <= _MAX_SMALL_OPERAND_SIZE or not suits_warp


def combine_rows(weights: Array, rows: Array) -> Array:
    return matmul(weights, rows)


def mode_product(tensor: Array, matrix: Array, mode: int) -> Array:
    before, size, after = tensor.shape[:mode], tensor.shape[mode], tensor.shape[mode + 1 :]
    fibres = tensor.reshape(math.prod(before), size, math.prod(after))
    if fibres.shape[2] == 1:
        product = matmul(fibres[..., 0], matrix.T)
    elif fibres.shape[2] >= MIN_STACKED_WIDTH or _should_reduce(matrix.shape, fibres.shape):
        product = matmul(jnp.broadcast_to(matrix, (len(fibres), *matrix.shape)), fibres)
    else:
        return reference.mode_product(tensor, matrix, mode)
    return product.reshape(*before, len(matrix), *after)


def compute_gram(matrix: Array, axis: int, approximate: bool) -> Array:
    if matrix.shape[1 - axis] <= _MAX_THIN_WIDTH:
        return matmul(matrix, matrix.T) if axis else matmul(matrix.T, matrix)
    # HIGH is TF32 on a GPU. It leaves float64 unchanged.
    precision = lax.Precision.HIGH if approximate else reference.FULL_PRECISION
    return reference.contract_matrices(matrix, matrix, axis, precision)


def compute_qr_basis(columns: Array) -> Array:
    """JAX's own QR loops over a batch on the host."""
    columns = columns[:, : len(columns)]
    if columns.shape[1] <= _MAX_UNROLLED_RANK:
        return factorizations.compute_basis_unrolled(columns)
    return factorizations.compute_basis_in_loop(columns)


def extend_basis(basis: Array, rows: Array, threshold: float) -> Array:
    if len(rows) > _MAX_UNROLLED_ROW_COUNT:
        return reference.extend_basis(basis, rows, threshold)

    def remove_basis(rows: Array) -> Array:
        return rows - matmul(matmul(rows, basis.T), basis)

    rows = _eliminate_rows(
        remove_basis(rows), threshold, lambda pivot, row, _: jnp.sum(multiply(pivot, row))
    )
    # The rows are now well conditioned, so the second round can work on their Gram matrix.
    rows, count = remove_basis(rows), len(rows)
    system = jnp.hstack([reference.matmul(rows, rows.T), jnp.eye(count, dtype=rows.dtype)])
    system = _eliminate_rows(system, reference.SECOND_ROUND_THRESHOLD, lambda pivot, _, j: pivot[j])
    return matmul(system[:, count:], rows)


def _eliminate_rows(
    matrix: Array, threshold: float, inner_product: Callable[[Array, Array, int], Array]
) -> Array:
    """Gram-Schmidt under `inner_product(pivot, row, row_index)`, with one kernel per pivot."""
    rows = list(matrix)
    for k in range(len(rows)):
        squared, *products = (inner_product(rows[k], rows[j], j) for j in range(k, len(rows)))
        gain = jnp.where(squared > threshold**2, lax.rsqrt(squared), 0)
        rows[k] *= gain
        for j, product in enumerate(products, k + 1):
            rows[j] -= multiply(gain * product, rows[k])
    return jnp.stack(rows)


def compute_svd(matrix: Array) -> tuple[Array, ...]:
    if len(matrix) > factorizations.MAX_JACOBI_SIZE:
        return reference.compute_svd(matrix)
    left, values, rows = factorizations.orthogonalize_rows(matrix)
    right = compute_qr_basis(rows.T).T
    return left, values, jnp.where(jnp.sum(right * rows, axis=1, keepdims=True) < 0, -right, right)


def compute_singular_values(matrix: Array) -> Array:
    if len(matrix) > factorizations.MAX_JACOBI_SIZE:
        return reference.compute_singular_values(matrix)
    return factorizations.orthogonalize_rows(matrix)[1]


def compute_eigh(matrix: Array) -> tuple[Array, ...]:
    is_tiny = len(matrix) <= factorizations.MAX_JACOBI_SIZE
    return factorizations.compute_eigh(matrix) if is_tiny else reference.compute_eigh(matrix)


def run_short_loop(count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    for index in range(count):
        state = body(index, state)
    return state


def order_contractions(shape: tuple[int, ...], ranks: Sequence[int]) -> list[int]:
    """The last mode is one library product, not a stack. Fused products shrink the most first."""
    modes = range(len(shape) - 1, 0, -1)
    is_fused = max(shape[1:]) < _WARP_SIZE
    return sorted(modes, key=lambda mode: ranks[mode] / shape[mode]) if is_fused else list(modes)


def count_power_steps(tensor_size: int, matrix_size: int) -> int:
    """A step costs about 25 launches at any size."""
    return 2 if tensor_size >= _MIN_SECOND_STEP_RATIO * matrix_size else 1
