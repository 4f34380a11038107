"""The Gauss-Newton matrix J'J of a CP model, with respect to the entries of its factors.

The model is the sum of the outer products of the factors' columns, without weights. Parameters are
ordered by (mode, row, component), as `flatten_factors` orders them.
"""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.kernels import compute_inner_products, contract_mode
from jaxtensor.core.linalg.contract import build_pair_indices, multiply_column_pairs
from jaxtensor.core.linalg.orthogonal import orthonormalize


def flatten_factors(factors: Sequence[Array]) -> Array:
    """Return the parameter vector of one (dimension, rank) matrix per mode."""
    return jnp.concatenate(factors).ravel()


def unflatten_factors(vector: Array, shape: Sequence[int]) -> list[Array]:
    """Undo `flatten_factors`, given the row count of each factor."""
    return jnp.split(vector.reshape(sum(shape), -1), np.cumsum(shape)[:-1])


def split_spans(factors: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Return each factor's orthonormal basis Q and its coordinates B, with factor = Q @ B.

    Q has min(dimension, rank) columns. Modes couple only inside these spans, so the matrix of the
    factors splits into that of the coordinates and one (rank, rank) block for each mode.
    """
    bases = [orthonormalize(factor) for factor in factors]
    return bases, list(map(compute_inner_products, bases, factors))


def compute_gram_products(factors: Sequence[Array]) -> Array:
    """Return `multiply_other_grams` of the factors' Gram matrices."""
    return multiply_other_grams(jnp.stack([compute_inner_products(f, f) for f in factors]))


@jit
def multiply_other_grams(grams: Array) -> Array:
    """Return, at [j, l], the elementwise product of the `grams` of all modes but j and l.

    The shape is (order, order, rank, rank). At [j, j] only mode j is left out.
    """
    modes = np.arange(len(grams))
    products = jnp.ones((), grams.dtype)
    for mode in modes:
        is_used = (modes != mode) & (modes != mode)[:, None]
        products = products * jnp.where(is_used[:, :, None, None], grams[mode], 1)
    return products


def build_gauss_newton(factors: Sequence[Array], products: Array | None = None) -> Array:
    """Return the matrix for complete data, whose size is the rank times the sum of the dimensions.

    `products` replaces `compute_gram_products(factors)`.
    """
    products = compute_gram_products(factors) if products is None else products
    modes = _get_row_modes(factors)
    return _assemble_matrix(factors, products[modes][:, modes])


@jit
def build_masked_gauss_newton(observed: Array, factors: Sequence[Array]) -> Array:
    """Return the matrix for the entries at which `observed`, a float tensor, is 1 and not 0."""
    pairs, order = list(map(multiply_column_pairs, factors)), len(factors)
    blocks = {}
    for first, second in itertools.combinations(range(order), 2):
        blocks[first, second] = contract_other_modes(observed, pairs, first, second)
        blocks[second, first] = blocks[first, second].swapaxes(0, 1)
    for mode, size in enumerate(observed.shape):
        other = (mode + 1) % order
        row_grams = jnp.sum(blocks[mode, other] * pairs[other], axis=1, keepdims=True)
        blocks[mode, mode] = jnp.broadcast_to(row_grams, (size, size, row_grams.shape[-1]))
    rows = [jnp.hstack([blocks[j, k] for k in range(order)]) for j in range(order)]
    return _assemble_matrix(factors, jnp.vstack(rows)[..., build_pair_indices(factors[0].shape[1])])


def build_gauge(factors: Sequence[Array]) -> Array:
    """Return the projector onto the rescalings that preserve the model, for unit columns."""
    rows, modes = jnp.concatenate(factors), _get_row_modes(factors)
    centering = ((modes == modes[:, None]) - 1 / len(factors)).astype(rows.dtype)
    identity = jnp.eye(rows.shape[1], dtype=rows.dtype)
    gauge = centering[:, None, :, None] * identity[:, None] * rows[:, :, None, None] * rows
    return gauge.reshape(rows.size, rows.size)


def _get_row_modes(factors: Sequence[Array]) -> np.ndarray:
    return np.repeat(np.arange(len(factors)), [len(factor) for factor in factors])


def contract_other_modes(tensor: Array, factors: list[Array], first: int, second: int) -> Array:
    """Contract all modes but `first` < `second` columnwise; the columns become the last axis."""
    others = [mode for mode in range(tensor.ndim) if mode not in (first, second)]
    leading = max(others, key=lambda mode: tensor.shape[mode])
    partial = jnp.moveaxis(contract_mode(tensor, factors[leading], leading), leading, -1)
    for mode in reversed(others):
        if mode != leading:
            partial = jnp.sum(
                jnp.moveaxis(partial, mode - (mode > leading), -2) * factors[mode], -2
            )
    return partial


def _assemble_matrix(factors: Sequence[Array], products: Array) -> Array:
    """Return the matrix from one (rank, rank) matrix of `products` for each pair of rows."""
    rows, modes = jnp.concatenate(factors), _get_row_modes(factors)
    is_same_mode = (modes[:, None] == jnp.asarray(modes))[:, None, :, None]
    identity = jnp.eye(len(rows), dtype=rows.dtype)[:, None, :, None]
    coupling = jnp.where(is_same_mode, identity, rows[:, None, None, :] * rows.T[:, :, None])
    return (products.swapaxes(1, 2) * coupling).reshape(rows.size, rows.size)
