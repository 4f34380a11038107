"""The covariance of a general CP fit, stored in parts, and the variances that follow from it.

The parameters are one (dimension, rank) matrix x_j per mode. Its column r changes the tensor by its
outer product with the other modes' unit vectors of component r. Variances are in units of sigma^2.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.iterate import map_in_batches
from jaxtensor.core.kernels import compute_inner_products, matmul
from jaxtensor.core.kernels.thresholds import get_block_sizes
from jaxtensor.core.linalg.contract import compute_khatri_rao
from jaxtensor.core.linalg.gauss_newton import flatten_factors, unflatten_factors
from jaxtensor.core.linalg.scaling import compute_scale


class Covariance(NamedTuple):
    """The matrix blockdiag(row_blocks) + Q core Q' + roots roots', which is never formed.

    Attributes
    ----------
    row_blocks
        For each mode, one (rank, rank) matrix per row, or a single one for all rows.
    bases
        For each mode, the orthonormal basis Q of its factor's span.
    core
        A symmetric matrix over (mode, basis vector, component).
    roots
        With a mask, an array of shape (dimension, rank, width) for each mode; otherwise None.
    """

    row_blocks: list[Array]
    bases: list[Array]
    core: Array
    roots: list[Array] | None = None

    @property
    def rank(self) -> int:
        """The number of components."""
        return self.row_blocks[0].shape[-1]

    @property
    def width(self) -> int:
        """The total column count of the two low-rank terms."""
        return len(self.core) + (self.roots[0].shape[-1] if self.roots else 0)

    def get_core_block(self, first: int, second: int) -> Array:
        """Return the part of `core` for two modes, with axes (vector, component) for each."""
        ends = np.cumsum([0, *(basis.shape[1] for basis in self.bases)])
        core = self.core.reshape(ends[-1], self.rank, ends[-1], self.rank)
        return core[ends[first] : ends[first + 1], :, ends[second] : ends[second + 1]]

    def select_row(self, mode: int, index: Array) -> "Covariance":
        """Return the part for one row of `mode`."""

        def select(arrays: list[Array]) -> list[Array]:
            return select_mode_row(arrays, mode, index)

        row_blocks = self.row_blocks if len(self.row_blocks[mode]) == 1 else select(self.row_blocks)
        roots = self.roots and select(self.roots)
        return Covariance(row_blocks, select(self.bases), self.core, roots)


class VectorMoments(NamedTuple):
    """Moments of one mode's errors orthogonal to its vectors, which have covariances V_r.

    Attributes
    ----------
    variances
        The diagonal of each V_r, of shape (dimension, rank).
    traces, degrees
        tr(V_r), and tr(V_r)^2 / tr(V_r^2).
    """

    variances: Array
    traces: Array
    degrees: Array


def select_mode_row(arrays: Sequence[Array], mode: int, index: Array) -> list[Array]:
    """Return `arrays` with only row `index` of `arrays[mode]`, which is NaN if out of range."""
    row = arrays[mode].at[index[None]].get(mode="fill", wrap_negative_indices=False)
    return [*arrays[:mode], row, *arrays[mode + 1 :]]


def apply_covariance(covariance: Covariance, gradients: Sequence[Array]) -> list[Array]:
    """Multiply one (dimension, rank) matrix per mode by the covariance."""
    row_blocks, bases, core, roots = covariance
    coordinates = flatten_factors(list(map(compute_inner_products, bases, gradients)))
    responses = unflatten_factors(matmul(core, coordinates), [basis.shape[1] for basis in bases])
    products = [
        jnp.sum(blocks * gradient[:, None], axis=2) + matmul(basis, response)
        for blocks, gradient, basis, response in zip(
            row_blocks, gradients, bases, responses, strict=True
        )
    ]
    if roots is None:
        return products
    matrices = [root.reshape(-1, root.shape[-1]) for root in roots]
    loadings = sum(matmul(g.ravel(), matrix) for g, matrix in zip(gradients, matrices, strict=True))
    return [
        product + matmul(matrix, loadings).reshape(product.shape)
        for product, matrix in zip(products, matrices, strict=True)
    ]


def compute_variance(covariance: Covariance, gradients: Sequence[Array]) -> Array:
    """Return the variance of the sum of each mode's inner product with its gradient."""
    products = flatten_factors(apply_covariance(covariance, gradients))
    return jnp.maximum(jnp.sum(products * flatten_factors(gradients)), 0)


@jit
def compute_component_variances(covariance: Covariance, gradients: Sequence[Array]) -> Array:
    """Return `compute_variance` for each column of the gradients, with the others set to zero."""
    selectors = jnp.eye(covariance.rank, dtype=covariance.core.dtype)
    return jax.vmap(lambda one: compute_variance(covariance, [g * one for g in gradients]))(
        selectors
    )


@jit(static_argnames="mode")
def compute_vector_moments(covariance: Covariance, factor: Array, mode: int) -> VectorMoments:
    """Return the moments of a mode's errors, after projecting out each unit vector."""
    components, basis = np.arange(covariance.rank), covariance.bases[mode]

    def compute_moments(
        vector: Array, diagonal: Array, core: Array, root: Array | None
    ) -> VectorMoments:
        # Before the projection, the covariance is diag(diagonal) + left @ right.T.
        left, right = matmul(basis, core), basis
        if root is not None:
            left, right = jnp.hstack([left, root]), jnp.hstack([right, root])
        low_rank_diagonal = jnp.sum(left * right, axis=1)
        image = diagonal * vector + matmul(left, matmul(vector, right))
        along = jnp.sum(image * vector)
        variances = diagonal + low_rank_diagonal + vector * (along * vector - 2 * image)
        variances = jnp.maximum(variances, 0) * (len(vector) > 1)
        is_wide = left.shape[1] > len(left)
        cross = matmul(left, right.T) if is_wide else compute_inner_products(right, left)
        row_squares = diagonal * (diagonal + 2 * low_rank_diagonal) - 2 * image**2
        squared_norm = jnp.sum(row_squares) + jnp.sum(cross * cross.T) + along**2
        trace = jnp.sum(variances)
        degrees = jnp.clip(trace**2 / compute_scale(squared_norm), 1, max(len(vector) - 1, 1))
        return VectorMoments(variances, trace, degrees)

    return jax.vmap(compute_moments, (1, 1, 0, 1), VectorMoments(1, 0, 0))(  # type: ignore[arg-type]
        factor,
        covariance.row_blocks[mode][:, components, components],
        covariance.get_core_block(mode, mode)[:, components, :, components],
        covariance.roots[mode] if covariance.roots else None,
    )


def compute_vector_traces(covariance: Covariance, factors: Sequence[Array]) -> Array:
    """Return `VectorMoments.traces` of every mode, in shape (order, rank)."""
    moments = [compute_vector_moments(covariance, f, mode) for mode, f in enumerate(factors)]
    return jnp.stack([mode_moments.traces for mode_moments in moments])


def compute_entry_variances(covariance: Covariance, factors: Sequence[Array]) -> Array:
    """Return the variance of every entry, in batches of slices that bound the memory."""
    shape = [len(factor) for factor in factors]
    mode = int(np.argmax(shape))
    other_sizes = sorted(shape)[:-1]
    row_entries = covariance.rank**2 * max(other_sizes[-1], math.prod(other_sizes[1:]))
    batch_size = get_block_sizes().refit_entries // row_entries
    if batch_size >= shape[mode]:
        return sum_pair_variances(covariance, factors)

    def compute_slice(index: Array) -> Array:
        rows = select_mode_row(factors, mode, index)
        return sum_pair_variances(covariance.select_row(mode, index), rows).squeeze(mode)

    return jnp.moveaxis(map_in_batches(compute_slice, shape[mode], batch_size), 0, mode)


def sum_pair_variances(covariance: Covariance, factors: Sequence[Array]) -> Array:
    """Return the variance of every entry, as one matrix product for each pair of modes."""
    order, shape = len(factors), [len(factor) for factor in factors]
    outer_products = [factor[:, :, None] * factor[:, None] for factor in factors]
    variances = jnp.zeros((), covariance.core.dtype)
    for first, second in itertools.combinations(range(order), 2):
        # The axes are a row of each mode, and then a component of each.
        coefficients = _compute_cross_covariance(covariance, first, second)
        coefficients *= 2 * factors[second][:, :, None] * factors[first][:, None, None]
        # Each mode's own covariance joins the term of one pair.
        if first == 0:
            coefficients += outer_products[0][:, None] * _compute_row_covariance(covariance, second)
        if second == 1:
            coefficients += _compute_row_covariance(covariance, 0)[:, None] * outer_products[1]
        others = [mode for mode in range(order) if mode not in (first, second)]
        rows = compute_khatri_rao([outer_products[m].reshape(shape[m], -1) for m in others])
        term = matmul(coefficients.reshape(-1, len(rows)), rows)
        term = term.reshape(shape[first], shape[second], *(shape[mode] for mode in others))
        variances = variances + jnp.moveaxis(term, (0, 1), (first, second))
    return jnp.maximum(variances, 0)


def _expand_core_block(covariance: Covariance, first: int, second: int) -> Array:
    """Return a block of `core` times the first basis, with axes (row, component pair, vector)."""
    block = covariance.get_core_block(first, second).swapaxes(2, 3)
    expanded = matmul(covariance.bases[first], block.reshape(len(block), -1))
    return expanded.reshape(len(expanded), *block.shape[1:])


def _compute_cross_covariance(covariance: Covariance, first: int, second: int) -> Array:
    """Return the covariances of two modes' rows, of shape (dimension, dimension, rank, rank)."""
    blocks = matmul(_expand_core_block(covariance, first, second), covariance.bases[second].T)
    blocks = jnp.moveaxis(blocks, 3, 1)
    if covariance.roots is None:
        return blocks
    left, right = covariance.roots[first], covariance.roots[second]
    products = matmul(left.reshape(-1, left.shape[-1]), right.reshape(-1, left.shape[-1]).T)
    return blocks + products.reshape(*left.shape[:2], *right.shape[:2]).swapaxes(1, 2)


def _compute_row_covariance(covariance: Covariance, mode: int) -> Array:
    """Return the covariance of each row of one mode, of shape (dimension, rank, rank)."""
    expanded = _expand_core_block(covariance, mode, mode)
    blocks = jnp.sum(expanded * covariance.bases[mode][:, None, None], axis=3)
    if covariance.roots is not None:
        blocks += matmul(covariance.roots[mode], covariance.roots[mode].swapaxes(1, 2))
    return blocks + covariance.row_blocks[mode]
