"""The inverse information of a masked Tucker fit, and the first-order variances that it gives.

Variances are in units of sigma^2. Divided by that for complete data, one is a design effect.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.kernels import compute_gram, compute_inner_products, matmul
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.orthogonal import build_generic_basis, project_onto_complement
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.inference.common.cp_information import eliminate_rows, require_tractable_root
from jaxtensor.inference.tucker.masked.tangent import Blocks, Parameters, Tangent

_POWER_STEPS = 8


class Covariance(NamedTuple):
    """The matrix blockdiag(row_blocks) + roots roots', which is never formed.

    Attributes
    ----------
    row_blocks
        For the longest mode, a (rank, rank) matrix per row; None for the other parameters.
    roots
        For each matrix of the parameters, an array of its shape with a further axis.
    """

    row_blocks: list[Array | None]
    roots: list[Array]

    def apply(self, gradient: Parameters) -> Parameters:
        """Multiply a gradient by the covariance."""
        matrices = [root.reshape(-1, root.shape[-1]) for root in self.roots]
        scores = sum(matmul(g.ravel(), m) for g, m in zip(gradient, matrices, strict=True))
        products = []
        for part, matrix, blocks in zip(gradient, matrices, self.row_blocks, strict=True):
            product = matmul(matrix, scores).reshape(part.shape)
            products.append(
                product if blocks is None else product + jnp.sum(blocks * part[:, None], 2)
            )
        return products

    def compute_variance(self, gradient: Parameters) -> Array:
        """Return the variance of the linear function with this gradient."""
        return jnp.maximum(compute_inner_product(gradient, self.apply(gradient)), 0)


class FactorMoments(NamedTuple):
    """The moments of a mode's parameters outside the factor's span.

    Attributes
    ----------
    variances
        The variance of each, in shape (dimension, rank).
    degrees
        tr(V)^2 / tr(V^2), for the covariance V of the parameters over the singular values.
    """

    variances: Array
    degrees: Array


def compute_inner_product(first: Parameters, second: Parameters) -> Array:
    """Return the inner product of two lists of matrices."""
    return jnp.sum(jnp.hstack([(a * b).ravel() for a, b in zip(first, second, strict=True)]))


def require_tractable_size(shape: Sequence[int], rank: Sequence[int]) -> None:
    """Raise if `invert_information` would take minutes, or gigabytes."""
    sizes = [size * mode_rank for size, mode_rank in zip(shape, rank, strict=True)]
    total = sum(sizes) + math.prod(rank)
    require_tractable_root(shape, rank, total, total - max(sizes))


def invert_information(tangent: Tangent, information: Blocks) -> Covariance:
    """Return a generalised inverse, which is large or NaN if the mask leaves the model ambiguous.

    The rows of the mode with the most parameters are eliminated first. A change of a factor inside
    its span duplicates one of the core. Penalising it changes the variance of no statement.
    """
    factors, rank = tangent.factors, tangent.rank
    order, dtype = len(factors), factors[0].dtype
    longest = int(np.argmax([factor.size for factor in factors]))
    others = [part for part in range(order + 1) if part != longest]
    blocks = information.pairs | {(b, a): block.T for (a, b), block in information.pairs.items()}
    for mode in others[:-1]:
        factor, grams = factors[mode], information.rows[mode]
        gauge = compute_gram(factor)[:, None, :, None] * jnp.eye(rank[mode], dtype=dtype)[:, None]
        is_same_row = jnp.eye(len(factor), dtype=dtype)[:, None, :, None]
        blocks[mode, mode] = (gauge + is_same_row * grams[:, :, None]).reshape(factor.size, -1)
    # The eliminated rows must stay uncoupled, so that mode's duplicates are penalised in the core.
    positions = unfold(jnp.arange(math.prod(rank)).reshape(rank), longest).ravel().argsort()
    gauge = jnp.kron(jnp.eye(rank[longest], dtype=dtype), tangent.bases[longest])[:, positions]
    blocks[order, order] = information.rows[order][0] + compute_gram(gauge, True)

    coupling = jnp.hstack([blocks[longest, part] for part in others])
    dense = jnp.block([[blocks[first, second] for second in others] for first in others])
    inverses, longest_root, root = eliminate_rows(information.rows[longest], coupling, dense)
    shapes = [information.rows[part].shape[:2] for part in others]
    pieces = jnp.split(root, np.cumsum(list(map(math.prod, shapes)))[:-1])
    roots = [piece.reshape(*shape, -1) for piece, shape in zip(pieces, shapes, strict=True)]
    roots.insert(longest, longest_root)
    return Covariance([inverses if part == longest else None for part in range(order + 1)], roots)


def compute_entry_variances(covariance: Covariance, tangent: Tangent) -> Array:
    """Return the variance of every entry.

    The information is linear in the mask, so that is the derivative of tr(covariance information)
    with respect to each entry's weight.
    """
    shape = tuple(map(len, tangent.factors))
    weights = jnp.ones(shape, tangent.factors[0].dtype)
    if math.prod(shape) == 1:
        return covariance.compute_variance(tangent.compute_gradient(weights)).reshape(shape)
    information, transpose = jax.vjp(tangent.compute_information, weights)
    matrices = [root.reshape(-1, root.shape[-1]) for root in covariance.roots]
    rows = [
        matmul(root, root.swapaxes(1, 2)) + (0 if blocks is None else blocks)
        for blocks, root in zip(*covariance, strict=True)
    ]
    pairs = {(a, b): 2 * matmul(matrices[a], matrices[b].T) for a, b in information.pairs}
    return jnp.maximum(transpose(Blocks(rows, pairs))[0], 0)


def compute_factor_moments(
    covariance: Covariance, factor: Array, values: Array, mode: int
) -> FactorMoments:
    """Return the moments of a mode whose singular values are `values`."""
    if len(factor) == len(values):
        return FactorMoments(jnp.zeros_like(factor), jnp.ones_like(values[0]))
    root, blocks, weights = covariance.roots[mode], covariance.row_blocks[mode], values[-1] / values
    root = project_onto_complement(factor, root.reshape(len(root), -1)).reshape(root.shape)
    variances, root = jnp.sum(root**2, axis=2), root * weights[:, None]
    matrix = root.reshape(factor.size, -1)
    squared_norm = jnp.sum(compute_gram(matrix, len(matrix) > matrix.shape[1]) ** 2)
    if blocks is not None:
        # These are the diagonal and the squared norm of P blockdiag(blocks) P, for P = I - U U'.
        outer = (factor[:, :, None] * factor[:, None]).reshape(len(factor), -1)
        gains = 1 - 2 * jnp.sum(factor**2, axis=1, keepdims=True)
        diagonals = jnp.diagonal(blocks, 0, 1, 2)
        variances += gains * diagonals + matmul(outer, compute_inner_products(outer, diagonals))
        blocks = blocks * weights * weights[:, None]
        flat = blocks.reshape(len(factor), -1)
        squared_norm += jnp.sum(gains * flat**2) + jnp.sum(compute_inner_products(outer, flat) ** 2)
        squared_norm += 2 * jnp.sum(matmul(blocks, root) * root)
    variances = jnp.maximum(variances, 0)
    degrees = jnp.sum(variances * weights**2) ** 2 / compute_scale(squared_norm)
    return FactorMoments(variances, jnp.maximum(degrees, 1))


def estimate_max_design_effect(covariance: Covariance, tangent: Tangent) -> Array:
    """Return a lower bound on the largest design effect of any functional, by power iteration."""
    covariance, tangent = lax.stop_gradient((covariance, tangent))

    def apply_power_step(change: Parameters, _: None) -> tuple[Parameters, Array]:
        gradient = tangent.apply_complete_information(change)
        squared_norm = compute_inner_product(change, gradient)
        image = covariance.apply(gradient)
        effect = compute_inner_product(image, gradient) / squared_norm
        return [part / (effect * jnp.sqrt(squared_norm)) for part in image], effect

    start = [
        build_generic_basis(math.prod(root.shape[:2]), 1, root.dtype).reshape(root.shape[:2])
        for root in covariance.roots
    ]
    effect = lax.scan(apply_power_step, start, length=_POWER_STEPS)[1][-1]
    return jnp.where(effect > 0, effect, jnp.inf)
