"""Symmetric tensors: symmetrisation, validation and index arithmetic."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.formats import build_unit_weights
from jaxtensor.core.kernels import mode_product, prevent_fusion, transpose
from jaxtensor.core.linalg.orthogonal import build_generic_basis
from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.core.validation.arrays import (
    as_float_array,
    as_tensor,
    is_cp_model,
    is_traced,
    require_finite,
)


def symmetrize(tensor: Any) -> Array:
    """Average a tensor with equal dimensions over all permutations of its modes.

    Parameters
    ----------
    tensor : array_like
        A real array of shape (dimension,) * order, with order at least 2.

    Returns
    -------
    Array
        A symmetric array of the same shape.
    """
    tensor = as_tensor(tensor, for_jit=True)
    require_cubical(tensor.shape)
    require_finite(tensor, "tensor")
    return symmetrize_leading(tensor, tensor.ndim)


@jit(static_argnames="n_modes")
def symmetrize_leading(tensor: Array, n_modes: int) -> Array:
    """Average over the permutations of the first `n_modes` modes."""
    # Once k modes are symmetric, k swaps with the next one symmetrise k + 1: d^2 copies, not d!.
    for k in range(1, n_modes):
        tensor = tensor / (k + 1)
        tensor = sum((tensor.swapaxes(j, k) for j in range(k)), start=tensor)
    return tensor


def require_cubical(shape: Sequence[int]) -> None:
    """Refuse unequal dimensions."""
    if len(set(shape)) != 1:
        raise ValueError(f"a symmetric tensor needs equal dimensions, not {tuple(shape)}.")


def as_symmetric_model(model: Any, shape: tuple[int, ...] | None) -> tuple[Array, Array, int]:
    """Return the weights, unit vectors and order of a fit or a symmetric CP model."""
    model = getattr(model, "model", model)
    if not is_cp_model(model):
        raise TypeError(f"expected a symmetric fit or CP model, not {type(model).__name__}.")
    weights, factors = model
    vectors, *others = (as_float_array(factor, "a factor") for factor in factors)
    weights = build_unit_weights([vectors]) if weights is None else weights
    weights = as_float_array(weights, "weights")
    order = len(others) + 1
    if (
        order < 3
        or weights.ndim != 1
        or {f.shape for f in (vectors, *others)} != {(len(vectors), len(weights))}
    ):
        raise ValueError(
            "a symmetric model has a vector of weights, and one (dimension, rank) factor repeated "
            "for three or more modes. For a batch of models, use jax.vmap."
        )
    if not any(map(is_traced, (vectors, *others))) and not all(
        np.allclose(other, vectors, atol=1e-6, equal_nan=True) for other in others
    ):
        raise ValueError("the model is not symmetric: its factors differ between modes.")
    if shape is not None and shape != (len(vectors),) * order:
        raise ValueError(f"tensor has shape {shape}, but the model has {(len(vectors),) * order}.")
    weights, vectors = _normalize_vectors(weights, vectors, order)
    return weights, vectors, order


@jit(static_argnames="order")
def _normalize_vectors(weights: Array, vectors: Array, order: int) -> tuple[Array, Array]:
    vectors, lengths = normalize_columns(vectors)
    return weights * lengths**order, vectors


def count_noise_df(dimension: int, order: int, rank: int) -> int:
    """Return the number of distinct entries less the number of fitted parameters."""
    return count_distinct_entries(dimension, order) - rank * dimension


def measure_asymmetry(tensor: Array) -> Array:
    """Return how much permuting modes changes the tensor, in two passes. Rounding stays below 1.

    One swap and one rotation of the modes generate all permutations. Each is tested on the
    contraction with pseudorandom vectors.
    """
    # Two probes, because XLA's matrix-vector product is several times slower on CPU.
    probes = transpose(build_generic_basis(len(tensor), min(2, len(tensor)), tensor.dtype))
    first = mode_product(tensor, probes, 0)
    last = jnp.moveaxis(mode_product(tensor, probes, tensor.ndim - 1), -1, 0)
    difference = jnp.maximum(jnp.abs(first - last), jnp.abs(first - first.swapaxes(1, 2)))
    # float32's rounding in either type: float64 data has often been stored as float32.
    relative = jnp.max(difference) / compute_scale(first) / (1000 * np.finfo(np.float32).eps)
    return jnp.where(jnp.all(jnp.isfinite(difference)), relative, jnp.nan)


def count_distinct_entries(dimension: int, order: int) -> int:
    """Return the number of distinct entries of a symmetric tensor."""
    return math.comb(dimension + order - 1, order)


def list_sorted_tuples(dimension: int, length: int) -> list[Array]:
    """List all non-decreasing index tuples, one array per position, the last varying slowest."""
    tuples = np.arange(dimension, dtype=np.int32)[None]
    for _ in range(length - 1):
        last, earlier = np.nonzero(tuples[-1] <= np.arange(dimension)[:, None])
        tuples = np.vstack([tuples[:, earlier], last.astype(np.int32)])
    # XLA would otherwise spend compile time on folding these constants.
    return list(prevent_fusion(jnp.asarray(tuples)))


def count_orderings(indices: Sequence[Array]) -> Array:
    """Return the number of distinct orderings of sorted indices, elementwise."""
    repeats = run = jnp.ones(indices[0].shape, jnp.int32)
    for previous, index in itertools.pairwise(indices):
        run = jnp.where(index == previous, run + 1, 1)
        repeats = repeats * run
    return math.factorial(len(indices)) / repeats.astype(jnp.float32)


def compute_packed_index(indices: Sequence[Array]) -> Array:
    """Return where `list_sorted_tuples` lists these indices once they are sorted, elementwise."""
    indices = list(indices)
    for end in range(len(indices), 1, -1):
        for k in range(1, end):
            pair = indices[k - 1], indices[k]
            indices[k - 1], indices[k] = jnp.minimum(*pair), jnp.maximum(*pair)
    return sum(map(compute_index_offset, indices[1:], range(1, len(indices))), start=indices[0])


def compute_index_offset(index: Array, position: int) -> Array:
    """Return what an index at `position` of a sorted tuple adds to the packed index."""
    term = index
    for m in range(1, position + 1):
        term = jax.lax.div(term * (index + m), np.int32(m + 1))
    return term


def take_in_bounds(values: Array, index: Any) -> Array:
    """Index without the cost of bounds checks."""
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
