"""One dense tensor that is split over the devices of a mesh, and never gathered.

XLA partitions the work. It would gather the tensor wherever a reshape merges a split mode into the
one before it, so these methods keep the modes apart.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import PartitionSpec

from jaxtensor.core.data.source import Dense
from jaxtensor.core.formats import CP, Tucker, as_tucker_format
from jaxtensor.core.kernels import unmerged_mode_product
from jaxtensor.core.kernels.sharding import may_be_sharded, replicate_results
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import is_traced


def build_dense_source(tensor: Array) -> Dense:
    """Return the source that suits a tensor's sharding."""
    if not may_be_sharded(tensor):
        return Dense(tensor)
    sharding: Any = (jax.typeof(tensor) if is_traced(tensor) else tensor).sharding
    return Sharded(tensor, (*sharding.spec, *[None] * (tensor.ndim - len(sharding.spec))))


@pytree_dataclass
class Sharded(Dense):
    """A tensor with a `NamedSharding`. `axes` has the mesh axes known to split each mode."""

    axes: tuple[Any, ...] = static_field()

    def project(self, state: None, factors: Sequence[Array], skip: int) -> tuple[Array, None]:
        # The mode that shrinks most goes first, since its partial sums may cross devices.
        modes = sorted(range(len(factors)), key=lambda k: factors[k].shape[1] / self.shape[k])

        def project(tensor: Array, factors: Sequence[Array]) -> Array:
            for mode in modes:
                if mode != skip:
                    tensor = unmerged_mode_product(tensor, factors[mode].T, mode)
            return tensor

        return self._run_partitioned(project, factors), state

    def compute_mttkrp(
        self, state: None, factors: Sequence[Array], skip: int
    ) -> tuple[Array, None]:
        modes = "".join("i" if mode == skip else "k" for mode in range(len(factors)))
        return jnp.einsum(f"{modes}->ik", self.project(state, factors, skip)[0]), state

    def compute_residual_norm(self, state: None, model: Tucker | CP) -> Array:
        def compute_norm(tensor: Array, model: Tucker | CP) -> Array:
            fitted, scale = as_tucker_format(model).core, compute_scale(model[0])
            for mode, factor in reversed(list(enumerate(model.factors))):
                fitted = unmerged_mode_product(fitted, factor, mode)
            return scale * jnp.sqrt(jnp.sum(jnp.square((tensor - fitted) / scale)))

        return self._run_partitioned(compute_norm, model)

    def compute_spectral_factors(
        self, rank: tuple[int, ...], sequential: bool, exact: bool
    ) -> list[Array]:
        def compute_spectral_factors(tensor: Array) -> list[Array]:
            source = Sharded(tensor, self.axes)
            return Dense.compute_spectral_factors(source, rank, sequential, exact)

        return self._run_partitioned(compute_spectral_factors)

    def has_spectral_tie(self, rank: tuple[int, ...], sequential: bool) -> Array:
        return self._run_partitioned(
            lambda tensor: Dense.has_spectral_tie(Sharded(tensor, self.axes), rank, sequential)
        )

    def _unfold(self, tensor: Array, mode: int) -> tuple[Array, bool]:
        """Return an unfolding that is split along its long side, over which a Gram matrix sums."""
        summed = self._choose_summed_mode(tensor, mode)
        if summed == mode:
            return unfold(_split_along(tensor, mode), mode), False
        return unfold(self._shard_columns(tensor, mode, summed), 0), False

    def _contract_mode(self, tensor: Array, factor: Array, mode: int) -> Array:
        # From the tensor as `_unfold` splits it, so that its shards are transferred once.
        summed, matrix = self._choose_summed_mode(tensor, mode), factor.T
        if summed == mode:
            product = unmerged_mode_product(_split_along(tensor, mode), matrix, mode)
            return replicate_results(product)
        product = unmerged_mode_product(self._shard_columns(tensor, mode, summed), matrix, 0)
        product = _split_along(product, 1)[:, : tensor.shape[summed]]
        return jnp.moveaxis(product, (0, 1), (mode, summed))

    def _choose_summed_mode(self, tensor: Array, mode: int) -> int:
        """Choose a mode on the long side of an unfolding: a split one, or else the longest."""
        if tensor.shape[mode] ** 2 > tensor.size:
            return mode
        others = [k for k in range(tensor.ndim) if k != mode]
        split = [k for k in others if self.axes[k] and tensor.shape[k] == self.shape[k]]
        return max(split or others, key=lambda k: tensor.shape[k])

    def _shard_columns(self, tensor: Array, mode: int, summed: int) -> Array:
        """Move two modes to the front, and split the second evenly by padding it with zeros."""
        mesh, is_uncompressed = jax.sharding.get_abstract_mesh(), tensor.shape == self.shape
        if extra := -tensor.shape[summed] % math.prod(mesh.shape[a] for a in mesh.auto_axes):
            tensor = jnp.pad(tensor, [(0, extra * (k == summed)) for k in range(tensor.ndim)])
            if is_uncompressed and self.axes[summed]:
                # Pad in place, because XLA cannot merge two splits into an uneven one.
                spec = [axes or PartitionSpec.UNCONSTRAINED for axes in self.axes]
                tensor = lax.with_sharding_constraint(tensor, PartitionSpec(*spec))
        return _split_along(jnp.moveaxis(tensor, (mode, summed), (0, 1)), 1)

    def _run_partitioned(self, function: Callable, *arguments: Any) -> Any:
        """Apply a function of the tensor with all axes Auto; all devices get the small result."""
        mesh = jax.typeof(self.tensor).sharding.mesh
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                lambda *arguments: replicate_results(function(*arguments)),
                axes=mesh.explicit_axes or mesh.auto_axes,
                out_sharding=PartitionSpec(),
            )(self.tensor, *arguments)


def _split_along(tensor: Array, mode: int) -> Array:
    """Reshard so that each device holds a range of `mode`."""
    spec = PartitionSpec(*[None] * mode, jax.sharding.get_abstract_mesh().auto_axes)
    split = custom_vmap(lambda tensor: lax.with_sharding_constraint(tensor, spec))
    # A batch is better left split by member, which needs no communication.
    split.def_vmap(lambda size, batched, tensor: (tensor, True))
    # Reverse mode cannot pass through a batching rule, and XLA shards the tangent well enough.
    differentiable = jax.custom_jvp(lambda tensor: split(tensor))
    differentiable.defjvp(lambda primals, tangents: (differentiable(*primals), tangents[0]))
    return differentiable(tensor)
