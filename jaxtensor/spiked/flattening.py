"""The matrix flat(T) of a tensor at a symmetric CP model, and its eigenvalues."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxtensor.core.data.packed_symmetric import (
    PackedSymmetric,
    as_symmetric,
    pack,
    require_symmetric,
)
from jaxtensor.core.data.symmetry import as_symmetric_model, count_noise_df, measure_asymmetry
from jaxtensor.core.executables import jit
from jaxtensor.core.kernels import matmul, mode_product
from jaxtensor.core.linalg.scaling import estimate_sigma
from jaxtensor.core.linalg.solve import invert_matrix
from jaxtensor.core.validation.labels import align_labels
from jaxtensor.core.validation.options import as_integer, as_weights, require_scale
from jaxtensor.spiked.spectrum import compute_relative_weights, edge

_measure_asymmetry = jit(measure_asymmetry)


class Outliers(NamedTuple):
    """The eigenvalues of flat(T) and the edge of their limiting law, in the data's units."""

    eigenvalues: Array
    edge: Array
    is_outlier: Array


def flat(tensor: Any, model: Any, n_leading: int | None = None) -> Array:
    """Return flat(T), of size rank N a side.

    At a critical point the stacked weighted vectors are an eigenvector, with the smallest weight
    as its eigenvalue.

    Parameters
    ----------
    tensor : array_like of shape (N,) * order, or PackedSymmetric
        A symmetric tensor.
    model : Fit or CP
        A symmetric model. Its spikes are sorted by decreasing absolute weight.
    n_leading : int, optional
        The number of spikes to use; by default, all.

    Returns
    -------
    Array, shape (rank * N, rank * N)
        The flattening. With `n_leading`, that replaces the rank.
    """
    return _build_flattening(*_select_leading(tensor, model, n_leading))


def flat_spectrum(tensor: Any, model: Any, n_leading: int | None = None) -> Array:
    """Return the eigenvalues of `flat`, increasing, from a symmetric matrix similar to it.

    Parameters
    ----------
    tensor : array_like of shape (N,) * order, or PackedSymmetric
        A symmetric tensor.
    model : Fit or CP
        A symmetric model. Its spikes are sorted by decreasing absolute weight.
    n_leading : int, optional
        The number of spikes to use; by default, all.

    Returns
    -------
    Array, shape (rank * N,)
        The eigenvalues. With `n_leading`, that replaces the rank.
    """
    return _compute_spectrum(*_select_leading(tensor, model, n_leading))


def outliers(
    tensor: Any, model: Any, *, sigma: ArrayLike | None = None, method: str = "calibrated"
) -> Outliers:
    """Mark the eigenvalues of flat(T) that lie beyond the noise edge.

    At finite N, noise eigenvalues exceed the edge, so an outlier must exceed it by a fraction
    (order - 1) N^(-2/3) + order^2 / N.

    Parameters
    ----------
    tensor : array_like of shape (N,) * order, or PackedSymmetric
        A symmetric tensor.
    model : Fit or CP
        A symmetric model. Its spikes are sorted by decreasing absolute weight.
    sigma : float, optional
        The noise level. By default it is estimated from the residual.
    method : {"calibrated", "asymptotic"}
        "asymptotic" uses the published equations.

    Returns
    -------
    Outliers
        `eigenvalues` and `is_outlier`, of shape (rank * N,), and the scalar `edge`.
    """
    tensor, weights, vectors = _select_leading(tensor, model, None)
    dimension, order = len(tensor), tensor.ndim
    if sigma is None:
        df = count_noise_df(dimension, order, len(weights))
        sigma = estimate_sigma(_compute_residual_norm(tensor, weights, vectors), df)
    else:
        require_scale(sigma, "sigma", allow_zero=False)
    unit_edge = edge(weights, matmul(vectors.T, vectors), order, method=method)
    limit = (unit_edge * sigma * math.sqrt(dimension)).astype(tensor.dtype)
    eigenvalues = _compute_spectrum(tensor, weights, vectors)
    margin = 1 + (order - 1) * dimension ** (-2 / 3) + order**2 / dimension
    return Outliers(eigenvalues, limit, jnp.abs(eigenvalues) > margin * limit)


def _select_leading(tensor: Any, model: Any, n_leading: int | None) -> tuple[Array, Array, Array]:
    tensor = as_symmetric(align_labels(tensor, model, "tensor"))
    tensor = tensor.to_tensor() if isinstance(tensor, PackedSymmetric) else tensor
    require_symmetric(tensor, _measure_asymmetry(tensor))
    weights, vectors, _ = as_symmetric_model(model, tensor.shape)
    if n_leading is not None and as_integer(n_leading, "n_leading", 1) > len(weights):
        raise ValueError(f"n_leading is {n_leading}, but the model has {len(weights)} spikes.")
    kept = jnp.argsort(-jnp.abs(weights))[:n_leading]
    # flat(T) divides by the weights.
    as_weights(weights[kept], allow_zero=False)
    return tensor, weights[kept].astype(tensor.dtype), vectors[:, kept].astype(tensor.dtype)


def _compute_blocks(tensor: Array, weights: Array, vectors: Array) -> Array:
    """Return, for each spike, the tensor contracted down to a matrix, over its relative weight."""
    blocks = mode_product(tensor, vectors.T, 0)
    for _ in range(tensor.ndim - 3):
        blocks = jax.vmap(lambda block, v: mode_product(block, v[None], 0)[0])(blocks, vectors.T)
    return blocks / compute_relative_weights(weights)[:, None, None]


@jit
def _build_flattening(tensor: Array, weights: Array, vectors: Array) -> Array:
    mixing = invert_matrix(matmul(vectors.T, vectors) ** (tensor.ndim - 1))
    columns = _compute_blocks(tensor, weights, vectors).swapaxes(0, 1)
    return (mixing[:, None, :, None] * columns).reshape(vectors.size, vectors.size)


@jit
def _compute_spectrum(tensor: Array, weights: Array, vectors: Array) -> Array:
    gram = matmul(vectors.T, vectors) ** (tensor.ndim - 1)
    root = invert_matrix(jnp.linalg.cholesky(gram))
    mixing = (root[:, None] * root).reshape(-1, len(root))
    blocks = mode_product(_compute_blocks(tensor, weights, vectors), mixing, 0)
    matrix = blocks.reshape(*root.shape, *blocks.shape[1:]).swapaxes(1, 2)
    return jnp.linalg.eigvalsh(matrix.reshape(vectors.size, vectors.size))


@jit
def _compute_residual_norm(tensor: Array, weights: Array, vectors: Array) -> Array:
    return pack(tensor)[0].compute_residual_norm(weights, vectors)
