"""Overrides for XLA's CPU backend: operand layouts, cache blocking and fusion barriers."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxtensor.core.executables import use_default_promotion
from jaxtensor.core.kernels import reference, threefry
from jaxtensor.core.kernels.sharding import may_be_sharded
from jaxtensor.core.kernels.thresholds import MAX_FUSED_RANK, MIN_STACKED_WIDTH

_CACHED_ENTRIES = 100_000
_MIN_TUNED_GRADIENT_SIZE = 2**19
_MAX_VECTOR_PRODUCT_SIZE = 2**16
_MAX_RUNNING_SUM_LENGTH, _PARTIAL_SUM_LENGTH, _MAX_THIN_WIDTH = 2**16, 1024, 12
_MIN_BLOCKED_GRAM_SIZE, _GRAM_BLOCK_ENTRIES = 40, 400_000


def matmul(left: Array, right: Array) -> Array:
    if left.ndim == right.ndim == 2:
        is_thin = max(len(left), right.shape[1]) <= _MAX_THIN_WIDTH
        if len(right) > _MAX_RUNNING_SUM_LENGTH and is_thin:
            return _multiply_in_two_stages(left, right)
        # A long product with one vector is several times slower than with two.
        if len(left) == 1 and min(right.shape) > 8 and right.size > _MAX_VECTOR_PRODUCT_SIZE:
            return matmul(prevent_fusion(jnp.vstack([left] * 2)), right)[:1]
        if right.shape[1] == 1 and min(left.shape) > 8 and left.size > _MAX_VECTOR_PRODUCT_SIZE:
            return matmul(left, prevent_fusion(jnp.hstack([right] * 2)))[:, :1]
    return reference.matmul(left, right)


def _multiply_in_two_stages(left: Array, right: Array) -> Array:
    """One running sum of a million terms has a relative error of 4e-4 in float32."""
    padding = -len(right) % _PARTIAL_SUM_LENGTH
    left = jnp.pad(left, ((0, 0), (0, padding))).reshape(len(left), -1, _PARTIAL_SUM_LENGTH)
    right = jnp.pad(right, ((0, padding), (0, 0))).reshape(-1, _PARTIAL_SUM_LENGTH, right.shape[1])
    return jnp.sum(matmul(left.swapaxes(0, 1), right), axis=0)


def combine_rows(weights: Array, rows: Array) -> Array:
    return matmul(prevent_fusion(jnp.stack([weights, weights])), rows)[0]


def prevent_fusion(array: Array) -> Array:
    return lax.optimization_barrier(array)


@jax.custom_jvp
def transpose(matrix: Array) -> Array:
    """A product into which XLA folds the transposition is several times slower."""
    return prevent_fusion(matrix.T)


@transpose.defjvp
@use_default_promotion
def _transpose_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return transpose(*primals), _apply_flat_barrier(tangents[0].T)


def _apply_flat_barrier(tangent: Array) -> Array:
    # Unless it is flat, a batched gradient can get a layout at which the compiler aborts.
    return prevent_fusion(tangent.ravel()).reshape(tangent.shape)


def materialize(function: Callable[[Any], Array], argument: Any) -> Array:
    """Fusion ignores a barrier around a result, but never crosses an unresolved branch."""
    is_true, function = prevent_fusion(jnp.asarray(True)), jax.jit(function)
    return lax.cond(is_true, function, lambda value: jnp.zeros_like(function(value)), argument)


def count_block_rows(row_size: int) -> int:
    """Return how many rows of `row_size` entries make a block that fits the cache."""
    return _CACHED_ENTRIES // row_size + 1


def mode_product(tensor: Array, matrix: Array, mode: int) -> Array:
    is_large = tensor.size >= _MIN_TUNED_GRADIENT_SIZE
    return (_multiply_large_mode if is_large else _multiply_mode)(tensor, matrix, mode)


def _multiply_mode(tensor: Array, matrix: Array, mode: int, is_tangent: bool = False) -> Array:
    before, size, after = tensor.shape[:mode], tensor.shape[mode], tensor.shape[mode + 1 :]
    leading, trailing = math.prod(before), math.prod(after)

    def prepare_left(matrix: Array) -> Array:
        # The gradient then has the tensor on the left of its product, up to 20 times faster.
        return _apply_flat_barrier(matrix.mT).mT if is_tangent else matrix

    if leading == 1:
        product = matmul(prepare_left(matrix), tensor.reshape(size, trailing))
    elif trailing >= max(MIN_STACKED_WIDTH, len(matrix)):
        stacked = prepare_left(jnp.broadcast_to(matrix, (leading, *matrix.shape)))
        product = matmul(stacked, tensor.reshape(leading, size, trailing))
    else:
        fibres = tensor.reshape(leading, size, trailing).swapaxes(1, 2).reshape(-1, size)
        product = matmul(fibres, matrix.T).reshape(leading, trailing, -1).swapaxes(1, 2)
    return product.reshape(*before, len(matrix), *after)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _multiply_large_mode(tensor: Array, matrix: Array, mode: int) -> Array:
    return _multiply_mode(tensor, matrix, mode)


@functools.partial(_multiply_large_mode.defjvp, symbolic_zeros=True)
@use_default_promotion
def _large_mode_jvp(mode: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Keep the tensor's term elementwise: its gradient then sums in one kernel and one buffer."""
    (tensor, matrix), (tensor_tangent, matrix_tangent), terms = primals, tangents, []
    if not isinstance(tensor_tangent, SymbolicZero) and len(matrix) > MAX_FUSED_RANK:
        terms.append(_multiply_mode(tensor_tangent, matrix, mode))
    elif not isinstance(tensor_tangent, SymbolicZero):
        rows = matrix.reshape(len(matrix), *[1] * mode, -1, *[1] * (tensor.ndim - mode - 1))
        terms.append(jnp.stack([jnp.sum(row * tensor_tangent, mode) for row in rows], mode))
    if not isinstance(matrix_tangent, SymbolicZero):
        terms.append(_multiply_mode(tensor, matrix_tangent, mode, is_tangent=True))
    return mode_product(tensor, matrix, mode), sum(terms[1:], terms[0])


def compute_gram(matrix: Array, axis: int, approximate: bool) -> Array:
    """Sum over blocks that fit the cache, skipping most of the upper triangle."""
    size, length = matrix.shape[1 - axis], matrix.shape[axis]
    # Slicing blocks from a sharded matrix would gather it.
    if size < _MIN_BLOCKED_GRAM_SIZE or not 8 * size <= length < 2**31 or may_be_sharded(matrix):
        return reference.compute_gram(matrix, axis, approximate)
    # Whole vector registers, so that only the last band is padded.
    height = max(16 * round(size / 48), 32) if axis == 0 else 32 * round(size / 64)
    bands = list(itertools.pairwise([*range(0, size - height // 2, height), size]))

    def compute_lower_bands(block: Array) -> list[list[Array]]:
        get_rows = functools.partial(lax.slice_in_dim, block, axis=1 - axis)
        return [
            [
                reference.contract_matrices(get_rows(top, end), get_rows(*part), axis)
                for part in ((0, top), (top, end))
            ]
            for top, end in bands
        ]

    width = max(_GRAM_BLOCK_ENTRIES // size, 2 * size)
    sums = _sum_over_blocks(compute_lower_bands, [matrix], axis, width)
    # Choosing between a matrix and its transpose by a mask compiles for seconds on AVX2.
    halves = [jnp.hstack([left, square / 2]) for left, square in sums]
    lower = jnp.vstack([jnp.pad(band, ((0, 0), (0, size - band.shape[1]))) for band in halves])
    return lower + lower.T


def sum_entries(array: Array) -> Array:
    if array.size > 4096 and 16 <= array.shape[-1] <= 1024:
        # Short rows sum faster as a product than as a reduction, and as accurately.
        halves = prevent_fusion(jnp.full((array.shape[-1], 2), 0.5, array.dtype))
        array = matmul(array.reshape(-1, array.shape[-1]), halves)
    return jnp.sum(array)


def sum_squared_residuals(tensor: Array, columns: Array, slices: Array, scale: Array) -> Array:
    def square_residuals(slices: Array, tensor: Array, columns: Array) -> Array:
        fitted = reference.expand_first_mode(columns, slices, mode_product)
        return jnp.square((tensor - fitted) / scale)

    if tensor.size <= 2 * _CACHED_ENTRIES or may_be_sharded(tensor):
        return sum_entries(square_residuals(slices, tensor, columns))
    rows = tensor.reshape(len(tensor), -1)
    square_block = functools.partial(square_residuals, slices.reshape(len(slices), -1))
    sums = _sum_over_blocks(square_block, (rows, columns), 0, count_block_rows(rows.shape[1]))
    return sum_entries(sums.reshape(-1, tensor.shape[-1]))


# JAX's batched SVD waits on the thread pool that it runs in, which can deadlock.
compute_svd = sequential_vmap(reference.compute_svd)
compute_singular_values = sequential_vmap(reference.compute_singular_values)


def sample_normal(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    def sample_pairs(key: Array) -> Array:
        # A CPU kernel has one output, so two real arrays would run Threefry twice.
        return lax.complex(*threefry.sample_uniform_pairs(key, shape, dtype))

    pairs = materialize(sample_pairs, key)
    return threefry.convert_to_normals(pairs.real, pairs.imag, shape)


def _sum_over_blocks(
    function: Callable[..., Any], matrices: Sequence[Array], axis: int, max_width: int
) -> Any:
    """Sum `function` over blocks of the matrices along `axis`. Zero rows must add nothing."""
    block_count, get_block = _partition(matrices, axis, max_width)

    def compute_term(k: Array) -> Any:
        _, is_new, blocks = get_block(k)
        return function(*(jnp.where(is_new, block, 0) for block in blocks))

    def add_term(k: Array, sums: Any) -> Any:
        return jax.tree.map(jnp.add, sums, compute_term(k))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_term, 0))
    return lax.fori_loop(0, block_count, add_term, zeros)


def map_rows(function: Callable[..., Array], matrices: Sequence[Array], row_size: int) -> Array:
    """Return `function(*matrices)`, for a function that treats each row independently."""
    block_count, get_block = _partition(matrices, 0, count_block_rows(row_size))

    def write_block(k: Array, result: Array) -> Array:
        start, _, blocks = get_block(k)
        return lax.dynamic_update_slice_in_dim(result, function(*blocks), start, 0)

    result = jax.eval_shape(function, *matrices)
    return lax.fori_loop(0, block_count, write_block, lax.empty(result.shape, result.dtype))


def _partition(matrices: Sequence[Array], axis: int, max_width: int) -> tuple[int, Callable]:
    """Return a count of equal blocks, and a function that gives each one's start and slices.

    The last block overlaps the previous one, so the function also marks the new indices.
    """
    length = matrices[0].shape[axis]
    block_count = math.ceil(length / max_width)
    width = math.ceil(length / block_count)

    def get_block(k: Array) -> tuple[Array, Array, list[Array]]:
        start = jnp.minimum(k * width, length - width)
        is_new = jnp.expand_dims(start + jnp.arange(width) >= k * width, 1 - axis)
        return start, is_new, [lax.dynamic_slice_in_dim(m, start, width, axis) for m in matrices]

    return block_count, get_block
