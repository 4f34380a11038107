"""The tangent space of a Tucker model, and its information matrix under a mask.

The parameters are a list of matrices: one of shape (dimension, rank) for each mode, then the core's
change as a single row. A mode's matrix is the change of its factor times the singular values, so
that complete data give every parameter unit information.
"""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtensor.core.data.masked import unpack_pairs
from jaxtensor.core.formats import Tucker
from jaxtensor.core.kernels import compute_inner_products, matmul, mode_product
from jaxtensor.core.linalg.contract import (
    build_pair_indices,
    fold,
    multiply_column_pairs,
    project,
    unfold,
)
from jaxtensor.core.linalg.orthogonal import orthonormalize, project_onto_complement

Parameters = list[Array]


class Blocks(NamedTuple):
    """The parts of a symmetric matrix over the parameters that one entry's gradient meets.

    Attributes
    ----------
    rows
        For each matrix of the parameters, the diagonal block of each of its rows.
    pairs
        The block of each two matrices, by their increasing indices.
    """

    rows: list[Array]
    pairs: dict[tuple[int, int], Array]


class Tangent(NamedTuple):
    """The tangent space at a canonical model.

    Attributes
    ----------
    factors
        The model's factors, or any rows of them.
    bases
        For each mode, the right singular vectors of the core's unfolding, as rows.
    """

    factors: list[Array]
    bases: list[Array]

    @property
    def rank(self) -> tuple[int, ...]:
        """The rank of each mode."""
        return tuple(map(len, self.bases))

    def compute_gradient(self, weights: Array) -> Parameters:
        """Return the gradient of the model's inner product with the tensor `weights`."""
        parts = [
            matmul(unfold(project(weights, self.factors, mode), mode), basis.T)
            for mode, basis in enumerate(self.bases)
        ]
        return [*parts, project(weights, self.factors).reshape(1, -1)]

    def lift_core(self, weights: Array) -> Parameters:
        """Return `compute_gradient` of the Tucker tensor with these factors and core `weights`."""
        parts = [
            matmul(factor, matmul(unfold(weights.reshape(self.rank), mode), basis.T))
            for mode, (factor, basis) in enumerate(zip(self.factors, self.bases, strict=True))
        ]
        return [*parts, weights.reshape(1, -1)]

    def project_gradient(self, gradient: Parameters) -> Parameters:
        """Return the change of the parameters that fits complete data with this gradient."""
        return [*map(project_onto_complement, self.factors, gradient), gradient[-1]]

    def compute_core_change(self, change: Parameters) -> Array:
        """Return the core's change, including the factors' changes inside their spans."""
        core = change[-1].reshape(self.rank)
        for mode, (factor, basis) in enumerate(zip(self.factors, self.bases, strict=True)):
            core += fold(
                matmul(compute_inner_products(factor, change[mode]), basis), mode, self.rank
            )
        return core

    def apply_complete_information(self, change: Parameters) -> Parameters:
        """Return `compute_gradient(expand(change))`, without forming the tensor."""
        *parts, core = self.lift_core(self.compute_core_change(change))
        return [*map(jnp.add, parts, self.project_gradient(change)), core]

    def expand(self, change: Parameters) -> Array:
        """Return the first-order change of the model's tensor."""
        terms = [Tucker(change[-1].reshape(self.rank), self.factors).to_tensor()]
        for mode in range(len(self.bases)):
            terms.append(mode_product(self._compute_regressors(mode), change[mode], mode))
        return functools.reduce(jnp.add, terms)

    def compute_information(self, observed: Array) -> Blocks:
        """Return the sum of each entry's gradient times its transpose, weighted by `observed`."""
        factors, order = self.factors, observed.ndim
        regressors = [self._compute_regressors(mode) for mode in range(order)]
        rows, pairs = [], {}
        for mode, (factor, regressor) in enumerate(zip(factors, regressors, strict=True)):
            products = multiply_column_pairs(unfold(regressor, mode).T)
            grams = matmul(unfold(observed, mode), products)
            rows.append(grams[:, build_pair_indices(self.rank[mode])])
            # The leading axis runs over the mode's components.
            weighted = observed * jnp.expand_dims(jnp.moveaxis(regressor, mode, 0), mode + 1)
            for other in range(mode + 1, order):
                pairs[mode, other] = _contract_pair(weighted, regressors[other], mode, other)
            for other in itertools.chain(range(mode), range(mode + 1, order)):
                weighted = mode_product(weighted, factors[other].T, other + 1)
            weighted = jnp.expand_dims(jnp.moveaxis(weighted, mode + 1, 0), mode + 2)
            sizes = [rank if k == mode else 1 for k, rank in enumerate(self.rank)]
            pairs[mode, order] = (weighted * factor.reshape(-1, 1, *sizes)).reshape(factor.size, -1)
        packed = project(observed, list(map(multiply_column_pairs, factors)))
        return Blocks([*rows, unpack_pairs(packed, self.rank)[None]], pairs)

    def _compute_regressors(self, mode: int) -> Array:
        """Return the right singular vectors of the model's unfolding, indexed along `mode`."""
        regressors = fold(self.bases[mode], mode, self.rank)
        for other, factor in enumerate(self.factors):
            regressors = regressors if other == mode else mode_product(regressors, factor, other)
        return regressors


def build_tangent(model: Tucker) -> Tangent:
    """Return the tangent space at a canonical model, whose core may be singular."""
    bases = []
    for mode in range(model.core.ndim):
        rows = unfold(model.core, mode)
        basis = orthonormalize(rows.T).T
        bases.append(jnp.where(jnp.sum(basis * rows, axis=1, keepdims=True) < 0, -basis, basis))
    return Tangent(model.factors, bases)


def _contract_pair(weighted: Array, regressors: Array, first: int, second: int) -> Array:
    """Sum the products of two modes' regressors over the other modes, for each two slices."""
    size, rank = regressors.shape[first], regressors.shape[second]
    left = jnp.moveaxis(weighted, (first + 1, second + 1), (0, 2))
    right = jnp.moveaxis(regressors, (first, second), (0, -1)).reshape(size, -1, rank)
    block = matmul(left.reshape(size, -1, right.shape[1]), right)
    return block.reshape(size * len(weighted), -1)
