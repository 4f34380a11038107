"""A tensor replaced by its truncated HOSVD, so that reading it costs little."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxtensor.core.data.source import Dense, Reader
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import compute_inner_products, contract_mode, matmul
from jaxtensor.core.linalg.contract import compute_mttkrp, unfold_or_transpose
from jaxtensor.core.linalg.subspace import compute_leading_subspace
from jaxtensor.core.pytree import pytree_dataclass


def compress_tensor(tensor: Array, max_rank: int) -> Tucker:
    """Return a rough sequential HOSVD. Short modes go first: their Gram matrices are cheap."""
    bases = {}
    for mode in sorted(range(tensor.ndim), key=lambda mode: tensor.shape[mode]):
        rank = min(max_rank, tensor.shape[mode], math.prod(tensor.shape) // tensor.shape[mode])
        matrix, transposed = unfold_or_transpose(tensor, mode)
        bases[mode] = compute_leading_subspace(matrix, rank, False, 0, transposed)
        # At full rank the basis is the identity.
        if rank < tensor.shape[mode]:
            tensor = contract_mode(tensor, bases[mode], mode)
    return Tucker(tensor, [bases[mode] for mode in range(tensor.ndim)])


@pytree_dataclass
class Compressed(Reader):
    """The tensor of a Tucker model with orthonormal factors, scaled so that squares are safe."""

    model: Tucker

    def compute_mttkrp(
        self, state: None, factors: Sequence[Array], skip: int
    ) -> tuple[Array, None]:
        core, bases = self.model
        coordinates = list(map(compute_inner_products, bases, factors))
        return matmul(bases[skip], compute_mttkrp(core, coordinates, skip)), state

    def compute_residual_norm(self, state: None, model: Tucker | CP) -> Array:
        (core, bases), weights = self.model, model[0]
        coordinates = list(map(compute_inner_products, bases, model.factors))
        # The part of the model outside the bases is summed mode by mode, without cancellation.
        inside, outside = weights * weights[:, None], jnp.zeros((), core.dtype)
        for basis, factor, part in zip(bases, model.factors, coordinates, strict=True):
            remainder = factor - matmul(basis, part)
            kept, lost = (compute_inner_products(matrix, matrix) for matrix in (part, remainder))
            inside, outside = inside * kept, outside * (kept + lost) + inside * lost
        norm = Dense(core).compute_residual_norm(None, CP(weights, coordinates))
        return jnp.sqrt(norm**2 + jnp.maximum(jnp.sum(outside), 0))
