"""A tensor with missing entries, and the normal equations of its slices."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.linalg.contract import (
    build_pair_indices,
    compute_mttkrp,
    multiply_column_pairs,
    project,
    unfold,
)
from jaxtensor.core.linalg.scaling import compute_norm, compute_scale
from jaxtensor.core.pytree import pytree_dataclass
from jaxtensor.core.validation.arrays import require_unsharded


@pytree_dataclass
class Masked(Dense):
    """A tensor with missing entries. `tensor` and `observed` are 0 there; `observed` is else 1.

    The Gram matrix of a slice's regressors is a sum over its observed entries. Contracting
    `observed`, a float array, with the products of column pairs gives all slices' matrices in one
    pass.
    """

    observed: Array

    has_shared_gram = False

    def compute_regressor_gram(self, factors: Sequence[Array], mode: int) -> Array:
        packed = compute_mttkrp(self.observed, list(map(multiply_column_pairs, factors)), mode)
        return packed.T[build_pair_indices(factors[0].shape[1])]

    def project_pairs(self, factors: Sequence[Array], skip: int | None = None) -> Array:
        """Contract each mode of `observed` but `skip` with its factor's column-pair products."""
        return project(self.observed, list(map(multiply_column_pairs, factors)), skip)

    def count_observed(self) -> list[Array]:
        """Return, for each mode, the number of observed entries in each slice."""
        # The small totals over the first mode serve all others.
        first, rest = unfold(self.observed, 0).sum(axis=1), self.observed.sum(axis=0)
        return [first, *(unfold(rest, mode).sum(axis=1) for mode in range(rest.ndim))]

    def compute_observed_fractions(self) -> list[Any]:
        counts, size = self.count_observed(), self.tensor.size
        return [jnp.maximum(count, 1)[:, None] * (len(count) / size) for count in counts]

    def compute_squared_norm(self, model: Tucker | CP) -> Array:
        if isinstance(model, CP):
            loadings = model.factors[-1].T * model.weights[:, None]
            grams = self.compute_regressor_gram(model.factors, len(model.factors) - 1)
            return jnp.sum(grams * loadings * loadings[:, None])
        gram = unpack_pairs(self.project_pairs(model.factors), model.rank)
        return jnp.sum(gram * model.core.ravel() * model.core.ravel()[:, None])

    def compute_residual(self, model: Tucker | CP) -> Array:
        return self.tensor - self.observed * model.to_tensor()

    def compute_residual_norm(self, state: None, model: Tucker | CP) -> Array:
        return compute_norm(self.compute_residual(model), compute_scale(model[0]))


@jit
def build_masked_source(tensor: Array, mask: Array) -> Masked:
    """Return the source of the entries where a boolean mask, which may broadcast, is true."""
    require_unsharded(tensor, "a masked fit")
    observed = jnp.broadcast_to(mask, tensor.shape)
    return Masked(jnp.where(observed, tensor, 0), observed.astype(tensor.dtype))


def unpack_pairs(packed: Array, rank: Sequence[int]) -> Array:
    """Expand leading axes that index column pairs into the two axes of a Gram matrix."""
    for mode, mode_rank in enumerate(rank):
        packed = jnp.take(packed, build_pair_indices(mode_rank), axis=2 * mode, mode="clip")
    order, size = len(rank), math.prod(rank)
    packed = jnp.moveaxis(packed, range(0, 2 * order, 2), range(order))
    return packed.reshape(size, size, *packed.shape[2 * order :])
