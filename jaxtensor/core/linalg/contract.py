"""Unfoldings and contractions of a tensor that avoid copying it."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.kernels import compute_inner_products, contract_mode, materialize, matmul
from jaxtensor.core.kernels.dispatch import Backend, specialize
from jaxtensor.core.kernels.thresholds import MAX_FUSED_UNFOLDING_SIZE

# XLA compiles a transposition and a reshape in time and memory exponential in the number of axes.
_MAX_TRANSPOSED_AXES = 6


def unfold(tensor: Array, mode: int) -> Array:
    """Return the matrix with one row per index of `mode`, the other modes in C order."""
    return _move_to_front(tensor, mode).reshape(tensor.shape[mode], -1)


def _move_to_front(tensor: Array, mode: int) -> Array:
    """Return the entries with `mode` first. The other axes may be merged, in C order."""
    if mode == 0 or tensor.ndim <= _MAX_TRANSPOSED_AXES:
        return jnp.moveaxis(tensor, mode, 0)
    return tensor.reshape(math.prod(tensor.shape[:mode]), tensor.shape[mode], -1).swapaxes(0, 1)


def unfold_or_transpose(tensor: Array, mode: int) -> tuple[Array, bool]:
    """Return an unfolding or, if that needs no copy, its transpose; and which it is."""
    size = tensor.shape[mode]
    if mode == 0 or tensor.size <= MAX_FUSED_UNFOLDING_SIZE:
        return unfold(tensor, mode), False
    if mode == tensor.ndim - 1:
        return tensor.reshape(-1, size), True
    # Fused with the last reshape, the copy would be made an entry at a time.
    trailing = math.prod(tensor.shape[mode + 1 :])
    rows = materialize(lambda t: _move_to_front(t, mode).reshape(-1, trailing), tensor)
    return rows.reshape(size, -1), False


def fold(matrix: Array, mode: int, shape: tuple[int, ...]) -> Array:
    """Undo `unfold`."""
    others = shape[:mode] + shape[mode + 1 :]
    return jnp.moveaxis(matrix.reshape(shape[mode], *others), 0, mode)


def project(tensor: Array, factors: Sequence[Array], skip: int | None = None) -> Array:
    """Contract every mode but `skip` with the transpose of its factor.

    All projections that contract mode 0 begin with that same product, which XLA computes once.
    A sweep over any number of modes therefore reads the tensor twice.
    """
    if skip == 0:
        return _project_trailing_modes(tensor, list(factors[1:]))
    return contract_modes(tensor, {k: factors[k] for k in range(tensor.ndim) if k != skip})


@specialize(array_count=2)
def _project_trailing_modes(backend: Backend, tensor: Array, factors: list[Array]) -> Array:
    modes = backend.order_contractions(tensor.shape, [1, *(f.shape[1] for f in factors)])
    return contract_modes(tensor, {mode: factors[mode - 1] for mode in modes})


def compute_slice_squares(tensor: Array) -> list[Array]:
    """Return, for each mode, the squared norm of each slice."""
    return [jnp.sum(unfold(tensor, mode) ** 2, axis=1) for mode in range(tensor.ndim)]


def compute_outer_product(vectors: Sequence[Array]) -> Array:
    """Return the outer product of one vector per mode."""
    return functools.reduce(lambda product, vector: product[..., None] * vector, vectors)


def compute_mttkrp(tensor: Array, factors: Sequence[Array], skip: int) -> Array:
    """Return the matricised tensor times Khatri-Rao product (MTTKRP), of shape (dimension, rank).

    Column k contracts every mode but `skip` with the factors' k-th columns. As in `project`, all
    values of `skip` but 0 share one pass over the tensor.
    """
    if skip == 0:
        return _compute_first_mode_mttkrp(tensor, list(factors))
    return _contract_columnwise(tensor, factors, skip, first=0)


@specialize(array_count=2)
def _compute_first_mode_mttkrp(backend: Backend, tensor: Array, factors: list[Array]) -> Array:
    first = backend.order_contractions(tensor.shape, [f.shape[1] for f in factors])[0]
    return _contract_columnwise(tensor, factors, 0, first)


def _contract_columnwise(tensor: Array, factors: Sequence[Array], skip: int, first: int) -> Array:
    """Return `compute_mttkrp`, contracting mode `first` in the pass over the tensor."""
    rank = factors[0].shape[1]
    # The result's axis `first` runs over the components.
    partial = _move_to_front(contract_mode(tensor, factors[first], first), first)
    modes = [mode for mode in range(tensor.ndim) if mode != first]
    before = [factors[mode] for mode in modes if mode < skip]
    after = [factors[mode] for mode in modes if mode > skip]
    if before:
        rows = compute_khatri_rao(before)
        partial = matmul(rows[:, None, :], partial.reshape(rank, rows.shape[1], -1))
    if after:
        rows = compute_khatri_rao(after)
        partial = matmul(partial.reshape(rank, -1, rows.shape[1]), rows[:, :, None])
    return partial.reshape(rank, -1).T


def compute_khatri_rao(factors: Sequence[Array]) -> Array:
    """Return one row per component: the flattened outer product of its columns."""

    def append_factor(rows: Array, factor: Array) -> Array:
        return (rows[:, :, None] * factor.T[:, None, :]).reshape(len(rows), -1)

    return functools.reduce(append_factor, factors[1:], factors[0].T)


def multiply_grams(factors: Sequence[Array], skip: int | None = None) -> Array:
    """Return the inner products of the components' outer products over all modes but `skip`."""
    grams = [compute_inner_products(f, f) for mode, f in enumerate(factors) if mode != skip]
    return functools.reduce(jnp.multiply, grams)


def multiply_column_pairs(factor: Array) -> Array:
    """Return the elementwise product of each unordered pair of columns."""
    first, second = np.triu_indices(factor.shape[1])
    return factor[:, first] * factor[:, second]


def build_pair_indices(rank: int) -> np.ndarray:
    """Return the index in `multiply_column_pairs` of each ordered pair of columns."""
    indices, upper = np.zeros((rank, rank), np.int32), np.triu_indices(rank)
    indices[upper] = indices.T[upper] = np.arange(len(upper[0]))
    return indices


def contract_modes(tensor: Array, factors: Mapping[int, Array]) -> Array:
    """Contract each mode in `factors`, in turn, with the transpose of its factor."""
    for mode, factor in factors.items():
        tensor = contract_mode(tensor, factor, mode)
    return tensor
